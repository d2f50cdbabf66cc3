"""The KV cache of packed sequences. It grows in place, so a decoding step does not copy it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicCache, DynamicLayer

from corrsteer.engine.packed_tokens import PADDING

KeysAndValues = tuple[Tensor, Tensor]  # each [sequences, kv_heads, length, head_dim]

MAX_RESERVED_STEPS = 32


class PreallocatedCacheLayer(DynamicLayer):
    """Appends to `kv_buffer` in place, or concatenates if it is None and `reserved_steps` is 0."""

    def __init__(
        self, states: KeysAndValues, kv_buffer: KeysAndValues | None, reserved_steps: int
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.keys, self.values = states
        self.dtype, self.device, self.is_initialized = states[0].dtype, states[0].device, True
        self.kv_buffer, self._reserved_steps = kv_buffer, min(reserved_steps, MAX_RESERVED_STEPS)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> KeysAndValues:
        if self.kv_buffer is None and not self._reserved_steps:
            return super().update(key_states, value_states)
        assert self.keys is not None and self.values is not None
        start, added_length = self.keys.shape[2], key_states.shape[2]
        end = start + added_length
        if self.kv_buffer is None or self.kv_buffer[0].shape[2] < end:
            length = end + self._reserved_steps * added_length
            self.kv_buffer = _grow_buffer(self.keys, length), _grow_buffer(self.values, length)
        keys, values = self.kv_buffer
        keys[:, :, start:end], values[:, :, start:end] = key_states, value_states
        self.keys, self.values = keys[:, :, :end], values[:, :, :end]
        return self.keys, self.values


def _grow_buffer(states: Tensor, length: int) -> Tensor:
    kv_buffer = states.new_empty(*states.shape[:2], length, states.shape[3])
    kv_buffer[:, :, : states.shape[2]] = states
    return kv_buffer


@dataclass(frozen=True)
class PackedKVCache:
    """The keys and values of earlier passes. Arms can share one whose `kv_buffers` is empty."""

    layers: list[KeysAndValues]
    token_metadata: Tensor  # [3, sequences, length]: the row, arm and position of each key
    sequence_by_row: Tensor  # [rows]
    kv_buffers: list[KeysAndValues] = field(default_factory=list)

    @classmethod
    def empty(cls) -> "PackedKVCache":
        return cls([], torch.zeros(3, 1, 0, dtype=torch.long), torch.zeros(1, dtype=torch.long))

    def to_dynamic_cache(self, reserved_steps: int) -> DynamicCache:
        # Sliding-window layers are plain layers too: the attention mask applies the window.
        cache = DynamicCache()
        for states, buffer in zip_longest(self.layers, self.kv_buffers):
            cache.layers.append(PreallocatedCacheLayer(states, buffer, reserved_steps))
        return cache

    def expand_sequences(self, sequence_by_row: Tensor) -> "PackedKVCache":
        """Repeat this single-sequence cache as the prefix of every sequence."""
        shape = int(sequence_by_row.max()) + 1, -1, -1, -1
        layers = [(keys.expand(shape), values.expand(shape)) for keys, values in self.layers]
        return PackedKVCache(layers, self.token_metadata.expand(-1, shape[0], -1), sequence_by_row)

    @classmethod
    def concatenate(
        cls, parts: Sequence["PackedKVCache"], sequence_by_row: Tensor
    ) -> "PackedKVCache":
        """Concatenate the sequences of `parts`, padded to the longest."""
        if len(parts) == 1:
            return parts[0]
        length = max(part.token_metadata.shape[2] for part in parts)

        def pad_and_join(caches: Sequence[Tensor]) -> Tensor:
            return torch.cat([pad(c, (0, 0, 0, length - c.shape[2])) for c in caches])

        by_layer = zip(*(part.layers for part in parts), strict=True)
        pairs = (zip(*layer, strict=True) for layer in by_layer)
        layers = [(pad_and_join(keys), pad_and_join(values)) for keys, values in pairs]
        tables = [part.token_metadata for part in parts]
        padded = [pad(table, (0, length - table.shape[2]), value=PADDING) for table in tables]
        return cls(layers, torch.cat(padded, dim=1), sequence_by_row)

    def select_rows(self, rows: Tensor) -> "PackedKVCache":
        """Drop the sequences that contain none of `rows`."""
        sequences = self.sequence_by_row[rows].unique()
        if len(sequences) == self.token_metadata.shape[1]:
            return self
        metadata, length = self.token_metadata[:, sequences], self.token_metadata.shape[2]
        buffers = [(k[sequences], v[sequences]) for k, v in self.kv_buffers or self.layers]
        layers = [(keys[:, :, :length], values[:, :, :length]) for keys, values in buffers]
        sequence_by_row = torch.searchsorted(sequences, self.sequence_by_row)
        return PackedKVCache(layers, metadata, sequence_by_row, buffers if self.kv_buffers else [])

    @property
    def nbytes(self) -> int:
        return sum(keys.nbytes + values.nbytes for keys, values in self.layers)
