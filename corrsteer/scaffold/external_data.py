"""Finds the paths of a new project that are outside it, and copies data into it on request."""

import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from corrsteer.data.benchmark_catalog import Values
from corrsteer.errors import InputError
from corrsteer.scaffold.task_inference import Notify

type ConfirmCopy = Callable[[list[Path]], bool]

DATA_DIRECTORY = Path("data")
# The pipeline's own output directories under data/.
RESERVED_NAMES = ("build", "cache")


def plan_data_copies(
    packs: Mapping[str, Values], root: Path, confirm_copy: ConfirmCopy, notify: Notify
) -> dict[Path, Path]:
    """Return the target of each confirmed copy, relative to `root`, and point `packs` at it."""
    tasks = [
        task for pack in packs.values() for task in (pack["task"], *pack.get("guards", {}).values())
    ]
    sources = _filter_absolute_paths(task.get("data") for task in tasks)
    copies = _choose_targets(sources, root) if sources and confirm_copy(sources) else {}
    for task in tasks:
        if target := copies.get(Path(task.get("data", ""))):
            task["data"] = target.as_posix()
    for source, target in copies.items():
        notify(f"Copied {source} to {target}. Refits read the copy, so add new rows there.")
    if sources and not copies:
        notify(
            f"{', '.join(map(str, sources))} is outside the project. Every refit reads it by its "
            "absolute path, so a clone of the project cannot. To bring it into the project, pass "
            "--copy-data to init, or move it to data/ and change its path in params.yaml."
        )
    other_settings = [task.get("benchmark") for task in tasks]
    for pack in packs.values():
        other_settings += [pack["model"]["id"], pack.get("saes", {}).get("folder")]
    if external_paths := _filter_absolute_paths(other_settings):
        listing = ", ".join(map(str, external_paths))
        notify(f"A clone needs these at the same absolute paths: {listing}.")
    return copies


def copy_data(copies: Mapping[Path, Path], root: Path) -> None:
    def list_excluded(directory: str, names: list[str]) -> list[str]:
        # The project may be inside the directory that is copied.
        return [name for name in names if name[0] == "." or Path(directory, name).resolve() == root]

    for source, target in copies.items():
        (root / target).parent.mkdir(parents=True, exist_ok=True)
        # Not the permissions: a copy of read-only data must accept new rows.
        if source.is_dir():
            shutil.copytree(
                source, root / target, ignore=list_excluded, copy_function=shutil.copyfile
            )
        else:
            shutil.copyfile(source, root / target)


def _filter_absolute_paths(settings: Iterable[str | None]) -> list[Path]:
    paths = dict.fromkeys(Path(setting) for setting in settings if setting)
    return [path for path in paths if path.is_absolute()]


def _choose_targets(sources: list[Path], root: Path) -> dict[Path, Path]:
    targets: dict[Path, Path] = {}
    for source in sources:
        name = f"{source.name}-data" if source.name in RESERVED_NAMES else source.name
        target = DATA_DIRECTORY / name
        if (root / target).exists() or target in targets.values():
            raise InputError(
                f"{source} cannot be copied, because {root / target} exists. Rename one of them, "
                "or pass --no-copy-data."
            )
        targets[source] = target
    return targets
