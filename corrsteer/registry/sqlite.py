"""The default store: a SQLite database that is created atomically and can be moved."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote

from filelock import FileLock
from mlflow import MlflowClient

from corrsteer.registry.errors import RESTORE_ADVICE, RegistryUnavailableError
from corrsteer.utils.io import write_atomically

SQLITE_URI_PREFIX = "sqlite:///"
ARTIFACTS_DIRECTORY = "artifacts"
ARTIFACT_ROOT_TAG = "corrsteer.artifact_root"
BUSY_TIMEOUT_SECONDS = 30
CORRUPTION_MESSAGE = re.compile(r"disk image is malformed|not a database|malformed database schema")


def build_sqlite_uri(path: Path) -> str:
    return SQLITE_URI_PREFIX + str(path).replace("%", "%25").replace("?", "%3F")


def parse_sqlite_path(uri: str) -> Path | None:
    if not uri.startswith(SQLITE_URI_PREFIX):
        return None
    return Path(unquote(uri.removeprefix(SQLITE_URI_PREFIX).split("?")[0])).resolve()


def get_artifact_root(path: Path) -> str:
    return (path.parent / ARTIFACTS_DIRECTORY).as_uri()


def initialize_database(path: Path, create: bool) -> str:
    """Create the database if `create` allows, check it, and return its URI."""
    if not path.exists():
        if not create:
            raise RegistryUnavailableError(
                f"No pack is registered yet: {path} does not exist. Run `corrsteer refit`."
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                # A database whose migrations were interrupted can never be opened again.
                with write_atomically(path) as temporary_path:
                    uri = build_sqlite_uri(temporary_path)
                    MlflowClient(uri, uri).search_experiments()
    check_database(path)
    relocate_artifacts(path)
    return build_sqlite_uri(path)


def check_database(path: Path) -> None:
    """Raise RegistryUnavailableError unless `file` is a complete MLflow database."""
    try:
        with closing(sqlite3.connect(path, timeout=BUSY_TIMEOUT_SECONDS)) as database:
            tables = database.execute("SELECT 1 FROM sqlite_master WHERE name = 'experiment_tags'")
            has_tables = bool(tables.fetchall())
            (page_size,) = database.execute("PRAGMA page_size").fetchone()
    except sqlite3.DatabaseError as error:
        if not CORRUPTION_MESSAGE.search(str(error)):
            raise
        raise build_corruption_error(path, str(error)) from error
    if not has_tables:
        raise build_corruption_error(path, "it is empty, or has no MLflow tables")
    # SQLite detects missing pages, but pads an incomplete last page with zeros.
    if path.stat().st_size % page_size:
        raise build_corruption_error(path, "it is truncated")


def build_corruption_error(location: Path | str, cause: str) -> RegistryUnavailableError:
    return RegistryUnavailableError(
        f"The registry's database {location} is corrupt: {cause}.\nEither {RESTORE_ADVICE}, or "
        "run `corrsteer adopt-registry` to start an empty registry. Both keep the corrupt file."
    )


def relocate_artifacts(path: Path) -> None:
    """Rewrite the absolute artifact paths of a moved store, for which MLflow has no API.

    The database is opened for writing only if it has a CorrSteer experiment with a stale path.
    """
    root, uri = get_artifact_root(path), f"{path.absolute().as_uri()}?mode=ro"
    with closing(sqlite3.connect(uri, timeout=BUSY_TIMEOUT_SECONDS, uri=True)) as database:
        query = "SELECT experiment_id, value FROM experiment_tags WHERE key = ? AND value != ?"
        moved = database.execute(query, (ARTIFACT_ROOT_TAG, root)).fetchall()
    if not moved:
        return
    rows = [{"id": key, "old": old, "new": root, "tag": ARTIFACT_ROOT_TAG} for key, old in moved]
    with closing(sqlite3.connect(path, timeout=BUSY_TIMEOUT_SECONDS)) as database, database:
        for statement in (
            "UPDATE experiments SET artifact_location = replace(artifact_location, :old, :new)"
            " WHERE experiment_id = :id",
            "UPDATE runs SET artifact_uri = replace(artifact_uri, :old, :new)"
            " WHERE experiment_id = :id",
            "UPDATE experiment_tags SET value = :new WHERE experiment_id = :id AND key = :tag",
        ):
            database.executemany(statement, rows)
