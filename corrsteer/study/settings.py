"""The options of `corrsteer study`."""

from dataclasses import dataclass
from enum import StrEnum


class ExperimentName(StrEnum):
    BASELINES = "baselines"
    CONTROLS = "controls"
    POOLING = "pooling"
    NEGATIVE = "negative"
    SEMANTIC = "semantic"
    LAYERS = "layers"
    SWEEP = "sweep"
    TRANSFER = "transfer"
    BASE = "base"
    GROWTH = "growth"
    SEEDS = "seeds"
    FINETUNING = "finetuning"


@dataclass(frozen=True)
class StudySettings:
    seeds: int = 3
    retune: bool = True  # whether experiments refit the trained variants, D and T
    base_model: str | None = None
    lora_epochs: int = 3
    lora_rate: float = 5e-4
    embedding_model: str = "sentence-transformers/all-MiniLM-L6-v2"
