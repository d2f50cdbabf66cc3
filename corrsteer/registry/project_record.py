"""The project's record of its registry, used to detect a missing, stale or different one.

It is stored twice: in `mlflow/registry.json`, which clones receive, and in the git directory, which
neither `git clean` nor `git checkout` changes. This module does not import MLflow.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from corrsteer.project import NAME_PATTERN, Project
from corrsteer.registry.errors import RESTORE_ADVICE, RegistryUnavailableError
from corrsteer.registry.events import Event
from corrsteer.utils.io import read_json, write_json

RECORD_FILE = "registry.json"
REGISTER_STAGE = re.compile(rf"^  register@({NAME_PATTERN}):$((?:\n    .*)*)", re.MULTILINE)
VERSION_FILE_MD5 = re.compile(r"/version\.json\s+hash: md5\s+md5: '?(\w+)")
RESOLUTION_ADVICE = (
    "Nothing is promoted until you do one of these:\n"
    "  set MLFLOW_TRACKING_URI to the project's registry (or unset it, for mlflow/store/),\n"
    f"  {RESTORE_ADVICE},\n"
    "  or run `corrsteer adopt-registry` to continue with this registry as it is."
)


@dataclass(frozen=True)
class PackRecord:
    history_run: str | None = None  # None if the registry is known not to have the pack
    event_count: int = 0
    last_event_nonce: str | None = None
    # Pack hashes, since a version number does not outlive its version or its registry.
    rolled_back_hashes: frozenset[str] = frozenset()

    @classmethod
    def from_events(cls, history_run: str, events: Sequence[Event], hashes: Iterable[str]) -> Self:
        nonce = events[-1].nonce if events else None
        return cls(history_run, len(events), nonce, frozenset(hashes))

    def is_prefix_of(self, events: Sequence[Event]) -> bool:
        """Return whether `events` include the last recorded event."""
        return self.last_event_nonce in (None, *(event.nonce for event in events))

    def to_dict(self) -> dict[str, Any]:
        return {
            "history_run": self.history_run,
            "event_count": self.event_count,
            "last_event_nonce": self.last_event_nonce,
            "rolled_back_hashes": sorted(self.rolled_back_hashes),
        }

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Self:
        return cls(
            content["history_run"],
            int(content["event_count"]),
            content["last_event_nonce"],
            frozenset(content["rolled_back_hashes"]),
        )


def get_tracked_path(project: Project) -> Path:
    return project.root / "mlflow" / RECORD_FILE


def find_local_path(project: Project) -> Path | None:
    """Return the record's path in the git directory, or None outside a git repository."""
    root = project.root.resolve()
    for directory in (root, *root.parents):
        git_directory = directory / ".git"
        if git_directory.is_file():  # A linked worktree or a submodule.
            git_directory = directory / git_directory.read_text().removeprefix("gitdir:").strip()
        if (git_directory / "HEAD").is_file():
            return git_directory / "corrsteer" / root.relative_to(directory) / RECORD_FILE
    return None


def list_record_paths(project: Project) -> list[Path]:
    return [path for path in (get_tracked_path(project), find_local_path(project)) if path]


def read_records(path: Path) -> dict[str, PackRecord]:
    if not path.is_file():
        return {}
    try:
        return {name: PackRecord.from_dict(r) for name, r in read_json(path)["packs"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise RegistryUnavailableError(
            f"{path}, the record of the project's registry, is not valid ({error!r}). "
            "After a merge conflict, keep the side with the larger event_count. Otherwise restore "
            "the file from git, or delete it."
        ) from error


def write_record(path: Path, name: str, record: PackRecord) -> None:
    records = read_records(path)
    if records.get(name) != record:
        records[name] = record
        write_json(path, {"packs": {key: records[key].to_dict() for key in sorted(records)}})


def find_records(project: Project, name: str) -> list[PackRecord]:
    files = map(read_records, list_record_paths(project))
    return [records[name] for records in files if name in records]


def delete_local_record(project: Project) -> None:
    """Delete the record that an earlier project at this path left in the git directory."""
    if path := find_local_path(project):
        path.unlink(missing_ok=True)


def read_register_stages(project: Project) -> dict[str, str | None]:
    """Return the md5 of version.json for each pack whose `register` stage is in dvc.lock.

    This is the only record in a project of release 0.1.0. It is matched as text, because a
    serving install may have no YAML parser, and a crash can truncate dvc.lock.
    """
    path = project.root / "dvc.lock"
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    return {
        name: match[1] if (match := VERSION_FILE_MD5.search(stage)) else None
        for name, stage in REGISTER_STAGE.findall(text)
    }


def hash_version_file(name: str, number: int | None) -> str:
    """Return the md5 that dvc.lock has after the `register` stage wrote version `number`."""
    text = json.dumps({"name": name, "version": number}, indent=2) + "\n"
    return hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()


def list_expected_packs(project: Project) -> list[str]:
    """Return the packs that the project has registered, which its registry must have."""
    files = [read_records(path) for path in list_record_paths(project)]
    recorded = {name for records in files for name, r in records.items() if r.history_run}
    return sorted(recorded | set(read_register_stages(project)).difference(*files))


def protect_store(project: Project) -> None:
    """Make the default store an empty, bare git repository, which `git clean -xfd` skips."""
    marker = project.store.parent / ".git"
    if not project.store.is_file():
        return
    with suppress(OSError):  # `git clean` cannot delete a read-only directory either.
        for name in ("objects", "refs"):
            (marker / name).mkdir(parents=True, exist_ok=True)
        if not (marker / "HEAD").is_file():
            (marker / "config").write_text("[core]\n\tbare = true\n")
            (marker / "HEAD").write_text("ref: refs/heads/main\n")
