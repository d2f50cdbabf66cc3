"""Downloads packs into a content-addressed local cache, or into a user's directory."""

import logging
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

from corrsteer.errors import InputError
from corrsteer.pack.manifest import PACK_FILES, Manifest, read_manifest
from corrsteer.pack.references import resolve_pack_directory
from corrsteer.registry.client import RegistryClient, open_store
from corrsteer.registry.references import resolve_version
from corrsteer.registry.versions import HASH_TAG, Version, open_pack_files
from corrsteer.utils.io import hash_value, write_atomically

logger = logging.getLogger("corrsteer")
# Maps each unwritable cache directory to the temporary directory that replaces it.
_fallbacks: dict[Path, Path] = {}


def get_cache_directory() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("CORRSTEER_CACHE") or user_cache / "corrsteer")


def download_pack(reference: str) -> Path:
    """Return a local directory with the pack. An alias is resolved on every call."""
    if directory := resolve_pack_directory(reference):
        return directory
    with open_store() as store:
        return get_cached_pack(store, resolve_version(store, reference))


def get_cached_pack(store: RegistryClient, version: Version) -> Path:
    # Equal packs from two runs differ in `origin`. Hashing keeps tag values out of the path.
    pack_hash = version.tags[HASH_TAG]
    relative_path = Path("packs", hash_value([pack_hash, version.run])[:32])
    directory = get_cache_directory() / relative_path
    if _contains_pack(directory, pack_hash):
        return directory
    if directory in _fallbacks and _contains_pack(_fallbacks[directory], pack_hash):
        return _fallbacks[directory]
    with open_pack_files(store, version) as (source, _):
        try:
            copy_pack(source, directory)
        except OSError as error:
            logger.warning(
                "The pack cache %s is not writable (%s), so %s is kept only until this process "
                "ends. Set CORRSTEER_CACHE to a writable directory.",
                get_cache_directory(),
                error.strerror,
                version,
            )
            _fallbacks[directory] = Path(_create_fallback_directory().name, relative_path)
            copy_pack(source, _fallbacks[directory])
            return _fallbacks[directory]
    return directory


@cache
def _create_fallback_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="corrsteer-", ignore_cleanup_errors=True)


def copy_pack(source: Path, output_directory: Path) -> None:
    for name in PACK_FILES:
        with write_atomically(output_directory / name) as temporary_path:
            shutil.copyfile(source / name, temporary_path)


def _contains_pack(directory: Path, pack_hash: str) -> bool:
    try:
        return read_manifest(directory).hash == pack_hash
    except InputError, OSError:
        return False


def pull_pack(reference: str, directory: Path) -> Manifest:
    """Verify the pack and copy it to `directory`, which is new, empty or an earlier pull."""
    if directory.is_file() or any(path.name not in PACK_FILES for path in directory.glob("[!.]*")):
        raise InputError(f"{directory} holds something other than a pack. Name a new directory.")
    source = download_pack(reference)
    manifest = read_manifest(source)
    copy_pack(source, directory)
    return manifest
