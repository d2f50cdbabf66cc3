"""`Intervention`: the definition of an edit to the residual stream, and the registry of its types.

To add a type of pack, define a subclass with `@register_intervention` in a module of this package.
"""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from typing import ClassVar, Self

import torch
from torch import Tensor

from corrsteer.errors import InputError
from corrsteer.models.sites import Positions, Site
from corrsteer.steering.triggers import ProbeTrigger, Trigger

Vectors = Mapping[Site, Tensor]


@dataclass(frozen=True, eq=False)
class Intervention(ABC):
    """Adds `scale * compute_delta(...)` to the hidden states at each of `sites`, at `positions`.

    `tensors` holds its parameters, as a pack's vectors.safetensors does. With a `trigger`, it
    applies only to the prompts on which that fires.
    """

    type_name: ClassVar[str]  # the value of `type` in pack.json

    tensors: Mapping[str, Tensor]
    positions: Positions = "generation"
    scale: float = 1.0
    trigger: Trigger | None = None

    def __post_init__(self) -> None:
        if self.trigger and self.positions == "all":
            raise InputError(
                "A trigger needs the whole prompt before the first edit, but positions='all' "
                "edits the prompt. Use positions='generation', or no trigger."
            )
        if not isinstance(probe := self.trigger, ProbeTrigger):
            return
        if (first := get_first_site([probe.site, *self.sites])) != probe.site:
            raise InputError(
                f"A probe must run before the first edit, but it reads {probe.site} and the first "
                f"site is {first}."
            )

    @property
    @abstractmethod
    def sites(self) -> Collection[Site]:
        """The sites at which `compute_delta` is called."""

    @abstractmethod
    def compute_delta(self, site: Site, hidden_states: Tensor) -> Tensor:
        """Return the unscaled addition to `hidden_states` (float32, [..., hidden_size]).

        Tokens must be treated independently, because the engine packs several prompts into one
        sequence.
        """

    @property
    def cache_key(self) -> Hashable:
        """Equal for interventions that give equal output. At scale 0 it is the unsteered key."""
        if not self.scale:
            return frozenset()
        return self.type_name, self.scale, self.trigger, _serialize_tensors(self.tensors)

    def to(self, device: torch.device) -> Self:
        if all(tensor.device == device for tensor in self.tensors.values()):
            return self
        return replace(self, tensors={name: t.to(device) for name, t in self.tensors.items()})


INTERVENTION_TYPES: dict[str, type[Intervention]] = {}


def register_intervention[T: Intervention](cls: type[T]) -> type[T]:
    INTERVENTION_TYPES[cls.type_name] = cls
    return cls


def get_intervention_class(type_name: str) -> type[Intervention]:
    if type_name not in INTERVENTION_TYPES:
        for module in pkgutil.iter_modules(import_module(__package__).__path__):
            import_module(f"{__package__}.{module.name}")
    if type_name not in INTERVENTION_TYPES:
        raise InputError(
            f"The pack has type={type_name!r}, and this CorrSteer supports "
            f"{', '.join(sorted(INTERVENTION_TYPES))}. Upgrade CorrSteer."
        )
    return INTERVENTION_TYPES[type_name]


@register_intervention
class AdditiveIntervention(Intervention):
    """A constant vector [hidden_size] for each site, stored under the site's name."""

    type_name = "additive"

    @cached_property
    def vectors(self) -> dict[Site, Tensor]:
        """The vectors multiplied by `scale`. Empty at scale 0."""
        return {
            Site.parse(name): vector if self.scale == 1 else self.scale * vector
            for name, vector in self.tensors.items()
            if self.scale
        }

    @property
    def sites(self) -> Collection[Site]:
        return self.vectors.keys()

    def compute_delta(self, site: Site, hidden_states: Tensor) -> Tensor:
        return self.tensors[str(site)]

    @property
    def cache_key(self) -> Hashable:
        if self.trigger:
            return super().cache_key
        return _serialize_tensors({str(site): v for site, v in self.vectors.items() if v.any()})


# A mapping of vectors is shorthand for an AdditiveIntervention.
Arm = Intervention | Vectors


def get_first_site(sites: Collection[Site]) -> Site:
    """Return the site that a forward pass reaches first."""
    return min(sites, key=lambda site: (site.layer, site.point == "resid_post"))


def to_intervention(arm: Arm, positions: Positions) -> Intervention:
    if not isinstance(arm, Intervention):
        return AdditiveIntervention({str(site): v for site, v in arm.items()}, positions)
    if arm.positions != positions:
        raise ValueError(f"Expected positions={positions!r}, got {arm.positions!r}.")
    return arm


def _serialize_tensors(tensors: Mapping[str, Tensor]) -> Hashable:
    return frozenset((name, t.float().cpu().numpy().tobytes()) for name, t in tensors.items())
