"""Attention functions for packed sequences, where few queries attend to a long KV cache.

With a mask, transformers copies the keys and values for each query head that shares them. Both
functions avoid the copy by folding those heads into the query dimension.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

FOLDED_ATTENTION, UNFUSED_ATTENTION = "corrsteer_folded", "corrsteer_unfused"
# Excludes cuDNN, which builds a plan for each new shape: nearly every pass has a new one.
CUDA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# With a mask, the CPU kernel also scores the keys after each query. Blocking skips most of them.
QUERY_BLOCK_SIZE = 128


def compute_folded_attention(
    module: nn.Module,
    query: Tensor,  # [batch, heads, queries, head_dim]
    key: Tensor,  # [batch, kv_heads, keys, head_dim]
    value: Tensor,
    attention_mask: Tensor,  # [batch, 1, queries, keys]
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    batch_size, head_count, query_count, head_dim = query.shape
    kv_head_count = key.shape[1]
    if query.is_cpu and query_count > 2 * QUERY_BLOCK_SIZE:
        blocks = [
            compute_folded_attention(module, *block, scaling, **options)[0]
            for block in _split_causal_blocks(query, key, value, attention_mask)
        ]
        return torch.cat(blocks, dim=1), None
    # With many queries, a copy of the mask for each head is larger than one of the keys.
    if head_count == kv_head_count or query_count > kv_head_count * head_dim:
        return sdpa_attention_forward(
            module, query, key, value, attention_mask, scaling=scaling, **options
        )
    mask = attention_mask.repeat(1, 1, head_count // kv_head_count, 1)
    folded = query.reshape(batch_size, kv_head_count, -1, head_dim)
    output = scaled_dot_product_attention(folded, key, value, mask, scale=scaling)
    return output.reshape(*query.shape[:3], -1).transpose(1, 2).contiguous(), None


def _split_causal_blocks(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Yield each block of queries with the keys, values and mask up to its last query."""
    cached_length = key.shape[2] - query.shape[2]
    for start in range(0, query.shape[2], QUERY_BLOCK_SIZE):
        end = start + QUERY_BLOCK_SIZE
        block, past = slice(start, end), slice(cached_length + end)
        yield query[:, :, block], key[:, :, past], value[:, :, past], mask[:, :, block, past]


def compute_unfused_attention(
    _module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    batch_size, head_dim = query.shape[0], query.shape[3]
    folded = (query * (scaling or head_dim**-0.5)).reshape(batch_size, key.shape[1], -1, head_dim)
    scores = (folded @ key.mT).view(*query.shape[:3], -1) + attention_mask
    output = scores.softmax(dim=-1).view(*folded.shape[:3], -1) @ value
    return output.view(*query.shape[:3], -1).transpose(1, 2).contiguous(), None


AttentionInterface.register(FOLDED_ATTENTION, compute_folded_attention)
AttentionInterface.register(UNFUSED_ATTENTION, compute_unfused_attention)


@contextmanager
def use_attention_implementation(model: Any, name: str) -> Iterator[None]:
    config = model.config.get_text_config()
    previous = config._attn_implementation
    # A model that does not use "sdpa" may need features that these functions lack.
    if previous == "sdpa":
        config._attn_implementation_internal = name
    try:
        with sdpa_kernel(CUDA_BACKENDS) if model.device.type == "cuda" else nullcontext():
            yield
    finally:
        config._attn_implementation_internal = previous


def use_deterministic_attention(model: Any) -> AbstractContextManager[None]:
    """Use unfused attention, whose backward pass is deterministic on a GPU and 3x faster on a CPU.

    It rounds differently in half precision, so completions that are graded never use it.
    """
    return use_attention_implementation(model, UNFUSED_ATTENTION)
