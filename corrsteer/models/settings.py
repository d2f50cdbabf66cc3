"""The `model` section of a pack."""

from typing import Literal

from pydantic import Field

from corrsteer.utils.settings import Settings


class ModelSettings(Settings):
    id: str
    """A Hugging Face Hub id, or a local directory."""
    revision: str | None = None
    """A Hub branch, tag or commit. By default the newest commit of `main`."""
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|(cuda|xpu)(:\d+)?)$")
    """`auto` selects an accelerator if one is available."""
    device_map: Literal["auto", "balanced", "sequential"] | dict[str, int | str] | None = None
    """Splits the model across GPUs. Defaults to `auto` if the model is too large for one GPU."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` selects bfloat16 if the hardware supports it natively, and float32 otherwise."""
    batch_tokens: int | None = Field(None, ge=1)
    """Tokens per batch: 2,048 on a CPU and 16,384 on a GPU. Halved if memory runs out."""
