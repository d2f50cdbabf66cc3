"""Reconstruction and sparsity metrics of an SAE at generation positions."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from corrsteer.errors import InputError
from corrsteer.models.sites import Site
from corrsteer.saes.loading import SiteSae

POSITION_BATCH_SIZE = 1024


class SaeMetrics(NamedTuple):
    variance_explained: float
    dead_share: float
    active_count: float


def compute_sae_metrics(sae: SiteSae, hidden_states: Tensor, held_out: Tensor) -> SaeMetrics:
    """Compute explained variance on `held_out` positions, and sparsity on all positions."""
    errors, active_counts = [], []
    fired = torch.zeros(sae.feature_count, dtype=torch.bool)
    for batch in hidden_states.split(POSITION_BATCH_SIZE):
        feature_acts = sae.encode(batch)
        error = sae.sae.decode(feature_acts) - sae.prepare_input(batch)
        errors.append(error.square().sum(dim=1).cpu())
        active_counts.append((feature_acts != 0).sum(dim=1).cpu())
        fired |= (feature_acts != 0).any(dim=0).cpu()
    variance = sae.prepare_input(hidden_states[held_out]).var(dim=0, correction=0).sum().item()
    return SaeMetrics(
        1 - torch.cat(errors)[held_out].mean().item() / max(variance, 1e-12),
        1 - fired.double().mean().item(),
        torch.cat(active_counts).double().mean().item(),
    )


def check_sae_metrics(
    metrics: Mapping[Site, SaeMetrics], min_variance_explained: float, is_trained_locally: bool
) -> None:
    failures = [
        f"layer {site.layer}: {values.variance_explained:.2f}"
        for site, values in metrics.items()
        if not values.variance_explained >= min_variance_explained  # NaN fails too.
    ]
    if failures:
        remedy = "Raise saes.training.steps" if is_trained_locally else "Use this model's own SAEs"
        raise InputError(
            f"{len(failures)} of {len(metrics)} SAEs do not fit this model: their explained "
            f"variance is below saes.min_variance_explained={min_variance_explained:g} "
            f"({', '.join(failures[:8])}). {remedy}, or list only the other layers in saes.layers."
        )
