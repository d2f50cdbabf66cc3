"""The base class of every section of params.yaml."""

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    # Reject unknown keys, so that a misspelled setting does not fall back to its default.
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )
