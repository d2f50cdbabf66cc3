"""D's optimizer: momentum on gradients that are whitened across states and across features."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from corrsteer.methods.dynamic.selection import EPSILON, GRADIENT_DAMPING, Whitening
from corrsteer.models.sites import Site
from corrsteer.steering.dynamic import SiteParameters

MOMENTUM = 0.8
STATE_MEAN_DECAY = 0.7
SECOND_MOMENT_DECAY = 0.99
COVARIANCE_DECAY = 0.92
# The preconditioner is recomputed at each of the first steps, and then at this interval.
PRECONDITIONER_INTERVAL = 4
# The bias's learning rate, as a multiple of the reader's.
BIAS_RATE_FACTOR = 20.0
# With fewer features than this, each takes a larger step, so that the total step keeps its norm.
REFERENCE_FEATURE_COUNT = 512


class DynamicOptimizer:
    """Updates each site's `reader` and `bias` in place.

    Additions at earlier sites shift the states by far more than they vary. So a reader's gradient
    is taken on states minus their running mean, and the bias absorbs that mean's contribution.
    """

    def __init__(
        self, parameters: Mapping[Site, SiteParameters], whitenings: Mapping[Site, Whitening]
    ) -> None:
        self._parameters, self._whitenings = parameters, whitenings
        self._feature_counts = [len(site.bias) for site in parameters.values()]
        reader = torch.cat([site.reader for site in parameters.values()], dim=1)
        # [features, hidden_size + 1]: each feature's reader in whitened coordinates, and its bias.
        self._momentum = reader.new_zeros(reader.shape[1], reader.shape[0] + 1)
        self._second_moments = reader.new_zeros(2)  # one for all readers, and one for all biases
        self._covariance = reader.new_zeros(reader.shape[1], reader.shape[1])
        self._rate_factor = math.sqrt(max(1, REFERENCE_FEATURE_COUNT / reader.shape[1]))
        self._state_means = {site: torch.zeros_like(p.mean) for site, p in parameters.items()}
        self._preconditioner, self._step_count = self._covariance, 0

    def step(self, states: Mapping[Site, Tensor], gradients: Tensor, learning_rate: float) -> None:
        """`states` are [tokens, hidden_size]. `gradients` [tokens, features] are by coefficient."""
        by_site = (gradients @ self._update_preconditioner(gradients)).split(
            self._feature_counts, 1
        )
        for site, mean in self._state_means.items():
            mean.lerp_(states[site].mean(dim=0), 1 - STATE_MEAN_DECAY)
        reader_gradients = [
            self._whitenings[site].apply(
                site_gradients.T @ (states[site] - self._state_means[site])
            )
            for site, site_gradients in zip(self._parameters, by_site, strict=True)
        ]
        parts = torch.cat(reader_gradients), torch.cat(by_site, dim=1).sum(dim=0)[:, None]
        self._momentum.lerp_(torch.cat(parts, dim=1), 1 - MOMENTUM)
        squares = torch.stack([part.square().mean() for part in parts])
        self._second_moments.lerp_(squares, 1 - SECOND_MOMENT_DECAY)
        self._step_count += 1
        count = self._step_count
        correction = (
            self._rate_factor * math.sqrt(1 - SECOND_MOMENT_DECAY**count) / (1 - MOMENTUM**count)
        )
        reader_rate, bias_rate = (
            learning_rate * correction * (self._second_moments + EPSILON).rsqrt()
        )
        momenta = self._momentum.split(self._feature_counts)
        for (site, parameters), momentum in zip(self._parameters.items(), momenta, strict=True):
            whitened = self._whitenings[site].apply(momentum[:, :-1]).T
            update = reader_rate / math.sqrt(len(whitened)) * whitened
            parameters.reader.sub_(update)
            parameters.bias.sub_(BIAS_RATE_FACTOR * bias_rate * momentum[:, -1])
            parameters.bias.add_(self._state_means[site] @ update)

    def _update_preconditioner(self, gradients: Tensor) -> Tensor:
        """Return the inverse square root of the gradients' running covariance, with mean gain 1."""
        self._covariance.lerp_(gradients.T @ gradients, 1 - COVARIANCE_DECAY)
        count = self._step_count
        if count < 2 * PRECONDITIONER_INTERVAL or count % PRECONDITIONER_INTERVAL == 0:
            covariance = self._covariance / self._covariance.diagonal().mean().clamp(min=EPSILON)
            eigenvalues, eigenvectors = torch.linalg.eigh(covariance.double())
            gains = (eigenvalues.clamp(min=0) + GRADIENT_DAMPING).rsqrt()
            self._preconditioner = ((eigenvectors * gains / gains.mean()) @ eigenvectors.T).float()
        return self._preconditioner
