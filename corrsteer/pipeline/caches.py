"""Directories in data/cache, keyed by a hash of their inputs, and their eviction."""

import shutil
from pathlib import Path

from safetensors import SafetensorError

from corrsteer.features.shards import read_shard_answers
from corrsteer.pipeline.artifacts import BuildArtifacts
from corrsteer.utils.io import hash_file, hash_value

FIT_CACHE_KINDS = ("lessons", "study")


def get_fit_cache_directory(build: BuildArtifacts, kind: str, cache_key: str) -> Path:
    """Return a cache directory for the current fit split. `kind` is one of `FIT_CACHE_KINDS`."""
    name = f"{_hash_fit_split(build)}-{hash_value(cache_key)[:16]}"
    directory = build.project.cache / build.name / kind / name
    directory.mkdir(parents=True, exist_ok=True)
    evict_stale_caches(directory)
    return directory


def evict_stale_caches(directory: Path) -> None:
    """Delete the siblings of `directory` except the most recent, which makes a revert cheap."""
    directory.touch()
    others = [path for path in directory.parent.iterdir() if path.is_dir() and path != directory]
    for stale in sorted(others, key=lambda path: path.stat().st_mtime_ns)[:-1]:
        shutil.rmtree(stale)


def remove_stale_caches(build: BuildArtifacts) -> None:
    """Remove cached prompts and completions of examples that have left the fit split."""
    cache, fit_hash = build.project.cache / build.name, _hash_fit_split(build)
    for kind in FIT_CACHE_KINDS:
        for directory in cache.glob(f"{kind}/*/"):
            if not directory.name.startswith(fit_hash):
                shutil.rmtree(directory)
    fit_ids = set(build.read_examples("fit")["id"])
    for path in cache.glob("shards/*/*.safetensors"):
        try:
            is_stale = not fit_ids.issuperset(answer.id for answer in read_shard_answers(path))
        except SafetensorError, ValueError, KeyError, TypeError:
            is_stale = True  # A damaged shard, which `generate` would discard too.
        if is_stale:
            path.unlink()


def _hash_fit_split(build: BuildArtifacts) -> str:
    return hash_file(build / "examples/fit.parquet")[:16]
