"""D's whitening and feature selection, and the analysis of a pack's features."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.functional import normalize

from corrsteer.data.task_data import Dataset
from corrsteer.data.task_format import TaskFormat
from corrsteer.engine.engine import Engine
from corrsteer.graders.registry import load_grader
from corrsteer.methods.candidates import Candidate
from corrsteer.methods.dynamic.margins import compute_label_margins, subtract_margins
from corrsteer.methods.dynamic.selection import GreedySelector, Whitening
from corrsteer.methods.feature_analysis import (
    analyze_features,
    estimate_removal_loss,
    find_active_groups,
)
from corrsteer.models.sites import Site
from corrsteer.pack.manifest import Grading
from corrsteer.prompts.formatting import PromptFormat
from tests.synthetic_model import PLANTED, build_synthetic_model, build_synthetic_rows
from tests.tiny_models import HIDDEN_SIZE, LABELS, LAYER_COUNT, build_tiny_tokenizer


def test_whitening_gives_a_unit_mean_square_and_flattens_the_spectrum():
    torch.manual_seed(0)
    states = torch.randn(4000, 8) * torch.logspace(-0.1, -1, 8)
    variances = Whitening.from_states(states).apply(states).square().mean(dim=0)
    assert variances.mean() == pytest.approx(1, abs=1e-3)
    assert variances.max() / variances.min() < 10


def test_selection_finds_a_gradient_that_averages_to_zero_and_skips_its_near_copy():
    torch.manual_seed(0)
    states, gradients = torch.randn(2000, 6), torch.randn(2000, 6)
    gradients[:, 2] += 3 * states[:, 0]  # Depends on the state, with a mean of zero.
    gradients[:, 4] += 0.3
    directions = normalize(torch.cat([torch.eye(6), torch.eye(6)[2:3] + 0.01]), dim=1)
    selector, chosen = GreedySelector(directions, states, gradients), []
    for _ in range(2):
        chosen.append(next(i for i in selector.rank_features() if i not in chosen))
        selector.accept(chosen[-1])
    assert chosen[0] in (2, 6) and chosen[1] == 4


def test_a_margin_applies_where_a_rare_label_leaves_a_frequent_one():
    targets = [[1, 2]] * 8 + [[1, 3]] * 2
    logits = subtract_margins(torch.zeros(4, 4), targets[7:9], compute_label_margins(targets, 2))
    expected = torch.zeros(4, 4)
    expected[3, 3] = -2 * np.log(8 / 2)
    torch.testing.assert_close(logits, expected)


def test_removal_loss_is_exact_for_a_logistic_model():
    margins, shifts = np.array([4.0, 0.5, 2.0]), np.array([[-5.0], [0.2], [-9.0]])
    losses = np.logaddexp(0, -margins)
    slopes = -1 / (1 + np.exp(margins))
    estimate = estimate_removal_loss(losses, slopes[:, None] * shifts, np.array([1, 1, 0]))
    expected = (np.logaddexp(0, -(margins + shifts[:, 0])) - losses)[:2].mean()
    assert estimate == pytest.approx([expected])


def test_a_token_from_fewer_than_three_examples_is_not_named():
    tokens, rows = ["a", "a", "a", "secret", "secret", "b", "b", "b"], np.arange(8)
    activity = np.array([[1, 1, 1, 0, 0, 0, 0, 0], [0, 0, 0, 9, 9, 0, 0, 0], [1] * 8]).T
    assert find_active_groups(activity, tokens, rows) == [["a"], [], []]


def test_removing_the_planted_feature_costs_the_whole_gain():
    texts, answers = zip(*build_synthetic_rows(60), strict=True)
    examples = pd.DataFrame({"id": texts, "message": texts, "answer": answers, "alternatives": ""})
    grading = Grading("label", "colour", LABELS, 1)
    task_format = TaskFormat(PromptFormat(chat=False), grading)
    dataset = Dataset(examples.assign(row="{}"), task_format, load_grader(grading, Path()))
    site, axes, zeros = Site(LAYER_COUNT - 1), np.eye(HIDDEN_SIZE), np.zeros(HIDDEN_SIZE)
    terms = pd.DataFrame({"site": str(site), "layer": site.layer, "feature": [30, PLANTED]}).assign(
        direction=[axes[30], axes[PLANTED]],
        reader=[zeros] * 2,
        mean=[zeros] * 2,
        bias=[0.1, 1.0],
        norm=1.0,
    )
    engine = Engine(build_synthetic_model(), build_tiny_tokenizer())
    candidate = Candidate("D", terms)

    table = analyze_features(engine, dataset, candidate, {}, LAYER_COUNT)

    unsteered_errors = np.mean([not text.endswith("w0") for text in texts])
    assert list(table["removal_cost"]) == pytest.approx([0, unsteered_errors])
    assert table["removal_loss"][1] > 10 * abs(table["removal_loss"][0])
    assert set(table["promotes_in_replies"][1]) == set(LABELS)
    early = replace(candidate, terms=terms.assign(site=str(Site(0)), layer=0))
    assert not any(analyze_features(engine, dataset, early, {}, LAYER_COUNT)["promotes_in_replies"])
