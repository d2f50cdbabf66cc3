"""Decides whether the champion still qualifies under the current settings."""

import json
from dataclasses import dataclass, field

from corrsteer.config.definitions import Definitions
from corrsteer.config.loading import find_pack_settings
from corrsteer.errors import CorrSteerError, ModelNotFoundError
from corrsteer.evaluation.statistics import Comparison
from corrsteer.gate.inputs import derive_gate_inputs
from corrsteer.gate.rules import SIGNIFICANCE_RULE, RuleResult, check_guard, evaluate_rules
from corrsteer.models.identity import ModelIdentity, find_model, has_local_model_changed
from corrsteer.project import Project
from corrsteer.promotion.champion_evaluation import ChampionEvaluator
from corrsteer.registry.client import RegistryClient
from corrsteer.registry.event_log import PromotionEventLog
from corrsteer.registry.evidence import load_evidence
from corrsteer.registry.runs import download_artifacts, find_run
from corrsteer.registry.versions import (
    CHAMPION,
    Version,
    list_versions,
    load_manifest,
    set_version_tag,
)
from corrsteer.utils.io import read_json

# On a version, as JSON: why it stopped qualifying as the champion,
PROBLEMS_TAG = "corrsteer.champion_problems"
# the guards that were defined when a person forced it,
ACCEPTED_GUARDS_TAG = "corrsteer.accepted_guards"
# and its result on a guard that its evidence lacks.
GUARD_TAG_PREFIX = "corrsteer.guard."
MISSING_MODEL_PREFIX = "its model is gone"
MAX_PROBLEM_LENGTH, MAX_PROBLEMS_STORED = 400, 5


@dataclass(frozen=True)
class Qualification:
    problems: list[str] = field(default_factory=list)  # each one disqualifies the champion
    warnings: list[str] = field(default_factory=list)  # what could not be checked
    guard_tags: dict[str, str] = field(default_factory=dict)  # measurements not yet recorded

    def describe(self, subject: str) -> list[str]:
        """Return one sentence about `subject` for each problem and each warning."""
        return [
            *(f"{subject} no longer qualifies: {problem}." for problem in self.problems),
            *(f"{subject} may no longer qualify: {warning}." for warning in self.warnings),
        ]


def assess_champion(champion: ChampionEvaluator, *, run_model: bool) -> Qualification:
    """Check the champion's model, and the gate's current rules. Writes nothing.

    With `run_model`, guards without a recorded result are measured. A failure to measure one is
    raised, so it never disqualifies the champion.
    """
    project, store, identity = champion.project, champion.store, champion.manifest.model
    if has_local_model_changed(identity, project):
        return Qualification([f"the files of its model, {identity.id}, have changed"])
    if is_directory_missing := _is_directory_missing(identity, project):
        # A machine that has no version's weights cannot tell whether these are gone.
        latest = load_manifest(store, list_versions(store, champion.version.name)[-1]).model
        if not _is_directory_missing(latest, project):
            return Qualification([f"the directory of its model, {identity.id}, is gone"])
    try:
        if run_model and identity.revision:
            find_model(identity.id, identity.revision, project)
        qualification = _apply_rules(champion, run_model)
    except ModelNotFoundError as error:
        if is_directory_missing:
            raise
        return Qualification([describe_missing_model(error)])
    if is_directory_missing:
        qualification.warnings.append(f"its model directory, {identity.id}, is missing here")
    return qualification


def describe_missing_model(error: ModelNotFoundError) -> str:
    return f"{MISSING_MODEL_PREFIX} ({str(error).splitlines()[0].rstrip('.')})"


def describe_qualification(
    project: Project | None, store: RegistryClient, version: Version
) -> Qualification:
    """Return the qualification for a listing, without running a model or raising an error.

    The champion of a pack in `project` is checked now. Other versions get their recorded problems.
    """
    recorded = json.loads(version.tags.get(PROBLEMS_TAG, "[]"))
    try:
        settings = CHAMPION in version.aliases and find_pack_settings(project, version.name)
        if not (project and settings):
            return Qualification(recorded)
        champion = ChampionEvaluator(project, settings, store, version)
        # A listing makes no Hub request, so it reports what the last gate run found there.
        missing_model = [text for text in recorded if text.startswith(MISSING_MODEL_PREFIX)]
        if missing_model and champion.manifest.model.revision:
            return Qualification(missing_model)
        return assess_champion(champion, run_model=False)
    except CorrSteerError as error:
        return Qualification(recorded, [f"it could not be checked ({error})"])


def record_qualification(
    store: RegistryClient, champion: Version, qualification: Qualification
) -> None:
    problems = [text[:MAX_PROBLEM_LENGTH] for text in qualification.problems[:MAX_PROBLEMS_STORED]]
    tags = dict(qualification.guard_tags)
    if problems != json.loads(champion.tags.get(PROBLEMS_TAG, "[]")):
        tags[PROBLEMS_TAG] = json.dumps(problems, ensure_ascii=False)
    for tag, value in tags.items():
        set_version_tag(store, champion, tag, value)


def record_acceptance(
    store: RegistryClient, version: Version, definitions: Definitions | None
) -> None:
    """Record the guards under which `version` was forced, or None if it passed the gate."""
    if definitions or ACCEPTED_GUARDS_TAG in version.tags:
        guards = definitions.guards if definitions else None
        set_version_tag(store, version, ACCEPTED_GUARDS_TAG, json.dumps(guards))
    record_qualification(store, version, Qualification())


def find_promotion_run(store: RegistryClient, champion: Version) -> tuple[str, bool]:
    """Return the run with the champion's evidence at its promotion, and whether it was gated.

    If that run has been purged, return the run that holds the pack.
    """
    promotions = PromotionEventLog(store, champion.name).champions
    events = [event for event in promotions if event.version == champion.number]
    if not events or not events[-1].evidence_run or not find_run(store, events[-1].evidence_run):
        return champion.run, False
    return events[-1].evidence_run, events[-1].action == "promote"


def load_definitions(store: RegistryClient, run: str) -> Definitions:
    """Return the task and the guards that the evidence of `run` was measured with."""
    with download_artifacts(store, run, "inputs/prepare.json") as path:
        return Definitions.from_prepare_inputs(read_json(path))


def _apply_rules(evaluator: ChampionEvaluator, run_model: bool) -> Qualification:
    settings, store, champion = evaluator.settings, evaluator.store, evaluator.version
    run, was_gated = find_promotion_run(store, champion)
    accepted = json.loads(champion.tags.get(ACCEPTED_GUARDS_TAG, "null"))
    current = Definitions.from_settings(evaluator.project, settings)
    changed = current.find_changed_guards(
        load_definitions(store, run).guards if accepted is None else accepted
    )
    checks: list[RuleResult] = []
    # It passed on this evidence, so a rule that now fails has changed; on newer evidence, sampling
    # noise could disqualify it. For a forced champion, only guards changed since then apply.
    if was_gated and accepted is None:
        manifest, evaluation = evaluator.manifest, load_evidence(store, run).result
        task_only = settings.task_only and manifest.task_only
        guards = [name for name in settings.guards if name not in changed]
        inputs = derive_gate_inputs(
            evaluation, manifest.variant, manifest.grading, task_only, guards
        )
        verdict = evaluate_rules(inputs, settings.gate)
        checks += [check for check in verdict.checks if check.rule != SIGNIFICANCE_RULE]

    results = _find_guard_results(store, champion, current, changed)
    missing, tags = [name for name in changed if name not in results], {}
    if missing and run_model:
        for name, result in evaluator.measure_guards(missing).items():
            content = {"definition": current.guards[name], "result": result.to_dict()}
            results[name], tags[GUARD_TAG_PREFIX + name] = result, json.dumps(content)
    checks += [check_guard(name, result, settings.gate) for name, result in results.items()]
    return Qualification(
        [f'it fails the rule "{c.rule}": {c.found}' for c in checks if not c.passed],
        [f"it has not been measured on the guard {n}" for n in missing if n not in results],
        tags,
    )


def _find_guard_results(
    store: RegistryClient, champion: Version, current: Definitions, names: list[str]
) -> dict[str, Comparison]:
    """Return the recorded results for those of `names` whose definition is still the same."""
    if not names:
        return {}
    stale = current.find_changed_guards(load_definitions(store, champion.evidence_run).guards)
    evidence, results = load_evidence(store, champion.evidence_run), {}
    for name in names:
        recorded = json.loads(champion.tags.get(GUARD_TAG_PREFIX + name, "null"))
        if name not in stale:
            results[name] = evidence.result.compare(evidence.summary.variant, name)
        elif recorded and recorded["definition"] == current.guards[name]:
            results[name] = Comparison.from_dict(recorded["result"])
    return results


def _is_directory_missing(identity: ModelIdentity, project: Project) -> bool:
    config_path = project.resolve_path(identity.id) / "config.json"
    return not identity.revision and not config_path.is_file()
