"""Selects the best candidate on the validation split, and writes it as the pack."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import pandas as pd
import torch

from corrsteer.engine.executor import Executor
from corrsteer.features.logit_lens import is_structural
from corrsteer.features.table import FEATURES, add_measurements
from corrsteer.methods.base import TrainedMethod, get_method
from corrsteer.methods.candidates import (
    CANDIDATES,
    Candidate,
    build_candidate_table,
    read_candidates,
)
from corrsteer.methods.feature_analysis import analyze_features
from corrsteer.methods.model_selection import Trial, build_candidates, select_best_per_variant
from corrsteer.methods.screening import SAMPLE_ROWS, is_worth_screening, screen_candidates
from corrsteer.methods.validation import CandidateValidator
from corrsteer.models.sites import Site
from corrsteer.models.tokenizer_signature import TokenizerIdentity
from corrsteer.models.weight_signature import sample_weights
from corrsteer.pack.manifest import Manifest
from corrsteer.pack.pack import save_pack
from corrsteer.pack.schemas import KEY_COLUMNS, SELECTION_COLUMNS
from corrsteer.pipeline.artifacts import BuildArtifacts
from corrsteer.pipeline.executors import open_executor
from corrsteer.pipeline.stage_inputs import CalibrateInputs
from corrsteer.saes.schemas import SAES, build_neuronpedia_links
from corrsteer.utils.console import print_status
from corrsteer.utils.parquet import read_table, write_table

if TYPE_CHECKING:
    from corrsteer.saes.loading import SiteSae


def run_stage(build: BuildArtifacts) -> None:
    inputs = CalibrateInputs.read_from(build / "inputs")
    with open_executor(build, inputs, inputs.positions) as executor:
        _calibrate(build, inputs, executor)


def _calibrate(build: BuildArtifacts, inputs: CalibrateInputs, executor: Executor) -> None:
    validation = CandidateValidator(build.task_data, executor, inputs)
    fitted = [
        candidate
        for file in ("candidates.parquet", "tuned.parquet")
        for candidate in read_candidates(build / file)
    ]
    scales = dict.fromkeys(inputs.scaled_variants, inputs.calibrate.scales)
    trials, screened = _run_trials(build, inputs, executor, validation, fitted, scales)
    best, meets_constraints = validation.select_best_trial(trials)
    if not meets_constraints:
        print_status("No candidate meets the drift and guard limits; selecting the lowest drift.")

    finalists = [*screened, *(trial.candidate for trial in select_best_per_variant(trials, best))]
    write_table(build / "finalists.parquet", build_candidate_table(finalists), CANDIDATES)
    _write_pack(build, inputs, executor, best.candidate)
    build.write_metrics(
        "calibrate", {"validation_score": best.score, "features": len(best.candidate.terms)}
    )
    build.write_plot(
        "trials", pd.DataFrame(trial.to_metrics() | {"chosen": trial is best} for trial in trials)
    )


def _run_trials(
    build: BuildArtifacts,
    inputs: CalibrateInputs,
    executor: Executor,
    validation: CandidateValidator,
    fitted: list[Candidate],
    scales: dict[str, list[float]],
) -> tuple[list[Trial], list[Candidate]]:
    """Return the trials, and the best candidate of each variant that screening eliminated."""
    dataset = build.task_data.get_dataset("validation")
    trained = [c for c in fitted if c.variant in inputs.variants and c.variant not in scales]
    untrained = [c.with_scale(scale) for c in fitted for scale in scales.get(c.variant, ())]
    if trained and is_worth_screening(dataset, untrained):
        trials = validation.run_trials(trained)
        leader, meets_constraints = validation.select_best_trial(trials)
        if meets_constraints and (best := screen_candidates(executor, dataset, leader, untrained)):
            print_status(
                f"{leader.candidate.variant} is far ahead on {SAMPLE_ROWS} validation rows, so "
                "S and A are not validated further, and P is not built."
            )
            return trials, best
    candidates = build_candidates(fitted, inputs.variants, scales, validation.score_arms)
    return validation.run_trials(candidates), []


def _write_pack(
    build: BuildArtifacts, inputs: CalibrateInputs, executor: Executor, candidate: Candidate
) -> None:
    saes, task_format = read_table(build / "saes/saes.parquet", SAES), build.read_task_format()
    analysis = analyze_features(
        executor,
        build.task_data.get_dataset("validation"),
        candidate,
        {} if candidate.is_dynamic else _load_saes(build),
        inputs.identity.layers,
    )
    terms = candidate.terms[[*KEY_COLUMNS, *SELECTION_COLUMNS]]
    features = add_measurements(terms, read_table(build / "features.parquet", FEATURES)).assign(
        **analysis,
        kind=["structural" if is_structural(row) else "semantic" for row in analysis["promotes"]],
        neuronpedia=build_neuronpedia_links(candidate.terms, saes),
    )
    sites = list(map(str, candidate.sites))
    is_trained = isinstance(get_method(candidate.variant), TrainedMethod)
    manifest = Manifest(
        name=build.name,
        variant=candidate.variant,
        model=inputs.identity,
        tokenizer=TokenizerIdentity.from_tokenizer(executor.tokenizer, task_format.prompt.chat),
        end_tokens=executor.end_tokens,
        sites=sites,
        scale=candidate.scale,
        prompt=task_format.prompt,
        grading=task_format.grading,
        saes=dict(saes[saes["site"].isin(sites)][["site", "hash"]].to_numpy()),
        task_only=inputs.task_only,
        positions=inputs.positions,
        weights=executor.call(lambda engine: sample_weights(engine.model)),
        anchor_weight=candidate.anchor_weight if is_trained else None,
    )
    # The manifest holds the scale, so the stored tensors are unscaled.
    save_pack(build / "pack", manifest, candidate.with_scale(1.0).build_arm(), features)


def _load_saes(build: BuildArtifacts) -> Mapping[Site, SiteSae]:
    from corrsteer.saes.cache import SaeCache  # sae-lens is slow to import.

    return SaeCache.from_directory(build / "saes", build.project.root, torch.device("cpu"))
