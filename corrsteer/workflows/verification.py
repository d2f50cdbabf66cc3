"""Verifies a pack directory. Imports neither torch nor pandas."""

from pathlib import Path

from corrsteer.errors import InputError
from corrsteer.pack.manifest import Manifest, read_manifest


def verify_pack_directory(directory: Path) -> Manifest | InputError:
    """Return the manifest if the files match their hashes, and otherwise the error."""
    if not directory.is_dir():
        raise InputError(f"DIR {directory} is not a directory.")
    try:
        return read_manifest(directory)
    except InputError as error:
        return error
