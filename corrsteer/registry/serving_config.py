"""The configuration of a served version."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from corrsteer.errors import InputError

POLL_INTERVAL_SECONDS = 5.0


@dataclass(frozen=True)
class ServingConfig:
    """Each field is a key of MLflow's `model_config`, and the variable CORRSTEER_<KEY>."""

    follow: str = ""
    follow_seconds: float = POLL_INTERVAL_SECONDS
    root: str = "."  # the base directory of a relative model path
    model_folder: str = ""
    device: str = "auto"
    dtype: str = ""  # empty selects the pack's dtype
    max_prompts: int = 256
    max_prompt_tokens: int = 4096
    max_new_tokens: int = 1024
    max_body_bytes: int = 8 * 2**20  # `corrsteer serve` only

    @classmethod
    def from_mapping(cls, overrides: Mapping[str, Any]) -> ServingConfig:
        """Read each field from the environment, then from `overrides`, then use its default."""
        values = {}
        for name, default in asdict(cls()).items():
            variable = f"CORRSTEER_{name.upper()}"
            value = os.environ.get(variable) or overrides.get(name) or default
            try:
                values[name] = type(default)(value)
            except ValueError as error:
                raise InputError(f"{variable} must be a number, not {value!r}.") from error
        return cls(**values)
