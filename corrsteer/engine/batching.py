"""Plans which prompts and arms run together. An arm is an intervention that continues a prefill."""

import heapq
import math
from bisect import bisect_right
from collections.abc import Hashable, Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple, Self

import torch

from corrsteer.errors import CorrSteerError
from corrsteer.models.devices import get_total_memory_bytes
from corrsteer.models.sites import Positions
from corrsteer.steering.interventions import Arm as Arm
from corrsteer.steering.interventions import Intervention, Vectors, to_intervention
from corrsteer.utils.console import print_status

UNSTEERED: Vectors = {}

# The KV cache limit is this many bytes on a CPU and this fraction of an accelerator's memory,
# but at least the tokens of MIN_CACHED_PASSES passes.
CPU_CACHE_BYTES = 3 * 2**29
CACHE_MEMORY_FRACTION = 0.1
MIN_CACHED_PASSES = 4
# A longer packed sequence costs more in attention than it saves in copies of the shared prefix.
PACKED_SEQUENCE_TOKENS = 160
# Limits the tokens that arms add to one row, since attention also scores the masked ones.
ARM_TOKENS = 512
# A long prompt is batched with those of at least this fraction of its length, with the completion.
SIMILAR_LENGTH_RATIO = 0.6


class TokenBudget:
    """The number of tokens per forward pass, which is halved after an out-of-memory error."""

    def __init__(self, model: Any, tokens: int | None) -> None:
        default_tokens, cache_bytes = 2048, float(CPU_CACHE_BYTES)
        if model.device.type != "cpu":
            default_tokens = 16384
            cache_bytes = CACHE_MEMORY_FRACTION * get_total_memory_bytes(model.device)
        self.tokens = tokens or default_tokens
        cache_tokens = cache_bytes / _compute_cache_bytes_per_token(model)
        self._cached_passes = max(MIN_CACHED_PASSES, int(cache_tokens / default_tokens))

    @property
    def cached_tokens(self) -> int:
        return self.tokens * self._cached_passes

    def halve(self, error: RuntimeError, row_count: int) -> None:
        """Halve `tokens`, or raise unless a batch smaller than `row_count` could avoid `error`."""
        # The CPU allocator raises a plain RuntimeError.
        if not (isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error)):
            raise error
        if row_count == 1 or self.tokens == 1:
            raise CorrSteerError(
                "Out of memory on a single example. Use shorter prompts, a smaller model, "
                "model.dtype: bfloat16, or more devices with model.device_map: auto."
            ) from error
        self.tokens //= 2
        print_status(f"Out of memory. Retrying with model.batch_tokens: {self.tokens}.")


def _compute_cache_bytes_per_token(model: Any) -> int:
    config = model.config.get_text_config()
    head_count = config.num_attention_heads
    kv_head_count = getattr(config, "num_key_value_heads", None) or head_count
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // head_count
    return int(2 * config.num_hidden_layers * kv_head_count * head_dim * model.dtype.itemsize)


def find_shared_prefix(prompts: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """Return the common prefix of `prompts`, excluding their last tokens, which are steered."""
    first, last = min(map(tuple, prompts)), max(map(tuple, prompts))
    limit = min(map(len, prompts)) - 1
    length = next((i for i in range(limit) if first[i] != last[i]), limit)
    return first[:length]


def plan_batches(
    lengths: Sequence[int],
    prefix_length: int,
    step_tokens: int,
    added_tokens: int,
    budget: TokenBudget,
) -> list[list[int]]:
    """Group rows of similar length, longest first, so that out-of-memory errors occur early.

    After the prefix, each row runs `step_tokens` per pass and adds `added_tokens` in total.
    """
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    batches = []
    while order:
        suffix_length = lengths[order[0]] - prefix_length
        total = suffix_length + added_tokens
        cached_per_row = total + prefix_length / max(1, PACKED_SEQUENCE_TOKENS // total)
        # Short rows are packed evenly into sequences. Longer ones are padded to the longest.
        max_padding = total * (1 - SIMILAR_LENGTH_RATIO)
        shortest = lengths[order[0]] - max_padding if suffix_length > PACKED_SEQUENCE_TOKENS else 0
        similar_count = bisect_right(order, -shortest, key=lambda row: -lengths[row])
        size = max(1, min(budget.tokens // step_tokens, int(budget.cached_tokens / cached_per_row)))
        # Even sizes, so that no pass is spent on a remainder of a few rows.
        size = math.ceil(similar_count / math.ceil(similar_count / size))
        batches.append(order[:size])
        del order[:size]
    return batches


def group_packed_sequences(token_counts: Sequence[int], budget: int) -> Iterator[range]:
    """Yield ranges of sequences that fit in `budget` tokens when padded to the longest."""
    start = 0
    while start < len(token_counts):
        remaining = len(token_counts) - start
        pass_count = math.ceil(remaining / max(1, budget // max(1, *token_counts[start:])))
        yield range(start, start := start + math.ceil(remaining / pass_count))


def assign_packed_sequences(lengths: Sequence[int], added_tokens: int) -> list[int]:
    """Return each row's packed sequence, balancing row counts first and token counts second."""
    total_tokens = sum(lengths) + added_tokens * len(lengths)
    rows_per_sequence = max(1, PACKED_SEQUENCE_TOKENS * len(lengths) // total_tokens)
    heap = [(0, 0, sequence) for sequence in range(math.ceil(len(lengths) / rows_per_sequence))]
    sequence_by_row = [0] * len(lengths)
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        row_count, token_count, sequence = heap[0]
        heapq.heapreplace(heap, (row_count + 1, token_count + lengths[row], sequence))
        sequence_by_row[row] = sequence
    return sequence_by_row


def scale_arm(arm: Vectors, scale: float) -> Vectors:
    return {site: scale * vector for site, vector in arm.items()}


def get_arm_key(arm: Arm) -> Hashable:
    return (arm if isinstance(arm, Intervention) else to_intervention(arm, "generation")).cache_key


class ArmGroups(NamedTuple):
    """The distinct arms, in groups that continue a prefill together.

    Equal arms run once, so they give equal output in any dtype, and a zero arm is `UNSTEERED`.
    """

    groups: list[list[Arm]]
    arm_indices: list[int]  # the index of each input arm in the concatenated groups
    max_new_tokens: int

    @classmethod
    def from_arms(cls, arms: Sequence[Arm], max_new_tokens: int, positions: Positions) -> Self:
        keys = list(map(get_arm_key, arms))
        arm_by_key = dict(zip(keys, arms, strict=True))
        index_by_key = {key: index for index, key in enumerate(arm_by_key)}
        size = 1 if positions == "all" else max(2, ARM_TOKENS // max_new_tokens)
        groups = list(map(list, batched(arm_by_key.values(), size)))
        return cls(groups, [index_by_key[key] for key in keys], max_new_tokens)

    @property
    def tokens_per_row(self) -> tuple[int, int]:
        """The `step_tokens` and `added_tokens` of `plan_batches`."""
        return len(self.groups[0]), len(self.groups[0]) * self.max_new_tokens
