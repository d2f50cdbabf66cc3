"""Hashing, atomic writes and JSON files."""

import glob
import hashlib
import json
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

PACKAGE_DIRECTORY = Path(__file__).parents[1]
# No write takes this long, so an older temporary file was left by a killed process.
STALE_FILE_SECONDS = 3600
# Reused, since `json.dumps(sort_keys=True)` creates an encoder at each call, and rows are many.
CANONICAL_JSON = json.JSONEncoder(sort_keys=True)


def hash_value(value: object) -> str:
    return hashlib.sha256(CANONICAL_JSON.encode(value).encode()).hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_stale_temporary_files(path)
    # A process id is not unique among containers that share a directory.
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.partial")
    try:
        yield temporary_path
        # Without fsync, a power failure after the rename could leave an empty file.
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _remove_stale_temporary_files(path: Path) -> None:
    for temporary_path in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        with suppress(OSError):
            if temporary_path.stat().st_mtime < time.time() - STALE_FILE_SECONDS:
                temporary_path.unlink()


def write_json(path: Path, value: object) -> None:
    with write_atomically(path) as temporary_path:
        text = json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False)
        temporary_path.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))
