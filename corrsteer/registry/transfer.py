"""Copies a pack between registries through MLflow's API: its runs, versions and history."""

import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from mlflow.entities import Param, Run, RunTag, ViewType
from mlflow.entities.model_registry import RegisteredModel

from corrsteer.errors import InputError, TransientError
from corrsteer.registry.client import RegistryClient
from corrsteer.registry.event_log import MAX_WRITE_ATTEMPTS, PromotionEventLog
from corrsteer.registry.identity import COPIED_FROM_TAG, list_history_runs
from corrsteer.registry.runs import build_metrics, get_run, is_active, open_artifact_repository
from corrsteer.registry.versions import (
    EVENT_LOG_TAG,
    PACK_ARTIFACTS,
    find_registered_model,
    iterate_pages,
    search_model_versions,
)
from corrsteer.utils.privacy import redact_credentials

RUN_ID = re.compile(r"\b[0-9a-f]{32}\b")
ARTIFACTS_WITH_RUN_IDS = (f"{PACK_ARTIFACTS}/MLmodel", "verdict.json")


def needs_copy(source: RegistryClient, target: RegistryClient, name: str) -> bool:
    """Return False if `target` has a copy of the pack. Raise if it has another model so named."""
    if (model := find_registered_model(target, name)) is None:
        return True
    record = PromotionEventLog(source, name).to_record()
    is_copy = EVENT_LOG_TAG in model.tags and record.history_run in list_history_runs(model)
    if is_copy and record.is_prefix_of(PromotionEventLog(target, name).events):
        return False
    raise InputError(
        f"The registry at {redact_credentials(target.registry_uri)} already has a model "
        f'"{name}", which a restore never replaces. Rename that model in MLflow and restore again.'
    )


def copy_registered_pack(source: RegistryClient, target: RegistryClient, name: str) -> None:
    """Copy pack `name` with its version numbers. It appears in `target` only when complete."""
    # A version is created after its run, and an event after its version: read in reverse order.
    history, model = _read_history_and_aliases(source, name)
    versions = search_model_versions(source, name)
    query = {"experiment_ids": [history.info.experiment_id], "run_view_type": ViewType.ALL}
    all_runs = iterate_pages(source.client.search_runs, **query)
    runs = [history, *(run for run in all_runs if run.info.run_id != history.info.run_id)]
    client, experiment_id = target.client, target.get_experiment_id(name)
    run_ids: dict[str, str] = {}
    for run in runs:
        created = client.create_run(experiment_id, run.info.start_time, run_name=run.info.run_name)
        run_ids[run.info.run_id] = created.info.run_id

    def remap_ids(text: str) -> str:
        return RUN_ID.sub(lambda match: run_ids.get(match[0], match[0]), text)

    for run in runs:
        _copy_run(source, target, run, remap_ids)

    staging_name = f"{name}.incomplete"
    if find_registered_model(target, staging_name):
        client.delete_registered_model(staging_name)
    tags = {key: remap_ids(value) for key, value in model.tags.items()}
    tags[COPIED_FROM_TAG] = json.dumps(list_history_runs(model))
    client.create_registered_model(staging_name, tags, model.description)
    # MLflow assigns the numbers, so a deleted version is created and deleted again. That includes
    # any after the last remaining version that the history names.
    logged_numbers = [event.version or 0 for event in PromotionEventLog(source, name).events]
    copied = set()
    for number in range(1, max([0, *versions, *logged_numbers]) + 1):
        if (version := versions.get(number)) and version.run_id in run_ids:
            run_id = run_ids[version.run_id]
            tags = {key: remap_ids(value) for key, value in version.tags.items()}
            uri, description = f"runs:/{run_id}/{PACK_ARTIFACTS}", version.description
            client.create_model_version(staging_name, uri, run_id, tags, description=description)
            copied.add(number)
        else:
            run_id = run_ids[history.info.run_id]
            client.create_model_version(staging_name, f"runs:/{run_id}/{PACK_ARTIFACTS}", run_id)
            client.delete_model_version(staging_name, str(number))
    for alias, number in model.aliases.items():
        if int(number) in copied:
            client.set_registered_model_alias(staging_name, alias, str(number))
    client.rename_registered_model(staging_name, name)


def _read_history_and_aliases(store: RegistryClient, name: str) -> tuple[Run, RegisteredModel]:
    """Return the history run and the model as they were at one moment."""
    run_id = PromotionEventLog(store, name).run_id
    for _ in range(MAX_WRITE_ATTEMPTS):
        history, model = get_run(store, run_id), store.client.get_registered_model(name)
        if get_run(store, run_id).data.params == history.data.params:
            return history, model
    raise TransientError(f"The history of {name} kept changing while it was read. Run again.")


def _copy_run(
    source: RegistryClient, target: RegistryClient, run: Run, remap_ids: Callable[[str], str]
) -> None:
    client, run_id = target.client, remap_ids(run.info.run_id)
    client.log_batch(
        run_id,
        build_metrics(run.data.metrics),
        [Param(key, remap_ids(value)) for key, value in run.data.params.items()],
        [RunTag(key, remap_ids(value)) for key, value in run.data.tags.items()],
    )
    if run.inputs and run.inputs.dataset_inputs:
        client.log_inputs(run_id, run.inputs.dataset_inputs)
    if (repository := open_artifact_repository(source, run)).list_artifacts(None):
        with tempfile.TemporaryDirectory() as directory:
            repository.download_artifacts("", directory)
            for path in (Path(directory, name) for name in ARTIFACTS_WITH_RUN_IDS):
                if path.is_file():
                    path.write_text(remap_ids(path.read_text(encoding="utf-8")), encoding="utf-8")
            client.log_artifacts(run_id, directory)
    client.set_terminated(run_id, run.info.status, run.info.end_time)
    if not is_active(run):
        client.delete_run(run_id)
