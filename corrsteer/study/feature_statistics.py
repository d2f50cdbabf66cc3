"""Loads a study's feature statistics from the build's shards or a cache, or collects them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from corrsteer.features.collection import ActivationCollector, Encoder, PoolingConfig
from corrsteer.features.shard_job import collect_activations
from corrsteer.features.shards import (
    Shard,
    compute_example_digests,
    find_reusable_shards,
    list_shard_files,
    merge_statistics,
)
from corrsteer.features.statistics import FeatureStatistics
from corrsteer.models.sites import Site
from corrsteer.pipeline.caches import get_fit_cache_directory
from corrsteer.pipeline.stage_inputs import GenerateInputs
from corrsteer.pipeline.stages.generate import compute_shard_cache_key
from corrsteer.study.context import StudyContext
from corrsteer.utils.console import create_progress_bar
from corrsteer.utils.io import hash_value

SiteStatistics = dict[Site, FeatureStatistics]


class StatisticsSource(NamedTuple):
    pooling_config: PoolingConfig
    is_dense: bool = False  # the residual stream's own dimensions, instead of SAE features


class IdentityEncoder:
    def encode(self, residuals: Tensor) -> Tensor:
        return residuals.float()


def get_pack_source(context: StudyContext) -> StatisticsSource:
    inputs = context.read_stage_inputs(GenerateInputs)
    return StatisticsSource(PoolingConfig(inputs.pooling, inputs.activations))


def load_statistics(
    context: StudyContext, sources: Sequence[StatisticsSource]
) -> dict[StatisticsSource, SiteStatistics]:
    """Return statistics of the fit split. One forward pass collects all that are not cached."""
    loaded = {source: cached for source in sources if (cached := _load_cached(context, source))}
    if missing := [source for source in dict.fromkeys(sources) if source not in loaded]:
        loaded |= _collect_statistics(context, missing)
    return loaded


def _load_cached(context: StudyContext, source: StatisticsSource) -> SiteStatistics:
    if not context.is_own_model:
        return {}
    if source == get_pack_source(context) and context.has_build_splits:
        paths = list_shard_files(context.build / "shards")
    else:
        digests = compute_example_digests(context.data.splits["fit"])
        paths = find_reusable_shards(_get_cache_directory(context, source), digests)[0]
    return merge_statistics(Shard.load(path).statistics for path in paths)


def _collect_statistics(
    context: StudyContext, sources: Sequence[StatisticsSource]
) -> dict[StatisticsSource, SiteStatistics]:
    examples, task_format, grader = context.data.get_dataset("fit")
    collectors = {}
    for is_dense in {source.is_dense for source in sources}:
        encoders: Mapping[Site, Encoder] = (
            dict.fromkeys(context.saes, IdentityEncoder()) if is_dense else context.saes
        )
        configs = [source.pooling_config for source in sources if source.is_dense == is_dense]
        collectors[is_dense] = ActivationCollector(encoders, configs)
    with create_progress_bar("Reading features", len(examples)) as bar:
        answers = collect_activations(
            context.engine, list(collectors.values()), examples, task_format, grader, bar.update
        )
    collected = {}
    for source in sources:
        collected[source] = collectors[source.is_dense].compute_statistics()[source.pooling_config]
        if context.is_own_model:
            Shard(answers, collected[source]).save(_get_cache_directory(context, source))
    return collected


def _get_cache_directory(context: StudyContext, source: StatisticsSource) -> Path:
    cache_key = compute_shard_cache_key(context.build, context.read_stage_inputs(GenerateInputs))
    key = hash_value([source, compute_example_digests(context.data.splits["fit"])])
    return get_fit_cache_directory(context.build, "study", cache_key) / key[:32]
