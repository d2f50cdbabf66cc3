"""The `saes` section of a pack."""

from typing import Self

from pydantic import Field, NonNegativeInt, model_validator

from corrsteer.models.sites import Point
from corrsteer.utils.settings import Settings


class SnapshotSettings(Settings):
    edition: int = 1
    """Change it to take a new snapshot of the fit examples, which retrains the SAEs."""
    fit_prompts: int = Field(512, ge=8)
    """The maximum number of fit prompts in the snapshot."""
    general_prompts: int = Field(192, ge=8)
    """The maximum number of general prompts in the snapshot."""


class TrainingSettings(Settings):
    expansion: int = Field(2, ge=1)
    """The expansion factor: features per dimension of the residual stream."""
    active: int = Field(32, ge=1)
    """Features active at one position: the k of TopK."""
    steps: int = Field(100, ge=1)
    """Optimizer steps per SAE."""
    batch_size: int = Field(256, ge=1)
    """Token positions per step."""
    learning_rate: float = Field(3e-3, gt=0)
    """Adam's learning rate, which decays to a tenth over the second half of training."""


class SaeSettings(Settings):
    release: str | None = None
    """A release in sae-lens's catalogue. With neither this nor `folder`, SAEs are trained."""
    sae_id: str | None = None
    """The release's id pattern, with `{layer}` for the layer. Default: the one with most layers."""
    folder: str | None = None
    """A directory of SAEs saved by sae-lens, one for each site."""
    layers: list[NonNegativeInt] | None = Field(None, min_length=1)
    """The layers to use. By default every layer that has an SAE."""
    point: Point | None = None
    """Read and steer at each block's input or output. By default, where the SAE was trained."""
    min_variance_explained: float | None = Field(0.2, le=1)
    """The minimum explained variance of each SAE at generation positions. `null` disables it."""
    snapshot: SnapshotSettings = SnapshotSettings()
    training: TrainingSettings = TrainingSettings()

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.release and self.folder:
            raise ValueError("set either release or folder, not both")
        if self.sae_id and not self.release:
            raise ValueError("sae_id needs a release")
        return self

    @property
    def is_trained_locally(self) -> bool:
        return not (self.release or self.folder)
