"""Recovers from a missing, corrupt or different registry, by restoring or adopting one."""

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from corrsteer.errors import InputError
from corrsteer.project import Project
from corrsteer.registry.backups import DATABASE_FILE, open_backup
from corrsteer.registry.client import RegistryClient, get_registry_uri, get_tracking_uri, open_store
from corrsteer.registry.errors import RegistryUnavailableError
from corrsteer.registry.event_log import PromotionEventLog
from corrsteer.registry.identity import matches_records, replace_record
from corrsteer.registry.project_record import (
    PackRecord,
    find_records,
    list_expected_packs,
    protect_store,
)
from corrsteer.registry.registration import create_history_run
from corrsteer.registry.runs import find_run
from corrsteer.registry.sqlite import ARTIFACTS_DIRECTORY, build_sqlite_uri, parse_sqlite_path
from corrsteer.registry.transfer import copy_registered_pack, needs_copy
from corrsteer.registry.versions import EVENT_LOG_TAG, find_registered_model, list_registered_packs

# The database is first: without it, a store is missing rather than inconsistent.
STORE_ENTRIES = (
    *(DATABASE_FILE + suffix for suffix in ("", "-journal", "-wal", "-shm")),
    ARTIFACTS_DIRECTORY,
)


@dataclass(frozen=True)
class RecoveryResult:
    registry_uri: str
    packs: list[str]
    previous_store: Path | None  # where the store that was replaced is kept
    outdated_packs: list[str]  # whose history lacks events that the project had recorded


def restore_backup(project: Project | None, path: Path, *, force: bool) -> RecoveryResult:
    """Replace the project's default store with a backup, or add its packs to another registry."""
    uri, registry_uri = get_tracking_uri(project), get_registry_uri(project)
    default_project = project if project and _uses_default_store(project) else None
    directory = default_project.store.parent if default_project else None
    if directory:
        directory.mkdir(parents=True, exist_ok=True)
    previous_store = None
    with open_backup(path, directory) as database, ExitStack() as stack:
        source = stack.enter_context(open_store(uri=build_sqlite_uri(database)))
        names = list_registered_packs(source)
        if project and not force:
            _check_origin(project, source, path)
        if default_project:
            lock_store = replace(source, uri=build_sqlite_uri(default_project.store.resolve()))
            for name in names:
                stack.enter_context(lock_store.lock(name))
            previous_store = _archive_store(default_project)
            for entry in (ARTIFACTS_DIRECTORY, DATABASE_FILE):
                if (database.parent / entry).exists():
                    (database.parent / entry).rename(default_project.store.parent / entry)
        with open_store(create=True, uri=uri, registry_uri=registry_uri) as target:
            if not default_project:
                for name in [name for name in names if needs_copy(source, target, name)]:
                    copy_registered_pack(source, target, name)
            outdated = _record_packs(project, target, names) if project else []
            return RecoveryResult(target.registry_uri, names, previous_store, outdated)


def adopt_registry(project: Project, configured_packs: list[str]) -> RecoveryResult:
    """Record the configured registry as the project's, creating what is missing from it."""
    uri, registry_uri = get_tracking_uri(project), get_registry_uri(project)
    previous_store = None
    if _uses_default_store(project):
        try:
            with open_store(uri=uri) as store:
                list_registered_packs(store)
        except RegistryUnavailableError:
            previous_store = _archive_store(project)
    with open_store(create=True, uri=uri, registry_uri=registry_uri) as store:
        names = sorted({*list_expected_packs(project), *configured_packs})
        outdated = _record_packs(project, store, names)
        registered = sorted(set(names) & set(list_registered_packs(store)))
        return RecoveryResult(store.registry_uri, registered, previous_store, outdated)


def _uses_default_store(project: Project) -> bool:
    uris = get_tracking_uri(project), get_registry_uri(project)
    return all(parse_sqlite_path(uri) == project.store.resolve() for uri in uris)


def _check_origin(project: Project, backup: RegistryClient, path: Path) -> None:
    """Raise InputError if the project has a registry, and `backup` is not a backup of it."""
    expected = list_expected_packs(project)
    models = [model for name in expected if (model := find_registered_model(backup, name))]
    is_foreign = not all(matches_records(m, find_records(project, m.name)) for m in models)
    if is_foreign or (expected and not models):
        raise InputError(
            f"FILE {path} is a backup of another registry than the one in which this project "
            f"registered {', '.join(expected)}. Name another file, or pass --force to use it."
        )


def _archive_store(project: Project) -> Path | None:
    """Move the default store into a subdirectory, which git ignores and `git clean` skips."""
    directory = project.store.parent
    if not (entries := [name for name in STORE_ENTRIES if (directory / name).exists()]):
        return None
    protect_store(project)
    prefix = f"replaced-{datetime.now(UTC):%Y%m%dT%H%M%SZ}-"
    destination = Path(tempfile.mkdtemp(prefix=prefix, dir=directory))
    for name in entries:
        (directory / name).rename(destination / name)
    return destination


def _record_packs(project: Project, store: RegistryClient, names: list[str]) -> list[str]:
    """Record the packs as `store` has them. Return those that lack events recorded before."""
    protect_store(project)
    outdated = []
    for name in names:
        record, events = PackRecord(), []
        if (model := find_registered_model(store, name)) and EVENT_LOG_TAG in model.tags:
            if find_run(store, model.tags[EVENT_LOG_TAG]) is None:
                run_id = create_history_run(store, name)
                store.client.set_registered_model_tag(name, EVENT_LOG_TAG, run_id)
            event_log = PromotionEventLog(store, name)
            record, events = event_log.to_record(), event_log.events
        if not all(previous.is_prefix_of(events) for previous in find_records(project, name)):
            outdated.append(name)
        replace_record(replace(store, project=project), name, record)
    return outdated
