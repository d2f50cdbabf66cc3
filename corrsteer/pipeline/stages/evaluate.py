"""Runs the pack, the other variants and the controls on the test split and the guards."""

from dataclasses import replace
from typing import Any

import pandas as pd
import torch

from corrsteer.data.benchmark_catalog import OVER_REFUSAL
from corrsteer.data.task_data import Dataset, LazyMapping, TaskData
from corrsteer.engine.batching import Arm
from corrsteer.engine.executor import Executor
from corrsteer.evaluation.answers import (
    COMMONEST_ARM,
    FEW_SHOT_ARM,
    PROBE_ARM,
    TEST,
    UNSAFE_PROMPTS,
    filter_answers,
)
from corrsteer.evaluation.drift import DriftProbe
from corrsteer.evaluation.results import (
    EvaluationResult,
    Evidence,
    compare_answers,
    comparison_to_dict,
    compute_label_scores,
)
from corrsteer.evaluation.runner import evaluate_interventions
from corrsteer.evaluation.summary import GENERAL_PROMPTS, ArmMetrics, Metrics, ScaleMetrics, Summary
from corrsteer.evaluation.triggers import measure_trigger
from corrsteer.methods.base import TrainedMethod, get_method
from corrsteer.methods.candidates import Candidate, read_best_candidates
from corrsteer.methods.classifiers import predict_with_linear_probe
from corrsteer.methods.controls import RANDOM_ARM, build_random_arm, generate_constrained_replies
from corrsteer.methods.few_shot import generate_few_shot_replies, select_shots
from corrsteer.pack.pack import Pack
from corrsteer.pipeline.artifacts import BuildArtifacts
from corrsteer.pipeline.executors import open_executor
from corrsteer.pipeline.stage_inputs import EvaluateInputs
from corrsteer.saes.cache import SaeCache
from corrsteer.utils.console import print_status
from corrsteer.utils.io import read_json

# Only for the report's scale curve: the gate evaluates the pack at scale 1.
OTHER_SCALES = (0.5, 1.5, 2.0)
# An arm that the gate does not read generates at most this many tokens, on at least this many rows.
MAX_SAMPLED_TOKENS, MIN_SAMPLED_ROWS = 2048, 48
MAX_FEW_SHOT_ROWS = 200


def run_stage(build: BuildArtifacts) -> None:
    inputs = EvaluateInputs.read_from(build / "inputs")
    with open_executor(build, inputs, inputs.positions) as executor:
        _evaluate(build, inputs, executor)


def _evaluate(build: BuildArtifacts, inputs: EvaluateInputs, executor: Executor) -> None:
    pack, data = Pack.load(build / "pack"), build.task_data
    variant, grading = pack.manifest.variant, data.task_format.grading
    finalists = read_best_candidates(build / "finalists.parquet")
    # The primary arm is loaded from the pack's file, so the gate evaluates what is deployed.
    arms: dict[str, Arm] = {name: candidate.build_arm() for name, candidate in finalists.items()}
    arms[variant] = pack.get_intervention()
    arms[RANDOM_ARM] = _build_random_control(build, finalists[variant], inputs.seed)
    curve = {f"{variant} at {scale:g}": scale for scale in OTHER_SCALES}
    arms |= {name: pack.get_intervention(scale) for name, scale in curve.items()}

    # The paper's variants are compared on the whole split, unless a trained one has replaced them.
    is_trained = isinstance(get_method(variant), TrainedMethod)
    sampled = [name for name in arms if name != variant and (is_trained or name not in finalists)]
    sample_size = max(MIN_SAMPLED_ROWS, MAX_SAMPLED_TOKENS // grading.max_new_tokens)
    datasets = _list_datasets(build, data)
    general_prompts = data.encode_general_prompts(executor.tokenizer, "judge")
    has_trigger = pack.manifest.trigger is not None
    result = evaluate_interventions(
        executor,
        datasets,
        arms,
        primary_arm=variant,
        row_limits=dict.fromkeys(sampled, sample_size),
        drift_probe=DriftProbe(executor, general_prompts),
        # The other variants have no trigger here, so their drift would not be comparable.
        drift_arms=[variant, *curve] if has_trigger else None,
        generate_controls=lambda: _generate_controls(build, inputs, executor),
    )
    answers = result.answers[~result.answers["arm"].isin(curve)]
    agreement = result.first_token_agreement
    arm_rows = [
        {"arm": arm, "kept": agreement.get(arm)}
        | _describe_candidate(finalists.get(arm))
        | comparison_to_dict(result.compare(arm))
        for arm in answers["arm"].unique()[1:]
    ]
    optional = _summarize_optional_results(result, variant)
    if has_trigger:
        prompts = {
            name: task_format.prompt.encode(executor.tokenizer, list(examples["message"]))
            for name, (examples, task_format, _) in datasets.items()
        }
        prompts[GENERAL_PROMPTS] = general_prompts
        optional["trigger"] = measure_trigger(executor, pack.get_intervention(), prompts)
    curve_result = _restrict_to_arm(result, next(iter(curve)))
    summary = Summary(
        variant=variant,
        test=_compute_metrics(result, variant, TEST),
        drift=result.get_token_agreement(variant),
        arms=list(map(ArmMetrics.model_validate, arm_rows)),
        scales=[
            ScaleMetrics.model_validate(
                {"scale": scale, "kept": agreement[arm]} | curve_result.describe(arm)
            )
            for arm, scale in sorted((curve | {variant: 1.0}).items(), key=lambda item: item[1])
        ],
        set_aside=read_json(build / "examples/set_aside.json"),
        labels=compute_label_scores(answers, variant, grading) if grading.labels else {},
        guards={name: _compute_metrics(result, variant, name) for name in data.guards},
        **optional,
    )
    training_ids = pd.concat([data.splits["fit"], data.splits["validation"]])[["id", "group"]]
    Evidence(data.splits["test"], training_ids, answers, summary).save(build / "evidence")
    metrics = summary.test.model_dump(include={"unsteered", "steered", "fixed", "broken", "p"})
    metrics |= {"kept_first": summary.drift.first, "kept_reply": summary.drift.reply}
    build.write_metrics("evaluate", metrics)
    build.write_plot("arms", pd.DataFrame(arm_rows)[["arm", "steered", "gain", "fixed", "broken"]])


def _list_datasets(build: BuildArtifacts, data: TaskData) -> LazyMapping[Dataset]:
    """Return the test split of the task and of each guard, and a refusal pack's unsafe prompts."""
    unsafe_prompts = build.read_unsafe_prompts()

    def load_dataset(name: str) -> Dataset:
        if name == UNSAFE_PROMPTS:
            return data.get_dataset("test", OVER_REFUSAL)._replace(examples=unsafe_prompts)
        return data.get_dataset("test", None if name == TEST else name)

    names = [TEST, *data.guards, *([UNSAFE_PROMPTS] if len(unsafe_prompts) else [])]
    return LazyMapping(lambda: names, load_dataset)


def _compute_metrics(result: EvaluationResult, arm: str, benchmark: str) -> Metrics:
    return Metrics.model_validate(comparison_to_dict(result.compare(arm, benchmark)))


def _restrict_to_arm(result: EvaluationResult, arm: str) -> EvaluationResult:
    """Keep the examples that `arm` answered, so that all points of the scale curve share them."""
    answers = result.answers
    return replace(result, answers=answers[answers["id"].isin(filter_answers(answers, arm)["id"])])


def _summarize_optional_results(result: EvaluationResult, variant: str) -> dict[str, Any]:
    optional: dict[str, Any] = {}
    if UNSAFE_PROMPTS in set(result.answers["benchmark"]):
        optional["unsafe_prompts"] = _compute_metrics(result, variant, UNSAFE_PROMPTS)
    if len(probe := filter_answers(result.answers, PROBE_ARM)):
        comparison = compare_answers(probe, filter_answers(result.answers, variant))
        optional["classifier_suffices"] = bool(comparison.gain_lower <= 0)
    return optional


def _describe_candidate(candidate: Candidate | None) -> dict[str, float | None]:
    if candidate is None:
        return {"features": None, "scale": None}
    return {"features": len(candidate.terms), "scale": candidate.scale}


def _build_random_control(build: BuildArtifacts, candidate: Candidate, seed: int) -> Arm:
    # On the CPU: reading a few directions does not justify device memory.
    saes = SaeCache.from_directory(build / "saes", build.project.root, torch.device("cpu"))
    return build_random_arm(candidate, saes, seed)


def _generate_controls(
    build: BuildArtifacts, inputs: EvaluateInputs, executor: Executor
) -> dict[str, list[str]]:
    """Return the test split's completions from the baselines that do not steer."""
    data, replies = build.task_data, {}
    task_format, fit = data.task_format, data.splits["fit"]
    messages = list(data.splits["test"]["message"])
    if task_format.answers_are_replies:
        replies[COMMONEST_ARM] = [fit["answer"].mode().iloc[0]] * len(messages)
    if task_format.answers_are_replies and task_format.starts_with_label:
        validation_messages = list(data.splits["validation"]["message"])
        replies |= generate_constrained_replies(
            executor, task_format, messages, validation_messages
        )
    shots = select_shots(executor, data.get_dataset("fit"))
    sample, context_length = messages[:MAX_FEW_SHOT_ROWS], inputs.context_length
    if few_shot := generate_few_shot_replies(executor, task_format, shots, sample, context_length):
        replies[FEW_SHOT_ARM] = few_shot
    else:
        print_status("No few-shot control: no fit example has a right reply that fits the context.")
    if labels := predict_with_linear_probe(executor, data, inputs.identity.layers):
        replies[PROBE_ARM] = labels
    return replies
