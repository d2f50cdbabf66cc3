import math
import re
from dataclasses import replace

import numpy as np
import pytest
from pydantic import ValidationError

from corrsteer.evaluation.statistics import compare_scores
from corrsteer.evaluation.summary import TokenAgreement
from corrsteer.gate.attempts import AttemptForecast
from corrsteer.gate.rules import GateInputs, Recall, evaluate_rules
from corrsteer.gate.settings import GateSettings
from tests.evaluation.test_statistics import build_paired_scores


def build_comparison(n, fixed, broken):
    return compare_scores(*build_paired_scores(n, fixed, broken))


PASSING = GateInputs(
    build_comparison(1000, 120, 20), token_agreement=TokenAgreement(first=0.9, reply=0.9)
)


def find_failed_rules(inputs, **thresholds):
    verdict = evaluate_rules(inputs, GateSettings(**thresholds))
    rules = {check.rule for check in verdict.checks if not check.passed}
    assert verdict.passed == (not rules)
    return rules


@pytest.mark.parametrize(
    ("n", "fixed", "broken", "rules"),
    [
        (14042, 697, 182, set()),
        (14042, 1616, 1108, {"side effects"}),
        (1319, 42, 326, {"gain", "significance", "side effects", "broken answers"}),
        (315, 16, 17, {"gain", "significance", "side effects"}),
    ],
    ids=["MMLU A", "MMLU fine-tuning", "GSM8K A", "XSTest A"],
)
def test_the_papers_results_fail_the_expected_rules(n, fixed, broken, rules):
    assert find_failed_rules(replace(PASSING, test=build_comparison(n, fixed, broken))) == rules


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"test": build_comparison(10000, 99, 0)}, "gain"),
        ({"test": build_comparison(100, 5, 0)}, "significance"),
        ({"test": build_comparison(1000, 400, 101)}, "broken answers"),
        ({"recall": Recall(5, 0.22, 0.2)}, "more than one answer"),
        ({"token_agreement": TokenAgreement(first=0.79, reply=0.95)}, "drift"),
        ({"token_agreement": TokenAgreement(first=0.95, reply=0.79)}, "drift"),
        ({"token_agreement": None}, "drift"),
        ({"guards": {"maths": build_comparison(5000, 0, 100)}}, "guard maths"),
        ({"guards": {"maths": build_comparison(60, 4, 4)}}, "guard maths"),
        ({"guards": {"maths": None}}, "guard maths"),
        ({"champion": 1, "against_champion": build_comparison(1000, 30, 25)}, "against version 1"),
        ({"champion": 1}, "against version 1"),
        (
            {
                "champion": 1,
                "task_changed": True,
                "against_champion": build_comparison(1000, 20, 31),
            },
            "against version 1",
        ),
        ({"against_constant": build_comparison(1000, 12, 10)}, "more than one answer"),
        ({"model_changed": True}, "model"),
    ],
)
def test_each_rule_can_fail_independently(change, rule):
    assert find_failed_rules(replace(PASSING, **change)) == {rule}


@pytest.mark.parametrize(
    "change",
    [
        {"test": build_comparison(10000, 100, 0)},
        {"test": build_comparison(1000, 400, 100)},
        {"test": build_comparison(2000, 260, 140)},
        {"token_agreement": TokenAgreement(first=0.8, reply=0.8)},
        {"token_agreement": TokenAgreement(first=0.0, reply=0.0), "task_only": True},
        {"guards": {"maths": build_comparison(1000, 10, 20)}},
        {"champion": 1, "against_champion": build_comparison(1000, 50, 20)},
        {"champion": 1, "task_changed": True, "against_champion": build_comparison(1000, 20, 25)},
        {"champion": 1, "champion_problems": ["its model is gone"]},
        {"against_constant": build_comparison(1000, 40, 10)},
    ],
)
def test_metrics_at_or_within_a_threshold_pass(change):
    assert find_failed_rules(replace(PASSING, **change)) == set()


def test_limits_accept_a_count_or_a_fraction():
    assert find_failed_rules(PASSING, max_broken=20, max_changed=0.14) == set()
    assert find_failed_rules(PASSING, max_broken=19, max_changed=0.139) == {
        "broken answers",
        "changed answers",
    }
    assert find_failed_rules(PASSING, max_broken=1) == {"broken answers"}
    with pytest.raises(ValidationError):
        GateSettings(max_broken=2.5)


def test_later_attempts_need_stronger_evidence():
    inputs = replace(PASSING, test=build_comparison(200, 7, 0))
    assert find_failed_rules(replace(inputs, attempt=2)) == set()
    assert find_failed_rules(replace(inputs, attempt=3)) == {"significance"}


def test_a_refusal_states_the_p_value_the_level_and_the_required_test_size():
    (reason,) = evaluate_rules(
        replace(PASSING, test=build_comparison(200, 10, 4)), GateSettings()
    ).reasons
    assert "p = 0.09 on 200 examples, and at most 0.025 allowed" in reason
    # ((2.394 + 0.842) / (6 / sqrt(14))) ** 2 * 200 = 814, where 2.394 is z for 0.05 / 6.
    assert "About 820 test examples would settle a gain of this size at the next" in reason


def test_a_disqualified_champion_does_not_waive_the_other_rules():
    inputs = replace(
        PASSING,
        token_agreement=TokenAgreement(first=0.5, reply=0.5),
        champion=1,
        champion_problems=["its model is gone"],
    )
    assert find_failed_rules(inputs) == {"drift"}


@pytest.mark.parametrize(("n", "fixed", "broken"), [(80, 5, 0), (60, 7, 1), (200, 10, 4)])
@pytest.mark.parametrize("attempt", [1, 3, 40])
@pytest.mark.parametrize("rows_per_attempt", [0, 4])
def test_the_advised_test_size_passes_at_the_attempt_that_reaches_it(
    n, fixed, broken, attempt, rows_per_attempt
):
    forecast = AttemptForecast(attempt + 1, rows_per_attempt)
    inputs = replace(
        PASSING, test=build_comparison(n, fixed, broken), attempt=attempt, forecast=forecast
    )
    (reason,) = evaluate_rules(inputs, GateSettings()).reasons
    advised = int(re.findall(r"[Aa]bout ([\d,]*\d)", reason)[-1].replace(",", ""))
    attempt += math.ceil((advised - n) / rows_per_attempt) if rows_per_attempt else 1
    draws = np.random.default_rng(0).multinomial(
        advised, np.array([fixed, broken, n - fixed - broken]) / n, size=100
    )
    passed = [
        "significance"
        not in find_failed_rules(
            replace(PASSING, test=build_comparison(advised, *d[:2]), attempt=attempt)
        )
        for d in draws
    ]
    assert np.mean(passed) >= 0.7
