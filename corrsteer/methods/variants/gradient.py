"""Variant T: SAE features and positive coefficients fitted by gradient descent."""

from typing import TYPE_CHECKING

from corrsteer.methods.base import TrainedMethod

if TYPE_CHECKING:
    from corrsteer.methods.candidates import Candidate
    from corrsteer.methods.context import FitContext


class GradientMethod(TrainedMethod[None]):
    """Reads the `tune` section, which all trained methods share."""

    name, marker, is_default = "T", "o", True
    description = "features tuned to the right answers by gradient"

    def fit(self, context: FitContext, settings: None) -> list[Candidate]:
        from corrsteer.methods.gradient.trainer import fit_gradient_candidates

        return fit_gradient_candidates(context)


METHODS = [GradientMethod()]
