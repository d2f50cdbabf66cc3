"""Steering packs: SAE features that correlate with task success, added during generation."""

from importlib import import_module
from os import PathLike
from typing import TYPE_CHECKING, Any

from corrsteer.errors import CorrSteerError, InputError

if TYPE_CHECKING:
    from corrsteer.data.grading import grade
    from corrsteer.pack.pack import Pack, steer, steer_rows
    from corrsteer.serving.alias_poller import follow

__all__ = ["CorrSteerError", "InputError", "follow", "grade", "load_pack", "steer", "steer_rows"]
# Imported on first use: importing torch takes seconds, and the command line may not need it.
_LAZY_EXPORTS = {
    "follow": "serving.alias_poller",
    "grade": "data.grading",
    "steer": "pack.pack",
    "steer_rows": "pack.pack",
}


def load_pack(reference: str | PathLike[str]) -> "Pack":
    """Load a pack from a directory or the registry, and verify its hashes.

    Args:
        reference: A pack's directory, or a registry reference: `NAME` (its champion),
            `NAME@ALIAS`, `NAME/VERSION`, `NAME/latest` or a `models:/` URI.

    Raises:
        InputError: The pack does not exist, or its files do not match their hashes.

    Example:
        pack = corrsteer.load_pack("support@champion")
    """
    from corrsteer.pack.pack import Pack
    from corrsteer.pack.references import resolve_pack_directory

    if directory := resolve_pack_directory(reference):
        return Pack.load(directory)
    try:
        from corrsteer.registry.downloads import download_pack
    except ModuleNotFoundError as error:
        raise InputError(
            f'"{reference}" is not a pack directory, and the registry requires {error.name}. '
            "Check the path, or install mlflow-skinny."
        ) from error
    return Pack.load(download_pack(str(reference)))


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'corrsteer' has no attribute {name!r}")
    return getattr(import_module(f"corrsteer.{_LAZY_EXPORTS[name]}"), name)
