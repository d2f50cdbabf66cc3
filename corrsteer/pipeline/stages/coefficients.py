"""Computes the coefficient and the direction of each selected feature."""

import torch

from corrsteer.features.selection import SELECTION
from corrsteer.features.table import FEATURES
from corrsteer.methods.candidates import (
    CANDIDATES,
    build_candidate_table,
    build_candidates_from_selection,
)
from corrsteer.pipeline.artifacts import BuildArtifacts
from corrsteer.saes.cache import SaeCache
from corrsteer.utils.parquet import read_table, write_table


def run_stage(build: BuildArtifacts) -> None:
    selection = read_table(build / "selection.parquet", SELECTION)
    features = read_table(build / "features.parquet", FEATURES)
    saes = SaeCache.from_directory(build / "saes", build.project.root, torch.device("cpu"))
    candidates = build_candidates_from_selection(selection, features, saes)
    write_table(build / "candidates.parquet", build_candidate_table(candidates), CANDIDATES)
