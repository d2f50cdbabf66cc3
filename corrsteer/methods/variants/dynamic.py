"""Variant D: SAE directions whose coefficients are computed from the hidden state."""

from typing import TYPE_CHECKING

from corrsteer.methods.base import TrainedMethod
from corrsteer.methods.settings import DynamicSettings

if TYPE_CHECKING:
    from corrsteer.methods.candidates import Candidate
    from corrsteer.methods.context import FitContext


class DynamicMethod(TrainedMethod[DynamicSettings]):
    name, marker = "D", "*"
    description = "features whose coefficients are computed from the hidden state"
    settings_key, settings_class = "dynamic", DynamicSettings

    def fit(self, context: FitContext, settings: DynamicSettings) -> list[Candidate]:
        from corrsteer.methods.dynamic.trainer import fit_dynamic_candidates

        return fit_dynamic_candidates(context, settings)


METHODS = [DynamicMethod()]
