"""Options for `generate` that decode greedily, overriding the checkpoint's generation_config."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

# Every option that can change a greedy reply, with the value that disables it. They are passed as
# keyword arguments: `generate` fills each None in a GenerationConfig from the checkpoint's.
GREEDY_OPTIONS: dict[str, Any] = {
    # Search strategy
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": None,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": None,
    "prompt_lookup_num_tokens": None,
    "assistant_early_exit": None,
    "use_mtp": None,
    "is_assistant": None,
    "token_healing": None,
    # Logits processors
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "bad_words_ids": None,
    "sequence_bias": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "guidance_scale": None,
    "watermarking_config": None,
    "renormalize_logits": None,
    "remove_invalid_values": None,
    # Stopping criteria
    "min_length": None,
    "min_new_tokens": None,
    "max_time": None,
    "stop_strings": None,
    # Key-value cache
    "cache_implementation": None,
}
# The other cache implementations give the same tokens.
UNSUPPORTED_CACHES = ("quantized", "paged")


def build_greedy_options(max_new_tokens: int, end_tokens: Sequence[int] | None) -> dict[str, Any]:
    """Build the options. If `end_tokens` is None, the checkpoint's eos_token_id applies."""
    options = {"max_new_tokens": max_new_tokens, **_get_supported_greedy_options()}
    if end_tokens is not None:
        options["eos_token_id"] = list(end_tokens) or None
    return options


def merge_options(
    model: Any, defaults: Mapping[str, Any], caller_options: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `defaults`, overridden by `caller_options` and their `generation_config`."""
    caller_config = caller_options.get("generation_config")
    options = {
        name: value
        for name, value in defaults.items()
        if getattr(caller_config, name, None) is None
    }
    # Keeps a static cache that was set on the model for torch.compile.
    if model.generation_config.cache_implementation not in UNSUPPORTED_CACHES:
        options.pop("cache_implementation", None)
    return options | dict(caller_options)


def get_reply_limit(options: Mapping[str, Any], prompt_length: int) -> int:
    """Return the maximum number of tokens that `generate` adds with `options`."""
    limits = {
        name: options.get(name, getattr(options.get("generation_config"), name, None))
        for name in ("max_new_tokens", "max_length")
    }
    return int(limits["max_new_tokens"] or (limits["max_length"] or prompt_length) - prompt_length)


@cache
def _get_supported_greedy_options() -> dict[str, Any]:
    """Omit the options that this transformers version lacks and would pass to `forward`."""
    from transformers import GenerationConfig

    config = GenerationConfig()
    return {name: value for name, value in GREEDY_OPTIONS.items() if hasattr(config, name)}
