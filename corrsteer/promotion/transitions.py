"""Changes the champion: by a gated promotion, a forced promotion or a rollback."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from mlflow.exceptions import MlflowException

from corrsteer.config.definitions import Definitions
from corrsteer.config.loading import find_pack_settings
from corrsteer.config.schema import PackSettings
from corrsteer.errors import CorrSteerError, InputError
from corrsteer.models.identity import has_local_model_changed
from corrsteer.project import Project
from corrsteer.promotion.attempts import is_recorded
from corrsteer.promotion.champion_evaluation import ChampionEvaluator
from corrsteer.promotion.gate_result import VERDICT_TAG, GateResult
from corrsteer.promotion.gate_runner import run_gate_for_version
from corrsteer.promotion.qualification import (
    Qualification,
    assess_champion,
    describe_qualification,
    record_acceptance,
    record_qualification,
)
from corrsteer.promotion.report_sync import log_report
from corrsteer.registry.client import RegistryClient
from corrsteer.registry.event_log import Action, Event, PromotionEventLog, run_transaction
from corrsteer.registry.references import resolve_version
from corrsteer.registry.runs import log_run_json
from corrsteer.registry.versions import Version, get_champion, load_manifest, set_version_tag
from corrsteer.utils.console import print_status
from corrsteer.utils.privacy import redact_credentials

Outcome = Literal["promoted", "refused", "paused", "rolled back", "held", "champion already"]
MAX_REASON_LENGTH = 1000
DEFAULT_RESUME_REASON = "promoted again after a rollback"
LAST_FORMAT_OF_FIRST_RELEASE = 2


@dataclass(frozen=True)
class PromotionResult:
    gate_result: GateResult
    outcome: Outcome
    ended_pause: bool = False
    champion_problems: list[str] = field(default_factory=list)  # of the champion at that time
    notes: list[str] = field(default_factory=list)

    def format_headline(self, version: Version) -> str:
        return {
            "promoted": f"{version} passed the gate and is now the champion.",
            "refused": f"The gate refused {version}. What production pulls has not changed.",
            "paused": f"{version} passed the gate, but a rollback has paused automatic promotion.",
            "rolled back": f"{version} passed the gate, but was rolled back, so it stays out.",
            "held": f"{version} passed the gate, and was not promoted, as asked.",
            "champion already": f"{version} is the champion already.",
        }[self.outcome] + " Refits may promote again." * self.ended_pause


def promote_version(
    project: Project,
    settings: PackSettings,
    store: RegistryClient,
    version: Version,
    *,
    automatic: bool,
    hold: bool = False,
    reason: str = "",
) -> PromotionResult:
    """Run the gate and promote under one lock, so that the champion cannot change in between."""

    def update(history: PromotionEventLog) -> PromotionResult:
        current, champion = resolve_version(store, str(version)), get_champion(store, version.name)
        qualification = Qualification()
        if champion:
            evaluator = ChampionEvaluator(project, settings, store, champion)
            qualification = assess_champion(evaluator, run_model=True)
            record_qualification(store, champion, qualification)
        gate_result = run_gate_for_version(project, settings, store, current, qualification)
        _record_gate_result(store, history, current, gate_result)
        was_paused = history.paused
        outcome = apply_verdict(history, current, gate_result.verdict.passed)
        ended_pause = outcome == "champion already" and was_paused and not automatic
        notes = qualification.describe(f"The champion, {champion},")
        if outcome == "promoted":
            record_acceptance(store, current, None)
            notes += _describe_format_change(store, champion, current)
        return PromotionResult(gate_result, outcome, ended_pause, qualification.problems, notes)

    def apply_verdict(history: PromotionEventLog, current: Version, passed: bool) -> Outcome:
        if history.champion == version.number:
            if history.paused and not automatic:
                _append_move(history, "resume", current, reason or DEFAULT_RESUME_REASON)
            return "champion already"
        if not passed:
            return "refused"
        if hold or (automatic and history.paused):
            return "held" if hold else "paused"
        if automatic and version.number in history.rolled_back:
            return "rolled back"
        trigger = "by a refit" if automatic else "on request"
        _append_move(history, "promote", current, reason or f"passed the gate, {trigger}")
        return "promoted"

    result = _update_history(store, version.name, reason, update)
    try:
        log_report(project, store, version)
    except (CorrSteerError, MlflowException, OSError) as error:
        # The caller must still get the outcome. The next refit logs the report again.
        cause = redact_credentials(str(error))
        print_status(f"The report of {version} could not be logged: {cause}")
    return result


def force_promotion(
    project: Project | None, store: RegistryClient, version: Version, reason: str
) -> list[str]:
    """Make `version` the champion without the gate, and return notes for the user.

    `reason` is kept in the history. The guards of `project` count as accepted for this version.
    """
    if not reason.strip():
        raise InputError("--force needs --reason TEXT, which is kept in the pack's history.")
    load_manifest(store, version)  # Never point production at files that fail their hashes.
    definitions = None
    # A mistake in params.yaml must not block a forced promotion.
    with suppress(InputError):
        if project and (settings := find_pack_settings(project, version.name)):
            definitions = Definitions.from_settings(project, settings)

    def update(history: PromotionEventLog) -> list[str]:
        champion = get_champion(store, version.name)
        if history.champion != version.number:
            _append_move(history, "force", version, reason)
        elif history.paused:
            _append_move(history, "resume", version, reason)
        elif champion and describe_qualification(project, store, champion) != Qualification():
            # The alias stays, but this waives the champion's failed or unmeasured rules.
            _append_move(history, "force", version, reason)
        record_acceptance(store, version, definitions)
        return _describe_format_change(store, champion, version)

    return _update_history(store, version.name, reason, update)


def roll_back_champion(
    project: Project | None, store: RegistryClient, name: str, reason: str = ""
) -> Version:
    """Restore the previous champion, and pause automatic promotion."""
    resolve_version(store, f"{name}/latest")

    def update(history: PromotionEventLog) -> Version:
        numbers = (event.version for event in history.champions)
        earlier = [number for number in numbers if number not in (None, history.champion)]
        if not earlier:
            raise InputError(
                f"{name} has had no earlier champion, so there is nothing to roll back to. "
                "`corrsteer list` shows its versions, and `corrsteer promote` takes any of them. "
                "For the unsteered model, ask with scale 0."
            )
        version = resolve_version(store, f"{name}/{earlier[-1]}")
        identity = load_manifest(store, version).model
        if project and has_local_model_changed(identity, project):
            raise InputError(
                f"{version} was built for the files that {identity.id} held before they changed, "
                "so it cannot load here. Restore them first. If production still has them, run "
                f"`corrsteer promote {version} --force --reason TEXT`."
            )
        default_reason = f"rolled back from version {history.champion}"
        _append_move(history, "rollback", version, reason or default_reason)
        return version

    version = _update_history(store, name, reason, update)
    qualification = describe_qualification(project, store, resolve_version(store, name))
    for line in qualification.describe(str(version)):
        print_status(line)
    return version


def _describe_format_change(
    store: RegistryClient, previous: Version | None, version: Version
) -> list[str]:
    """Warn of a newer pack format, which older servers skip with only a log line."""
    previous_format = 0
    with suppress(CorrSteerError):  # The previous champion's files may be corrupt.
        previous_format = load_manifest(store, previous).format_version if previous else 0
    format_version = load_manifest(store, version).format_version
    if format_version <= max(previous_format, LAST_FORMAT_OF_FIRST_RELEASE):
        return []
    return [
        f"{version} has pack format {format_version}. Upgrade servers first: one that runs "
        "CorrSteer 0.1.0 cannot read it, and stays on its old pack."
    ]


def _update_history[Result](
    store: RegistryClient, name: str, reason: str, update: Callable[[PromotionEventLog], Result]
) -> Result:
    if len(reason) > MAX_REASON_LENGTH:
        raise InputError(
            f"--reason has {len(reason):,} characters. Shorten it to {MAX_REASON_LENGTH:,}."
        )
    return run_transaction(store, name, update)


def _append_move(history: PromotionEventLog, action: Action, version: Version, reason: str) -> None:
    history.append(Event(action, version.number, reason, version.evidence_run))


def _record_gate_result(
    store: RegistryClient, history: PromotionEventLog, version: Version, result: GateResult
) -> None:
    status, run_id = "passed" if result.verdict.passed else "refused", version.evidence_run
    if not is_recorded(history.events, version.number, result.test_hash):
        test_split = result.test_hash, result.test_size
        history.append(Event("attempt", version.number, status, run_id, *test_split))
    # A rollback may restore an earlier champion, so a refusal must not overwrite its verdict.
    was_champion = any(event.version == version.number for event in history.champions)
    if was_champion and version.number != history.champion and not result.verdict.passed:
        return
    if GateResult.from_version(version) != result:
        log_run_json(store, run_id, "verdict.json", result.to_json())
        set_version_tag(store, version, "gate", status)
        set_version_tag(store, version, VERDICT_TAG, json.dumps(result.to_json()))
