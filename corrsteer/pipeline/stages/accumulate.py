"""Merges the shards, in a fixed order, into the feature table."""

from corrsteer.features.selectors import SELECTORS
from corrsteer.features.shards import Shard, list_shard_files, merge_statistics
from corrsteer.features.table import FEATURES, build_feature_table
from corrsteer.pipeline.artifacts import BuildArtifacts
from corrsteer.pipeline.stage_inputs import AccumulateInputs
from corrsteer.utils.parquet import write_table


def run_stage(build: BuildArtifacts) -> None:
    inputs = AccumulateInputs.read_from(build / "inputs")
    paths = list_shard_files(build / "shards")
    statistics = merge_statistics(Shard.load(path).statistics for path in paths)
    features = build_feature_table(statistics, SELECTORS[inputs.selector])
    write_table(build / "features.parquet", features, FEATURES)
    best_by_layer = features.groupby("layer", as_index=False).agg(best_r=("r", "max"))
    build.write_plot("correlation", best_by_layer)
