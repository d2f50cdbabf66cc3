"""Shards: the graded completions and feature statistics of some fit examples, cached on disk."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import pandas as pd
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from corrsteer.errors import CorrSteerError
from corrsteer.features.statistics import FeatureStatistics
from corrsteer.models.sites import Site
from corrsteer.utils.io import hash_file, hash_value, write_atomically

SHARD_EXAMPLES = 256


class GradedCompletion(NamedTuple):
    id: str
    digest: str  # the hash of every field of the example that the model or the grader reads
    reply: str
    score: float


@dataclass(frozen=True)
class Shard:
    answers: list[GradedCompletion]
    statistics: dict[Site, FeatureStatistics]

    def save(self, directory: Path) -> Path:
        """Write the shard to a file named after its hash, so that corruption is detectable."""
        arrays = {
            f"{site}/{name}": array
            for site, statistics in self.statistics.items()
            for name, array in statistics.to_arrays().items()
        }
        unnamed_path = directory / "newest.draft"
        with write_atomically(unnamed_path) as temporary_path:
            save_file(arrays, temporary_path, metadata={"answers": json.dumps(self.answers)})
        return unnamed_path.replace(directory / f"{hash_file(unnamed_path)}.safetensors")

    @classmethod
    def load(cls, path: Path) -> Self:
        # DVC does not verify files restored from its cache or from a remote.
        if hash_file(path) != path.stem:
            raise CorrSteerError(
                f"{path} is corrupt. Run `dvc repro --force --single-item generate`."
            )
        arrays: dict[Site, dict[str, Any]] = {}
        for key, array in load_file(path).items():
            site, name = key.split("/")
            arrays.setdefault(Site.parse(site), {})[name] = array
        statistics = {site: FeatureStatistics.from_arrays(arrays[site]) for site in sorted(arrays)}
        return cls(read_shard_answers(path), statistics)


def read_shard_answers(path: Path) -> list[GradedCompletion]:
    with safe_open(path, "numpy") as file:
        return [GradedCompletion(*answer) for answer in json.loads(file.metadata()["answers"])]


def list_shard_files(directory: Path) -> list[Path]:
    return sorted(directory.glob("*.safetensors"))


def find_reusable_shards(directory: Path, digests: Iterable[str]) -> tuple[list[Path], set[str]]:
    """Return disjoint shards within `digests`, and the uncovered digests. Delete corrupt shards."""
    missing, reusable = set(digests), []
    for path in list_shard_files(directory):
        if hash_file(path) != path.stem:
            path.unlink()
        elif (shard_digests := {answer.digest for answer in read_shard_answers(path)}) <= missing:
            missing -= shard_digests
            reusable.append(path)
    return reusable, missing


def compute_example_digests(examples: pd.DataFrame) -> list[str]:
    columns = examples.filter(["id", "message", "answer", "alternatives", "row"])
    return list(map(hash_value, columns.to_numpy().tolist()))


def merge_statistics(
    shard_statistics: Iterable[dict[Site, FeatureStatistics]],
) -> dict[Site, FeatureStatistics]:
    merged: dict[Site, FeatureStatistics] = {}
    for by_site in shard_statistics:
        for site, statistics in by_site.items():
            merged[site] = merged[site].merge(statistics) if site in merged else statistics
    return merged
