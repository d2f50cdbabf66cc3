"""Compares the open registry with the project's record of it, and updates that record."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mlflow.entities.model_registry import RegisteredModel

from corrsteer.registry.client import RegistryClient
from corrsteer.registry.errors import RegistryUnavailableError
from corrsteer.registry.events import parse_events
from corrsteer.registry.project_record import (
    RECORD_FILE,
    RESOLUTION_ADVICE,
    PackRecord,
    find_local_path,
    find_records,
    hash_version_file,
    list_expected_packs,
    list_record_paths,
    read_records,
    read_register_stages,
    write_record,
)
from corrsteer.registry.runs import find_run
from corrsteer.registry.versions import EVENT_LOG_TAG, find_registered_model, list_versions
from corrsteer.utils.privacy import redact_credentials

# On a registered model, as JSON: the history runs of the registries that it was copied from.
COPIED_FROM_TAG = "corrsteer.copied_from"


def list_history_runs(model: RegisteredModel) -> list[str]:
    """Return the model's history run, followed by those that it is a copy of."""
    return [model.tags[EVENT_LOG_TAG], *json.loads(model.tags.get(COPIED_FROM_TAG, "[]"))]


def matches_records(model: RegisteredModel, records: list[PackRecord]) -> bool:
    """Return whether each of `records` names the model's history run, its original, or none."""
    return all(record.history_run in (None, *list_history_runs(model)) for record in records)


def check_registry(store: RegistryClient, name: str) -> None:
    """Raise RegistryUnavailableError unless pack `name` has the history that the project recorded.

    A registry that passes is recorded in the git directory, so no read changes a tracked file.
    """
    if (project := store.project) is None:
        return
    # Read before the registry: a concurrent writer updates the record after the registry.
    is_expected, records = name in list_expected_packs(project), find_records(project, name)
    version_file_hashes = read_register_stages(project)
    if not is_expected and not store.is_default:
        return
    model = find_registered_model(store, name)
    if model is None or EVENT_LOG_TAG not in model.tags:
        if is_expected:
            raise _build_error(store, name, "has no such model: it is another, or that was deleted")
        return
    if not matches_records(model, records):
        raise _build_error(store, name, "is another registry: its history is not the recorded one")
    if not records and (md5 := version_file_hashes.get(name)):
        latest = max((version.number for version in list_versions(store, name)), default=0)
        if md5 not in {hash_version_file(name, number) for number in (None, *range(latest + 1))}:
            raise _build_error(store, name, "lacks the version that dvc.lock records")
    # Without a history the alias can still be served. `PromotionEventLog` rejects promotions.
    if (run := find_run(store, model.tags[EVENT_LOG_TAG])) is None:
        return
    events = parse_events(run.data.params)
    for record in records:
        if not record.is_prefix_of(events):
            cause = f"is stale: it lacks event {record.event_count} of the history"
            raise _build_error(store, name, cause)
    if path := find_local_path(project):
        hashes = frozenset().union(*(record.rolled_back_hashes for record in records))
        record = PackRecord.from_events(run.info.run_id, events, hashes)
        if read_records(path).get(name) != record:
            _advance_records(store, [path], name, record)


def check_expected_packs(store: RegistryClient) -> None:
    for name in list_expected_packs(store.project) if store.project else ():
        check_registry(store, name)


def check_registry_for_build(store: RegistryClient, name: str) -> None:
    """Check pack `name`. A new pack belongs in the registry that has the project's other packs."""
    if store.project and name not in list_expected_packs(store.project):
        check_expected_packs(store)
    check_registry(store, name)


def get_recorded_rollbacks(store: RegistryClient, name: str) -> frozenset[str]:
    records = find_records(store.project, name) if store.project else []
    return frozenset().union(*(record.rolled_back_hashes for record in records))


def update_record(
    store: RegistryClient, name: str, record: PackRecord, *, add: bool = False
) -> None:
    """Record a write to the registry. Without `add`, skip a pack that is not the project's."""
    project = store.project
    if project and (add or store.is_default or name in list_expected_packs(project)):
        _advance_records(store, list_record_paths(project), name, record)


def replace_record(store: RegistryClient, name: str, record: PackRecord) -> None:
    """Overwrite the record of pack `name`, keeping its hashes of rolled-back packs."""
    hashes = record.rolled_back_hashes | get_recorded_rollbacks(store, name)
    with store.lock(RECORD_FILE):
        for path in list_record_paths(store.project) if store.project else ():
            write_record(path, name, replace(record, rolled_back_hashes=hashes))


def _advance_records(
    store: RegistryClient, paths: list[Path], name: str, record: PackRecord
) -> None:
    for path in paths:
        # A record is a lower bound, so a read-only checkout may keep an older one.
        with suppress(OSError), store.lock(RECORD_FILE):
            if read_records(path).get(name, record).event_count <= record.event_count:
                write_record(path, name, record)


def _build_error(store: RegistryClient, name: str, cause: str) -> RegistryUnavailableError:
    return RegistryUnavailableError(
        f"This project has registered versions of {name}, but the registry at "
        f"{redact_credentials(store.registry_uri)} {cause}.\n{RESOLUTION_ADVICE}"
    )
