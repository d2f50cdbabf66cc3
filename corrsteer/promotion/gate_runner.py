"""Runs the gate on a registered version, from its evidence and the champion's answers."""

from dataclasses import replace
from typing import Any

from corrsteer.config.definitions import Definitions
from corrsteer.config.schema import PackSettings
from corrsteer.data.splits import exclude_overlapping_examples
from corrsteer.errors import ModelNotFoundError
from corrsteer.evaluation.answers import filter_answers
from corrsteer.evaluation.labels import compare_labels
from corrsteer.evaluation.results import EvaluationResult, Evidence, compare_answers
from corrsteer.gate.inputs import derive_gate_inputs
from corrsteer.gate.rules import GateInputs, evaluate_rules
from corrsteer.models.identity import has_local_model_changed
from corrsteer.pack.manifest import Grading, Manifest
from corrsteer.project import Project
from corrsteer.promotion.attempts import count_attempts
from corrsteer.promotion.champion_evaluation import CHAMPION_ARM, ChampionEvaluator
from corrsteer.promotion.gate_result import GateResult
from corrsteer.promotion.qualification import (
    Qualification,
    assess_champion,
    describe_missing_model,
    load_definitions,
)
from corrsteer.registry.client import RegistryClient
from corrsteer.registry.event_log import PromotionEventLog
from corrsteer.registry.evidence import load_evidence
from corrsteer.registry.versions import Version, get_champion, load_manifest
from corrsteer.utils.io import hash_value


def run_gate_for_version(
    project: Project,
    settings: PackSettings,
    store: RegistryClient,
    version: Version,
    qualification: Qualification | None = None,
) -> GateResult:
    """Return the gate's verdict on `version`. Changes nothing in the registry.

    `qualification` is the current champion's, if the caller has assessed it already.
    """
    champion = get_champion(store, version.name)
    is_champion = champion is not None and champion.number == version.number
    baseline = None if is_champion else champion
    manifest, thresholds = load_manifest(store, version), get_thresholds(settings)
    current = Definitions.from_settings(project, settings)
    measured = load_definitions(store, version.evidence_run)
    stale_guards = current.find_changed_guards(measured.guards)
    model_changed = has_local_model_changed(manifest.model, project)
    problems, task_changed = [], False
    if baseline:
        if qualification is None:
            evaluator = ChampionEvaluator(project, settings, store, baseline)
            qualification = assess_champion(evaluator, run_model=True)
        problems = qualification.problems
        # Only a version built with the current settings may use the non-inferiority test.
        task_changed = (
            current.task.items() <= measured.task.items()
            and measured.task != load_definitions(store, baseline.run).task
        )
    inputs_hash = hash_value([stale_guards, model_changed])
    champion_hash = hash_value([baseline and baseline.number, problems, task_changed])

    stored = GateResult.from_version(version)
    if (
        stored
        and (stored.thresholds, stored.inputs_hash) == (thresholds, inputs_hash)
        # The champion keeps the verdict from its comparison with the previous champion.
        and (is_champion or stored.champion_inputs_hash == champion_hash)
    ):
        return stored

    evidence = load_evidence(store, version.evidence_run)
    inputs = build_gate_inputs(settings, store, version, evidence, manifest)
    inputs = replace(
        inputs,
        guards={**inputs.guards, **dict.fromkeys(stale_guards)},
        model_changed=model_changed,
        champion=baseline.number if baseline else None,
        champion_problems=problems,
        task_changed=task_changed,
    )
    if baseline and not problems:
        evaluator = ChampionEvaluator(project, settings, store, baseline)
        inputs = _add_champion_comparison(inputs, evaluator, evidence, manifest.grading)
        if inputs.against_champion is None:
            champion_hash = ""
    return GateResult(
        evaluate_rules(inputs, settings.gate),
        inputs.attempt,
        thresholds,
        version.evidence_run,
        inputs.champion,
        *_identify_test_split(evidence),
        inputs_hash,
        champion_hash,
    )


def get_thresholds(settings: PackSettings) -> dict[str, Any]:
    pack_values = {"task_only": settings.task_only, "guards": list(settings.guards)}
    return settings.gate.model_dump() | pack_values


def build_gate_inputs(
    settings: PackSettings,
    store: RegistryClient,
    version: Version,
    evidence: Evidence,
    manifest: Manifest,
    result: EvaluationResult | None = None,
) -> GateInputs:
    """Return the inputs without the champion. `result` overrides `evidence.result`."""
    events = PromotionEventLog(store, version.name).events
    attempt, forecast = count_attempts(events, version.number, *_identify_test_split(evidence))
    task_only = settings.task_only and manifest.task_only
    inputs = derive_gate_inputs(
        result or evidence.result, manifest.variant, manifest.grading, task_only, settings.guards
    )
    return replace(inputs, attempt=attempt, forecast=forecast)


def _identify_test_split(evidence: Evidence) -> tuple[str, int]:
    return hash_value(list(evidence.examples["id"])), len(evidence.examples)


def _add_champion_comparison(
    inputs: GateInputs, champion: ChampionEvaluator, evidence: Evidence, grading: Grading
) -> GateInputs:
    training_examples = load_evidence(champion.store, champion.version.run).seen
    examples = exclude_overlapping_examples(training_examples, evidence.examples)
    try:
        answers = champion.compute_answers(examples, grading)
    except ModelNotFoundError as error:
        return replace(inputs, champion_problems=[describe_missing_model(error)])
    if answers is None:
        return inputs
    before, after = filter_answers(answers, CHAMPION_ARM), evidence.pack_answers
    return replace(
        inputs,
        against_champion=compare_answers(before, after),
        labels_against_champion=compare_labels(before, after, grading) if grading.labels else [],
    )
