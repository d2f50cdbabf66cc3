"""T's feature search: preconditioned coefficient updates, feature addition and pruning.

Features overlap, and a few shared directions (such as label priors) dominate every gradient. Each
operation here corrects for that with the covariance of the per-example gradients. Throughout,
`feature_gradients` is [rows, features]: each row's directional derivative along each feature.
"""

import math
from collections import deque
from collections.abc import Mapping
from itertools import compress
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from corrsteer.errors import CorrSteerError
from corrsteer.features.selection import FeatureFilter, take_allowed_features
from corrsteer.methods.candidates import Candidate, add_directions, stack_directions
from corrsteer.models.sites import Site
from corrsteer.saes.loading import SiteSae

# The fraction of the covariance's diagonal added to it, so that near-duplicates stay invertible.
DAMPING = 0.2
EPSILON = 1e-20
MOMENTUM = 0.85
GRADIENT_HISTORY_STEPS = 12
# The maximum root mean square of an update, in learning rates. Most stay below half of this.
MAX_STEP_NORM = 3.0
# The number of features per site, by steepest gradient, that `score_candidate_features` scores.
SHORTLIST_SIZE = 48


def compute_covariance(feature_gradients: Tensor) -> Tensor:
    second_moments = feature_gradients.double().T @ feature_gradients.double()
    return second_moments + torch.diag(DAMPING * second_moments.diagonal() + EPSILON)


def compute_preconditioner(feature_gradients: Tensor) -> Tensor:
    """Return the full-matrix form of Adam's scaling by the gradient's inverse root mean square."""
    covariance = compute_covariance(feature_gradients)
    deviations = covariance.diagonal().sqrt()
    scale = deviations.outer(deviations)
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance / scale)
    whitening: Tensor = (eigenvectors * eigenvalues.rsqrt()) @ eigenvectors.T / scale.sqrt()
    return whitening.float()


def prune_optimal_brain_surgeon(covariance: Tensor, coefficients: Tensor, max_count: int) -> Tensor:
    """Zero the least salient coefficients and adjust the others (Hassibi and Stork, 1993)."""
    inverse, adjusted = torch.linalg.inv(covariance), coefficients.double().clone()
    is_retained = torch.ones_like(adjusted, dtype=torch.bool)
    for _ in range(len(adjusted) - max_count):
        saliency = adjusted * adjusted.abs() / inverse.diagonal()
        index = torch.where(is_retained, saliency, torch.inf).argmin()
        column = inverse[:, index].clone()
        adjusted -= column * adjusted[index] / column[index]
        inverse -= column.outer(column) / column[index]
        is_retained[index] = False
    return torch.where(is_retained, adjusted.clamp(min=0), 0).float()


def compute_residual_projection(feature_gradients: Tensor) -> Tensor:
    """Return the matrix [rows, rows] that maps a column to its residual on `feature_gradients`."""
    design = feature_gradients.double()
    hat_matrix: Tensor = design @ torch.linalg.solve(compute_covariance(design), design.T)
    return torch.eye(len(hat_matrix), device=hat_matrix.device) - hat_matrix.float()


def score_candidate_features(feature_gradients: Tensor, projection: Tensor) -> Tensor:
    """Return the signal-to-noise ratio of each feature's negative gradient after `projection`."""
    residuals = projection @ feature_gradients
    damping = DAMPING * feature_gradients.square().sum(dim=0)
    variance = (feature_gradients * residuals).sum(dim=0).clamp(min=0) + damping
    return -residuals.sum(dim=0) / (variance + EPSILON).sqrt()


class SelectedFeature(NamedTuple):
    site_index: int
    feature: int
    chosen_by: str


class FeatureSearch:
    """The selected features and their coefficients, in units of each site's mean residual norm."""

    def __init__(
        self, saes: Mapping[Site, SiteSae], norms: Tensor, feature_filter: FeatureFilter
    ) -> None:
        self._saes, self._sites, self._norms, self._filter = saes, list(saes), norms, feature_filter
        hidden_size, device = next(iter(saes.values())).sae.cfg.d_in, norms.device
        self._selected: list[SelectedFeature] = []
        # [features, hidden_size]: unit directions times their site's norm.
        self._directions = torch.zeros(0, hidden_size, device=device)
        self.coefficients = torch.zeros(0, device=device)
        self._momentum = torch.zeros(len(saes), hidden_size, device=device)
        self._history: deque[Tensor] = deque(maxlen=GRADIENT_HISTORY_STEPS)
        self._preconditioner: Tensor | None = None

    def compute_vectors(self) -> Tensor:
        """Return the steering vectors: [sites, hidden_size]."""
        return self._build_site_matrix() @ (self.coefficients[:, None] * self._directions)

    def update_coefficients(
        self, gradients: Tensor, learning_rate: float, refresh_preconditioner: bool
    ) -> None:
        """Take one projected momentum step on `gradients` [rows, sites, hidden_size]."""
        if not gradients.isfinite().all():
            raise CorrSteerError("T's gradients are not finite. Set model.dtype to float32.")
        self._history.append(gradients.bfloat16())
        self._momentum.lerp_(gradients.sum(dim=0), 1 - MOMENTUM)
        if not self._selected:
            return
        if self._preconditioner is None or refresh_preconditioner:
            self._preconditioner = compute_preconditioner(self._compute_feature_gradients())
        gradient = ((self._build_site_matrix().T @ self._momentum) * self._directions).sum(dim=1)
        # Mask gradients at the zero bound; the preconditioner would propagate them to the others.
        gradient = torch.where((self.coefficients == 0) & (gradient > 0), 0, gradient)
        updated = (self.coefficients - learning_rate * self._preconditioner @ gradient).clamp(min=0)
        # Clip the update: near zero loss the preconditioner is huge, and one batch could diverge.
        norm = float((updated - self.coefficients).square().mean().sqrt())
        if norm > (max_norm := MAX_STEP_NORM * learning_rate):
            updated = self.coefficients.lerp(updated, max_norm / norm)
        self.coefficients = updated

    def add_features(self, site_index: int, features: list[int], chosen_by: str) -> None:
        if not features:
            return
        self._selected += [SelectedFeature(site_index, feature, chosen_by) for feature in features]
        directions = (
            self._saes[self._sites[site_index]].compute_directions(features).to(self._norms.device)
        )
        scaled_directions = self._norms[site_index] * normalize(directions, dim=1)
        self._directions = torch.cat([self._directions, scaled_directions])
        self.coefficients = torch.cat([self.coefficients, directions.new_zeros(len(features))])
        self._preconditioner = None

    def prune_features(self, limit: int) -> None:
        self._drop_zero_coefficients()
        if len(self._selected) > limit:
            covariance = compute_covariance(self._compute_feature_gradients())
            self.coefficients = prune_optimal_brain_surgeon(covariance, self.coefficients, limit)
            self._drop_zero_coefficients()

    def add_best_features(self, count: int) -> None:
        """Add the `count` best-scoring features, at most twice an even split at any one site."""
        projection = compute_residual_projection(self._compute_feature_gradients())
        max_per_site, row_weights = 2 * math.ceil(count / len(self._sites)), projection.sum(dim=0)
        candidates = []  # (score, site index, feature)
        for index, site in enumerate(self._sites):
            gradients, decoder = self._get_site_gradients(index), self._saes[site].sae.W_dec
            descent = -(decoder @ (row_weights @ gradients)) / decoder.norm(dim=1).clamp(min=1e-12)
            descent[[item.feature for item in self._selected if item.site_index == index]] = 0
            order = descent.argsort(descending=True, stable=True)
            ranked = order[: int((descent > 0).sum())].tolist()
            if features := take_allowed_features(site, ranked, SHORTLIST_SIZE, self._filter):
                scores = score_candidate_features(gradients @ decoder[features].T, projection)
                best = sorted(zip(scores.tolist(), features, strict=True), reverse=True)
                candidates += [(score, index, feature) for score, feature in best[:max_per_site]]
        accepted = sorted(candidates, reverse=True)[:count]
        for index in range(len(self._sites)):
            features = [feature for _, site_index, feature in accepted if site_index == index]
            self.add_features(index, features, "gradient")

    def build_candidate(self, coefficients: Tensor, anchor_weight: float) -> Candidate | None:
        """Return the selected features with `coefficients`, or None if all of those are zero."""
        rows = []
        for item, coefficient in zip(self._selected, coefficients.tolist(), strict=True):
            site = self._sites[item.site_index]
            if (norm := coefficient * self._norms[item.site_index].item()) > 0:
                rows.append((str(site), site.layer, item.feature, norm, item.chosen_by))
        if not rows:
            return None
        terms = pd.DataFrame(rows, columns=["site", "layer", "feature", "coefficient", "chosen_by"])
        terms = add_directions(terms, self._saes)
        # Convert from the norm of the added vector to the SAE's activation units.
        terms["coefficient"] /= np.linalg.norm(stack_directions(terms), axis=1)
        return Candidate("T", terms, anchor_weight)

    def _build_site_matrix(self) -> Tensor:
        """Return one-hot [sites, features]. Unlike scatter-add, its product is deterministic."""
        indices = torch.tensor([item.site_index for item in self._selected], dtype=torch.long)
        return (torch.arange(len(self._sites))[:, None] == indices).to(self._directions)

    def _get_site_gradients(self, site_index: int) -> Tensor:
        """Return recent gradients [rows, hidden_size], scaled to one step's sum of squares."""
        rows = torch.cat([gradients[:, site_index] for gradients in self._history])
        return rows.float() / math.sqrt(len(self._history))

    def _compute_feature_gradients(self) -> Tensor:
        gradients = self._directions.new_zeros(sum(map(len, self._history)), len(self._selected))
        for index, mask in enumerate(self._build_site_matrix().bool()):
            gradients[:, mask] = self._get_site_gradients(index) @ self._directions[mask].T
        return gradients

    def _drop_zero_coefficients(self) -> None:
        is_positive, self._preconditioner = self.coefficients > 0, None
        self._selected = list(compress(self._selected, is_positive.tolist()))
        self._directions = self._directions[is_positive]
        self.coefficients = self.coefficients[is_positive]
