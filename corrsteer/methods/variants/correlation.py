"""Variants S, A and P. The `select` and `coefficients` stages compute S and A."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from corrsteer.methods.base import FittingMethod

if TYPE_CHECKING:
    from corrsteer.methods.candidates import Candidate
    from corrsteer.methods.model_selection import ArmScorer


class SingleFeatureMethod(FittingMethod):
    name, marker, is_default = "S", "v", True
    description = "the one best feature of all layers"


class AllLayersMethod(FittingMethod):
    name, marker, is_default = "A", "s", True
    description = "the best feature of each layer"


class PrunedMethod(FittingMethod):
    name, marker, is_default = "P", "D", True
    description = "the features of A that help on their own"

    def build_candidates(
        self, fitted: Sequence[Candidate], score_arms: ArmScorer
    ) -> list[Candidate]:
        from corrsteer.methods.model_selection import prune_features
        from corrsteer.utils.console import print_status

        for candidate in AllLayersMethod().build_candidates(fitted, score_arms):
            if pruned := prune_features(candidate, score_arms):
                return [pruned]
            print_status("P is empty: no single feature of A improves the validation score.")
        return []


METHODS = [SingleFeatureMethod(), AllLayersMethod(), PrunedMethod()]
