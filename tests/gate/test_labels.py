"""The rule that no label loses much of its recall."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

from corrsteer.evaluation.answers import COMMONEST_ARM, UNSTEERED_ARM
from corrsteer.evaluation.labels import compare_labels, find_harmed_labels
from corrsteer.evaluation.results import EvaluationResult
from corrsteer.evaluation.statistics import MeanScore, compute_decline_p
from corrsteer.gate.inputs import derive_gate_inputs
from corrsteer.gate.rules import evaluate_rules
from corrsteer.gate.settings import GateSettings
from corrsteer.pack.manifest import Grading

MAX_DROP = GateSettings().max_label_drop


def build_answers(answers, replies, groups=None):
    table = pd.DataFrame({"id": range(len(answers)), "answer": answers, "reply": replies})
    score = (table["answer"] == table["reply"]).astype(float)
    return table.assign(group=table["id"] if groups is None else groups, score=score)


def find_harmed_names(answers, before, after, groups=None, grader="label", labels=None):
    grading = Grading(grader, "answer", labels or sorted(set(answers)), 4)
    tables = (build_answers(answers, replies, groups) for replies in (before, after))
    return [c.label for c in find_harmed_labels(compare_labels(*tables, grading), MAX_DROP)]


@pytest.mark.parametrize("is_over_predicted", [False, True])
def test_a_label_that_falls_to_zero_is_named(is_over_predicted):
    answers = ["rare"] * 8 + ["a", "b", "c"] * 100
    before = ["rare"] * 8 + ["rare" if is_over_predicted else "?"] * 300
    assert find_harmed_names(answers, before, ["a"] * 8 + answers[8:]) == ["rare"]


@pytest.mark.parametrize("row_count", [20, 200, 20_000])
@pytest.mark.parametrize("recall", [0.9, 0.6])
def test_an_over_predicted_label_may_lose_recall_to_the_others(row_count, recall):
    answers = ["a"] * row_count + ["b", "c", "d"] * row_count
    lost = round(row_count * (1 - recall))
    assert find_harmed_names(answers, ["a"] * len(answers), ["b"] * lost + answers[lost:]) == []


def test_a_label_that_was_not_over_predicted_must_keep_more():
    answers = ["a"] * 200 + ["b", "c", "d"] * 200
    before = ["a"] * 200 + ["?"] * 600
    assert find_harmed_names(answers, before, ["b"] * 80 + answers[80:]) == ["a"]
    assert find_harmed_names(answers, before, ["b"] * 20 + answers[20:]) == []


def test_rows_of_one_group_count_once():
    answers = ["a"] * 30 + ["b"] * 30
    groups = [0] * 30 + list(range(1, 31))
    assert find_harmed_names(answers, answers, ["b"] * 60) == ["a"]
    assert find_harmed_names(answers, answers, ["b"] * 60, groups) == []


def test_each_label_of_a_label_set_is_tested_by_itself():
    others = [f"x{index}" for index in range(12)]
    answers = [f"urgent, {other}" for other in others] + ["", *others]
    after = [*others, "", *others]
    labels = ["urgent", *others]
    assert find_harmed_names(answers, answers, after, grader="label_set", labels=labels) == [
        "urgent"
    ]


@pytest.mark.parametrize(("rows_per_label", "baseline_recall"), [(4, 0.6), (12, 0.85), (40, 0.5)])
def test_a_pack_that_harms_none_of_150_labels_passes(rows_per_label, baseline_recall):
    """Its errors are independent of the baseline's, and it gains nothing: the hardest case."""
    generator = np.random.default_rng(0)
    answers = np.repeat([f"label{index}" for index in range(150)], rows_per_label)
    passed = []
    for _ in range(40):
        is_correct = generator.random((2, len(answers))) < baseline_recall
        passed.append(not find_harmed_names(answers, *np.where(is_correct, answers, "?")))
    assert np.mean(passed) >= 0.95


def test_one_lost_label_among_150_is_found():
    answers = np.repeat([f"label{index}" for index in range(150)], 10)
    assert find_harmed_names(answers, answers, np.where(answers == "label7", "?", answers)) == [
        "label7"
    ]


@pytest.mark.parametrize(
    ("before", "after", "ratio"), [((18, 20), (5, 20), 0.8), ((96, 120), (4, 15), 0.95)]
)
def test_the_p_value_is_the_score_test_at_the_numerically_constrained_optimum(before, after, ratio):
    def compute_loss(p):
        return -stats.binom.logpmf(*before, p) - stats.binom.logpmf(*after, ratio * p)

    p = optimize.minimize_scalar(compute_loss, bounds=(0.01, 0.999), method="bounded").x
    samples = ((*before, p), (*after, ratio * p))
    chi_square = sum((right - n * q) ** 2 / (n * q * (1 - q)) for right, n, q in samples)
    scores = (MeanScore(right / n, n) for right, n in (before, after))
    expected = stats.chi2.sf(chi_square, 1) / 2
    assert compute_decline_p(*scores, ratio) == pytest.approx(expected, rel=1e-3)


def test_a_pack_that_always_gives_the_commonest_free_text_answer_is_refused():
    answers = [""] * 140 + [f"city {index}" for index in range(60)]

    def find_failed_rules(replies):
        arms = {UNSTEERED_ARM: ["?"] * 200, COMMONEST_ARM: [""] * 200, "T": replies}
        tables = [build_answers(answers, texts).assign(arm=arm) for arm, texts in arms.items()]
        result = EvaluationResult(pd.concat(tables).assign(benchmark="test"), {"T": 1}, {"T": 1})
        inputs = derive_gate_inputs(result, "T", Grading("exact", "answer", [], 4), True, [])
        return [
            check.rule
            for check in evaluate_rules(inputs, GateSettings()).checks
            if not check.passed
        ]

    assert find_failed_rules([""] * 200) == ["more than one answer"]
    assert find_failed_rules(answers) == []
