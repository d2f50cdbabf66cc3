"""Stores a version's study: one MLflow run, with a nested run for each experiment."""

import re
from typing import Any, TypedDict

from corrsteer.registry.client import RegistryClient
from corrsteer.registry.errors import MissingArtifactError
from corrsteer.registry.runs import (
    build_metrics,
    download_artifacts,
    find_run,
    get_run,
    is_active,
    set_run_tag,
)
from corrsteer.registry.versions import Version
from corrsteer.utils.io import read_json

STUDY_TAG = "corrsteer.study_run"
STUDY_FILE = "study.json"
INVALID_METRIC_CHARACTERS = re.compile(r"[^\w-]+", re.ASCII)

# One arm against the unsteered model: a "name", its metrics with intervals, and any keys of
# `report.tables.OPTIONAL_COLUMNS`. A row of the sweep also has "scale" and "benchmark".
ExperimentRow = dict[str, Any]


class ExperimentRecord(TypedDict):
    title: str
    rows: list[ExperimentRow]
    notes: list[str]
    seconds: float


def load_study(store: RegistryClient, version: Version) -> dict[str, ExperimentRecord]:
    """Return the experiments that have run on the version's current evidence, by name."""
    if (run_id := _find_study_run(store, version)) is None:
        return {}
    try:
        with download_artifacts(store, run_id, STUDY_FILE) as path:
            records: dict[str, ExperimentRecord] = read_json(path)
    except MissingArtifactError:
        return {}
    return records


def log_experiment(
    store: RegistryClient, version: Version, name: str, record: ExperimentRecord
) -> None:
    """Add `record` to the study. It replaces an earlier `name`, whose nested run is kept."""
    client, experiment_id = store.client, store.get_experiment_id(version.name)
    with store.lock(version.name):
        records, parent_id = load_study(store, version), _find_study_run(store, version)
        if parent_id is None:
            parent_id = client.create_run(experiment_id, run_name=f"study of {version}").info.run_id
        nested = client.create_run(
            experiment_id, tags={"mlflow.parentRunId": parent_id}, run_name=name
        )
        client.log_batch(nested.info.run_id, build_metrics(_flatten_metrics(record)))
        client.log_dict(nested.info.run_id, dict(record), f"{name}.json")
        client.set_terminated(nested.info.run_id)
        client.log_dict(parent_id, records | {name: record}, STUDY_FILE)
        client.set_terminated(parent_id)
        set_run_tag(store, version.evidence_run, STUDY_TAG, parent_id)


def _find_study_run(store: RegistryClient, version: Version) -> str | None:
    """Return the id of the version's study run, or None if it has none or that was deleted."""
    run_id: str | None = get_run(store, version.evidence_run).data.tags.get(STUDY_TAG)
    return run_id if run_id and is_active(find_run(store, run_id)) else None


def _flatten_metrics(record: ExperimentRecord) -> dict[str, float]:
    return {"seconds": record["seconds"]} | {
        f"{INVALID_METRIC_CHARACTERS.sub('_', row['name'])[:200]}.{key}": float(value)
        for row in record["rows"]
        for key, value in row.items()
        if isinstance(value, int | float)
    }
