"""Rejects calls that cannot be steered correctly, so that none returns unsteered output."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from corrsteer.errors import InputError

# Options of `generate`, with the values that disable them and the reason for rejecting them.
UNSUPPORTED_OPTIONS = {
    "guidance_scale": ((None, 1), "runs a second prompt through the model"),
    "token_healing": ((None, False), "changes where the prompt ends"),
}


class PromptBatch(NamedTuple):
    """The prompts in a call of `generate`."""

    row_count: int
    length: int
    token_ids: Tensor | None
    mask: Tensor | None

    def list_token_ids(self) -> list[list[int]]:
        """Return each row's ids without padding, or raise if the caller passed only some."""
        if (ids := self.token_ids) is None or ids.shape[1] != self.length:
            reject_unseen_prompt()
        mask = torch.ones_like(ids) if self.mask is None else self.mask
        return [row[keep].tolist() for row, keep in zip(ids, mask.bool(), strict=True)]


def validate_generate_call(
    model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> PromptBatch:
    sources = (kwargs.get("generation_config"), *args[1:2], model.generation_config)

    def get_option(name: str) -> Any:
        values = (getattr(config, name, None) for config in sources)
        return kwargs.get(name, get_first_not_none(*values))

    for name, (disabled_values, reason) in UNSUPPORTED_OPTIONS.items():
        if (value := get_option(name)) not in disabled_values:
            raise InputError(
                f"A pack cannot steer with {name}={value!r}, which {reason}. Unset it."
            )
    if get_option("cache_implementation") == "paged":
        reject_packed_batches()
    mask = kwargs.get("attention_mask")
    check_padding(mask)
    ids = get_first_not_none(kwargs.get("input_ids"), kwargs.get("inputs"), *args[:1])
    # With a cache the mask covers the whole prompt, though the ids may be only its new part.
    prompt = get_first_not_none(mask, kwargs.get("inputs_embeds"), ids)
    pad_token_id, eos_token_id = get_option("pad_token_id"), get_option("eos_token_id")
    end_tokens = eos_token_id if isinstance(eos_token_id, list) else [eos_token_id]
    # Without a mask, `generate` infers one from the padding token, unless that is an end token.
    if mask is None and ids is not None and pad_token_id not in (None, *end_tokens):
        check_padding(mask := ids != pad_token_id)
    row_count, length = (1, 1) if prompt is None else prompt.shape[:2]
    return PromptBatch(row_count, length, ids, mask)


def get_first_not_none(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def check_padding(mask: object) -> None:
    if isinstance(mask, Tensor) and mask.ndim == 2 and not mask[:, -1].all():
        raise InputError(
            "These prompts are padded on the right, so the steering would be added to padding. "
            'Tokenize with padding_side="left".'
        )


def check_untracked_pass(inputs: Mapping[str, Any], cached_length: int) -> None:
    """Reject an uncached or chunked pass, which cannot be steered without the prompt length."""
    ids = inputs.get("input_ids")
    if inputs.get("use_cache") is False or (cached_length and ids is not None and ids.shape[1] > 1):
        raise InputError(
            "This `generate` was looked up before the block began, so the pack cannot tell where "
            "the prompt ends. Write model.generate(...) inside the block."
        )


def reject_packed_batches() -> NoReturn:
    raise InputError(
        "A pack cannot steer continuous batching, which packs many prompts into one row. "
        "Use generate, with a batch that is padded on the left."
    )


def reject_unseen_prompt() -> NoReturn:
    raise InputError(
        "The pack's trigger cannot see the prompt: this call has inputs_embeds, continues a cache "
        "that was filled outside the block, or bypasses the model's forward. Pass the whole "
        "prompt as input_ids, or steer with trigger=False."
    )
