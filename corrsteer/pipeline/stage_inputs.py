"""The inputs of each stage other than earlier stages' outputs. A change reruns the stage."""

from pathlib import Path
from typing import Any, Self

from corrsteer.data.settings import GeneralPromptSettings, GuardSettings, TaskSettings
from corrsteer.features.settings import Activations, ExcludeSettings, Pooling
from corrsteer.methods.settings import FitInputs, ValidationInputs
from corrsteer.models.identity import ModelIdentity
from corrsteer.models.settings import ModelSettings
from corrsteer.models.sites import Positions
from corrsteer.saes.settings import SaeSettings, SnapshotSettings
from corrsteer.utils.settings import Settings


class StageInputs(Settings):
    code_hash: str

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.model_validate_json(path.read_bytes())

    @classmethod
    def read_from(cls, directory: Path) -> Self:
        """Read the file that `resolve` wrote to `directory` for the stage that takes this class."""
        (stage,) = (stage for stage, inputs_class in STAGE_INPUTS.items() if inputs_class is cls)
        return cls.read(directory / f"{stage}.json")


class ModelInputs(StageInputs):
    model: ModelSettings
    identity: ModelIdentity


class PrepareInputs(StageInputs):
    identity: ModelIdentity
    context_length: int | None
    task: TaskSettings
    guards: dict[str, GuardSettings]
    general_prompts: GeneralPromptSettings
    snapshot: SnapshotSettings
    seed: int
    data_hashes: dict[str, str]
    grader_pins: dict[str, str | None]


class SaesInputs(ModelInputs):
    saes: SaeSettings
    sae_hashes: dict[str, str]
    parameters: int
    seed: int


class GenerateInputs(ModelInputs):
    pooling: Pooling
    activations: Activations


class AccumulateInputs(StageInputs):
    selector: str


class SelectInputs(ModelInputs):
    exclude: ExcludeSettings
    trained_variants: list[str]
    positions: Positions


class TuneInputs(StageInputs, FitInputs):
    trained_variants: list[str]


class CalibrateInputs(ModelInputs, ValidationInputs):
    variants: list[str]
    scaled_variants: list[str]
    positions: Positions


class EvaluateInputs(ModelInputs):
    context_length: int | None
    positions: Positions
    seed: int


class RegisterInputs(StageInputs):
    settings: dict[str, Any]
    data_hashes: dict[str, str]


# In execution order, after `resolve`.
STAGE_INPUTS: dict[str, type[StageInputs]] = {
    "prepare": PrepareInputs,
    "saes": SaesInputs,
    "generate": GenerateInputs,
    "accumulate": AccumulateInputs,
    "select": SelectInputs,
    "coefficients": StageInputs,
    "tune": TuneInputs,
    "calibrate": CalibrateInputs,
    "evaluate": EvaluateInputs,
    "register": RegisterInputs,
}
STAGES = ("resolve", *STAGE_INPUTS)
