"""Significance tests and confidence intervals for scores on grouped examples."""

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import signal, stats

CONFIDENCE = 0.95
# Fractional differences are quantized to this many magnitudes. Rounding is symmetric in sign,
# so the sign-flip test stays exact.
QUANTIZATION_LEVELS = 100
# The stored keys of a `Comparison`, in the order of its fields.
COMPARISON_KEYS = ("n", "unsteered", "steered", "fixed", "broken", "p", "gain_lower", "z")


@dataclass(frozen=True)
class Comparison:
    n: int
    unsteered: float
    steered: float
    fixed: float  # the sum of score increases, which is a count for binary scores
    broken: float
    p: float  # one-sided
    gain_lower: float
    z: float  # the gain in standard errors of the sign-flip test

    def to_dict(self) -> dict[str, float]:
        return dict(zip(COMPARISON_KEYS, astuple(self), strict=True))

    @classmethod
    def from_dict(cls, content: Mapping[str, float]) -> Self:
        return cls(int(content["n"]), *(content[key] for key in COMPARISON_KEYS[1:]))

    @property
    def gain(self) -> float:
        return (self.fixed - self.broken) / self.n

    @property
    def changed(self) -> float:
        return self.fixed + self.broken

    @property
    def ser(self) -> float:
        return self.broken / self.changed if self.changed else 0.0


class MeanScore(NamedTuple):
    value: float
    effective_size: float  # the equivalent number of independent examples

    @classmethod
    def from_scores(cls, scores: ArrayLike, groups: ArrayLike) -> Self:
        """Use Kish's effective sample size, which assumes full correlation within a group."""
        sizes = np.bincount(pd.factorize(np.asarray(groups))[0])
        return cls(float(np.asarray(scores).mean()), float(sizes.sum() ** 2 / (sizes**2).sum()))


def compare_scores(
    before: ArrayLike, after: ArrayLike, groups: ArrayLike | None = None
) -> Comparison:
    """Compare paired scores. A group's examples are correlated, so it is one observation."""
    old, new = np.asarray(before, float), np.asarray(after, float)
    change, n = new - old, len(old)
    codes = np.arange(n) if groups is None else pd.factorize(np.asarray(groups))[0]
    totals = np.bincount(codes, change).astype(float)
    margin = _compute_gain_margin(change, codes, CONFIDENCE)
    return Comparison(
        n,
        float(old.mean()),
        float(new.mean()),
        _to_int_if_integral(change[change > 0].sum()),
        _to_int_if_integral(-change[change < 0].sum()),
        compute_sign_flip_p(totals),
        max(-1.0, float(change.mean() - margin)),
        float(totals.sum() / (np.linalg.norm(totals) or 1)),
    )


def compute_gain_interval(change: ArrayLike, groups: ArrayLike) -> tuple[float, float]:
    """Return the two-sided confidence interval for the mean of paired differences."""
    values, codes = np.asarray(change, float), pd.factorize(np.asarray(groups))[0]
    mean, margin = float(values.mean()), _compute_gain_margin(values, codes, (1 + CONFIDENCE) / 2)
    return max(-1.0, mean - margin), min(1.0, mean + margin)


def compute_score_interval(scores: ArrayLike, groups: ArrayLike) -> tuple[float, float]:
    """Return Wilson's two-sided interval for the mean, at the effective sample size."""
    values, codes = np.asarray(scores, float), pd.factorize(np.asarray(groups))[0]
    mean, n = values.mean(), len(values)
    variance = np.square(np.bincount(codes, values - mean)).sum() / n**2
    effective_size = min(n, mean * (1 - mean) / variance) if variance > 1e-18 else codes.max() + 1
    weight = stats.norm.ppf((1 + CONFIDENCE) / 2) ** 2 / effective_size
    centre, margin = mean + weight / 2, math.sqrt(weight * mean * (1 - mean) + weight**2 / 4)
    low, high = (centre - margin) / (1 + weight), (centre + margin) / (1 + weight)
    return max(0.0, float(low)), min(1.0, float(high))


def compute_sign_flip_p(differences: NDArray[np.float64]) -> float:
    """Return the one-sided p-value of the sum of `differences` under random signs.

    With differences of one magnitude this is the exact McNemar test.
    """
    max_magnitude = np.abs(differences).max()
    if max_magnitude < 1e-12:
        return 1.0
    is_integral = np.array_equal(differences, differences.round())
    if max_magnitude > QUANTIZATION_LEVELS or not is_integral:
        differences = differences * QUANTIZATION_LEVELS / max_magnitude
    steps = differences.round().astype(int)
    sizes, counts = np.unique(np.abs(steps[steps != 0]), return_counts=True)
    if len(sizes) == 1:
        return float(stats.binom.sf((steps > 0).sum() - 1, counts[0], 0.5))
    # The sum of the positive steps is distributed as a convolution of one binomial per magnitude.
    probabilities = np.ones(1)
    for size, count in zip(sizes, counts, strict=True):
        binomial = np.zeros(size * count + 1)
        binomial[::size] = stats.binom.pmf(np.arange(count + 1), count, 0.5)
        probabilities = signal.convolve(probabilities, binomial)
    return float(np.clip(probabilities[steps[steps > 0].sum() :].sum(), 1e-12, 1))


def estimate_required_sample_size(comparison: Comparison, level: float) -> int:
    """Estimate the sample size that detects this gain at `level` with 80% power."""
    required = comparison.n * ((stats.norm.isf(level) + stats.norm.ppf(0.8)) / comparison.z) ** 2
    required = max(required, 1.5 * comparison.n)
    step = 10 ** max(0, int(math.log10(required)) - 1)
    return int(math.ceil(required / step) * step)


def compute_mean_recall(answers: pd.DataFrame) -> tuple[float, float]:
    """Return the macro-averaged recall and its lower bound.

    Each label gets a Jeffreys bound over its groups, and the margins add in quadrature.
    """
    labels = answers.groupby("answer").agg(recall=("score", "mean"), n=("group", "nunique"))
    recall, n = labels["recall"].to_numpy(), labels["n"].to_numpy()
    lower = stats.beta.ppf(1 - CONFIDENCE, recall * n + 0.5, (1 - recall) * n + 0.5)
    margin = np.linalg.norm(np.maximum(recall - lower, 0)) / len(labels)
    return float(recall.mean()), float(recall.mean() - margin)


def compute_decline_p(before: MeanScore, after: MeanScore, ratio: float) -> float:
    """Return the one-sided p-value against the hypothesis `after >= ratio * before`.

    This is Koopman's score test for a ratio of two proportions. It treats the samples as
    independent, which is conservative for positively correlated pairs and for fractional scores.
    """
    shortfall = ratio * before.value - after.value
    if shortfall <= 0:
        return 1.0
    n_before, n_after = before.effective_size, after.effective_size
    sum_before, sum_after = before.value * n_before, after.value * n_after
    # The maximum-likelihood proportions under the hypothesis are a root of this quadratic.
    a = (n_before + n_after) * ratio
    b = ratio * (n_after + sum_before) + n_before + sum_after
    c = sum_before + sum_after
    null_before = (b - math.sqrt(max(0, b * b - 4 * a * c))) / (2 * a)
    null_after = ratio * null_before
    variance = (
        null_after * (1 - null_after) / n_after
        + ratio**2 * null_before * (1 - null_before) / n_before
    )
    return float(stats.norm.sf(shortfall / math.sqrt(variance)))


def _compute_gain_margin(
    change: NDArray[np.float64], codes: NDArray[np.intp], level: float
) -> float:
    residuals = np.bincount(codes, change - change.mean())
    # A pseudo-count of one change keeps the margin above zero when no score changed.
    error = math.sqrt(np.square(residuals).sum() + 1) / len(change)
    return float(stats.t.ppf(level, max(1, len(residuals) - 1)) * error)


def _to_int_if_integral(total: float) -> float:
    return int(total) if float(total).is_integer() else float(total)
