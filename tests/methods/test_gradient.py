"""Variant T on a tiny model with random weights, which has no prior knowledge of the task."""

import gc
import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from corrsteer.data.task_format import TaskFormat
from corrsteer.engine.engine import Engine
from corrsteer.engine.inference import generate_token_ids
from corrsteer.evaluation.drift import DriftProbe
from corrsteer.features.selection import build_feature_filter
from corrsteer.graders.registry import load_grader
from corrsteer.methods.gradient.feature_search import (
    FeatureSearch,
    compute_covariance,
    prune_optimal_brain_surgeon,
)
from corrsteer.methods.gradient.objective import Anchor, MicroBatch, Objective
from corrsteer.methods.gradient.trainer import initialize_search, run_search
from corrsteer.methods.gradient.training_data import build_training_examples
from corrsteer.methods.settings import TuneSettings
from corrsteer.models.sites import Site
from corrsteer.pack.manifest import Grading
from corrsteer.prompts.formatting import PromptFormat
from corrsteer.saes.loading import SiteSae
from tests.synthetic_model import build_axis_sae
from tests.tiny_models import (
    HIDDEN_SIZE,
    LAYER_COUNT,
    build_random_prompts,
    build_tiny_model,
    build_tiny_tokenizer,
)

SAES = {Site(layer): SiteSae(build_axis_sae(Site(layer))) for layer in range(LAYER_COUNT)}
GENERAL_PROMPTS = build_random_prompts(60, seed=5)
NO_FEATURES = pd.DataFrame(columns=["site", "feature", "r"])
FAST_SETTINGS = {"features": 24, "search_steps": 48, "refit_steps": 10, "batch_size": 16}


def create_objective(answer, **overrides):
    engine = Engine(build_tiny_model(), build_tiny_tokenizer())
    settings = TuneSettings(**FAST_SETTINGS | overrides)
    task_format = TaskFormat(PromptFormat("{text}", chat=False), Grading("exact", "", [], 4))
    fit = pd.DataFrame(
        {"message": [f"w{n} w{n + 1} colour :" for n in range(40)], "answer": answer, "row": ""}
    )
    examples = build_training_examples(
        engine, fit, task_format, load_grader(task_format.grading, Path()), settings, 0
    )
    objective = Objective(engine, list(SAES), examples, [Anchor(GENERAL_PROMPTS)], settings, 0)
    return engine, task_format, fit, settings, objective


def fit_candidates(answer, weights=(0.0,), **overrides):
    engine, task_format, fit, settings, objective = create_objective(
        answer, learning_rate=0.05, **overrides
    )
    prompts = task_format.prompt.encode(engine.tokenizer, list(fit["message"]))
    search = initialize_search(
        engine, SAES, prompts, NO_FEATURES, build_feature_filter([]), settings, 0
    )
    return engine, prompts, list(run_search(search, objective, settings, weights, lambda _: None))


def test_task_loss_is_the_negative_log_likelihood_of_answer_and_end_token():
    engine, _, fit, _, objective = create_objective("dark red", batch_size=40)
    losses = []
    for message in fit["message"]:
        ids = torch.tensor([engine.tokenizer.encode(f"{message} dark red </s>")])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - 3, -100)
        losses.append(3 * engine.model(ids, labels=labels).loss.item())
    step = objective.step(torch.zeros(LAYER_COUNT, HIDDEN_SIZE), 1.0)
    assert step.task_loss == pytest.approx(np.mean(losses), rel=1e-4)
    assert step.anchor_loss == pytest.approx(0, abs=1e-4)


def test_t_learns_a_multi_token_answer_within_its_feature_budget():
    engine, prompts, (candidate,) = fit_candidates("dark red", features=96, search_steps=200)
    completions = generate_token_ids(engine, prompts, 2, [{}, candidate.build_arm()], "")
    before, after = map(engine.tokenizer.batch_decode, completions)
    assert before.count("dark red") == 0 and after.count("dark red") >= 30
    assert len(candidate.terms) <= 96 and (candidate.terms["coefficient"] > 0).all()


def test_update_is_clipped_after_a_gradient_spike():
    torch.manual_seed(0)
    search, update_norms = (
        FeatureSearch(SAES, torch.ones(LAYER_COUNT), build_feature_filter([])),
        [],
    )
    search.add_features(0, list(range(8)), "gradient")
    for magnitude in [1e-4] * 12 + [1.0]:
        before = search.coefficients
        search.update_coefficients(
            magnitude * (torch.randn(16, LAYER_COUNT, HIDDEN_SIZE) - 1),
            0.01,
            refresh_preconditioner=False,
        )
        update_norms.append((search.coefficients - before).norm())
    assert 0 < update_norms[-1] < 3 * max(update_norms[:-1])


def test_higher_anchor_weight_increases_token_agreement():
    (engine, _, (weakly_anchored,)), (_, _, (strongly_anchored,)) = (
        fit_candidates("red", [weight]) for weight in (0.1, 30.0)
    )
    weak, strong = DriftProbe(engine, GENERAL_PROMPTS).measure_first_tokens(
        [weakly_anchored.build_arm(), strongly_anchored.build_arm()]
    )
    assert strong.value > weak.value + 0.3


def test_intermediate_candidate_is_the_mean_of_its_neighbors():
    low, middle, high = fit_candidates("red", weights=(1.0, 3.0))[2]
    assert middle.anchor_weight == 2
    for site, vector in middle.build_arm().items():
        torch.testing.assert_close(
            vector, (low.build_arm().get(site, 0) + high.build_arm().get(site, 0)) / 2
        )


def measure_retained_bytes():
    gc.collect()
    return sum(item.nbytes for item in gc.get_objects() if type(item) is MicroBatch)


def test_memory_limit_bounds_the_cache_without_changing_gradients():
    budget, steps = 40_000, []
    for gib in (1.0, budget / 2**30):
        objective = create_objective("red", memory_gib=gib)[-1]
        bytes_before = measure_retained_bytes()
        steps.append(
            [objective.step(torch.ones(LAYER_COUNT, HIDDEN_SIZE), 1.0).gradients for _ in range(8)]
        )
        assert (measure_retained_bytes() - bytes_before <= budget) == (gib < 1)
    assert all(map(torch.equal, *steps, strict=True))


def test_random_selector_adds_no_gradient_features():
    _, _, (candidate,) = fit_candidates("red", selector="random")
    assert set(candidate.terms["chosen_by"]) == {"random"}


def test_pruning_one_feature_matches_exhaustive_search():
    torch.manual_seed(0)
    feature_gradients, coefficients = torch.randn(50, 5) + torch.randn(50, 1), torch.rand(5) + 1
    curvature, options = compute_covariance(feature_gradients).float(), []
    for retained in map(list, itertools.combinations(range(5), 4)):
        best = torch.zeros(5)
        best[retained] = torch.linalg.solve(
            curvature[retained][:, retained], curvature[retained] @ coefficients
        )
        options.append(((best - coefficients) @ curvature @ (best - coefficients), best))
    actual = prune_optimal_brain_surgeon(compute_covariance(feature_gradients), coefficients, 4)
    torch.testing.assert_close(actual, min(options, key=lambda option: option[0])[1])
