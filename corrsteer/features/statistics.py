"""Mergeable statistics of one site's features against the outcome. Stores no activations."""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
IntegerArray = NDArray[np.int64]

TOP_EXAMPLES = 3
# A histogram's bins are half an octave wide. They need no range, so any two histograms merge.
BINS = 96
HISTOGRAM_FIELDS = ("cells", "cell_weights")


@dataclass(frozen=True)
class FeatureStatistics:
    """Sums over examples of z (a feature's pooled activation) and y (the outcome, 0 to 1).

    Arrays have one entry for each feature that fired; any other feature's z was always 0.
    Sums are centered, and a mean is an origin (the first value) plus a shift, so a large offset
    loses no precision and a constant has zero variance. Field names are the keys in shard files.
    """

    count: int
    y_origin: float
    y_shift: float
    y_spread: float  # Σ (y - ȳ)²
    features: IntegerArray  # ascending
    origin: FloatArray
    shift: FloatArray
    spread: FloatArray  # Σ (z - z̄)²
    cross: FloatArray  # Σ (z - z̄)(y - ȳ)
    # Σ z, Σ z² and Σ [z ≠ 0]: [features, 2], weighted by y and by 1 - y, so empty sums are exact.
    totals: FloatArray
    squares: FloatArray
    firings: FloatArray
    # [features, TOP_EXAMPLES], in descending order. A value of 0 marks an unused entry.
    top_values: FloatArray
    top_ids: IntegerArray
    # The sparse histogram of positive z. A cell is feature · BINS + bin.
    cells: IntegerArray
    cell_weights: FloatArray  # [cells, 2]

    def merge(self, other: Self) -> Self:
        """Combine two disjoint sets of examples by the update of Chan, Golub and LeVeque."""
        features, _ = _union_with_inverse(self.features, other.features)
        a, b = self._reindex(features), other._reindex(features)
        count = a.count + b.count
        fraction, weight = b.count / count, a.count * b.count / count
        z_delta = (b.origin - a.origin) + (b.shift - a.shift)
        y_delta = (b.y_origin - a.y_origin) + (b.y_shift - a.y_shift)
        top_values, top_ids = _select_top_examples(
            np.hstack([a.top_values, b.top_values]), np.hstack([a.top_ids, b.top_ids])
        )
        cells, cell_indices = _union_with_inverse(a.cells, b.cells)
        cell_weights = np.vstack([a.cell_weights, b.cell_weights])
        return replace(
            a,
            count=count,
            y_shift=a.y_shift + fraction * y_delta,
            y_spread=a.y_spread + b.y_spread + weight * y_delta**2,
            shift=a.shift + fraction * z_delta,
            spread=a.spread + b.spread + weight * z_delta**2,
            cross=a.cross + b.cross + weight * z_delta * y_delta,
            totals=a.totals + b.totals,
            squares=a.squares + b.squares,
            firings=a.firings + b.firings,
            top_values=top_values,
            top_ids=top_ids,
            cells=cells,
            cell_weights=sum_by_index(cell_indices, cell_weights, len(cells)),
        )

    @property
    def correlation(self) -> FloatArray:
        """Pearson's r, or 0 where z or y never varies."""
        return np.clip(_divide_or_zero(self.cross, np.sqrt(self.spread * self.y_spread)), -1, 1)

    @property
    def outcome_weights(self) -> FloatArray:
        """The counts of successes and failures. A fractional outcome counts partly as each."""
        mean = self.y_origin + self.y_shift
        return np.array([self.count * mean, self.count * (1 - mean)])

    @property
    def means(self) -> FloatArray:
        """[features, 2]: over successes and over failures, zeros included."""
        return _divide_or_zero(self.totals, self.outcome_weights)

    @property
    def mean_squares(self) -> FloatArray:
        """[features, 2]: over successes and over failures."""
        return _divide_or_zero(self.squares, self.outcome_weights)

    @property
    def firing_rates(self) -> FloatArray:
        """[features, 3]: over all examples, over successes and over failures."""
        overall = self.firings.sum(axis=1) / self.count
        by_outcome = _divide_or_zero(self.firings, self.outcome_weights)
        return np.column_stack([overall, by_outcome]).clip(0, 1)

    def to_arrays(self) -> dict[str, NDArray[np.generic]]:
        return {f.name: np.array(getattr(self, f.name), order="C") for f in fields(self)}

    @classmethod
    def from_arrays(cls, arrays: dict[str, NDArray[np.generic]]) -> Self:
        return cls(**{name: a if a.ndim else a.item() for name, a in arrays.items()})  # type: ignore[arg-type]

    def _reindex(self, features: IntegerArray) -> Self:
        indices = np.searchsorted(features, self.features)
        arrays = {}
        for name, values in vars(self).items():
            if isinstance(values, np.ndarray) and name not in HISTOGRAM_FIELDS:
                arrays[name] = np.zeros((len(features), *values.shape[1:]), values.dtype)
                arrays[name][indices] = values
        return replace(self, **arrays | {"features": features})  # type: ignore[arg-type]


def compute_bin_indices(values: FloatArray) -> IntegerArray:
    bins: IntegerArray = np.floor(2 * np.log2(values)).astype(np.int64) + BINS // 2
    return bins.clip(0, BINS - 1)


def sum_by_index(indices: IntegerArray, weights: FloatArray, length: int) -> FloatArray:
    """Sum the rows of `weights` [rows, 2] that have the same index: [length, 2]."""
    return np.column_stack([np.bincount(indices, w, length) for w in weights.T]).astype(float)


def _union_with_inverse(a: IntegerArray, b: IntegerArray) -> tuple[IntegerArray, IntegerArray]:
    """Return the union of two sorted arrays, and the index in it of each input value."""
    # `return_index` makes NumPy use merge sort, which is linear on two sorted runs.
    union, _, indices = np.unique(np.concatenate([a, b]), return_index=True, return_inverse=True)
    return union, indices


def _select_top_examples(values: FloatArray, ids: IntegerArray) -> tuple[FloatArray, IntegerArray]:
    """Keep each row's largest values. Ties go to the lower id, whatever the merge order."""
    order = np.lexsort((ids, -values))[:, :TOP_EXAMPLES]
    return np.take_along_axis(values, order, 1), np.take_along_axis(ids, order, 1)


def _divide_or_zero(numerator: FloatArray, denominator: FloatArray) -> FloatArray:
    zeros = np.zeros_like(numerator)
    return np.divide(numerator, denominator, out=zeros, where=denominator > 0)
