"""The longest sequence that a model can be run on, read from its configuration without torch."""

from collections.abc import Mapping
from typing import Any

from corrsteer.errors import InputError

CONFIG_KEYS = (
    "model_type",
    "max_position_embeddings",
    "n_positions",
    "original_max_position_embeddings",
    "rope_parameters",
    "rope_scaling",
)
# Phi-3's configuration class reads "yarn" as longrope, and has this default original context.
PHI_MODEL_TYPES = ("phi3", "phi4_multimodal")
PHI_ORIGINAL_CONTEXT = 4096


def read_text_config(model: Any) -> dict[str, Any]:
    """Return the configuration values of a loaded model that this module's functions read."""
    config = model.config.get_text_config()
    return {key: getattr(config, key, None) for key in CONFIG_KEYS}


def get_context_length(config: Mapping[str, Any]) -> int | None:
    """Return the token limit of a prompt and its reply. `config` is as in config.json."""
    lengths = (_get_position_count(config), get_rope_limit(config))
    return min(filter(None, lengths), default=None)


def get_rope_limit(config: Mapping[str, Any]) -> int | None:
    """Return the length above which the rotary factors depend on the batch's largest position.

    A longer sequence changes the result for every row of its batch. None for static rope types.
    """
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, Mapping)]
    limits = (_get_layer_rope_limit(config, parameters) for parameters in by_layer_type or [rope])
    return min(filter(None, limits), default=None)


def check_rope_limit(rope_limit: int | None, prompt_length: int, reply_length: int) -> None:
    if rope_limit is not None and prompt_length + reply_length > rope_limit:
        raise InputError(
            f"A prompt of {prompt_length:,} tokens and a reply of up to {reply_length:,} exceed "
            f"the model's original context of {rope_limit:,} tokens. Past it, the model rescales "
            "its rotary position embeddings for the whole batch, which packs do not support. "
            "Shorten the prompt, or lower max_new_tokens."
        )


def _get_layer_rope_limit(config: Mapping[str, Any], rope: Mapping[str, Any]) -> int | None:
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    is_phi = config.get("model_type") in PHI_MODEL_TYPES
    # PhiMoE switches its attention scale at the original context with every scaled rope type.
    switches_scale = config.get("model_type") == "phimoe" and rope_type != "default"
    if rope_type in ("longrope", "su") or (is_phi and rope_type == "yarn") or switches_scale:
        return (
            config.get("original_max_position_embeddings")
            or (PHI_ORIGINAL_CONTEXT if is_phi else rope.get("original_max_position_embeddings"))
            or _get_position_count(config)
        )
    return _get_position_count(config) if "dynamic" in rope_type else None


def _get_position_count(config: Mapping[str, Any]) -> int | None:
    return config.get("max_position_embeddings") or config.get("n_positions")
