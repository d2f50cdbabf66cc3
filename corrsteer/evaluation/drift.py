"""Measures drift: token agreement with the unsteered model on general prompts."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from corrsteer.engine.batching import UNSTEERED, Arm
from corrsteer.engine.executor import Executor
from corrsteer.engine.inference import generate_token_ids, predict_teacher_forced_tokens
from corrsteer.engine.packed_tokens import TokenIds
from corrsteer.steering.interventions import Intervention
from corrsteer.steering.triggers import TemplateTrigger

REPLY_TOKENS = 32
# Each reply gives REPLY_TOKENS observations, so fewer prompts reach the same precision.
REPLY_PROMPTS = 100
FIRST_TOKEN_PROMPTS = 1000
# The gate measures drift again on other prompts, with independent sampling error. A 95% margin for
# both errors is √2 times as wide, which is a 99% margin for this one.
CONFIDENCE = 0.99


class RateEstimate(NamedTuple):
    value: float
    lower: float  # one-sided bound


class DriftProbe:
    """Measures token agreement with the unsteered model, or with the model of `original`."""

    def __init__(
        self,
        engine: Executor,
        prompts: Sequence[TokenIds],
        original: DriftProbe | None = None,
        reply_prompt_count: int = REPLY_PROMPTS,
    ) -> None:
        self._reply_prompts = prompts[:reply_prompt_count]
        self.engine, self.prompts, self._original = engine, prompts[:FIRST_TOKEN_PROMPTS], original

    def measure_first_tokens(self, arms: Sequence[Arm]) -> list[RateEstimate]:
        """Return each arm's first-token agreement, with its Jeffreys bound."""
        n, level = len(self.prompts), 1 - CONFIDENCE
        counts = [n] * len(arms)
        if active := {i: arm for i, arm in enumerate(arms) if self._can_change(arm, self.prompts)}:
            baseline, *steered = self._generate_first_tokens([UNSTEERED, *active.values()])
            if self._original:
                (baseline,) = self._original._generate_first_tokens([UNSTEERED])
            for index, tokens in zip(active, steered, strict=True):
                counts[index] = sum(a == b for a, b in zip(baseline, tokens, strict=True))
        return [
            RateEstimate(count / n, float(special.betaincinv(count + 0.5, n - count + 0.5, level)))
            for count in counts
        ]

    def measure_replies(self, arm: Arm) -> RateEstimate:
        """Return the teacher-forced token agreement of `arm` over the unsteered replies."""
        source, prompts = self._original or self, self._reply_prompts
        if not self._can_change(arm, prompts):
            return RateEstimate(1.0, 1.0)
        predictions = predict_teacher_forced_tokens(
            self.engine, prompts, source._baseline_replies, arm, "Drift over replies"
        )
        matches = map(np.equal, source._baseline_predictions, predictions, strict=True)
        counts, lengths = np.array([(row.sum(), len(row)) for row in matches]).T
        rate = float(counts.sum() / lengths.sum())
        # Tokens of one reply are correlated, so the standard error is clustered by reply.
        error = np.linalg.norm(counts - rate * lengths) / lengths.sum()
        margin = special.stdtrit(len(counts) - 1, CONFIDENCE) * error
        return RateEstimate(rate, float(rate - margin))

    def _can_change(self, arm: Arm, prompts: Sequence[TokenIds]) -> bool:
        """False if a template trigger fires on none of `prompts`, so that no pass is needed."""
        trigger = arm.trigger if isinstance(arm, Intervention) else None
        if self._original or not isinstance(trigger, TemplateTrigger):
            return True
        return any(map(trigger.matches, prompts))

    def _generate_first_tokens(self, arms: Sequence[Arm]) -> list[list[list[int]]]:
        return generate_token_ids(self.engine, self.prompts, 1, arms, "Drift")

    @cached_property
    def _baseline_replies(self) -> list[list[int]]:
        prompts = self._reply_prompts
        return generate_token_ids(
            self.engine, prompts, REPLY_TOKENS, [UNSTEERED], "General replies"
        )[0]

    @cached_property
    def _baseline_predictions(self) -> list[list[int]]:
        """Teacher-forced tokens, so that batch shapes and rounding match a steered arm's."""
        prompts = self._reply_prompts
        return predict_teacher_forced_tokens(
            self.engine, prompts, self._baseline_replies, UNSTEERED, "Scoring replies"
        )
