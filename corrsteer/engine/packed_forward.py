"""One forward pass over the tokens of many prompts and arms.

A *packed sequence* is one row of the model's batch. It holds the shared prefix, the rest of a few
prompts, and each arm's tokens for them. Every token has a row, an arm and a position, and the
attention mask restricts it to its own history. So arms share a prompt's keys and values without
copies, and short prompts share a sequence without padding.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corrsteer.engine.attention import FOLDED_ATTENTION, use_attention_implementation
from corrsteer.engine.batching import group_packed_sequences
from corrsteer.engine.kv_cache import PackedKVCache
from corrsteer.engine.packed_tokens import PADDING, SHARED, PackedTokens, TokenIds
from corrsteer.errors import InputError
from corrsteer.models.devices import copy_to_device_async
from corrsteer.models.hooks import find_decoder, register_residual_hooks
from corrsteer.models.sites import Site
from corrsteer.steering.edits import SiteEdit, StackedVectors, apply_edits
from corrsteer.steering.triggers import Decision, Trigger


class ForwardOutput(NamedTuple):
    logits: Tensor  # [tokens, vocabulary], or empty if compute_logits is False
    residuals: dict[Site, Tensor]  # [tokens, hidden_size], before steering at that site
    kv_cache: PackedKVCache


class SiteTrace(NamedTuple):
    """One pass through one site, kept for a backward pass."""

    hidden_states: Tensor  # [tokens, hidden_size], before steering at the site
    output: Tensor  # [sequences, length, hidden_size], which requires a gradient
    flat_indices: Tensor  # [tokens]: each token's index in the flattened `output`


@dataclass(frozen=True)
class ArmEdits:
    """The edits of some arms on one batch of prompts, for all of the batch's passes."""

    by_site: dict[Site, list[SiteEdit]] = field(default_factory=dict)
    prompts: Sequence[TokenIds] = ()
    decisions: dict[Trigger, Decision] = field(default_factory=dict)
    traces: dict[Site, list[SiteTrace]] = field(default_factory=dict)  # each pass appends to these

    @property
    def has_row_vectors(self) -> bool:
        edits = (edit for site_edits in self.by_site.values() for edit in site_edits)
        return any(isinstance(edit, StackedVectors) and edit.table.ndim > 2 for edit in edits)


class PackedLayout:
    """The `ForwardPass` of packed sequences. The engine passes edits only with steered tokens."""

    generation_start = 0

    def __init__(
        self, edits: ArmEdits, tokens: PackedTokens, grid: Tensor, flat_indices: Tensor
    ) -> None:
        self.decisions, self._prompts = edits.decisions, edits.prompts
        self._tokens, self._flat_indices = tokens, flat_indices
        # Prompt tokens (arm SHARED) are steered only when there is one arm.
        self._rows, self._arms = grid[:2].clamp(min=0).unbind()

    def get_group_indices(self, hidden_states: Tensor, group_count: int) -> Tensor:
        return self._arms

    def get_row_indices(self, hidden_states: Tensor, row_count: int) -> Tensor:
        return self._rows

    def get_last_prompt_states(self, hidden_states: Tensor, group: int) -> Tensor:
        tokens, lengths = self._tokens, torch.tensor(list(map(len, self._prompts)))
        is_last = (tokens.arm == group) & (tokens.position == lengths[tokens.row] - 1)
        indices = self._flat_indices[is_last].to(hidden_states.device)
        return hidden_states.flatten(0, 1)[indices]


class PackedModelRunner:
    """Runs a model's own `forward` on packed sequences."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.blocks = find_decoder(model)[1]
        self.windows = get_attention_windows(model)
        # Newer versions of transformers name it `cache`, and warn about `past_key_values`.
        takes_cache = "cache" in inspect.signature(type(model).forward).parameters
        self._cache_argument = "cache" if takes_cache else "past_key_values"

    def run(
        self,
        kv_cache: PackedKVCache,
        tokens: PackedTokens,
        edits: ArmEdits,
        record: Sequence[Site] = (),
        reserved_steps: int = 0,
        compute_logits: bool = True,
    ) -> ForwardOutput:
        """Run one pass. The returned cache has capacity for `reserved_steps` more of this size."""
        device, sequence_count = self.model.device, kv_cache.token_metadata.shape[1]
        sequence_indices = kv_cache.sequence_by_row[tokens.row.clamp(min=0)]
        offsets = _compute_offsets(sequence_indices)
        length = int(offsets.max()) + 1 if len(offsets) else 1
        grid = torch.zeros(3, sequence_count, length, dtype=torch.long)  # row, arm and position
        grid[0] = PADDING
        grid[:, sequence_indices, offsets] = torch.stack(tokens[1:])
        token_metadata = torch.cat([kv_cache.token_metadata, grid], dim=2)
        inputs = sequence_indices * length + offsets, tokens.ids, grid, token_metadata
        flat_indices, token_ids, grid, key_grid = (copy_to_device_async(device, x) for x in inputs)
        row, _, position = grid
        layout = PackedLayout(edits, tokens, grid, flat_indices)
        ids = torch.zeros_like(row).flatten().index_copy_(0, flat_indices, token_ids).view_as(row)
        residuals = {}

        def edit_residuals(site: Site, hidden_states: Tensor) -> Tensor:
            output = apply_edits(site, edits.by_site.get(site, ()), layout, hidden_states)
            if site in record or site in edits.traces:
                indices = flat_indices.to(hidden_states.device)
                residuals[site] = hidden_states.detach().flatten(0, 1)[indices]
                if site in edits.traces:
                    output = output if output.requires_grad else output.detach().requires_grad_()
                    edits.traces[site].append(SiteTrace(residuals[site], output, indices))
            return output

        cache = kv_cache.to_dynamic_cache(reserved_steps)
        with (
            register_residual_hooks(
                self.blocks, {*edits.by_site, *edits.traces, *record}, edit_residuals
            ),
            use_attention_implementation(self.model, FOLDED_ATTENTION),
        ):
            logits = self.model(
                input_ids=ids,
                position_ids=position,
                attention_mask=self._build_masks(grid, key_grid),
                use_cache=True,
                logits_to_keep=0 if compute_logits else torch.arange(0),
                **{self._cache_argument: cache},
            ).logits.flatten(0, 1)
        layers = [(keys, values) for keys, values, *_ in cache]
        buffers = [pair for layer in cache.layers if (pair := getattr(layer, "kv_buffer", None))]
        if compute_logits:
            logits = logits.index_select(0, flat_indices.to(logits.device)).to(device)
        kv_cache = PackedKVCache(layers, token_metadata, kv_cache.sequence_by_row, buffers)
        return ForwardOutput(logits, residuals, kv_cache)

    def fill(
        self,
        prefix: PackedKVCache,
        sequence_by_row: Tensor,
        tokens: PackedTokens,
        edits: ArmEdits,
        budget: int,
    ) -> PackedKVCache:
        """Return the cache of `prefix` followed by `tokens`, in passes of about `budget` tokens."""
        sequence_indices, parts = sequence_by_row[tokens.row], []
        token_counts = sequence_indices.bincount(minlength=int(sequence_by_row.max()) + 1).tolist()
        for group in group_packed_sequences(token_counts, budget):
            local_indices = (sequence_by_row - group.start).clamp(0, len(group) - 1)
            kv_cache = prefix.expand_sequences(local_indices)
            is_selected = (sequence_indices >= group.start) & (sequence_indices < group.stop)
            selected_tokens = PackedTokens(*(field[is_selected] for field in tokens))
            parts.append(self.run(kv_cache, selected_tokens, edits, compute_logits=False).kv_cache)
        return PackedKVCache.concatenate(parts, sequence_by_row)

    def _build_masks(self, queries: Tensor, keys: Tensor) -> Tensor | dict[str, Tensor]:
        row, arm, position = queries[:, :, None, :, None]
        key_row, key_arm, key_position = keys[:, :, None, None, :]
        # Padding attends to padding, so that no softmax row is fully masked.
        visible = (
            ((key_row == row) | (key_row == SHARED))
            & ((key_arm == arm) | (key_arm == SHARED))
            & (key_position <= position)
        )
        dtype = self.model.dtype
        masked_value = torch.full((), torch.finfo(dtype).min, dtype=dtype, device=visible.device)
        masks = {}
        for layer_type, window in self.windows.items():
            in_window = visible if window is None else visible & (key_position > position - window)
            masks[layer_type] = torch.where(in_window, 0, masked_value)
        return masks if len(masks) > 1 else next(iter(masks.values()))


def get_attention_windows(model: Any) -> dict[str, int | None]:
    """Return the attention window of each layer type, or raise if packing is unsupported."""
    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    window_by_type = {"full_attention": None, "sliding_attention": window}
    default_type = "sliding_attention" if window else "full_attention"
    layer_types = getattr(config, "layer_types", None) or [default_type]
    if not model.is_backend_compatible() or set(layer_types) - set(window_by_type):
        raise InputError(
            f"{type(model).__name__} is not supported: packs are built on models whose layers "
            "all use full or sliding-window attention with position ids, such as Llama, Mistral, "
            "Gemma, Qwen 3 and GPT-2."
        )
    return {layer_type: window_by_type[layer_type] for layer_type in layer_types}


def _compute_offsets(sequence_indices: Tensor) -> Tensor:
    """Return, for each token, the number of earlier tokens in the same sequence."""
    ordered, order = sequence_indices.sort(stable=True)
    offsets = torch.empty_like(sequence_indices)
    offsets[order] = torch.arange(len(sequence_indices)) - torch.searchsorted(ordered, ordered)
    return offsets
