"""A random matrix of pooled activations with outcomes, and its statistics in shards."""

import numpy as np
import torch

from corrsteer.features.collection import compute_statistics
from corrsteer.features.selectors import SELECTORS
from corrsteer.features.shards import merge_statistics
from corrsteer.features.table import FEATURES, build_feature_table
from corrsteer.models.sites import Site

SITE = Site(0)
CONSTANT_FEATURE, DEAD_FEATURE, LAST_SHARD_FEATURE = 0, 1, 2
VARYING_FEATURES = list(range(2, 30))


def create_activations(offset=0, fractional=False):
    """Return activations z [400, 30] and outcomes y [400]."""
    generator = np.random.default_rng(0)
    y = generator.random(400) if fractional else (generator.random(400) < 0.3) * 1.0
    z = np.maximum(generator.normal(size=(400, 30)) + y[:, None] * generator.normal(size=30), 0)
    z[:, 10:20] += offset
    z[:, CONSTANT_FEATURE], z[:, DEAD_FEATURE], z[:350, LAST_SHARD_FEATURE] = 0.1 + offset, 0, 0
    return z, y


def compute_shard_statistics(z, y, boundaries=(1, 130, 340)):
    return [
        {SITE: compute_statistics(torch.from_numpy(z[ids]), y[ids], ids)}
        for ids in np.split(np.arange(len(y)), boundaries)
    ]


def build_merged_table(shards, selector="correlation"):
    return FEATURES.validate(build_feature_table(merge_statistics(shards), SELECTORS[selector]))
