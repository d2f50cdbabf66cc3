"""Generates completions and feature statistics for the fit examples that have no shard."""

import shutil
from pathlib import Path

import pandas as pd

from corrsteer.engine.executor import Executor
from corrsteer.engine.loading import load_engine
from corrsteer.evaluation.answers import ANSWERS, UNSTEERED_ARM
from corrsteer.features.collection import PoolingConfig
from corrsteer.features.shard_job import ShardJob
from corrsteer.features.shards import (
    SHARD_EXAMPLES,
    compute_example_digests,
    find_reusable_shards,
    read_shard_answers,
)
from corrsteer.models.devices import resolve_dtype_name
from corrsteer.pipeline.artifacts import BuildArtifacts
from corrsteer.pipeline.caches import evict_stale_caches
from corrsteer.pipeline.executors import open_cluster
from corrsteer.pipeline.stage_inputs import GenerateInputs
from corrsteer.saes.schemas import SAES
from corrsteer.utils.console import create_progress_bar, print_status
from corrsteer.utils.io import hash_file, hash_value
from corrsteer.utils.parquet import read_table, write_table


def run_stage(build: BuildArtifacts) -> None:
    inputs = GenerateInputs.read_from(build / "inputs")
    fit = build.read_examples("fit")
    fit["digest"] = compute_example_digests(fit)
    with open_cluster(build, inputs) as cluster:
        cache_key = compute_shard_cache_key(build, inputs, cluster.dtype_name if cluster else None)
        directory = build.project.cache / build.name / "shards" / cache_key
        paths, missing = find_reusable_shards(directory, fit["digest"])
        print_status(
            f"{len(missing):,} fit examples to answer, {len(fit) - len(missing):,} reused."
        )
        if missing:
            executor = cluster or load_engine(inputs.identity, build.project.root, inputs.model)
            examples = fit[fit["digest"].isin(missing)]
            paths += _generate_shards(build, inputs, executor, examples, directory)
    evict_stale_caches(directory)

    # Copied, so that DVC's outputs are complete without the cache.
    (build / "shards").mkdir(parents=True, exist_ok=True)
    for path in paths:
        shutil.copy(path, build / "shards")
    graded = pd.DataFrame(answer for path in paths for answer in read_shard_answers(path))
    answers = fit[["id", "group", "answer"]].merge(graded[["id", "reply", "score"]], on="id")
    answers = answers.assign(benchmark="fit", arm=UNSTEERED_ARM)
    write_table(build / "fit_answers.parquet", answers, ANSWERS)
    build.write_metrics("generate", {"fit_score": answers["score"].mean()})


def compute_shard_cache_key(
    build: BuildArtifacts, inputs: GenerateInputs, dtype: str | None = None
) -> str:
    """Hash every input of a shard except its examples. `dtype` is that of the Ray workers."""
    saes = read_table(build / "saes/saes.parquet", SAES)
    return hash_value(
        [
            inputs.model_dump(include={"code_hash", "identity", "pooling", "activations"}),
            dtype or resolve_dtype_name(inputs.model.device, inputs.model.dtype),
            hash_file(build / "examples/format.json"),
            saes[["site", "hash"]].to_numpy().tolist(),
        ]
    )[:32]


def _generate_shards(
    build: BuildArtifacts,
    inputs: GenerateInputs,
    executor: Executor,
    examples: pd.DataFrame,
    directory: Path,
) -> list[Path]:
    saes = read_table(build / "saes/saes.parquet", SAES)
    pooling = PoolingConfig(inputs.pooling, inputs.activations)
    job = ShardJob(executor, build.project, saes, build.read_task_format(), pooling)
    starts = range(0, len(examples), SHARD_EXAMPLES)
    batches = (examples[start : start + SHARD_EXAMPLES] for start in starts)
    with create_progress_bar("Answering", len(examples)) as bar:
        return [shard.save(directory) for shard in executor.map(job, batches, bar.update)]
