"""Each selector, on merged shards, against a calculation on the full activation matrix."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import mutual_info_score

from corrsteer.features.selection import build_feature_filter, select_features
from corrsteer.features.selectors import SELECTORS
from tests.features.activation_data import (
    VARYING_FEATURES,
    build_merged_table,
    compute_shard_statistics,
    create_activations,
)

BIN_EDGES = 2 ** (np.arange(-47, 48) / 2)


def compute_signed_information(z, y):
    bins = np.where(z > 0, np.digitize(z, BIN_EDGES), -1)
    return mutual_info_score(y.astype(int), bins) * np.sign(z[y == 1].mean() - z[y == 0].mean())


def compute_mean_difference(z, y):
    return z[y == 1].mean() - z[y == 0].mean()


def compute_success_mean(z, y):
    return z[y == 1].mean()


ORACLES = {
    "correlation": (lambda z, y: stats.pearsonr(z, y).statistic, compute_success_mean),
    "spare": (compute_signed_information, compute_success_mean),
    "dsg": (
        lambda z, y: np.log(np.mean(z[y == 1] ** 2) / np.mean(z[y == 0] ** 2)),
        compute_success_mean,
    ),
    "caa": (compute_mean_difference, compute_mean_difference),
}


@pytest.mark.parametrize("name", SELECTORS)
def test_scores_coefficients_and_selection_match_the_oracle(name):
    z, y = create_activations()
    scores, coefficients = ([f(z[:, i], y) for i in VARYING_FEATURES] for f in ORACLES[name])
    table = build_merged_table(compute_shard_statistics(z, y), name)
    rows = table.set_index("feature").loc[VARYING_FEATURES]
    np.testing.assert_allclose(rows["merit"], scores, atol=1e-12)
    np.testing.assert_allclose(rows["coefficient"], coefficients, atol=1e-12)
    selected = select_features(table, build_feature_filter([]))["feature"]
    assert set(selected) == {VARYING_FEATURES[np.argmax(scores)]}


@pytest.mark.parametrize("name", SELECTORS)
@pytest.mark.parametrize("outcome", [0.0, 1.0, 0.4])
def test_constant_outcome_selects_no_feature(name, outcome):
    z, y = create_activations()
    table = build_merged_table(compute_shard_statistics(z, np.full_like(y, outcome)), name)
    assert select_features(table, build_feature_filter([])).empty
