"""The `FittingMethod` interface and its registry. Imports neither torch nor pydantic."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from corrsteer.methods.candidates import Candidate
    from corrsteer.methods.context import FitContext
    from corrsteer.methods.model_selection import ArmScorer
    from corrsteer.utils.settings import Settings

VARIANTS_PACKAGE = "corrsteer.methods.variants"


class FittingMethod:
    """A variant: a way to produce the candidates from which `calibrate` selects the pack."""

    name: str
    """The value in the `variants` setting and in pack.json. Upper case."""
    description: str
    """A noun phrase for the report."""
    marker = "x"
    """The Matplotlib marker of its trials in the report."""
    searches_scale = True
    """Whether `calibrate` tries each candidate at each of `calibrate.scales`."""
    is_default = False
    """Whether a pack without a `variants` setting uses it."""

    def build_candidates(
        self, fitted: Sequence[Candidate], score_arms: ArmScorer
    ) -> list[Candidate]:
        """Return this variant's candidates, from those that earlier stages `fitted`.

        Runs in the `calibrate` stage. `score_arms` scores on the validation split.
        """
        return [candidate for candidate in fitted if candidate.variant == self.name]


class TrainedMethod[SettingsT](FittingMethod, ABC):
    """A method that is fitted in the `tune` stage, with access to the model."""

    searches_scale = False
    settings_key: str | None = None
    """The key of its own section of a pack's settings, if it has one."""
    settings_class: type[Settings]
    """The schema of that section. Every field needs a default."""

    @abstractmethod
    def fit(self, context: FitContext, settings: SettingsT) -> list[Candidate]:
        """Return candidates whose `variant` is `self.name`. `settings` is its section, or None."""


@cache
def load_methods() -> Mapping[str, FittingMethod]:
    """Return all methods by name, in the order of their modules' names."""
    methods: dict[str, FittingMethod] = {}
    for module in pkgutil.iter_modules(import_module(VARIANTS_PACKAGE).__path__):
        for method in import_module(f"{VARIANTS_PACKAGE}.{module.name}").METHODS:
            if methods.setdefault(method.name, method) is not method:
                raise ValueError(f"{module.name}.py repeats the variant name {method.name!r}.")
    return methods


def get_method(name: str) -> FittingMethod:
    if name not in (methods := load_methods()):
        *other_names, last_name = map(repr, methods)
        raise ValueError(f"Input should be {', '.join(other_names)} or {last_name}")
    return methods[name]


def list_methods(names: Collection[str]) -> list[FittingMethod]:
    """Return the methods in `names`, in the registry's order."""
    return [method for name, method in load_methods().items() if name in names]


def list_trained_methods(names: Collection[str]) -> list[TrainedMethod[Any]]:
    return [method for method in list_methods(names) if isinstance(method, TrainedMethod)]
