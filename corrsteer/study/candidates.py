"""Builds and selects a study's candidates, by the same rules as the pipeline."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from corrsteer.engine.batching import UNSTEERED
from corrsteer.features.logit_lens import build_model_feature_filter
from corrsteer.features.selection import select_features
from corrsteer.features.selectors import SELECTORS, Selector
from corrsteer.features.table import build_feature_table
from corrsteer.methods.base import list_trained_methods
from corrsteer.methods.candidates import Candidate, build_candidates_from_selection
from corrsteer.methods.context import FitContext
from corrsteer.methods.model_selection import Trial, prune_features
from corrsteer.pipeline.caches import get_fit_cache_directory
from corrsteer.pipeline.stage_inputs import AccumulateInputs, SelectInputs, TuneInputs
from corrsteer.study.context import StudyContext
from corrsteer.study.feature_statistics import SiteStatistics, get_pack_source, load_statistics

# A method's candidates by variant, at scale 1.
CandidatesByVariant = dict[str, Candidate]


def load_pack_statistics(context: StudyContext) -> SiteStatistics:
    source = get_pack_source(context)
    return load_statistics(context, [source])[source]


def build_candidates_from_statistics(
    context: StudyContext, statistics: SiteStatistics, selector: Selector | None = None
) -> CandidatesByVariant:
    """Build S and A, or none if no feature is selected. `selector` defaults to the pack's."""
    selector = selector or SELECTORS[context.read_stage_inputs(AccumulateInputs).selector]
    features, saes = build_feature_table(statistics, selector), context.saes
    inputs = context.read_stage_inputs(SelectInputs)
    allowed = build_model_feature_filter(context.engine, saes, inputs.exclude, inputs.positions)
    candidates = build_candidates_from_selection(select_features(features, allowed), features, saes)
    return {candidate.variant: candidate for candidate in candidates}


def add_pruned_candidates(
    context: StudyContext, methods: Mapping[str, CandidatesByVariant]
) -> dict[str, CandidatesByVariant]:
    """Add the variant P to each of `methods` that has an A."""
    score_arms = context.validation.score_arms
    unpruned = {name: variants["A"] for name, variants in methods.items() if "A" in variants}
    singles = [single for value in unpruned.values() for single in value.split_by_feature()]
    # Scores are memoized, so one call lets all methods' features share a prefill.
    score_arms([UNSTEERED, *(single.build_arm() for single in singles)])
    pruned = {name: prune_features(candidate, score_arms) for name, candidate in unpruned.items()}
    return {
        name: variants | ({"P": candidate} if (candidate := pruned.get(name)) else {})
        for name, variants in methods.items()
    }


def select_best_candidates(
    context: StudyContext, methods: Mapping[str, CandidatesByVariant]
) -> dict[str, Candidate | None]:
    """Select the best variant and scale of each of `methods`, as the `calibrate` stage does."""
    named = [
        (name, candidate.with_scale(scale))
        for name, variants in methods.items()
        for candidate in variants.values()
        for scale in context.scales
    ]
    trials = context.validation.run_trials([candidate for _, candidate in named]) if named else []
    grouped: dict[str, list[Trial]] = {name: [] for name in methods}
    for (name, _), trial in zip(named, trials, strict=True):
        grouped[name].append(trial)
    return {
        name: _select_candidate(context, group) if group else None
        for name, group in grouped.items()
    }


def filter_variant(candidates: CandidatesByVariant, variant: str) -> CandidatesByVariant:
    return {name: candidate for name, candidate in candidates.items() if name == variant}


def list_refit_variants(context: StudyContext) -> list[str]:
    """Return the trained variants that the build fitted, or none with `--no-retune`."""
    methods = list_trained_methods(context.finalists) if context.settings.retune else []
    return [method.name for method in methods]


def create_fit_context(context: StudyContext, **changes: object) -> FitContext:
    """Return the `tune` stage's context, with `changes` applied to its inputs."""
    inputs = context.read_stage_inputs(TuneInputs).model_copy(update=changes)
    features = build_feature_table(load_pack_statistics(context))
    cache_directory = get_fit_cache_directory(context.build, "lessons", inputs.code_hash)
    return FitContext(context.data, inputs, context.engine, context.saes, features, cache_directory)


def refit_gradient_candidate(
    context: StudyContext, variant: str, **changes: object
) -> tuple[Candidate | None, float]:
    """Fit and select `variant` as the pipeline would. Also return the fit's time in seconds."""
    (method,) = list_trained_methods([variant])
    fit_context = create_fit_context(context, **changes)
    # The time excludes loading the training examples and the SAEs.
    _ = fit_context.training_examples
    for site in context.saes:
        context.saes[site]
    start = time.perf_counter()
    fitted = fit_context.fit(method)
    seconds = time.perf_counter() - start
    if method.searches_scale:
        fitted = [candidate.with_scale(scale) for candidate in fitted for scale in context.scales]
    if not fitted:
        return None, seconds
    return _select_candidate(context, context.validation.run_trials(fitted)), seconds


def _select_candidate(context: StudyContext, trials: Sequence[Trial]) -> Candidate:
    trial, meets_constraints = context.validation.select_best_trial(trials)
    return replace(trial.candidate, violates_constraints=not meets_constraints)
