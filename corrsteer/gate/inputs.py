"""Derives the gate's inputs from an evaluation."""

from collections.abc import Iterable

from corrsteer.evaluation.answers import COMMONEST_ARM, UNSTEERED_ARM, filter_answers
from corrsteer.evaluation.labels import compare_labels
from corrsteer.evaluation.results import EvaluationResult, compare_answers
from corrsteer.evaluation.statistics import compute_mean_recall
from corrsteer.gate.rules import GateInputs, Recall
from corrsteer.graders.registry import get_grader_class
from corrsteer.pack.manifest import Grading


def derive_gate_inputs(
    result: EvaluationResult,
    arm: str,
    grading: Grading,
    task_only: bool,
    guard_names: Iterable[str],
) -> GateInputs:
    """Collect the inputs for `arm` that depend on neither the history nor the champion."""
    steered, unsteered, constant = (
        filter_answers(result.answers, name) for name in (arm, UNSTEERED_ARM, COMMONEST_ARM)
    )
    recall = None
    if grading.labels and not get_grader_class(grading.grader).is_multilabel:
        recall = Recall(steered["answer"].nunique(), *compute_mean_recall(steered))
    # If one answer is correct for every example, a constant output solves the task.
    needs_constant = recall is None and not constant.empty and constant["score"].min() < 1
    benchmarks = set(result.answers["benchmark"])
    return GateInputs(
        test=result.compare(arm),
        recall=recall,
        against_constant=compare_answers(constant, steered) if needs_constant else None,
        labels=compare_labels(unsteered, steered, grading) if grading.labels else [],
        task_only=task_only,
        token_agreement=result.get_token_agreement(arm),
        guards={
            name: result.compare(arm, name) if name in benchmarks else None for name in guard_names
        },
    )
