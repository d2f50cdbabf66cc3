"""Builds a version's report from the registry, without running a model, and logs it."""

from dataclasses import replace
from pathlib import Path

from corrsteer.config.loading import find_pack_settings
from corrsteer.errors import InputError
from corrsteer.pack.manifest import read_manifest
from corrsteer.pack.schemas import read_features
from corrsteer.project import Project
from corrsteer.promotion.gate_result import GateResult
from corrsteer.promotion.gate_runner import get_thresholds
from corrsteer.registry.client import RegistryClient
from corrsteer.registry.evidence import load_evidence
from corrsteer.registry.references import resolve_version
from corrsteer.registry.runs import (
    check_run_active,
    download_artifacts,
    get_run,
    log_run_text,
    open_artifact_repository,
    set_run_tag,
)
from corrsteer.registry.studies import load_study
from corrsteer.registry.versions import (
    CHAMPION,
    Version,
    get_champion,
    list_versions,
    open_pack_files,
)
from corrsteer.report.data import DIAGNOSTICS_ARTIFACTS, REPORT_FILE, FitDiagnostics, ReportData
from corrsteer.utils.console import print_status
from corrsteer.utils.io import hash_value

# On a run: a hash of the mutable inputs of its report.
REPORT_HASH_TAG = "corrsteer.report_hash"


def log_report(project: Project, store: RegistryClient, version: Version) -> None:
    """Log the report, under the pack's lock, if the verdict, champion or study has changed."""
    with store.lock(version.name):
        version = resolve_version(store, str(version))
        gate_result, run_id = GateResult.from_version(version), version.evidence_run
        run = get_run(store, run_id)
        inputs = [
            gate_result and gate_result.to_json(),
            _have_thresholds_changed(project, version),
            str(get_champion(store, version.name)),
            load_study(store, version),
        ]
        if run.data.tags.get(REPORT_HASH_TAG) == (report_hash := hash_value(inputs)):
            return
        check_run_active(store, run)
        from corrsteer.report.html import render_page  # Matplotlib is slow to import.

        page = render_page(load_version_report_data(project, store, version))
        log_run_text(store, run_id, REPORT_FILE, page)
        set_run_tag(store, run_id, REPORT_HASH_TAG, report_hash)


def load_directory_report_data(directory: Path) -> ReportData:
    manifest = read_manifest(directory)
    return ReportData(manifest.name, manifest, read_features(directory))


def load_version_report_data(
    project: Project | None, store: RegistryClient, version: Version
) -> ReportData:
    gate_result = GateResult.from_version(version)
    return replace(
        _load_with_evidence(store, version),
        diagnostics=load_diagnostics(store, version.evidence_run),
        verdict=gate_result.verdict if gate_result else None,
        thresholds_changed=_have_thresholds_changed(project, version),
        baseline_version=_load_baseline(store, version, gate_result),
        study=load_study(store, version),
    )


def _load_with_evidence(store: RegistryClient, version: Version) -> ReportData:
    with open_pack_files(store, version) as (directory, _):
        return replace(
            load_directory_report_data(directory),
            title=str(version),
            evidence=load_evidence(store, version.evidence_run),
            is_champion=CHAMPION in version.aliases,
        )


def load_diagnostics(store: RegistryClient, run: str) -> FitDiagnostics | None:
    """Return None for a run that was logged without diagnostics."""
    repository = open_artifact_repository(store, get_run(store, run))
    names = [Path(file.path).name for file in repository.list_artifacts(DIAGNOSTICS_ARTIFACTS)]
    if not names:
        return None
    with download_artifacts(store, run, DIAGNOSTICS_ARTIFACTS, names) as directory:
        return FitDiagnostics.load(directory)


def _load_baseline(
    store: RegistryClient, version: Version, gate_result: GateResult | None
) -> ReportData | None:
    """Load the champion, or the version that `version` replaced if it is the champion."""
    baseline = get_champion(store, version.name)
    if baseline and baseline.number == version.number:
        number = gate_result.champion if gate_result else None
        baseline = next((v for v in list_versions(store, version.name) if v.number == number), None)
    try:
        return _load_with_evidence(store, baseline) if baseline else None
    except InputError as error:
        print_status(f"The report leaves out the difference from {baseline}: {error}")
        return None


def _have_thresholds_changed(project: Project | None, version: Version) -> bool:
    gate_result = GateResult.from_version(version)
    settings = find_pack_settings(project, version.name) if gate_result else None
    return bool(gate_result and settings and gate_result.thresholds != get_thresholds(settings))
