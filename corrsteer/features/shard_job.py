"""Compute a shard: generate and grade completions, and collect their feature statistics."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from corrsteer.data.task_format import TaskFormat
from corrsteer.engine.engine import Engine
from corrsteer.engine.executor import Executor, ProgressCallback
from corrsteer.features.collection import ActivationCollector, Encoder, PoolingConfig
from corrsteer.features.shards import GradedCompletion, Shard, compute_example_digests
from corrsteer.graders.base import Grader
from corrsteer.graders.custom import list_project_files
from corrsteer.graders.registry import GRADERS, load_grader
from corrsteer.models.fingerprint import list_model_files
from corrsteer.models.sites import Site
from corrsteer.project import Project


def collect_activations(
    engine: Engine,
    collectors: Sequence[ActivationCollector],
    examples: pd.DataFrame,
    task_format: TaskFormat,
    grader: Grader,
    on_progress: ProgressCallback = lambda _: None,
) -> list[GradedCompletion]:
    """Add each batch's residuals and scores to `collectors`, and return the graded completions."""
    ids, digests, answers = list(examples["id"]), compute_example_digests(examples), []
    for batch in engine.generate(
        task_format.prompt.encode(engine.tokenizer, list(examples["message"])),
        task_format.max_new_tokens,
        record=list(collectors[0].encoders),
        record_context=any(collector.reads_context for collector in collectors),
    ):
        completions = [engine.decode_answer(task_format.prompt, row) for row in batch.tokens[0]]
        scores = grader(completions, examples.iloc[batch.rows])
        for collector in collectors:
            collector.add(batch, scores, [int(ids[row], 16) for row in batch.rows])
        answers += [
            GradedCompletion(ids[row], digests[row], completion, score)
            for row, completion, score in zip(batch.rows, completions, scores, strict=True)
        ]
        on_progress(len(batch.rows))
    return answers


def collect_shard(
    engine: Engine,
    encoders: Mapping[Site, Encoder],
    examples: pd.DataFrame,
    task_format: TaskFormat,
    grader: Grader,
    pooling_config: PoolingConfig,
    on_progress: ProgressCallback = lambda _: None,
) -> Shard:
    collector = ActivationCollector(encoders, [pooling_config])
    answers = collect_activations(engine, [collector], examples, task_format, grader, on_progress)
    return Shard(answers, collector.compute_statistics()[pooling_config])


class ShardJob:
    """A picklable work function that computes shards. It loads SAEs and grader on first call."""

    def __init__(
        self,
        executor: Executor,
        project: Project,
        saes: pd.DataFrame,
        task_format: TaskFormat,
        pooling_config: PoolingConfig,
    ) -> None:
        # Only local files are shared. Each worker downloads published SAEs and Hub models itself.
        self._saes, self._format, self._pooling = saes, task_format, pooling_config
        self._sae_directories = {
            location: executor.share_directory(directory, filter(Path.is_file, directory.iterdir()))
            for location in saes["location"][saes["release"] == ""]
            for directory in [project.root / location]
        }
        grading = task_format.grading
        name, model = grading.grader, grading.options.get("grader_model")
        sources = [] if name in GRADERS else list_project_files(name, project.root)
        self._root, self._grader_model = executor.share_directory(project.root, sources), None
        if model and (directory := project.resolve_path(model)).is_dir():
            self._grader_model = executor.share_directory(directory, list_model_files(directory))
        self._loaded: tuple[Mapping[Site, Encoder], Grader] | None = None

    def __call__(self, engine: Engine, rows: pd.DataFrame, on_progress: ProgressCallback) -> Shard:
        saes, grader = self._loaded = self._loaded or self._load(engine)
        return collect_shard(engine, saes, rows, self._format, grader, self._pooling, on_progress)

    def _load(self, engine: Engine) -> tuple[Mapping[Site, Encoder], Grader]:
        # sae-lens takes seconds to import, and only the process that makes shards needs it.
        from corrsteer.saes.cache import SaeCache

        root, grading = self._root(), self._format.grading
        paths = {location: str(get_path()) for location, get_path in self._sae_directories.items()}
        saes = SaeCache.from_records(self._saes.replace({"location": paths}), root, engine.device)
        if self._grader_model:
            options = {**grading.options, "grader_model": str(self._grader_model())}
            grading = replace(grading, options=options)
        return saes, load_grader(grading, root)
