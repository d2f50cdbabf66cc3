"""Fits the trained methods. If `variants` names none, it loads no model."""

import math

import pandas as pd

from corrsteer.features.table import FEATURES
from corrsteer.methods.base import list_trained_methods
from corrsteer.methods.candidates import CANDIDATES, Candidate, build_candidate_table
from corrsteer.pipeline.artifacts import BuildArtifacts
from corrsteer.pipeline.caches import get_fit_cache_directory
from corrsteer.pipeline.stage_inputs import TuneInputs
from corrsteer.utils.console import print_status
from corrsteer.utils.parquet import read_table, write_table


def run_stage(build: BuildArtifacts) -> None:
    inputs = TuneInputs.read_from(build / "inputs")
    candidates, losses = _fit_methods(build, inputs) if inputs.trained_variants else ([], [])
    write_table(build / "tuned.parquet", build_candidate_table(candidates), CANDIDATES)
    # DVC cannot draw a plot of no points.
    curve = pd.DataFrame(losses or [(math.nan, math.nan)], columns=["loss", "anchor_loss"])
    build.write_plot("tuning", curve.reset_index(names="step"))


def _fit_methods(
    build: BuildArtifacts, inputs: TuneInputs
) -> tuple[list[Candidate], list[tuple[float, float]]]:
    from corrsteer.engine.loading import load_engine
    from corrsteer.methods.context import FitContext
    from corrsteer.saes.cache import SaeCache

    engine = load_engine(inputs.identity, build.project.root, inputs.model, inputs.positions)
    context = FitContext(
        build.task_data,
        inputs,
        engine,
        SaeCache.from_directory(build / "saes", build.project.root, engine.device),
        read_table(build / "features.parquet", FEATURES),
        get_fit_cache_directory(build, "lessons", inputs.code_hash),
    )
    candidates = []
    for method in list_trained_methods(inputs.trained_variants):
        if not (fitted := context.fit(method)):
            print_status(
                f"{method.name} is empty: no usable feature lowers the loss on the fit examples."
            )
        candidates += fitted
    return candidates, context.losses
