"""The gate's error rates, by seeded simulation. `LENIENT` leaves only the significance rule."""

import numpy as np
import pytest
from scipy import stats

from corrsteer.evaluation.statistics import compare_scores
from corrsteer.gate.attempts import compute_attempt_level
from corrsteer.gate.rules import GateInputs, evaluate_rules
from corrsteer.gate.settings import GateSettings
from tests.evaluation.test_statistics import build_paired_scores

LENIENT = GateSettings(min_gain=0, max_ser=1, max_broken=1.0)


def passes_gate(before, after, groups=None, attempt=1, gate=LENIENT):
    return evaluate_rules(
        GateInputs(compare_scores(before, after, groups), attempt, task_only=True), gate
    ).passed


def sample_paired_scores(generator, n, fix_rate, break_rate):
    return build_paired_scores(
        n, *generator.multinomial(n, [fix_rate, break_rate, 1 - fix_rate - break_rate])[:2]
    )


def test_a_useless_pack_is_rarely_promoted():
    generator = np.random.default_rng(0)
    assert (
        np.mean(
            [passes_gate(*sample_paired_scores(generator, 400, 0.05, 0.05)) for _ in range(1000)]
        )
        <= 0.05
    )


def test_a_useless_pack_is_rarely_promoted_on_fractional_scores():
    generator = np.random.default_rng(1)
    assert np.mean([passes_gate(*generator.beta(0.5, 2, (2, 60))) for _ in range(400)]) <= 0.05


def test_correlated_groups_inflate_mcnemars_error_rate_but_not_the_gates():
    generator = np.random.default_rng(2)
    groups = np.repeat(np.arange(30), generator.integers(5, 25, 30))
    by_gate, by_mcnemar = [], []
    for _ in range(500):
        before, after = (
            generator.random((2, 30))[:, groups] > generator.beta(8, 8, (2, len(groups)))
        ) * 1.0
        by_gate.append(passes_gate(before, after, groups))
        fixed, broken = int((after > before).sum()), int((after < before).sum())
        by_mcnemar.append(
            stats.binomtest(fixed, fixed + broken, alternative="greater").pvalue <= 0.025
        )
    assert np.mean(by_gate) <= 0.05 < np.mean(by_mcnemar)


def test_the_levels_of_all_attempts_sum_to_at_most_alpha():
    levels = [compute_attempt_level(0.05, attempt) for attempt in range(1, 100_000)]
    assert levels[:3] == pytest.approx([0.05 / 2, 0.05 / 6, 0.05 / 12])
    assert levels == sorted(levels, reverse=True) and 0.0499 < sum(levels) <= 0.05


@pytest.mark.parametrize("rows_per_night", [0, 4, 40])
def test_a_year_of_nightly_refits_rarely_promotes_a_useless_pack(rows_per_night):
    """Errors are independent between nights, which maximizes the false promotion rate."""
    generator = np.random.default_rng(3)
    sizes = 120 + rows_per_night * np.arange(365)
    levels = np.array([compute_attempt_level(0.05, night + 1) for night in range(365)])
    counted, uncounted = [], []
    for _ in range(1000):
        fixed, broken, _ = generator.multinomial(sizes, [0.05, 0.05, 0.9]).T
        p = stats.binom.sf(fixed - 1, fixed + broken, 0.5)
        # 365,000 gate runs are slow, so only nights with a p-value near their level are run.
        counted.append(
            any(
                passes_gate(
                    *build_paired_scores(sizes[night], fixed[night], broken[night]),
                    attempt=night + 1,
                )
                for night in np.flatnonzero(p <= 2 * levels)
            )
        )
        uncounted.append((p <= 0.025).any())
    assert 0 < np.mean(counted) <= 0.05 and np.mean(uncounted) > 0.9


def test_a_true_gain_of_five_points_on_a_thousand_examples_passes():
    generator = np.random.default_rng(4)
    trials = [
        passes_gate(*sample_paired_scores(generator, 1000, 0.075, 0.025), gate=GateSettings())
        for _ in range(1000)
    ]
    assert np.mean(trials) >= 0.95
