"""Variant T: features and positive coefficients fitted to the targets by gradient descent."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from corrsteer.engine.decoding import RecordedActivations
from corrsteer.engine.engine import Engine
from corrsteer.engine.packed_tokens import TokenIds
from corrsteer.features.selection import FeatureFilter, take_allowed_features
from corrsteer.methods.candidates import Candidate
from corrsteer.methods.context import FitContext
from corrsteer.methods.gradient.feature_search import FeatureSearch
from corrsteer.methods.gradient.objective import GradientStep, Objective
from corrsteer.methods.settings import TuneSettings
from corrsteer.models.sites import Site
from corrsteer.saes.loading import SiteSae
from corrsteer.utils.console import create_progress_bar

ROUND_STEPS = 8
# The search holds up to this multiple of `tune.features`, and prunes after the growth phase.
OVERSELECTION_FACTOR = 2
GROWTH_PHASE_FRACTION = 0.7
NORM_PROMPTS = 32


def fit_gradient_candidates(context: FitContext) -> list[Candidate]:
    """Return one candidate for each anchor weight, and one between each consecutive pair."""
    if not (examples := context.training_examples):
        return []
    engine, saes = context.engine, context.saes
    settings, seed = context.inputs.tune, context.inputs.seed
    prompts, feature_filter = [example.prompt for example in examples], context.feature_filter
    search = initialize_search(
        engine, saes, prompts, context.features, feature_filter, settings, seed
    )
    anchors = context.build_anchors()
    objective = Objective(engine, list(saes), examples, anchors, settings, seed)
    weights = sorted(set(settings.anchor_weights)) if anchors else [0.0]
    step_count = settings.search_steps + len(weights) * settings.refit_steps
    with create_progress_bar("Tuning", step_count) as bar:

        def record_step(step: GradientStep) -> None:
            context.losses.append((step.task_loss, step.anchor_loss))
            bar.update()

        return list(run_search(search, objective, settings, weights, record_step))


def initialize_search(
    engine: Engine,
    saes: Mapping[Site, SiteSae],
    prompts: Sequence[TokenIds],
    features: pd.DataFrame,
    feature_filter: FeatureFilter,
    settings: TuneSettings,
    seed: int,
) -> FeatureSearch:
    """Start the gradient search from A's features, or a control from its final feature set."""
    batches = engine.generate(prompts[:NORM_PROMPTS], 1, record=list(saes))
    hidden_states = RecordedActivations.concatenate(
        [batch.residuals for batch in batches]
    ).hidden_states
    norms = [hidden_states[site].float().norm(dim=1).mean().to(engine.device) for site in saes]
    search = FeatureSearch(saes, torch.stack(norms), feature_filter)
    generator = np.random.default_rng(seed)
    site_budgets = np.array_split(np.arange(settings.features), len(saes))
    for index, (site, site_budget) in enumerate(zip(saes, site_budgets, strict=True)):
        count = 1 if settings.selector == "gradient" else len(site_budget)
        if settings.selector == "random":
            ranked, chosen_by = generator.permutation(saes[site].feature_count).tolist(), "random"
        else:
            positive = features[(features["site"] == str(site)) & (features["r"] > 0)]
            ranked = positive.sort_values("r", ascending=False, kind="stable")["feature"].tolist()
            chosen_by = "correlation"
        selected = take_allowed_features(site, ranked, count, feature_filter)
        search.add_features(index, selected, chosen_by)
    return search


def run_search(
    search: FeatureSearch,
    objective: Objective,
    settings: TuneSettings,
    anchor_weights: Sequence[float],
    on_step: Callable[[GradientStep], None],
) -> Iterator[Candidate]:
    """Search for features, then refit their coefficients at each anchor weight in turn."""

    def run_step(index: int, anchor_weight: float, rate_multiplier: float) -> None:
        step = objective.step(search.compute_vectors(), anchor_weight)
        learning_rate = rate_multiplier * settings.learning_rate
        search.update_coefficients(step.gradients, learning_rate, index % ROUND_STEPS == 0)
        on_step(step)

    budget, steps = settings.features, settings.search_steps
    growth_count = math.ceil(budget / 3)
    max_surplus = (OVERSELECTION_FACTOR - 1) * budget - growth_count
    for index in range(1, steps + 1):
        progress = index / steps
        # Warming up the anchor weight lets the search first find features that lower the task loss.
        run_step(index, anchor_weights[0] * (0.25 + 0.75 * progress), 1.0)
        if settings.selector == "gradient" and (index in (2, steps) or index % ROUND_STEPS == 0):
            surplus_fraction = min(1, (1 - progress) / (1 - GROWTH_PHASE_FRACTION))
            search.prune_features(budget + int(surplus_fraction * max_surplus))
            if progress < GROWTH_PHASE_FRACTION:
                search.add_best_features(growth_count)
    coefficients: dict[float, Tensor] = {}
    for weight in anchor_weights:
        for index in range(settings.refit_steps):
            run_step(index, weight, 1 - index / settings.refit_steps)
        coefficients[weight] = search.coefficients
    # The trade-off between score and drift is steep, so interpolate between consecutive fits.
    for low, high in pairwise(anchor_weights):
        coefficients[(low + high) / 2] = (coefficients[low] + coefficients[high]) / 2
    for weight in sorted(coefficients):
        if candidate := search.build_candidate(coefficients[weight], weight):
            yield candidate
