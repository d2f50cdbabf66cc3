"""Margins for rare labels (Cao et al., 2019; Menon et al., 2021).

D fits its examples exactly, so reweighting them changes little. A rare label's token must instead
win by a margin, which moves the decision boundary towards the frequent labels.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from corrsteer.engine.packed_tokens import TokenIds

# A larger margin, for a label with one or two examples, would dominate the loss.
MAX_MARGIN = 12.0

# By a target's first tokens, the margin of the last of them.
Margins = Mapping[tuple[int, ...], float]


def compute_label_margins(targets: Sequence[TokenIds], factor: float) -> Margins:
    """Return `factor` times the log ratio of the most frequent alternative to each token."""
    counts: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
    for target in targets:
        for index, token in enumerate(target):
            counts[tuple(target[:index])][token] += 1
    return {
        (*prefix, token): min(MAX_MARGIN, factor * math.log(max(alternatives.values()) / count))
        for prefix, alternatives in counts.items()
        for token, count in alternatives.items()
    }


def subtract_margins(logits: Tensor, targets: Sequence[TokenIds], margins: Margins) -> Tensor:
    """Lower each target token's entry in `logits` [tokens, vocabulary] by its margin."""
    if not margins:
        return logits
    prefixes = [tuple(target[: index + 1]) for target in targets for index in range(len(target))]
    tokens = torch.tensor([[prefix[-1]] for prefix in prefixes], device=logits.device)
    offsets = torch.tensor([[-margins[prefix]] for prefix in prefixes], device=logits.device)
    return logits.float().scatter_add(1, tokens, offsets)
