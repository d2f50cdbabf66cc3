import itertools
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from corrsteer.errors import CorrSteerError
from corrsteer.features.collection import PoolingConfig
from corrsteer.features.shards import (
    GradedCompletion,
    Shard,
    find_reusable_shards,
    merge_statistics,
)
from corrsteer.features.table import build_feature_table
from tests.features.activation_data import (
    CONSTANT_FEATURE,
    DEAD_FEATURE,
    VARYING_FEATURES,
    build_merged_table,
    compute_shard_statistics,
    create_activations,
)


def test_pooling_config_annotations_can_be_evaluated_eagerly_as_in_python_312():
    assert list(PoolingConfig.__annotations__) == ["pooling", "positions"]


@pytest.mark.parametrize("offset", [0, 1e4, 1e9])
@pytest.mark.parametrize("fractional", [False, True])
def test_merged_r_and_coefficients_match_scipy_in_any_shard_order(offset, fractional):
    z, y = create_activations(offset, fractional)
    r = [stats.pearsonr(z[:, feature], y).statistic for feature in VARYING_FEATURES]
    coefficients = np.average(z[:, VARYING_FEATURES], weights=y, axis=0)

    for order in itertools.permutations(compute_shard_statistics(z, y)):
        table = build_merged_table(order).set_index("feature")
        np.testing.assert_allclose(table["r"][VARYING_FEATURES], r, atol=1e-9, rtol=0)
        np.testing.assert_allclose(
            table["mean_success"][VARYING_FEATURES], coefficients, rtol=1e-12
        )
        assert table["r"][CONSTANT_FEATURE] == 0
        assert DEAD_FEATURE not in table.index


def test_merged_rates_means_and_top_examples_match_the_full_matrix():
    z, y = create_activations()
    table = build_merged_table(compute_shard_statistics(z, y, range(7, len(y), 50)))
    fired = z[:, table["feature"]]

    np.testing.assert_allclose(table["firing_rate"], (fired > 0).mean(axis=0))
    np.testing.assert_allclose(table["firing_rate_success"], (fired[y == 1] > 0).mean(axis=0))
    np.testing.assert_allclose(table["firing_rate_failure"], (fired[y == 0] > 0).mean(axis=0))
    np.testing.assert_allclose(table["mean_failure"], fired[y == 0].mean(axis=0))
    top_rows = np.argsort(-fired, axis=0, kind="stable")[:3].T
    assert [[int(key, 16) for key in keys] for keys in table["top_examples"]] == top_rows.tolist()


@pytest.mark.parametrize("outcome", [0.0, 1.0, 0.1])
def test_r_is_zero_for_a_constant_outcome(outcome):
    z, y = create_activations()
    table = build_merged_table(compute_shard_statistics(z, np.full_like(y, outcome)))
    assert (table["r"] == 0).all()


def test_peak_memory_of_merging_is_independent_of_shard_count():
    def measure_peak_bytes(shard_count):
        generator = np.random.default_rng(0)
        batches = (
            compute_shard_statistics(generator.random((64, 2000)), generator.random(64), [])[0]
            for _ in range(shard_count)
        )
        tracemalloc.start()
        merge_statistics(batches)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes(40) <= 1.1 * measure_peak_bytes(4)


def create_shard(*digests):
    completions = [GradedCompletion("0" * 15, digest, "reply", 1.0) for digest in digests]
    return Shard(completions, compute_shard_statistics(*create_activations())[1])


def test_shard_round_trips_through_a_file(tmp_path):
    shard = create_shard("a", "b")
    loaded = Shard.load(shard.save(tmp_path))
    assert loaded.answers == shard.answers
    pd.testing.assert_frame_equal(
        build_feature_table(loaded.statistics), build_feature_table(shard.statistics)
    )


def test_only_intact_shards_of_requested_examples_are_reused(tmp_path):
    reusable = create_shard("a", "b").save(tmp_path)
    create_shard("c", "removed").save(tmp_path)
    corrupt = create_shard("d").save(tmp_path)
    corrupt.write_bytes(corrupt.read_bytes()[:-1] + b"!")
    with pytest.raises(CorrSteerError, match="corrupt"):
        Shard.load(corrupt)
    assert find_reusable_shards(tmp_path, "abcde") == ([reusable], set("cde"))


def test_overlapping_shards_are_not_both_reused(tmp_path):
    create_shard("a", "b").save(tmp_path)
    create_shard("b", "c").save(tmp_path)
    reused, missing = find_reusable_shards(tmp_path, "abc")
    assert (len(reused), len(missing)) == (1, 1)
