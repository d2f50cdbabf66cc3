"""The intervention of variant D: fixed directions, with coefficients read from the hidden state."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from corrsteer.models.sites import Site
from corrsteer.steering.interventions import Intervention, register_intervention

MIN_NORM = 1e-12


class SiteParameters(NamedTuple):
    """One site's tensors. Each is stored under the key `SITE.FIELD`."""

    mean: Tensor  # [hidden_size]: of the normalized hidden states of the unsteered fit answers
    norm: Tensor  # []: their median norm
    reader: Tensor  # [hidden_size, features]
    bias: Tensor  # [features]
    directions: Tensor  # [features, hidden_size]

    def compute_state(self, hidden_states: Tensor) -> Tensor:
        return torch.nn.functional.normalize(hidden_states, dim=-1, eps=MIN_NORM) - self.mean

    def compute_coefficients(self, hidden_states: Tensor) -> Tensor:
        return self.compute_state(hidden_states) @ self.reader + self.bias


@register_intervention
class DynamicIntervention(Intervention):
    """Adds `norm * ((h / |h| - mean) @ reader + bias) @ directions` to each hidden state `h`."""

    type_name = "dynamic"

    @staticmethod
    def flatten_parameters(parameters: Mapping[Site, SiteParameters]) -> dict[str, Tensor]:
        return {
            f"{site}.{name}": tensor
            for site, tensors in parameters.items()
            for name, tensor in tensors._asdict().items()
        }

    @cached_property
    def parameters(self) -> dict[Site, SiteParameters]:
        names = dict.fromkeys(key.rpartition(".")[0] for key in self.tensors)
        return {
            Site.parse(name): SiteParameters(
                *(self.tensors[f"{name}.{field}"] for field in SiteParameters._fields)
            )
            for name in names
        }

    @property
    def sites(self) -> Collection[Site]:
        return self.parameters.keys()

    def compute_delta(self, site: Site, hidden_states: Tensor) -> Tensor:
        reader, offset, directions = self._folded[site]
        norms = torch.linalg.vector_norm(hidden_states, dim=-1, keepdim=True).clamp(min=MIN_NORM)
        return torch.addcdiv(offset, hidden_states @ reader, norms) @ directions

    @cached_property
    def _folded(self) -> dict[Site, tuple[Tensor, Tensor, Tensor]]:
        """`mean` and `norm` folded into the other tensors: decoding pays for each operation."""
        return {
            site: (reader, bias - mean @ reader, norm * directions)
            for site, (mean, norm, reader, bias, directions) in self.parameters.items()
        }
