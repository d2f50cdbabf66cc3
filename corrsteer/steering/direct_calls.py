"""Carries trigger decisions across direct `model(...)` calls that share a KV cache."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from corrsteer.steering.context import SteeringContextRegistry
from corrsteer.steering.state import SteeringState
from corrsteer.steering.triggers import Decision, Trigger
from corrsteer.steering.validation import PromptBatch, get_first_not_none, reject_unseen_prompt


class _CacheHistory(NamedTuple):
    token_ids: Tensor | None  # [rows, cached tokens]; None if some were not seen
    decisions: dict[Trigger, Decision]


_histories: WeakKeyDictionary[Any, _CacheHistory] = WeakKeyDictionary()


def run_triggered_pass(
    registry: SteeringContextRegistry,
    block: SteeringState,
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Run one pass outside `generate`. One new token after a cache continues a completion."""
    ids = get_first_not_none(*args[:1], kwargs.get("input_ids"))
    row_count, new_length = get_first_not_none(ids, kwargs.get("inputs_embeds")).shape[:2]
    cache = _find_cache([*args, *kwargs.values()])
    cached_length, decisions = 0 if cache is None else int(cache.get_seq_length()), {}
    if cached_length:
        history = _histories.get(cache, _CacheHistory(None, {}))
        ids = _append_token_ids(history.token_ids, cached_length, ids)
        if new_length == 1:
            decisions = dict(history.decisions)
            if ids is None and not decisions.keys() >= set(block.triggers):
                reject_unseen_prompt()
    mask = kwargs.get("attention_mask", args[1] if len(args) > 1 else None)
    has_padding_mask = isinstance(mask, Tensor) and ids is not None and mask.shape == ids.shape
    length = cached_length + new_length
    prompts = PromptBatch(row_count, length, ids, mask if has_padding_mask else None)
    steering = block.copy_for_generation(prompts, decisions)
    with registry.activate(steering):
        output = forward(*args, **kwargs)
    steering.record_trigger_outcomes()
    returned = output.values() if isinstance(output, Mapping) else output
    if (cache := _find_cache([cache, *returned])) is not None:
        _histories[cache] = _CacheHistory(ids, steering.decisions)
    return output


def record_generation(steering: SteeringState, arguments: list[Any], output: Any) -> None:
    """Let direct calls continue the cache that a call of `generate` filled."""
    returned = output.values() if isinstance(output, Mapping) else ()
    if steering.triggers and (cache := _find_cache([*arguments, *returned])) is not None:
        assert steering.prompts is not None
        prompt_ids, sequences = steering.prompts.token_ids, getattr(output, "sequences", output)
        is_complete = prompt_ids is not None and prompt_ids.shape[1] == steering.prompts.length
        _histories[cache] = _CacheHistory(sequences if is_complete else None, steering.decisions)


def _find_cache(values: Iterable[Any]) -> Any:
    """Search by type, since the argument's name differs between versions of transformers."""
    return next((value for value in values if hasattr(value, "get_seq_length")), None)


def _append_token_ids(cached: Tensor | None, length: int, new: Tensor | None) -> Tensor | None:
    """Return the first `length` of `cached` followed by `new`, or None if any is unknown."""
    if cached is None or new is None or cached.shape[1] < length or len(cached) != len(new):
        return None
    return torch.cat([cached[:, :length], new], dim=1)
