"""Property-based tests, with a fixed Hypothesis seed."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from corrsteer.data.examples import build_examples
from corrsteer.data.settings import TaskSettings
from corrsteer.evaluation.statistics import compare_scores
from corrsteer.features.collection import compute_statistics
from corrsteer.gate.rules import GateInputs, evaluate_rules
from corrsteer.gate.settings import GateSettings
from corrsteer.models.sites import Site
from corrsteer.pack.manifest import Grading
from corrsteer.prompts.formatting import PromptFormat
from tests.packs import make_pack
from tests.tiny_models import HIDDEN_SIZE, LAYER_COUNT


def build_settings(example_count):
    return settings(max_examples=example_count, derandomize=True, database=None, deadline=None)


@st.composite
def sharded_examples(draw):
    """Activations, outcomes, and an arbitrary partition of their rows into shards."""
    rows = draw(st.integers(1, 30))
    z = draw(arrays(np.float32, (rows, 5), elements=st.just(0) | st.floats(2**-10, 1e4, width=32)))
    y = draw(arrays(float, rows, elements=st.sampled_from([0, 1]) | st.floats(0.001, 0.999)))
    shard = draw(arrays(int, rows, elements=st.integers(0, 5), fill=st.nothing()))
    return z, y, [np.flatnonzero(shard == number) for number in np.unique(shard)]


@build_settings(150)
@given(sharded_examples(), st.randoms(use_true_random=False))
def test_merging_shard_statistics_is_associative_and_commutative(case, generator):
    z, y, shards = case
    parts = [compute_statistics(torch.from_numpy(z[rows]), y[rows], rows) for rows in shards]
    while len(parts) > 1:
        generator.shuffle(parts)
        parts.append(parts.pop().merge(parts.pop()))
    (statistics,) = parts
    assert statistics.count == len(y) and list(statistics.features) == list(
        np.flatnonzero(z.any(axis=0))
    )
    fired = z[:, statistics.features].astype(float)
    centred, weights = fired - fired.mean(axis=0), np.c_[y, 1 - y]
    for actual, expected in [
        (statistics.spread, np.square(centred).sum(axis=0)),
        (statistics.cross, (y - y.mean()) @ centred),
        (statistics.y_spread, len(y) * y.var()),
        (statistics.totals, fired.T @ weights),
        (statistics.firings, (fired.T > 0) @ weights),
    ]:
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)
    assert list(statistics.top_ids[:, 0]) == list(fired.argmax(axis=0))


@build_settings(30)
@given(
    st.lists(
        st.tuples(st.text(min_size=1, max_size=12), st.just("a"), st.sampled_from(["", "x", "y"])),
        min_size=2,
        max_size=40,
        unique_by=lambda row: "".join(row[0].casefold().split()),
    ),
    st.integers(0, 2**32 - 1),
    st.data(),
)
def test_splits_are_stable_when_rows_are_added_shuffled_or_relabelled(rows, seed, data):
    task = TaskSettings(data="rows.csv", prompt="Q: {text}", answer="topic", group="author")

    def assign_splits(rows):
        source = pd.DataFrame(rows, columns=["text", "topic", "author"], dtype="str")
        table = build_examples(source, task, seed).table
        assert table.groupby("group")["split"].nunique().max() == 1
        return dict(zip(table["inputs"], table["split"], strict=True))

    before = assign_splits(rows[: data.draw(st.integers(1, len(rows)))])
    after = assign_splits(
        [(text, "b", group) for text, _, group in data.draw(st.permutations(rows))]
    )
    assert len(after) == len(rows) and before.items() <= after.items()


FINITE = st.floats(allow_nan=False, allow_infinity=False, width=32)
VECTORS = st.dictionaries(
    st.builds(Site, st.integers(0, LAYER_COUNT - 1), st.sampled_from(["resid_pre", "resid_post"])),
    arrays(np.float32, HIDDEN_SIZE, elements=FINITE).filter(np.any).map(torch.from_numpy),
    min_size=1,
)
TEXTS = st.lists(st.text(), max_size=3)


@build_settings(30)
@given(
    VECTORS,
    st.floats(1e-3, 1e3),
    st.builds(PromptFormat, st.text(), st.text(), st.none() | st.text(), st.booleans(), stop=TEXTS),
    st.builds(Grading, st.just("label"), st.text(), TEXTS, st.integers(1, 4096)),
)
def test_a_pack_round_trips_bit_for_bit_with_the_same_hash(vectors, scale, prompt, grading):
    fields = {"scale": scale, "prompt": prompt, "grading": grading}
    with tempfile.TemporaryDirectory() as directory:
        pack = make_pack(Path(directory, "first"), vectors, **fields)
        resaved = make_pack(
            Path(directory, "again"), dict(reversed(pack.vectors.items())), **fields
        )
    assert {site: vector.numpy().tobytes() for site, vector in pack.vectors.items()} == {
        site: vector.numpy().tobytes() for site, vector in vectors.items()
    }
    assert replace(pack.manifest, **fields) == pack.manifest
    assert resaved.manifest.hash == pack.manifest.hash


@st.composite
def paired_scores(draw):
    """Scores before and after, and groups. The first example is right in both."""
    generator = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    n, steps = draw(st.integers(5, 120)), draw(st.sampled_from([1, 1, 4, 1000]))
    before, other = generator.integers(0, steps + 1, (2, n)) / steps
    after = np.where(
        generator.random(n) < draw(st.floats(0, 0.6)), np.maximum(before, other), before
    )
    after = np.where(generator.random(n) < draw(st.floats(0, 0.2)), other, after)
    before[0] = after[0] = 1
    return before, after, generator.integers(0, n // 2, n) if draw(st.booleans()) else None


@build_settings(300)
@given(paired_scores(), st.floats(0, 0.3), st.floats(0.001, 0.5), st.integers(1, 5))
def test_one_more_broken_answer_never_turns_a_refusal_into_a_pass(scores, gain, alpha, attempt):
    before, after, groups = scores
    gate = GateSettings(min_gain=gain, alpha=alpha, max_changed=0.4)

    def list_failed_rules(after):
        inputs = GateInputs(compare_scores(before, after, groups), attempt, task_only=True)
        return {check.rule for check in evaluate_rules(inputs, gate).checks if not check.passed}

    # Fractional differences are rounded for the sign-flip test, which can move p a little.
    rounded = {"significance"} if (before % 1).any() or (after % 1).any() else set()
    assert list_failed_rules(after) - rounded <= list_failed_rules(np.r_[0, after[1:]])
