import numpy as np
import pandas as pd
import pytest
from scipy import stats

from corrsteer.evaluation.statistics import (
    compare_scores,
    compute_mean_recall,
    compute_score_interval,
    compute_sign_flip_p,
    estimate_required_sample_size,
)


def build_paired_scores(n, fixed, broken):
    before = np.r_[np.zeros(fixed), np.ones(broken), np.arange(n - fixed - broken) % 2]
    return before, np.r_[np.ones(fixed), np.zeros(broken), before[fixed + broken :]]


@pytest.mark.parametrize(("fixed", "broken"), [(9, 2), (0, 5), (16, 17), (697, 182)])
def test_binary_scores_match_the_exact_mcnemar_test(fixed, broken):
    result = compare_scores(*build_paired_scores(2000, fixed, broken))
    expected = stats.binomtest(fixed, fixed + broken, alternative="greater").pvalue
    assert (result.fixed, result.broken, result.p) == (fixed, broken, pytest.approx(expected))


@pytest.mark.parametrize(
    "differences",
    [[3, -1, 2, 2, -4, 1, 1, 5, 0, 2], [0.5, -0.25, 1.0, 0.75, -0.1, 0.3, 0.02, 0.6, -0.9, 0.44]],
)
def test_sign_flip_p_matches_scipys_exhaustive_permutation_test(differences):
    differences = np.array(differences, float)
    expected = stats.permutation_test(
        (differences,),
        np.sum,
        permutation_type="samples",
        alternative="greater",
        n_resamples=np.inf,
    )
    assert compute_sign_flip_p(differences) == pytest.approx(expected.pvalue)


def test_a_group_is_one_observation():
    groups = np.repeat([0, 1, 2], 20)
    assert compare_scores(np.zeros(60), np.ones(60), groups).p == 1 / 8


def test_fractional_fixed_and_broken_sum_the_increases_and_decreases():
    result = compare_scores([0.2, 0.9, 0.5], [0.7, 0.65, 1.0])
    assert (result.fixed, result.broken, result.ser) == pytest.approx((1.0, 0.25, 0.2))


def test_identical_scores_give_p_of_one_and_a_negative_bound():
    result = compare_scores(np.ones(8), np.ones(8))
    assert (result.p, result.ser) == (1, 0)
    assert result.gain_lower < -0.05


def test_the_lower_bound_is_close_to_the_paired_t_bound():
    before, after = build_paired_scores(1000, 80, 50)
    expected = stats.ttest_rel(after, before, alternative="greater").confidence_interval().low
    assert expected - 0.001 < compare_scores(before, after).gain_lower <= expected + 1e-5


def test_the_estimated_sample_size_has_80_percent_power():
    n = estimate_required_sample_size(compare_scores(*build_paired_scores(200, 14, 8)), 0.025)
    draws = np.random.default_rng(0).multinomial(n, [0.07, 0.04, 0.89], size=300)
    power = np.mean(
        [
            compare_scores(*build_paired_scores(n, fixed, broken)).p <= 0.025
            for fixed, broken, _ in draws
        ]
    )
    assert 0.7 < power < 0.9


def test_mean_recall_of_the_majority_label_is_bounded_below_chance():
    answers = ["a"] * 900 + ["b"] * 50 + ["c"] * 50
    table = pd.DataFrame(
        {"answer": answers, "score": [float(a == "a") for a in answers], "group": range(1000)}
    )
    mean, lower = compute_mean_recall(table)
    assert lower < mean == pytest.approx(1 / 3)


def test_score_interval_is_wilsons_at_the_effective_sample_size():
    scores = [1] * 30 + [0] * 70
    wilson = stats.binomtest(30, 100).proportion_ci(method="wilson")
    assert compute_score_interval(scores, range(100)) == pytest.approx(wilson)
    assert compute_score_interval(scores * 5, list(range(100)) * 5) == pytest.approx(wilson)
