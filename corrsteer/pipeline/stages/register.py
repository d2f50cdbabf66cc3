"""Registers the pack and its evidence. Always runs, and is idempotent."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import chdir, nullcontext
from dataclasses import replace
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Any

import pandas as pd

from corrsteer.config.definitions import Definitions
from corrsteer.evaluation.results import Evidence, read_summary
from corrsteer.evaluation.summary import Summary
from corrsteer.pack.manifest import Manifest, read_manifest, write_manifest
from corrsteer.pack.schemas import KEY_COLUMNS, read_features
from corrsteer.pipeline.artifacts import BuildArtifacts
from corrsteer.pipeline.stage_inputs import RegisterInputs
from corrsteer.project import Project
from corrsteer.registry.client import get_tracking_uri, open_store
from corrsteer.registry.evidence import EVIDENCE_ARTIFACTS
from corrsteer.registry.project_record import RESOLUTION_ADVICE, list_expected_packs
from corrsteer.registry.registration import RegistrationRequest, register_pack
from corrsteer.registry.sqlite import build_sqlite_uri
from corrsteer.registry.versions import PACK_ARTIFACTS
from corrsteer.report.data import DIAGNOSTICS_ARTIFACTS, REPORT_FILE, FitDiagnostics, ReportData
from corrsteer.report.model_card import render_model_card
from corrsteer.report.tables import pair_answers
from corrsteer.utils.console import escape_control_characters, print_status
from corrsteer.utils.io import hash_file, hash_value, read_json, write_json

# Limits the table in MLflow's UI. The evidence has every answer.
MAX_LOGGED_ANSWERS = 5000


def run_stage(build: BuildArtifacts) -> None:
    inputs = RegisterInputs.read_from(build / "inputs")
    # `dvc exp run --temp` and `--queue` run in a copy of the project. DVC_ROOT is the original.
    experiment = os.environ.get("DVC_EXP_NAME")
    project = Project(Path(os.environ["DVC_ROOT"])) if experiment else build.project
    # A relative SQLite path is relative to the original project too.
    with chdir(project.root) if experiment else nullcontext():
        number = _register_build(project, build, inputs, experiment)
    write_json(build / "version.json", {"name": build.name, "version": number})


def _register_build(
    project: Project, build: BuildArtifacts, inputs: RegisterInputs, experiment: str | None
) -> int | None:
    """Return the version's number, or None in a clone that does not have its registry yet."""
    is_store_missing = (
        get_tracking_uri(project) == build_sqlite_uri(project.store) and not project.store.exists()
    )
    if is_store_missing and not experiment and build.name in list_expected_packs(project):
        print_status(
            f"{build.name} is built but NOT registered: this project has registered versions, and "
            f"its registry {project.store} is missing.\n{RESOLUTION_ADVICE}"
        )
        return None
    guards = Definitions.from_prepare_inputs(read_json(build / "inputs/prepare.json")).guards
    manifest = replace(read_manifest(build / "pack"), origin=_build_origin(build, inputs))
    summary = read_summary(build / "evidence")
    request = RegistrationRequest(
        manifest,
        evidence_hash=hash_value(
            [*map(hash_file, sorted((build / "evidence").iterdir())), *guards.items()]
        ),
        parameters=dict(
            _flatten_keys(inputs.settings | {"variant": manifest.variant, "scale": manifest.scale})
        ),
        metrics=_collect_metrics(build, summary),
        description=render_model_card(manifest, summary),
        serving={} if manifest.model.revision else {"root": str(project.root)},
        write_artifacts=lambda directory: _write_artifacts(build, manifest, directory),
        experiment=experiment,
    )
    with open_store(project, create=True) as store, tempfile.TemporaryDirectory() as directory:
        version, is_new = register_pack(store, request, Path(directory))
    print_status(f"Registered {version}." if is_new else f"{version} is registered already.")
    return version.number


def _build_origin(build: BuildArtifacts, inputs: RegisterInputs) -> dict[str, Any]:
    head = subprocess.run(
        ["git", "rev-parse", "--verify", "--quiet", "HEAD"],
        cwd=build.project.root,
        capture_output=True,
        text=True,
    )
    code_hashes = [read_json(p)["code_hash"] for p in sorted((build / "inputs").glob("*.json"))]
    libraries = ("corrsteer", "torch", "transformers", "sae-lens")
    return {
        "data": Path(inputs.settings["task"]["data"]).name or ".",
        "data_hash": inputs.data_hashes["task"],
        "dtype": inputs.settings["model"]["dtype"],
        "seed": inputs.settings["seed"],
        "code_hash": hash_value(code_hashes),
        "git_commit": head.stdout.strip() or None,
        **{name: installed_version(name) for name in libraries},
    }


def _collect_metrics(build: BuildArtifacts, summary: Summary) -> dict[str, float]:
    sections = {
        "test": summary.test.to_dict(),
        "kept": summary.drift.to_dict(),
        "arm": {arm.arm.replace(",", "").replace(" ", "_"): arm.steered for arm in summary.arms},
        "fires_on": {
            name.replace(" ", "_"): rate
            for name, rate in (summary.trigger.fires_on if summary.trigger else {}).items()
        },
        "guard": {name: result.gain for name, result in summary.guards.items()},
        "examples": read_json(build / "metrics/prepare.json"),
        "saes": read_json(build / "metrics/saes.json"),
    }
    return dict(_flatten_keys(sections | read_json(build / "metrics/calibrate.json")))


def _flatten_keys(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flatten_keys(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _write_artifacts(build: BuildArtifacts, manifest: Manifest, directory: Path) -> None:
    # Matplotlib is slow to import, and most runs of this stage have nothing to add.
    from corrsteer.report.charts import draw_arms, draw_trials, save_chart
    from corrsteer.report.html import write_page
    from corrsteer.report.sections import build_arm_rows

    write_manifest(shutil.copytree(build / "pack", directory / PACK_ARTIFACTS), manifest)
    evidence = Evidence.load(shutil.copytree(build / "evidence", directory / EVIDENCE_ARTIFACTS))
    shutil.copytree(build / "inputs", directory / "inputs")
    features = read_features(build / "pack")
    tables = {
        "features": features,
        "variants": pd.DataFrame(arm.to_dict() for arm in evidence.summary.arms),
        "answers": pair_answers(evidence).head(MAX_LOGGED_ANSWERS),
    }
    for name, table in tables.items():
        escaped = table.map(
            lambda cell: escape_control_characters(cell) if isinstance(cell, str) else cell
        )
        escaped.to_json(directory / f"{name}.table.json", orient="split", index=False)
    diagnostics = _build_diagnostics(build, features)
    diagnostics.save(directory / DIAGNOSTICS_ARTIFACTS)
    save_chart(directory / "variants.png", draw_arms, build_arm_rows(evidence))
    save_chart(directory / "calibration.png", draw_trials, diagnostics.trials)
    report_data = ReportData(manifest.name, manifest, features, evidence, diagnostics)
    write_page(directory / REPORT_FILE, report_data)


def _build_diagnostics(build: BuildArtifacts, features: pd.DataFrame) -> FitDiagnostics:
    # Their schemas would import torch. `FitDiagnostics.save` validates the retained columns.
    finalists = pd.read_parquet(build / "finalists.parquet", columns=["variant", *KEY_COLUMNS])
    correlations = pd.read_parquet(build / "features.parquet", columns=[*KEY_COLUMNS, "r"])
    trials = pd.read_json(build / "plots/trials.json")
    examples = pd.concat(map(build.read_examples, ("fit", "validation")))
    return FitDiagnostics.from_build(features, finalists, correlations, examples, trials)
