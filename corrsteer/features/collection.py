"""Reduce batches of residuals to each site's `FeatureStatistics`. Needs only torch and NumPy."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from corrsteer.engine.decoding import RecordedActivations
from corrsteer.engine.engine import GenerationBatch
from corrsteer.errors import CorrSteerError
from corrsteer.features.statistics import (
    BINS,
    TOP_EXAMPLES,
    FeatureStatistics,
    FloatArray,
    IntegerArray,
    compute_bin_indices,
    sum_by_index,
)
from corrsteer.models.sites import Site

if TYPE_CHECKING:
    from corrsteer.features.settings import Activations, Pooling

ENCODE_BATCH_SIZE = 1024
# Residuals are buffered up to these limits, so that SAEs are needed rarely and one at a time.
MAX_PENDING_BYTES = 2**29
MAX_PENDING_EXAMPLES = 256


def compute_statistics(
    activations: Tensor, outcomes: FloatArray, ids: IntegerArray
) -> FeatureStatistics:
    """Reduce pooled `activations` [examples, d_sae] on the device that holds them."""
    if activations.is_mps:  # MPS has no float64.
        activations = activations.cpu()
    order = np.argsort(ids, kind="stable")
    outcomes, ids, device = outcomes[order], ids[order], activations.device
    fired = activations.any(dim=0).nonzero()[:, 0]
    z = activations[:, fired][torch.from_numpy(order).to(device)].double()
    y_shifted = outcomes - outcomes[0]
    y_centered, weights = y_shifted - y_shifted.mean(), np.stack([outcomes, 1 - outcomes], axis=1)
    outcome_weights = torch.from_numpy(weights).to(device)
    z_shifted = z - z[0]
    z_centered = z_shifted - (shift := z_shifted.mean(dim=0))
    top_values, top_rows = _find_top_examples(z)
    features = fired.cpu().numpy()
    on_device = {
        "origin": z[0].clone(),
        "shift": shift,
        "spread": z_centered.square().sum(dim=0),
        "cross": torch.from_numpy(y_centered).to(device) @ z_centered,
        "totals": z.T @ outcome_weights,
        "squares": z.T.square() @ outcome_weights,
        "firings": (z.T != 0).double() @ outcome_weights,
        "top_values": top_values,
    }
    cells, cell_weights = _compute_histogram(z, features, weights)
    return FeatureStatistics(
        count=len(outcomes),
        y_origin=float(outcomes[0]),
        y_shift=float(y_shifted.mean()),
        y_spread=float(y_centered @ y_centered),
        features=features,
        top_ids=ids[top_rows.cpu().numpy()] * (top_values > 0).cpu().numpy(),
        cells=cells,
        cell_weights=cell_weights,
        **{name: values.cpu().numpy() for name, values in on_device.items()},
    )


def _find_top_examples(z: Tensor) -> tuple[Tensor, Tensor]:
    """Return values and row indices, each [features, TOP_EXAMPLES]. Ties go to the lower id."""
    remaining, values, rows = z.T.clamp(min=0).contiguous(), [], []
    for _ in range(TOP_EXAMPLES):
        value, row = remaining.max(dim=1, keepdim=True)
        remaining.scatter_(1, row, 0)
        values.append(value)
        rows.append(row)
    return torch.cat(values, dim=1), torch.cat(rows, dim=1)


def _compute_histogram(
    z: Tensor, features: IntegerArray, weights: FloatArray
) -> tuple[IntegerArray, FloatArray]:
    """Return cells and their weights, summed on the CPU: GPU scatter-add is nondeterministic."""
    indices = (z > 0).nonzero().T
    values, (rows, columns) = z[indices[0], indices[1]].cpu().numpy(), indices.cpu().numpy()
    keys = features[columns] * BINS + compute_bin_indices(values)
    cells, cell_indices = np.unique(keys, return_inverse=True)
    return cells, sum_by_index(cell_indices, weights[rows], len(cells))


class Encoder(Protocol):
    def encode(self, residuals: Tensor) -> Tensor:
        """Map residuals [positions, hidden_size] to activations [positions, features]."""


class PoolingConfig(NamedTuple):
    """How an example's activations are reduced over positions to one value per feature."""

    # Quoted because Python 3.12 evaluates annotations eagerly.
    pooling: "Pooling" = "max"
    positions: "Activations" = "generation"

    @property
    def parts(self) -> tuple[str, ...]:
        return ("generation", "context") if self.positions == "all" else (self.positions,)


class ActivationCollector:
    def __init__(self, encoders: Mapping[Site, Encoder], configs: Sequence[PoolingConfig]) -> None:
        self.encoders, self._configs = encoders, configs
        self._pending: defaultdict[str, list[RecordedActivations]] = defaultdict(list)
        self._parts = list(dict.fromkeys(part for config in configs for part in config.parts))
        self._outcomes: list[float] = []
        self._ids: list[int] = []
        self._statistics: dict[PoolingConfig, dict[Site, FeatureStatistics]] = defaultdict(dict)

    @property
    def reads_context(self) -> bool:
        return "context" in self._parts

    def add(self, batch: GenerationBatch, outcomes: Sequence[float], ids: Sequence[int]) -> None:
        for part in self._parts:
            recording = batch.residuals if part == "generation" else batch.prompt_residuals
            assert recording is not None
            row_indices = recording.row_indices + len(self._ids)
            self._pending[part].append(RecordedActivations(recording.hidden_states, row_indices))
        self._outcomes += outcomes
        self._ids += ids
        pending_bytes = sum(item.nbytes for items in self._pending.values() for item in items)
        if pending_bytes > MAX_PENDING_BYTES or len(self._ids) >= MAX_PENDING_EXAMPLES:
            self._encode_pending()

    def compute_statistics(self) -> dict[PoolingConfig, dict[Site, FeatureStatistics]]:
        """Return the statistics of all examples added so far."""
        if self._ids:
            self._encode_pending()
        return {config: dict(self._statistics[config]) for config in self._configs}

    def _encode_pending(self) -> None:
        outcomes, ids = np.array(self._outcomes, float), np.array(self._ids)
        for site, encoder in self.encoders.items():
            for config, pooled in self._encode_and_pool(site, encoder).items():
                if not pooled.sum().isfinite():
                    raise CorrSteerError(
                        f"Feature activations at {site} are not finite. Set model.dtype to float32."
                    )
                new, by_site = compute_statistics(pooled, outcomes, ids), self._statistics[config]
                by_site[site] = by_site[site].merge(new) if site in by_site else new
        self._pending, self._outcomes, self._ids = defaultdict(list), [], []

    def _encode_and_pool(self, site: Site, encoder: Encoder) -> dict[PoolingConfig, Tensor]:
        """Return the pending examples' pooled activations: [examples, features] per config."""
        example_count = len(self._ids)
        pooled: dict[PoolingConfig, Tensor] = {}
        counts = {config: torch.zeros(example_count, 1) for config in self._configs}
        for part, recordings in self._pending.items():
            batches = torch.cat([r.hidden_states[site] for r in recordings]).split(
                ENCODE_BATCH_SIZE
            )
            row_batches = torch.cat([r.row_indices for r in recordings]).split(ENCODE_BATCH_SIZE)
            for hidden_states, rows in zip(batches, row_batches, strict=True):
                feature_acts = encoder.encode(hidden_states)
                for config in (config for config in self._configs if part in config.parts):
                    if config not in pooled:
                        pooled[config] = feature_acts.new_zeros(example_count, feature_acts.size(1))
                    _pool_in_place(pooled[config], feature_acts, rows, config.pooling)
                    counts[config][:, 0] += rows.bincount(minlength=example_count)
        for config, values in pooled.items():
            if config.pooling == "mean":
                pooled[config] = values / counts[config].clamp(min=1).to(values)
        return pooled


def _pool_in_place(pooled: Tensor, feature_acts: Tensor, rows: Tensor, pooling: str) -> None:
    if pooling == "max":
        index = rows.to(feature_acts.device)[:, None].expand_as(feature_acts)
        pooled.scatter_reduce_(0, index, feature_acts, "amax")
    else:
        # A matrix product, because scatter-add on a GPU is nondeterministic.
        unique_rows = rows.unique()
        pooled[unique_rows] += (unique_rows[:, None] == rows).to(feature_acts) @ feature_acts
