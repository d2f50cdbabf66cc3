"""Whitens the states that D reads, and selects its features by correlation with the gradient."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

# Added to the states' total variance, which is at most 1. It is absolute: a label task's states
# barely vary, and a relative damping would let each site amplify the additions of earlier ones.
STATE_DAMPING = 0.3
# Added to each eigenvalue of the gradients' covariance, as a fraction of their mean.
GRADIENT_DAMPING = 0.1
# A direction that earlier choices explain keeps this fraction of its variance, to avoid 0 / 0.
MIN_VARIANCE_FRACTION = 1e-3
MAX_WHITENED_COMPONENTS = 1024
# Limits the gain if the states are nearly equal.
MIN_EFFECTIVE_RANK = 1.0
EPSILON = 1e-20


class Whitening(NamedTuple):
    """A symmetric matrix that equalizes the variance of the states' principal components.

    It is `floor * I + components.T @ diag(gains) @ components`, which bounds its size.
    """

    components: Tensor  # [components, hidden_size]
    gains: Tensor  # [components]
    floor: float

    @classmethod
    def from_states(cls, states: Tensor) -> Self:
        """Fit centred `states` [tokens, hidden_size]. Whitened, their mean square is 1."""
        token_count, hidden_size = states.shape
        _, singular_values, components = torch.linalg.svd(states, full_matrices=False)
        variances = singular_values[:MAX_WHITENED_COMPONENTS].square() / token_count
        damping = STATE_DAMPING / hidden_size
        ratios = variances / (variances + damping)
        scale = math.sqrt(hidden_size / max(ratios.sum().item(), MIN_EFFECTIVE_RANK))
        floor = scale / math.sqrt(damping)
        gains = scale * (variances + damping).rsqrt() - floor
        return cls(components[:MAX_WHITENED_COMPONENTS].clone(), gains, floor)

    def apply(self, rows: Tensor) -> Tensor:
        """Multiply `rows` [..., hidden_size] by the matrix."""
        return self.floor * rows + (rows @ self.components.T * self.gains) @ self.components


class GreedySelector:
    """Scores directions by how well a linear function of the state predicts their gradient.

    The score is the norm of that covariance over the damped deviation of the gradient along the
    direction. Each accepted direction is projected out of the others.
    """

    def __init__(self, directions: Tensor, whitened_states: Tensor, gradients: Tensor) -> None:
        """`directions` [features, hidden_size] have norm 1; the rest are [tokens, hidden_size]."""
        hidden_size = directions.shape[1]
        inputs = torch.nn.functional.pad(whitened_states / math.sqrt(hidden_size), (0, 1), value=1)
        gradients = gradients / gradients.norm().clamp(min=EPSILON)
        self._directions, self._cross_moments = directions, gradients.T @ inputs
        self._covariance = gradients.T @ gradients
        self._covariance.diagonal().add_(GRADIENT_DAMPING / hidden_size)
        moments = self._cross_moments @ self._cross_moments.T
        self._variances = ((directions @ self._covariance) * directions).sum(dim=1)
        self._min_variances = MIN_VARIANCE_FRACTION * self._variances + EPSILON
        self._signals = ((directions @ moments) * directions).sum(dim=1)

    def rank_features(self) -> list[int]:
        """Return the features with a positive score, best first."""
        scores = self._signals / self._variances.maximum(self._min_variances)
        order = scores.argsort(descending=True, stable=True)
        return order[: int((scores > 0).sum())].tolist()

    def accept(self, feature: int) -> None:
        direction = self._directions[feature]
        deviation = self._variances[feature].maximum(self._min_variances[feature]).sqrt()
        overlap = self._covariance @ direction / deviation  # [hidden_size]
        signal = direction @ self._cross_moments / deviation  # [hidden_size + 1]
        overlaps = self._directions @ overlap
        agreements = self._directions @ (self._cross_moments @ signal)
        self._signals += overlaps * (overlaps * signal.square().sum() - 2 * agreements)
        self._variances -= overlaps.square()
        self._covariance -= overlap.outer(overlap)
        self._cross_moments -= overlap.outer(signal)
