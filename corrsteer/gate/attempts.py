"""Spends the significance level over a pack's attempts, and estimates the test size needed."""

import math
from dataclasses import dataclass

from corrsteer.evaluation.statistics import Comparison, estimate_required_sample_size


@dataclass(frozen=True)
class AttemptForecast:
    """The number of a challenger's next attempt, and the growth of the test split."""

    next_attempt: int
    rows_per_attempt: float = 0.0  # recent growth of the test split; 0 if it is not growing


def compute_attempt_level(alpha: float, attempt: int) -> float:
    """Return the largest p-value that passes at `attempt`, counted from 1.

    The levels of all attempts sum to `alpha`, so the bound holds for any dependence between them.
    """
    return alpha * (_compute_unspent_fraction(attempt - 1) - _compute_unspent_fraction(attempt))


def describe_required_examples(
    result: Comparison, test_size: int, alpha: float, forecast: AttemptForecast
) -> str:
    """Advise a test size at the level of the attempt that will have those rows.

    `result` may cover only a part of the `test_size` rows. Added rows count in full.
    """

    def estimate_added_rows(attempt: int) -> int:
        level = compute_attempt_level(alpha, attempt)
        return estimate_required_sample_size(result, level) - result.n

    attempt = forecast.next_attempt
    advice = (
        f"About {test_size + estimate_added_rows(attempt):,} test examples would settle a gain of "
        f"this size at the next attempt ({attempt})."
    )
    if not (growth := forecast.rows_per_attempt):
        return f"{advice} Add them at once: each refit in between is a stricter attempt."
    # Converges, since the rows needed grow only with the logarithm of the attempt.
    while attempt < (
        reached := forecast.next_attempt - 1 + math.ceil(estimate_added_rows(attempt) / growth)
    ):
        attempt = reached
    if attempt == forecast.next_attempt:
        return advice
    return (
        f"{advice} At the recent {growth:,.3g} new test rows a refit it takes about "
        f"{test_size + estimate_added_rows(attempt):,}, at attempt {attempt:,}."
    )


def _compute_unspent_fraction(attempt_count: int) -> float:
    """Return the unspent fraction of alpha. The slower square root dominates after attempt 3."""
    return max(1 / (attempt_count + 1), 0.5 / math.sqrt(attempt_count + 1))
