"""Loads the weights of a pinned model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from corrsteer.errors import InputError
from corrsteer.models.devices import get_total_memory_bytes, resolve_device, resolve_dtype
from corrsteer.models.identity import ModelIdentity
from corrsteer.models.pretrained import load_pretrained

# The fraction of one GPU's memory for weights. The remainder is for batches and SAEs.
MAX_WEIGHT_MEMORY_FRACTION = 0.6


def load_model(
    identity: ModelIdentity,
    root: Path,
    device: str = "auto",
    dtype: str = "auto",
    device_map: str | Mapping[str, int | str] | None = None,
) -> Any:
    torch_device = resolve_device(device)
    torch_dtype = resolve_dtype(torch_device, dtype)
    is_automatic = device_map is None and device == "auto"
    if is_automatic and _needs_multiple_gpus(identity, root, torch_device, torch_dtype):
        device_map = "auto"
    model = load_pretrained(
        transformers.AutoModelForCausalLM,
        identity,
        root,
        device_map=device_map,
        dtype=torch_dtype,
        use_safetensors=True,
    )
    if any(weight.is_meta for weight in model.parameters()):
        raise InputError(
            f"{identity.id} does not fit on this machine's GPUs, and offloaded weights are not "
            "supported. Use more GPUs, a smaller model, or model.device: cpu."
        )
    return model if device_map else model.to(torch_device)


def _needs_multiple_gpus(
    identity: ModelIdentity, root: Path, device: torch.device, dtype: torch.dtype
) -> bool:
    if device.type != "cuda" or torch.cuda.device_count() < 2:
        return False
    config = load_pretrained(transformers.AutoConfig, identity, root)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    capacity_bytes = MAX_WEIGHT_MEMORY_FRACTION * get_total_memory_bytes(device)
    return bool(model.num_parameters() * dtype.itemsize > capacity_bytes)
