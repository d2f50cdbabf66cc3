"""The paper's ablations of variant A, and the sweep of the pack's scale."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike

from corrsteer.evaluation.answers import TEST
from corrsteer.features.collection import PoolingConfig
from corrsteer.features.logit_lens import compute_promoted_tokens, is_structural
from corrsteer.features.selectors import FeatureScores, Selector
from corrsteer.features.statistics import FeatureStatistics
from corrsteer.methods.candidates import Candidate, stack_directions
from corrsteer.study.candidates import (
    build_candidates_from_statistics,
    filter_variant,
    load_pack_statistics,
    select_best_candidates,
)
from corrsteer.study.context import ExperimentResult, StudyContext, build_result_rows
from corrsteer.study.feature_statistics import StatisticsSource, load_statistics

POOLINGS = {
    "max": StatisticsSource(PoolingConfig("max")),
    "mean": StatisticsSource(PoolingConfig("mean")),
    "all tokens": StatisticsSource(PoolingConfig("max", "all")),
}
SWEEP_SCALES = (0.0, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0)


def run_pooling_ablation(context: StudyContext) -> ExperimentResult:
    statistics = load_statistics(context, list(POOLINGS.values()))
    methods = {
        name: filter_variant(build_candidates_from_statistics(context, statistics[source]), "A")
        for name, source in POOLINGS.items()
    }
    return context.evaluate_candidates(select_best_candidates(context, methods))


def run_negative_ablation(context: StudyContext) -> ExperimentResult:
    selector = Selector("goes_with_failure", score_by_failure_correlation)
    candidates = build_candidates_from_statistics(context, load_pack_statistics(context), selector)
    subtracted = {
        variant: replace(value, terms=value.terms.assign(coefficient=-value.terms["coefficient"]))
        for variant, value in candidates.items()
    }
    names = {"S": "one", "A": "one in every layer"}
    as_published = {f"{name}, as published": subtracted.get(v) for v, name in names.items()}
    tuned = {f"{name}, best scale": filter_variant(subtracted, v) for v, name in names.items()}
    return context.evaluate_candidates(as_published | select_best_candidates(context, tuned))


def run_semantic_ablation(context: StudyContext) -> ExperimentResult:
    candidates: dict[str, Candidate | None] = {}
    for variant, finalist in context.finalists.items():
        if variant in ("A", context.pack.manifest.variant):
            directions = torch.from_numpy(stack_directions(finalist.terms))
            promoted = compute_promoted_tokens(context.engine, directions)
            rows = [row for row, tokens in enumerate(promoted) if not is_structural(tokens)]
            semantic = finalist.select_features(rows, variant) if rows else None
            candidates[f"{variant}, all features"] = finalist
            candidates[f"{variant}, semantic only"] = semantic
    return context.evaluate_candidates(candidates)


def run_layer_ablation(context: StudyContext) -> ExperimentResult:
    if not (candidates := build_candidates_from_statistics(context, load_pack_statistics(context))):
        return context.evaluate_candidates({"any layer": None})
    terms = candidates["A"].terms
    sites = "layer " + terms["layer"].astype(str) if terms["layer"].is_unique else terms["site"]
    names = list(sites + ", feature " + terms["feature"].astype(str))
    arms = [single.build_arm() for single in candidates["A"].split_by_feature()]
    result = context.evaluate(dict(zip(names, arms, strict=True)))
    return ExperimentResult(build_result_rows(result, names))


def score_by_failure_correlation(statistics: FeatureStatistics) -> FeatureScores:
    return FeatureScores(-statistics.correlation, statistics.means[:, 1])


def run_scale_sweep(context: StudyContext) -> ExperimentResult:
    arms = {f"scale {scale:g}": context.pack.get_intervention(scale) for scale in SWEEP_SCALES}
    guards = list(context.data.guards)
    by_benchmark = {name: context.evaluate_arms(arms, name) for name in (TEST, *guards)}
    objectives = [[row["steered"] for row in rows] for rows in by_benchmark.values()]
    if not guards:
        objectives.append([row["kept"] for row in by_benchmark[TEST]])
    front = find_pareto_front(np.transpose(objectives))
    for row, on_front in zip(by_benchmark[TEST], front, strict=True):
        row["pareto"] = on_front
    rows = [
        row
        | {"scale": scale, "benchmark": name}
        | ({} if name == TEST else {"name": f"{row['name']}, guard {name}"})
        for name, benchmark_rows in by_benchmark.items()
        for scale, row in zip(SWEEP_SCALES, benchmark_rows, strict=True)
    ]
    other_objective = "every guard" if guards else "the tokens kept, since the pack has no guards"
    return ExperimentResult(rows, [f"The front weighs the task against {other_objective}."])


def find_pareto_front(points: ArrayLike) -> list[bool]:
    """Return whether each row of `points` [points, objectives] is not dominated."""
    table = np.asarray(points)
    return [
        not ((table >= point).all(axis=1) & (table > point).any(axis=1)).any() for point in table
    ]
