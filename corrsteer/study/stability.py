"""Measures how the score depends on the size of the fit split and on the seed."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import combinations
from statistics import fmean, stdev

import pandas as pd

from corrsteer.data.splits import SPLITS
from corrsteer.errors import InputError
from corrsteer.evaluation.answers import UNSTEERED_ARM
from corrsteer.features.selectors import SELECTORS
from corrsteer.methods.candidates import Candidate
from corrsteer.methods.variants.correlation import METHODS as CORRELATION_METHODS
from corrsteer.pack.schemas import FEATURE_KEY
from corrsteer.pipeline.prepared_data import load_fitting_examples, pin_dataset_revision
from corrsteer.pipeline.stage_inputs import AccumulateInputs, PrepareInputs
from corrsteer.study.baselines import (
    format_published_score,
    format_selector_name,
    load_published_scores,
)
from corrsteer.study.candidates import (
    add_pruned_candidates,
    build_candidates_from_statistics,
    filter_variant,
    list_refit_variants,
    load_pack_statistics,
    refit_gradient_candidate,
    select_best_candidates,
)
from corrsteer.study.context import ExperimentResult, StudyContext

FIT_FRACTIONS = (1 / 8, 1 / 4, 1 / 2, 1)
TUNED_FRACTIONS = (1 / 4, 1)  # Each fit of D or T costs half a refit.
MIN_FIT_EXAMPLES = 2


def run_growth(context: StudyContext) -> ExperimentResult:
    fit, methods = context.data.splits["fit"], {}
    tuned: dict[str, Candidate | None] = {}
    for fraction in FIT_FRACTIONS:
        size = max(MIN_FIT_EXAMPLES, math.ceil(fraction * len(fit)))
        # Ids are hashes, so the first rows are a random sample.
        subset = context if fraction == 1 else context.with_splits(fit=fit.head(size))
        candidates = build_candidates_from_statistics(context, load_pack_statistics(subset))
        methods[f"A, {size:,} examples"] = filter_variant(candidates, "A")
        for variant in list_refit_variants(context) if fraction in TUNED_FRACTIONS else ():
            name = f"{variant}, {size:,} examples"
            if fraction == 1:
                tuned[name] = context.finalists[variant]
            else:
                tuned[name], _ = refit_gradient_candidate(subset, variant)
    return context.evaluate_candidates(select_best_candidates(context, methods) | tuned)


def run_seeds(context: StudyContext) -> ExperimentResult:
    first_seed = context.read_stage_inputs(PrepareInputs).seed
    published = load_published_scores(context)
    result, fit_ids = ExperimentResult(), []
    scores: dict[str, list[float]] = defaultdict(list)
    features: dict[str, list[set[Hashable]]] = defaultdict(list)
    for seed in range(first_seed, first_seed + context.settings.seeds):
        resampled = context if seed == first_seed else _resample_splits(context, seed)
        fit_ids.append(set(resampled.data.splits["fit"]["id"]))
        candidates = _build_candidates(resampled, with_baselines=bool(published))
        for variant in list_refit_variants(context):
            if seed == first_seed:
                candidates[variant] = context.finalists[variant]
            else:
                candidates[variant], _ = refit_gradient_candidate(resampled, variant, seed=seed)
        seed_result = resampled.evaluate_candidates(
            {f"{name}, seed {seed}": c for name, c in candidates.items()}
        )
        result += seed_result
        scores[UNSTEERED_ARM] += [row["unsteered"] for row in seed_result.rows[:1]]
        built = {name: candidate for name, candidate in candidates.items() if candidate}
        for (name, candidate), row in zip(built.items(), seed_result.rows, strict=True):
            scores[name].append(row["steered"])
            features[name].append(set(candidate.terms[FEATURE_KEY].itertuples(index=False)))
    summary = [
        f"{name}: {_format_scores(seed_scores)}.{_describe_overlap(features[name], 'features')}"
        + format_published_score(published, name)
        for name, seed_scores in scores.items()
        if seed_scores
    ]
    summary += filter(None, [_describe_overlap(fit_ids, "fit examples").strip()])
    return ExperimentResult(notes=summary) + result


def _resample_splits(context: StudyContext, seed: int) -> StudyContext:
    """Split the data as `seed` in params.yaml would, and resample the `max_fit` fit rows."""
    inputs, build = context.read_stage_inputs(PrepareInputs), context.build
    task = pin_dataset_revision(inputs.task, inputs.data_hashes["task"], build.project.root)
    examples, _ = load_fitting_examples(
        build.project,
        task.model_copy(update={"max_fit": None}),
        seed,
        context.engine.tokenizer,
        inputs.context_length,
        inputs.grader_pins["task"],
    )
    splits: dict[str, pd.DataFrame] = {split: examples.split(split) for split in SPLITS}
    if task.max_fit and len(splits["fit"]) > task.max_fit:
        splits["fit"] = splits["fit"].sample(task.max_fit, random_state=seed).sort_index()
    splits["test"] = context.exclude_seen_examples(splits["test"], splits=())
    if empty := [split for split, rows in splits.items() if rows.empty]:
        raise InputError(f"Seed {seed} leaves no {empty[0]} examples. Add rows, or pass --seeds 1.")
    return context.with_splits(**splits)


def _build_candidates(context: StudyContext, with_baselines: bool) -> dict[str, Candidate | None]:
    statistics = load_pack_statistics(context)
    pack_selector = context.read_stage_inputs(AccumulateInputs).selector
    methods = {
        format_selector_name(name): build_candidates_from_statistics(context, statistics, selector)
        for name, selector in SELECTORS.items()
        if with_baselines or name == pack_selector
    }
    methods = add_pruned_candidates(context, methods)
    variants = methods.pop(format_selector_name(pack_selector))
    by_variant = {each.name: filter_variant(variants, each.name) for each in CORRELATION_METHODS}
    return select_best_candidates(context, by_variant | methods)


def _format_scores(scores: Sequence[float]) -> str:
    if len(scores) == 1:
        return f"{scores[0]:.1%} on one seed"
    return f"{100 * fmean(scores):.1f} ± {stdev(scores):.1%} over {len(scores)} seeds"


def _describe_overlap(sets: Sequence[set[Hashable]], noun: str) -> str:
    """Describe the mean overlap coefficient over all pairs of `sets`."""
    overlaps = [len(a & b) / min(len(a), len(b)) for a, b in combinations(sets, 2)]
    return f" Two seeds share {fmean(overlaps):.0%} of their {noun}." if overlaps else ""
