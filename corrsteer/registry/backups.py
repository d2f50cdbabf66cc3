"""The backup file: a ZIP archive of a SQLite store, with its database and its artifacts."""

import json
import sqlite3
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

from corrsteer.errors import InputError
from corrsteer.registry.client import RegistryClient, open_store
from corrsteer.registry.identity import check_expected_packs
from corrsteer.registry.sqlite import (
    ARTIFACTS_DIRECTORY,
    BUSY_TIMEOUT_SECONDS,
    build_corruption_error,
    build_sqlite_uri,
    parse_sqlite_path,
)
from corrsteer.registry.transfer import copy_registered_pack
from corrsteer.registry.versions import list_registered_packs
from corrsteer.utils.io import write_atomically

BACKUP_FORMAT_VERSION = 1
HEADER_FILE = "corrsteer-backup.json"
DATABASE_FILE = "mlflow.db"


def write_backup(store: RegistryClient, path: Path) -> list[str]:
    """Write the registry to `path`, atomically, and return the names of its packs."""
    if path.exists() and not _is_replaceable(path):
        raise InputError(f"FILE {path} exists and is not a CorrSteer backup. Name a new file.")
    database = parse_sqlite_path(store.uri) if store.uri == store.registry_uri else None
    if database and path.resolve().is_relative_to(database.parent / ARTIFACTS_DIRECTORY):
        raise InputError(f"FILE {path} is inside the store's artifacts. Name a file outside them.")
    check_expected_packs(store)
    if not (names := list_registered_packs(store)):
        raise InputError("The registry has no pack to back up. Run `corrsteer refit`.")
    with ExitStack() as stack:
        # Reports, verdicts and studies are overwritten in place, under these locks.
        for name in names:
            stack.enter_context(store.lock(name))
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        snapshot = directory / DATABASE_FILE
        if database:
            _snapshot_database(database, snapshot)
            directory = database.parent
        else:
            with open_store(create=True, uri=build_sqlite_uri(snapshot)) as target:
                for name in names:
                    copy_registered_pack(store, target, name)
        # After the snapshot: a version's files are complete before the database names it.
        _write_archive(path, snapshot, directory)
    return names


@contextmanager
def open_backup(path: Path, parent_directory: Path | None = None) -> Iterator[Path]:
    """Extract and verify a backup in a temporary directory, and yield its database."""
    if not path.is_file():
        raise InputError(f"FILE {path} is not a file. Name one that `corrsteer backup` wrote.")
    with tempfile.TemporaryDirectory(prefix=".restore-", dir=parent_directory) as directory:
        database = Path(directory, DATABASE_FILE)
        try:
            with ZipFile(path) as archive:
                version = json.loads(archive.read(HEADER_FILE))["format_version"]
                if version != BACKUP_FORMAT_VERSION:
                    raise InputError(
                        f"The backup {path} has format {version!r}, and this release reads "
                        f"format {BACKUP_FORMAT_VERSION}. Upgrade CorrSteer."
                    )
                for name in archive.namelist():
                    is_artifact = name.startswith(f"{ARTIFACTS_DIRECTORY}/")
                    is_allowed = is_artifact or name in (HEADER_FILE, DATABASE_FILE)
                    if not is_allowed or ".." in name.split("/"):
                        raise ValueError(f"unexpected entry {name!r}")
                archive.getinfo(DATABASE_FILE)
                archive.extractall(directory)  # It checks each file's CRC, and creates no links.
        except (BadZipFile, KeyError, TypeError, ValueError, EOFError, zlib.error) as error:
            raise InputError(
                f"FILE {path} is not a complete CorrSteer backup: {error}. Nothing was changed. "
                "Name a file that `corrsteer backup` wrote."
            ) from error
        yield database


def _snapshot_database(database: Path, snapshot: Path) -> None:
    with (
        closing(sqlite3.connect(database, timeout=BUSY_TIMEOUT_SECONDS)) as source,
        closing(sqlite3.connect(snapshot)) as target,
    ):
        # `backup` retries a locked database without limit; taking the read lock first times out.
        source.execute("BEGIN")
        source.execute("SELECT count(*) FROM sqlite_master").fetchall()
        source.backup(target)
        source.rollback()
        (result,) = target.execute("PRAGMA quick_check(1)").fetchone()
    if result != "ok":
        raise build_corruption_error(database, result)


def _write_archive(path: Path, database: Path, store_directory: Path) -> None:
    with (
        write_atomically(path) as temporary_path,
        ZipFile(temporary_path, "w", ZIP_DEFLATED, strict_timestamps=False) as archive,
    ):
        archive.writestr(HEADER_FILE, json.dumps({"format_version": BACKUP_FORMAT_VERSION}))
        archive.write(database, DATABASE_FILE)
        for file in sorted((store_directory / ARTIFACTS_DIRECTORY).rglob("*")):
            with suppress(FileNotFoundError):  # Another writer's temporary file.
                if file.is_file():
                    archive.write(file, file.relative_to(store_directory))


def _is_replaceable(path: Path) -> bool:
    """Return whether `path` is an empty file or an earlier backup."""
    if not path.is_file():
        return False
    with suppress(BadZipFile), ZipFile(path) as archive:
        return HEADER_FILE in archive.namelist()
    return path.stat().st_size == 0
