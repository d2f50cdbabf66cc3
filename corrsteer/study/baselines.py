"""The baselines: other selectors with the same validation budget, and the paper's scores."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from corrsteer.features.collection import PoolingConfig
from corrsteer.features.selectors import SELECTORS, score_by_caa
from corrsteer.features.settings import Activations
from corrsteer.methods.candidates import Candidate
from corrsteer.pipeline.stage_inputs import PrepareInputs
from corrsteer.scaffold.pack_config import PAPER
from corrsteer.study.candidates import (
    CandidatesByVariant,
    add_pruned_candidates,
    build_candidates_from_statistics,
    select_best_candidates,
)
from corrsteer.study.context import ExperimentResult, StudyContext
from corrsteer.study.feature_statistics import (
    SiteStatistics,
    StatisticsSource,
    get_pack_source,
    load_statistics,
)
from corrsteer.utils.yaml_io import read_yaml

ACTIVATION_SOURCES: tuple[Activations, ...] = ("generation", "context")


def run_baselines(context: StudyContext) -> ExperimentResult:
    pooling = get_pack_source(context).pooling_config.pooling
    sparse = {name: StatisticsSource(PoolingConfig(pooling, name)) for name in ACTIVATION_SOURCES}
    dense = {
        f"CAA on the whole stream, {name}": StatisticsSource(PoolingConfig("mean", name), True)
        for name in ACTIVATION_SOURCES
    }
    statistics = load_statistics(context, [*sparse.values(), *dense.values()])
    methods = {
        f"{format_selector_name(name)}, {activations}": build_candidates_from_statistics(
            context, statistics[source], selector
        )
        for name, selector in SELECTORS.items()
        for activations, source in sparse.items()
    }
    methods |= {name: _build_dense_caa(context, statistics[dense[name]]) for name in dense}
    methods = add_pruned_candidates(context, methods)
    for name in dense:
        if methods[name]:
            methods[name]["S"] = _select_best_layer(context, methods[name]["A"])
    candidates = {"the pack": context.pack_candidate} | select_best_candidates(context, methods)
    note = (
        f"Every method had S, A and P at {len(context.scales)} scales, chosen on validation under "
        "the pack's limits on drift and guards. Brackets after the variant count its features."
    )
    return ExperimentResult(notes=[note]) + context.evaluate_candidates(candidates)


def format_selector_name(selector: str) -> str:
    return selector if selector == "correlation" else selector.upper()


def _build_dense_caa(context: StudyContext, statistics: SiteStatistics) -> CandidatesByVariant:
    """Build the original CAA, with no SAE: the difference in means at each site."""
    terms = []
    for site, site_statistics in statistics.items():
        direction = np.zeros(context.pack.manifest.model.width)
        direction[site_statistics.features] = score_by_caa(site_statistics).coefficient
        if direction.any():
            terms.append({"site": str(site), "coefficient": 1.0, "direction": direction})
    return {"A": Candidate("A", pd.DataFrame(terms))} if terms else {}


def _select_best_layer(context: StudyContext, candidate: Candidate) -> Candidate:
    """Return the best single site of `candidate` as variant S. Pruning memoized the scores."""
    singles = candidate.split_by_feature()
    scores = context.validation.score_arms([single.build_arm() for single in singles])
    return replace(singles[int(scores.sum(axis=1).argmax())], variant="S")


def load_published_scores(context: StudyContext) -> dict[str, float]:
    """Return accuracy in percent by method, or nothing if the task is not as in the paper."""
    paper, task = read_yaml(PAPER), context.read_stage_inputs(PrepareInputs).task
    protocol = task.model_dump(include={"chat", "splits"})
    if task.benchmark not in paper["packs"] or paper["task"] | protocol != paper["task"]:
        return {}
    index = paper["packs"].index(task.benchmark)
    return {method: row[index] for method, row in paper["published"].items() if row[index]}


def format_published_score(scores: Mapping[str, float], method: str) -> str:
    return f" Published for Gemma-2-2B: {scores[method]:.2f}%." if method in scores else ""
