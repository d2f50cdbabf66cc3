"""Selects the features of S and A."""

from corrsteer.errors import InputError
from corrsteer.evaluation.answers import ANSWERS
from corrsteer.features.selection import (
    SELECTION,
    FeatureFilter,
    build_feature_filter,
    explain_empty_selection,
    select_features,
)
from corrsteer.features.table import FEATURES
from corrsteer.methods.base import list_trained_methods, load_methods
from corrsteer.pipeline.artifacts import BuildArtifacts
from corrsteer.pipeline.stage_inputs import SelectInputs
from corrsteer.utils.console import print_status
from corrsteer.utils.parquet import read_table, write_table


def run_stage(build: BuildArtifacts) -> None:
    inputs = SelectInputs.read_from(build / "inputs")
    features = read_table(build / "features.parquet", FEATURES)
    selection = select_features(features, _build_filter(build, inputs))
    if selection.empty:
        answers = read_table(build / "fit_answers.parquet", ANSWERS)
        score = answers["score"].mean()
        reason = explain_empty_selection(score, list(answers["reply"].value_counts().index[:3]))
        # Trained methods learn from the expected answers, so they need failures but no successes.
        if score == 1:
            raise InputError(reason)
        if not inputs.trained_variants:
            trained = " or ".join(method.name for method in list_trained_methods(load_methods()))
            raise InputError(
                f"{reason} Variant {trained} does not depend on correlation: add it to variants."
            )
        print_status(
            f"{reason} S, A and P are left out; {', '.join(inputs.trained_variants)} goes on."
        )
    write_table(build / "selection.parquet", selection, SELECTION)


def _build_filter(build: BuildArtifacts, inputs: SelectInputs) -> FeatureFilter:
    if not inputs.exclude.structural:
        return build_feature_filter(inputs.exclude.features, None, inputs.positions)
    # Imported lazily: only the structural filter needs the model.
    from corrsteer.engine.loading import load_engine
    from corrsteer.features.logit_lens import build_model_feature_filter
    from corrsteer.saes.cache import SaeCache

    engine = load_engine(inputs.identity, build.project.root, inputs.model)
    saes = SaeCache.from_directory(build / "saes", build.project.root, engine.device)
    return build_model_feature_filter(engine, saes, inputs.exclude, inputs.positions)
