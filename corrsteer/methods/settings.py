"""The settings that fitting and model selection read. Imports no torch."""

from typing import Any, Literal

from pydantic import Field, PositiveFloat

from corrsteer.features.settings import ExcludeSettings
from corrsteer.models.identity import ModelIdentity
from corrsteer.models.settings import ModelSettings
from corrsteer.models.sites import Positions
from corrsteer.utils.settings import Settings

TriggerName = Literal["template", "probe", "none"]


class TuneSettings(Settings):
    features: int = Field(128, ge=1, le=2048)
    """The maximum number of features in a T pack."""
    selector: Literal["gradient", "correlation", "random"] = "gradient"
    """How T selects features. `correlation` and `random` are controls with the same step count."""
    learn_from: Literal["auto", "answers", "replies"] = "auto"
    """The targets: reference answers, or the model's graded completions. `auto` prefers answers."""
    samples: int = Field(16, ge=0)
    """With `replies` as targets, the maximum samples per example that greedy decoding fails."""
    anchor_weights: list[PositiveFloat] = Field([6.0, 8.0, 12.0, 20.0, 30.0, 50.0], min_length=1)
    """Weights of the KL penalty on drift. Each gives a candidate; the search uses the lowest."""
    search_steps: int = Field(240, ge=20)
    """Optimizer steps during which features are added and pruned."""
    refit_steps: int = Field(20, ge=1)
    """Additional steps per anchor weight."""
    batch_size: int = Field(64, ge=2)
    """Fit examples per step (fewer if answers are long), and anchor tokens per step."""
    learning_rate: float = Field(0.006, gt=0)
    """The step size, in units of each layer's mean residual norm."""
    memory_gib: float = Field(2.0, ge=0)
    """The memory limit of D's and T's cached prompts between steps. The excess is recomputed."""


class DynamicSettings(Settings):
    features_per_site: int = Field(32, ge=1, le=128)
    """The number of features at each site of a D pack."""
    selector: Literal["gradient", "random"] = "gradient"
    """How D selects directions. `random` is a control: it uses directions that no SAE has."""
    epochs: float = Field(3, gt=0)
    """Passes over the fit examples. A small fit split gets more, up to `min_steps`."""
    min_steps: int = Field(100, ge=1)
    """The minimum number of optimizer steps."""
    batch_size: int = Field(16, ge=1)
    """Fit examples per step."""
    learning_rate: float = Field(0.0003, gt=0)
    """The readers' peak step size, in whitened coordinates. The biases' is 20 times as large."""
    label_margin: float = Field(3.0, ge=0)
    """The logit margin of a rare label, per unit of its log frequency below the commonest."""
    anchor_weights: list[PositiveFloat] = Field([2.0, 6.0, 18.0], min_length=1)
    """Weights of the KL penalty, if there is an anchor. Each gives a candidate."""


class CalibrateSettings(Settings):
    scales: list[PositiveFloat] = Field([0.1, 0.3, 1.0, 2.0], min_length=1)
    """The scales tried for S, A and P. The paper's is 1."""
    min_kept: float = Field(0.80, ge=0, le=1)
    """The minimum lower bound of token agreement with the unsteered model on general prompts."""
    max_guard_drop: float = Field(0.01, ge=0, le=1)
    """The maximum score drop on an anchored guard's validation split. One example is tolerated."""


class FitInputs(Settings):
    model: ModelSettings
    identity: ModelIdentity
    exclude: ExcludeSettings
    positions: Positions
    tune: TuneSettings
    anchored_guards: dict[str, str]
    task_only: bool
    trigger: TriggerName
    seed: int
    method_settings: dict[str, dict[str, Any]]  # each method's own section, by variant


class ValidationInputs(Settings):
    calibrate: CalibrateSettings
    anchored_guards: dict[str, str]
    task_only: bool
    trigger: TriggerName
    identity: ModelIdentity
