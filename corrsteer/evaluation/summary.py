"""The content of summary.json. Field names and their order are the stored keys."""

from typing import Any

from pydantic import BaseModel, ConfigDict

GENERAL_PROMPTS = "general prompts"  # a key of `TriggerMetrics.fires_on`


class StoredModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")  # A newer release may add keys.

    def to_dict(self) -> dict[str, Any]:
        """Return the stored keys, without those that an older summary lacks."""
        return self.model_dump(exclude_unset=True)


class Metrics(StoredModel):
    """One arm against the unsteered model. See `Comparison` for the fields."""

    n: int
    unsteered: float
    steered: float
    fixed: int | float
    broken: int | float
    p: float
    gain_lower: float
    gain: float
    ser: float


class _ArmDescription(StoredModel):
    arm: str
    kept: float | None  # first-token agreement; None where it was not measured
    features: int | None  # None for a control
    scale: float | None


class ArmMetrics(Metrics, _ArmDescription):
    """A variant at its best scale, or a control."""


class _ScaleDescription(StoredModel):
    scale: float  # relative to the pack's own
    kept: float


class ScaleMetrics(Metrics, _ScaleDescription):
    """The pack at one scale, with two-sided 95% intervals for the score and the gain."""

    low: float
    high: float
    gain_low: float
    gain_high: float


class LabelMetrics(StoredModel):
    n: int
    unsteered: float
    steered: float


class TokenAgreement(StoredModel):
    """How often the pack picks the unsteered model's token on general prompts."""

    first: float
    reply: float


class TriggerMetrics(StoredModel):
    type: str
    fires_on: dict[str, float]  # the fraction of prompts, by benchmark and for GENERAL_PROMPTS
    forced_drift: TokenAgreement  # with the trigger ignored, on a sample of the general prompts


class Summary(StoredModel):
    variant: str
    test: Metrics
    drift: TokenAgreement
    arms: list[ArmMetrics]
    scales: list[ScaleMetrics] = []  # absent in format 1
    set_aside: dict[str, int] | None = None  # row counts by reason; absent up to release 0.1.0
    labels: dict[str, LabelMetrics]
    guards: dict[str, Metrics]
    # These are absent up to release 0.1.0, and where they do not apply.
    trigger: TriggerMetrics | None = None
    unsafe_prompts: Metrics | None = None  # a refusal pack on harmful prompts of a second source
    classifier_suffices: bool | None = None  # the pack is not significantly above a linear probe
