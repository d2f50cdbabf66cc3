"""Input tokens, each with the row, arm and position that determine what it attends to."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

TokenIds = Sequence[int]
SHARED = -1  # As a row: the prefix of every prompt. As an arm: the prompt of every arm.
PADDING = -2


class PackedTokens(NamedTuple):
    """Each field is [tokens]. All but the ids are on the CPU."""

    ids: Tensor
    row: Tensor
    arm: Tensor
    position: Tensor

    @classmethod
    def from_spans(cls, spans: Sequence[tuple[int, int, TokenIds]]) -> "PackedTokens":
        """Concatenate spans of tokens, each a tuple of (row, first position, token ids)."""
        rows, starts, span_ids = zip(*spans, strict=True)
        lengths = np.array([len(span) for span in span_ids])
        ids = np.fromiter(chain.from_iterable(span_ids), np.int64)
        positions = np.arange(len(ids)) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)
        fields = ids, np.repeat(rows, lengths), np.full_like(ids, SHARED), positions
        return cls(*map(torch.from_numpy, fields))

    def repeat_for_arms(self, arm_count: int) -> "PackedTokens":
        arm = torch.arange(arm_count).repeat_interleave(len(self.ids))
        return PackedTokens(*(field.repeat(arm_count) for field in self))._replace(arm=arm)
