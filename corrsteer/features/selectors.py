"""Selectors: functions from a site's statistics to a score and a coefficient per feature."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from corrsteer.features.statistics import BINS, FeatureStatistics, FloatArray, sum_by_index

# The lower bound of a mean square, for a feature that never fired on one of the outcomes.
EPSILON = 1e-12


class FeatureScores(NamedTuple):
    selection_score: FloatArray  # the `merit` column; only positive scores are selected
    coefficient: FloatArray


class Selector(NamedTuple):
    name: str  # the value of the `selector` setting and of the `chosen_by` column
    rank_features: Callable[[FeatureStatistics], FeatureScores]


def score_by_correlation(statistics: FeatureStatistics) -> FeatureScores:
    """CorrSteer: Pearson's r with the outcome."""
    return FeatureScores(statistics.correlation, statistics.means[:, 0])


def score_by_spare(statistics: FeatureStatistics) -> FeatureScores:
    """SPARE: mutual information with the outcome, multiplied by the sign of r."""
    fired, outcomes = statistics.cell_weights, statistics.outcome_weights
    indices = np.searchsorted(statistics.features, statistics.cells // BINS)
    sum_by_feature = partial(sum_by_index, indices, length=len(statistics.features))
    inactive = np.maximum(outcomes - sum_by_feature(fired), 0)

    def compute_information(weights: FloatArray) -> FloatArray:
        expected = weights.sum(axis=1, keepdims=True) * outcomes / statistics.count
        is_defined = weights * expected > 0
        ratio = np.divide(weights, expected, out=np.ones_like(weights), where=is_defined)
        terms: FloatArray = weights * np.log(ratio) / statistics.count
        return terms

    total = (compute_information(inactive) + sum_by_feature(compute_information(fired))).sum(axis=1)
    scores = np.maximum(total, 0) * np.sign(statistics.correlation)
    return FeatureScores(scores, statistics.means[:, 0])


def score_by_dsg(statistics: FeatureStatistics) -> FeatureScores:
    """DSG: the log ratio of the mean square on successes to that on failures."""
    success, failure = np.maximum(statistics.mean_squares, EPSILON).T
    scores = np.log(success / failure) * (statistics.y_spread > 0)
    return FeatureScores(scores, statistics.means[:, 0])


def score_by_caa(statistics: FeatureStatistics) -> FeatureScores:
    """CAA: the mean on successes minus that on failures, as both score and coefficient."""
    difference = (statistics.means[:, 0] - statistics.means[:, 1]) * (statistics.y_spread > 0)
    return FeatureScores(difference, difference)


SELECTORS = {
    "correlation": Selector("correlation", score_by_correlation),
    "spare": Selector("spare", score_by_spare),
    "dsg": Selector("dsg", score_by_dsg),
    "caa": Selector("caa", score_by_caa),
}
