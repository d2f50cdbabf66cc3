"""Distinguishes a pack's directory from a registry reference."""

import re
from os import PathLike
from pathlib import Path

from corrsteer.errors import InputError
from corrsteer.pack.manifest import MANIFEST_FILE, read_manifest
from corrsteer.project import NAME_PATTERN

REFERENCE_PATTERN = re.compile(
    rf"(?:models:/)?(?P<name>{NAME_PATTERN})(?:@(?P<alias>[\w-]+)|/(?P<version>\d+|latest))?"
)


def resolve_pack_directory(reference: str | PathLike[str]) -> Path | None:
    """Return the directory that `reference` names, or None if it is a registry reference."""
    path = Path(reference).expanduser()
    if not isinstance(reference, str) or reference.startswith((".", "/", "~")):
        return path
    if not (path / MANIFEST_FILE).is_file():
        return None
    # Preferring the directory would keep a stale download in production after a promotion.
    match = REFERENCE_PATTERN.fullmatch(reference)
    if match and match["name"] == read_manifest(path).name:
        raise InputError(
            f'"{reference}" is both a pack in the registry and a directory here. Write '
            f"./{reference} for the directory, or models:/{reference} for the registry."
        )
    return path
