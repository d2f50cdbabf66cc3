"""Settings for pooling feature activations, and for excluding features from selection."""

from typing import Annotated, Literal

from pydantic import Field

from corrsteer.utils.settings import Settings

Pooling = Literal["max", "mean"]
Activations = Literal["generation", "context", "all"]


class ExcludeSettings(Settings):
    features: list[Annotated[str, Field(pattern=r"^\d+/\d+$")]] = Field([])
    """Features that no variant may use, each as `LAYER/FEATURE`."""
    structural: bool = False
    """Whether to exclude features that promote punctuation and markup."""
