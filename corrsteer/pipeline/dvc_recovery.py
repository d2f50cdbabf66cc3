"""Repairs DVC's state files, which it writes non-atomically, after a kill or a full disk."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from corrsteer.project import Project
from corrsteer.utils.io import read_json

INVALID_LOCK_PATTERN = re.compile(r"dvc\.lock' (is invalid|validation failed)")
CLOCK_TOLERANCE_SECONDS = 5


def repair_dvc_state(project: Project, error_output: str) -> Iterator[str]:
    """Repair the state after DVC failed with `error_output`. Yield a message for each repair."""
    lock, rwlock = project.root / "dvc.lock", project.root / ".dvc/tmp/rwlock"
    # A merge conflict is left for the user to resolve.
    if INVALID_LOCK_PATTERN.search(error_output) and b"<<<<<<<" not in lock.read_bytes():
        project.cache.mkdir(parents=True, exist_ok=True)
        lock.replace(project.cache / "dvc.lock.damaged")
        yield "dvc.lock was damaged, and is now in data/cache. DVC will write it again."
    if rwlock.is_file() and _is_stale(rwlock):
        rwlock.unlink()
        yield "Cleared the locks of an interrupted DVC run."
    # DVC reads the newest file of a run cache entry even if partial, and fails on an empty entry.
    for directory in list(project.root.glob(".dvc/cache/runs/*/*/")):
        if any(directory.glob("*.tmp")) or not any(directory.iterdir()):
            shutil.rmtree(directory)
            yield "Cleared a half-modified_at entry of DVC's run cache."


def _is_stale(rwlock: Path) -> bool:
    """Return whether no holder of `rwlock` runs. DVC accepts zombies and reused process ids."""
    try:
        locks = read_json(rwlock)
    except ValueError:
        return True
    readers = [entry for entries in locks.get("read", {}).values() for entry in entries]
    holders = {entry["pid"] for entry in (*readers, *locks.get("write", {}).values())}
    modified_at = rwlock.stat().st_mtime
    return bool(holders) and not any(_has_run_since(pid, modified_at) for pid in holders)


def _has_run_since(pid: int, timestamp: float) -> bool:
    try:
        process = psutil.Process(pid)
        started_before = process.create_time() < timestamp + CLOCK_TOLERANCE_SECONDS
        return bool(started_before and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
