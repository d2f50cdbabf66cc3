"""Detects a model with the same architecture as a pack's model, but different weights."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from corrsteer.models.hooks import find_decoder, unwrap_model

SAMPLE_SIZE = 16
# The sample is stored in bfloat16, and the model may have been rounded to it or to float16.
TOLERANCE = {"rtol": 2**-7, "atol": 2**-23}
EMBEDDING_GETTERS = {"input": "get_input_embeddings", "output": "get_output_embeddings"}


def sample_weights(model: Any) -> dict[str, str]:
    """Sample the first values of each vector and matrix diagonal, as hexadecimal bfloat16.

    Unlike a hash, a sample can be compared after a cast to another dtype.
    """
    blocks = find_decoder(model)[1]
    names = [name for name, weight in blocks.named_parameters() if weight.ndim in (1, 2)]
    return {
        name: _sample_tensor(weight).bfloat16().cpu().view(torch.uint8).numpy().tobytes().hex()
        for name, weight in _get_weights(model, [*EMBEDDING_GETTERS, *names]).items()
        if weight is not None
    }


def describe_weight_difference(model: Any, sample: Mapping[str, str]) -> str | None:
    """Describe how the weights of `model` differ from `sample`, or return None if they match."""
    if _has_trained_adapter(model):
        return "it has a trained adapter"
    actual, expected_hex = {}, ""
    for name, weight in _get_weights(model, sample).items():
        if weight is None or weight.ndim > 2 or not weight.is_floating_point():
            return f"its weight {name} is missing or quantised"
        if not weight.is_meta:  # An offloaded weight has no data.
            actual[name], expected_hex = _sample_tensor(weight), expected_hex + sample[name]
    if not actual:
        return "its weights are offloaded, so they cannot be compared"
    device = next(iter(actual.values())).device
    values = torch.cat([part.to(device, torch.float32) for part in actual.values()]).cpu()
    expected = torch.frombuffer(bytearray.fromhex(expected_hex), dtype=torch.bfloat16).float()
    if values.shape != expected.shape or not torch.allclose(values, expected, **TOLERANCE):  # type: ignore[arg-type]
        return "its weights have other values"
    return None


def _sample_tensor(weight: Tensor) -> Tensor:
    vector = weight.detach().diagonal() if weight.ndim == 2 else weight.detach()
    return vector[:SAMPLE_SIZE].clone()


def _get_weights(model: Any, names: Iterable[str]) -> dict[str, Tensor | None]:
    base_model, blocks = unwrap_model(model), find_decoder(model)[1]

    def get_weight(name: str) -> Tensor | None:
        if name in EMBEDDING_GETTERS:
            return getattr(getattr(base_model, EMBEDDING_GETTERS[name])(), "weight", None)
        attribute: Any = blocks
        for part in name.split("."):
            attribute = getattr(attribute, part, None)
        return attribute if isinstance(attribute, Tensor) else None

    return {name: get_weight(name) for name in names}


def _has_trained_adapter(model: Any) -> bool:
    """Whether an adapter changes the outputs. A newly initialized LoRA adds zero, so does not."""
    base_model = unwrap_model(model)
    configs = getattr(base_model, "peft_config", None) or {}
    if any(config.peft_type != "LORA" for config in configs.values()):
        return True
    layers = (
        (layer for layer in base_model.modules() if hasattr(layer, "lora_B")) if configs else ()
    )
    return any(
        weight.any()
        for layer in layers
        if not layer.disable_adapters
        # For an embedding, it is A that starts at zero.
        for name, part in (*layer.lora_B.items(), *layer.lora_embedding_A.items())
        if name in layer.active_adapters
        for weight in [getattr(part, "weight", part)]
    )
