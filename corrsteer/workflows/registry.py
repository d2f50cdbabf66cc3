"""Lists, backs up and adopts the registry. Imports no torch."""

from pathlib import Path
from typing import Any

from corrsteer.config.loading import list_pack_names
from corrsteer.errors import InputError
from corrsteer.project import Project, check_name
from corrsteer.promotion.gate_result import GateResult
from corrsteer.promotion.qualification import describe_qualification
from corrsteer.registry.backups import write_backup
from corrsteer.registry.client import RegistryClient, has_store, open_store
from corrsteer.registry.event_log import PromotionEventLog
from corrsteer.registry.identity import check_expected_packs
from corrsteer.registry.recovery import RecoveryResult, adopt_registry
from corrsteer.registry.references import resolve_version
from corrsteer.registry.runs import check_run_active, get_run
from corrsteer.registry.versions import (
    CHAMPION,
    EXPERIMENT_TAG,
    Version,
    list_registered_packs,
    list_versions,
)


def create_backup(path: Path) -> list[str]:
    """Write the registry to `path`, and return the names of its packs."""
    with open_store() as store:
        return write_backup(store, path)


def adopt_current_registry(project: Project) -> RecoveryResult:
    return adopt_registry(project, list_pack_names(project))


def describe_history(name: str) -> list[dict[str, Any]]:
    """Return a JSON document for each change of the pack's champion, oldest first."""
    with open_store() as store:
        resolve_version(store, f"{check_name(name)}/latest")  # Raises for an unknown pack.
        events = PromotionEventLog(store, name).moves
    return [
        {"when": e.when, "who": e.who, "action": e.action, "version": e.version, "reason": e.reason}
        for e in events
    ]


def describe_registered_packs() -> tuple[list[dict[str, Any]], list[str]]:
    """Return each pack's JSON document, and a note for each problem found."""
    if not has_store():
        return [], []
    notes: list[str] = []
    with open_store() as store:
        check_expected_packs(store)
        return [_describe_pack(store, name, notes) for name in list_registered_packs(store)], notes


def _describe_pack(store: RegistryClient, name: str, notes: list[str]) -> dict[str, Any]:
    """Return the pack's JSON, and append what is wrong with it or its versions to `notes`."""
    paused, error = None, None
    try:
        event_log = PromotionEventLog(store, name)
        paused = event_log.paused
        event_log.check_writable()
    except InputError as cause:
        error = str(cause)
        notes.append(f"{name}: {error}")
    versions = [_describe_version(store, version, notes) for version in list_versions(store, name)]
    return {"name": name, "paused": paused, "error": error, "versions": versions}


def _describe_version(store: RegistryClient, version: Version, notes: list[str]) -> dict[str, Any]:
    metrics, error = {}, None
    try:
        run = get_run(store, version.evidence_run)
        metrics = run.data.metrics
        check_run_active(store, run)
        if version.run != version.evidence_run:
            check_run_active(store, get_run(store, version.run))
    except InputError as cause:
        error = str(cause)
        notes.append(f"{version}: {error}")
    qualification = describe_qualification(store.project, store, version)
    if CHAMPION in version.aliases:
        notes += qualification.describe(str(version))
    gate = version.tags["gate"] if GateResult.from_version(version) else None
    return {
        "version": version.number,
        "aliases": version.aliases,
        "variant": version.tags["variant"],
        "unsteered": metrics.get("test.unsteered"),
        "steered": metrics.get("test.steered"),
        "gate": "disqualified" if qualification.problems else gate,
        "problems": qualification.problems,
        "warnings": qualification.warnings,
        "experiment": version.tags.get(EXPERIMENT_TAG),
        "error": error,
    }
