"""Evaluates interventions against the unsteered model, on the same examples."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import pandas as pd

from corrsteer.data.task_data import Dataset
from corrsteer.engine.batching import UNSTEERED, Arm
from corrsteer.engine.executor import Executor
from corrsteer.engine.inference import generate_texts
from corrsteer.evaluation.answers import TEST, UNSTEERED_ARM, build_answer_table
from corrsteer.evaluation.drift import DriftProbe
from corrsteer.evaluation.results import EvaluationResult


def evaluate_interventions(
    executor: Executor,
    datasets: Mapping[str, Dataset],
    interventions: Mapping[str, Arm],
    *,
    primary_arm: str | None = None,
    row_limits: Mapping[str, int] = {},
    drift_probe: DriftProbe | None = None,
    drift_arms: Sequence[str] | None = None,
    generate_controls: Callable[[], Mapping[str, list[str]]] = dict,
) -> EvaluationResult:
    """Generate and grade the replies of the unsteered model and of each intervention.

    Args:
        executor: Runs the model.
        datasets: By benchmark name: `TEST` for the task, or the name of a guard.
        interventions: By arm name. They share their batches with the unsteered model.
        primary_arm: If set, the only arm that runs on the guards, and the one whose token
            agreement over whole replies is measured.
        row_limits: By arm name, the number of leading examples that it answers. By default, all.
        drift_probe: Measures token agreement on general prompts. None skips that.
        drift_arms: The arms whose first tokens it measures. By default, all.
        generate_controls: Returns further replies to the leading `TEST` examples, by arm name.
    """
    primary = {primary_arm: interventions[primary_arm]} if primary_arm else {}
    tables = []
    for benchmark, dataset in datasets.items():
        arms: dict[str, Arm] = {UNSTEERED_ARM: UNSTEERED}
        arms |= primary if primary and benchmark != TEST else interventions
        replies = _generate_replies(executor, dataset, arms, row_limits, f"Answering {benchmark}")
        if benchmark == TEST:
            replies |= generate_controls()
        tables.append(build_answer_table(dataset.examples, replies, dataset.grader, benchmark))
    answers = pd.concat(tables, ignore_index=True)
    if drift_probe is None:
        return EvaluationResult(answers)
    names = list(interventions) if drift_arms is None else drift_arms
    rates = drift_probe.measure_first_tokens([interventions[name] for name in names])
    first_token = {name: rate.value for name, rate in zip(names, rates, strict=True)}
    reply = {name: drift_probe.measure_replies(arm).value for name, arm in primary.items()}
    return EvaluationResult(answers, first_token, reply)


def _generate_replies(
    executor: Executor,
    dataset: Dataset,
    arms: Mapping[str, Arm],
    row_limits: Mapping[str, int],
    description: str,
) -> dict[str, list[str]]:
    """Split the examples at each row limit, so that the arms of each part share its batches."""
    messages, task_format = list(dataset.examples["message"]), dataset.task_format
    limits = {name: min(len(messages), row_limits.get(name, len(messages))) for name in arms}
    replies: dict[str, list[str]] = {name: [] for name in arms}
    for start, end in pairwise(sorted({0, *limits.values()})):
        part = {name: arm for name, arm in arms.items() if limits[name] >= end}
        texts = generate_texts(
            executor,
            task_format.prompt,
            messages[start:end],
            task_format.max_new_tokens,
            list(part.values()),
            description,
        )
        for name, arm_texts in zip(part, texts, strict=True):
            replies[name] += arm_texts
    return replies
