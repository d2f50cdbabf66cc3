import numpy as np
import pandas as pd
import pytest

from corrsteer.evaluation.drift import RateEstimate
from corrsteer.features.selection import build_feature_filter, select_features
from corrsteer.methods.candidates import Candidate
from corrsteer.methods.model_selection import (
    Trial,
    is_within_guard_tolerance,
    prune_features,
    select_best_trial,
)
from corrsteer.models.sites import Site

HIGH_AGREEMENT = RateEstimate(0.95, 0.93)


def create_candidate(features, variant="T"):
    terms = pd.DataFrame(
        {"site": str(Site(n)), "coefficient": 1.0, "direction": np.ones(2)} for n in range(features)
    )
    return Candidate(variant, terms)


def create_trial(correct_count, features=100, agreement=HIGH_AGREEMENT, start=0):
    """Return a trial that is correct on a contiguous range of 200 validation examples."""
    scores = np.zeros(200)
    scores[start : start + correct_count] = 1
    return Trial(create_candidate(features), scores, agreement)


def test_s_and_a_select_the_best_positive_features():
    rows = [(0, 1, 0.2), (0, 2, -0.9), (1, 3, 0.4), (1, 4, 0.5), (2, 5, -0.1), (2, 6, 0.0)]
    features = pd.DataFrame(rows, columns=["layer", "feature", "merit"]).assign(coefficient=1.0)
    features["site"] = [str(Site(layer)) for layer in features["layer"]]

    def select_pairs(*excluded):
        table = select_features(features, build_feature_filter(excluded))
        return list(zip(table["variant"], table["feature"], strict=True))

    assert select_pairs() == [("S", 4), ("A", 1), ("A", 4)]
    assert select_pairs("1/4") == [("S", 3), ("A", 1), ("A", 3)]


def test_p_retains_features_that_individually_outscore_the_unsteered_model():
    def score_arms(arms):
        assert [list(arm) for arm in arms] == [[], [Site(0)], [Site(1)], [Site(2)]]
        return np.array([[1, 0, 0], [0, 1, 0], [1, 1, 0], [0, 0, 0]], float)

    assert list(prune_features(create_candidate(3, "A"), score_arms).compute_vectors()) == [Site(1)]


def test_trial_below_the_first_token_agreement_bound_is_rejected():
    trials = [
        create_trial(180, agreement=RateEstimate(0.82, 0.79)),
        create_trial(150),
        create_trial(100),
    ]
    assert select_best_trial(trials, lambda _: HIGH_AGREEMENT, 0.8) == (trials[1], True)
    assert select_best_trial(trials, lambda _: HIGH_AGREEMENT, 0) == (trials[0], True)


def test_trial_below_the_completion_agreement_bound_is_rejected():
    trials = [create_trial(180, features=90), create_trial(150)]

    def measure_completion_agreement(arm):
        return RateEstimate(0.81, 0.79) if len(arm) == 90 else HIGH_AGREEMENT

    assert select_best_trial(trials, measure_completion_agreement, 0.8) == (trials[1], True)


def test_trial_that_fails_an_anchored_guard_is_rejected():
    trials = [create_trial(180, features=90), create_trial(150)]
    result = select_best_trial(trials, lambda _: HIGH_AGREEMENT, 0, lambda arm: len(arm) != 90)
    assert result == (trials[1], True)


@pytest.mark.parametrize(("rows", "max_lost"), [(40, 1), (500, 5)])
def test_guard_tolerance_is_max_drop_or_one_example(rows, max_lost):
    after = [np.arange(rows) >= lost for lost in (max_lost, max_lost + 1)]
    actual = [is_within_guard_tolerance(np.ones(rows), scores, 0.01) for scores in after]
    assert actual == [True, False]


@pytest.mark.parametrize(("correct_count", "winner"), [(148, 1), (120, 0)])
def test_smaller_candidate_wins_only_a_statistical_tie(correct_count, winner):
    trials = [create_trial(150), create_trial(correct_count, features=3, start=20)]
    assert select_best_trial(trials, lambda _: HIGH_AGREEMENT, 0.8)[0] is trials[winner]


def test_fallback_is_the_trial_with_the_highest_agreement():
    trials = [
        create_trial(180, agreement=RateEstimate(0.5, 0.4)),
        create_trial(90, agreement=RateEstimate(0.7, 0.6)),
    ]
    assert select_best_trial(trials, lambda _: HIGH_AGREEMENT, 0.8) == (trials[1], False)
