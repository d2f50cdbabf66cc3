"""Runs the gate on a version, and changes the champion of a pack."""

from corrsteer.config.loading import load_pack_settings
from corrsteer.project import Project, check_name
from corrsteer.promotion.gate_result import GateResult
from corrsteer.promotion.gate_runner import run_gate_for_version
from corrsteer.promotion.transitions import (
    PromotionResult,
    force_promotion,
    promote_version,
    roll_back_champion,
)
from corrsteer.registry.client import open_store
from corrsteer.registry.references import resolve_version
from corrsteer.registry.versions import Version


def check_reference(project: Project, reference: str) -> tuple[Version, GateResult]:
    """Run the gate on the version that `reference` names, without recording the result."""
    with open_store(project) as store:
        version = resolve_version(store, reference)
        settings = load_pack_settings(project, version.name)
        return version, run_gate_for_version(project, settings, store, version)


def promote_reference(
    reference: str, *, force: bool, reason: str
) -> tuple[Version, PromotionResult | None, list[str]]:
    """Return the version, the result (None if `force` skips the gate), and notes for the user."""
    with open_store() as store:
        version = resolve_version(store, reference)
        if force:
            return version, None, force_promotion(Project.find_nearest(), store, version, reason)
        project = Project.current()
        settings = load_pack_settings(project, version.name)
        result = promote_version(project, settings, store, version, automatic=False, reason=reason)
    return version, result, result.notes


def restore_previous_champion(name: str, reason: str) -> Version:
    with open_store() as store:
        return roll_back_champion(Project.find_nearest(), store, check_name(name), reason)
