"""Model selection: choose one candidate and scale from trials on the validation split."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from corrsteer.engine.batching import UNSTEERED, Arm
from corrsteer.errors import InputError
from corrsteer.evaluation.drift import RateEstimate
from corrsteer.features.statistics import FloatArray
from corrsteer.methods.base import list_methods
from corrsteer.methods.candidates import Candidate

# Each arm's score on each validation example: [arms, examples].
ArmScorer = Callable[[Sequence[Arm]], FloatArray]


@dataclass(frozen=True, eq=False)
class Trial:
    candidate: Candidate
    scores: FloatArray
    first_token_agreement: RateEstimate

    @property
    def score(self) -> float:
        return float(self.scores.mean())

    @property
    def size_class(self) -> int:
        """ceil(log2(feature count)): 120 features are no more interpretable than 128."""
        return (len(self.candidate.terms) - 1).bit_length()

    def to_metrics(self) -> dict[str, object]:
        return {
            "variant": self.candidate.variant,
            "scale": self.candidate.scale,
            "anchor_weight": self.candidate.anchor_weight,
            "features": len(self.candidate.terms),
            "score": self.score,
            "kept": self.first_token_agreement.value,
        }


def build_candidates(
    fitted: Sequence[Candidate],
    variants: Sequence[str],
    scales: Mapping[str, Sequence[float]],
    score_arms: ArmScorer,
) -> list[Candidate]:
    """Return the candidates of `variants`, at each of the `scales` listed for their variant."""
    candidates = [
        candidate.with_scale(scale)
        for method in list_methods(variants)
        for candidate in method.build_candidates(fitted, score_arms)
        for scale in dict.fromkeys(scales.get(method.name, [candidate.scale]))
    ]
    if not candidates:
        raise InputError(f"No candidates for variants={variants}. Add A or D, or add examples.")
    return candidates


def prune_features(candidate: Candidate, score_arms: ArmScorer) -> Candidate | None:
    """Return P: the features of `candidate` that individually outscore the unsteered model."""
    arms = [single.build_arm() for single in candidate.split_by_feature()]
    unsteered, *scores = score_arms([UNSTEERED, *arms]).sum(axis=1)
    helpful_rows = [row for row, score in enumerate(scores) if score > unsteered + 1e-9]
    return candidate.select_features(helpful_rows, "P") if helpful_rows else None


def rank_trials(trials: Sequence[Trial]) -> list[Trial]:
    return sorted(trials, key=lambda t: (-t.score, t.size_class, -t.first_token_agreement.value))


def select_best_trial(
    trials: Sequence[Trial],
    measure_completion_agreement: Callable[[Arm], RateEstimate],
    min_agreement: float,
    passes_guards: Callable[[Arm], bool] = lambda _: True,
) -> tuple[Trial, bool]:
    """Return the best trial that meets the drift and guard constraints, and whether any does.

    Among statistical ties the smallest size class wins. If no trial meets the constraints, the one
    with the highest token agreement is returned, as it is the most likely to pass the gate.
    """

    # Evaluated lazily: measuring whole completions costs far more than first tokens.
    @cache
    def meets_constraints(trial: Trial) -> bool:
        arm = trial.candidate.build_arm()
        return (
            trial.first_token_agreement.lower >= min_agreement
            and passes_guards(arm)
            and (min_agreement == 0 or measure_completion_agreement(arm).lower >= min_agreement)
        )

    ranked = rank_trials(trials)
    if (best := next(filter(meets_constraints, ranked), None)) is None:
        return max(ranked, key=lambda trial: trial.first_token_agreement.value), False
    ties = [trial for trial in ranked if _is_statistical_tie(best, trial)]
    return next(filter(meets_constraints, sorted(ties, key=lambda trial: trial.size_class))), True


def is_within_guard_tolerance(before: FloatArray, after: FloatArray, max_drop: float) -> bool:
    """Allow a mean drop of `max_drop`, or one example, which is noise on a small split."""
    return bool((before - after).sum() <= max(1, max_drop * len(before)))


def select_best_per_variant(trials: Sequence[Trial], chosen: Trial) -> list[Trial]:
    best = {trial.candidate.variant: trial for trial in reversed(rank_trials(trials))}
    best[chosen.candidate.variant] = chosen
    return [best[variant] for variant in dict.fromkeys(t.candidate.variant for t in trials)]


def _is_statistical_tie(best: Trial, other: Trial) -> bool:
    """Return whether the mean paired difference is within one standard error of zero."""
    differences = best.scores - other.scores
    return bool(abs(differences.mean()) <= differences.std() / np.sqrt(len(differences)))
