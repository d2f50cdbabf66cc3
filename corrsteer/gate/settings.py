"""The `gate` section of a pack."""

from typing import Annotated

from pydantic import Field, StrictInt

from corrsteer.utils.settings import Settings

# An integer is a count of examples, and a float is a fraction of them.
CountOrFraction = Annotated[StrictInt, Field(ge=0)] | Annotated[float, Field(ge=0, le=1)]


class GateSettings(Settings):
    min_gain: float = Field(0.01, ge=0, le=1)
    """The minimum gain over the unsteered model; 0.01 is one point."""
    alpha: float = Field(0.05, gt=0, lt=1)
    """The probability of promoting a pack with no true gain, summed over all of its attempts."""
    max_ser: float = Field(0.35, ge=0, le=1)
    """The maximum side-effect ratio (SER): broken answers as a fraction of changed ones."""
    max_broken: CountOrFraction = 0.10
    """The maximum of broken answers: a count, or a fraction of the examples."""
    max_changed: CountOrFraction | None = None
    """The maximum of fixed plus broken answers: a count, or a fraction of the examples."""
    max_label_drop: float = Field(0.20, ge=0, le=1)
    """The largest fraction of its recall that a label may lose; half, if it was over-predicted."""
    min_kept: float = Field(0.80, ge=0, le=1)
    """The minimum token agreement with the unsteered model on general prompts."""
    max_guard_drop: float = Field(0.02, ge=0, le=1)
    """Each guard's score must drop by less than this."""
    max_guard_drop_bound: float = Field(0.05, ge=0, le=1)
    """The one-sided 95% bound on each guard's drop must be less than this."""
