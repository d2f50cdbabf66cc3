"""Extracts prompts and parameters from a decoded request, and rejects every unknown field."""

import reprlib
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from corrsteer.errors import InputError
from corrsteer.prompts.formatting import is_chat
from corrsteer.prompts.template import LETTERS_FIELD, OPTIONS_FIELD
from corrsteer.registry.flavor import PARAMETERS

# With one of these keys, parameters may be siblings of the prompt, as in OpenAI's API.
INLINE_PROMPT_KEYS = ("messages", "prompt", "input")
PROMPT_KEYS = ("messages", "prompt", "inputs", "input")
TURN_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id")
TEXT_PART_KEYS = ("type", "text")
PARAMETER_ALIASES = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens"}
MAX_SCALE = 100


def split_parameters(request: Mapping[str, Any]) -> tuple[dict[str, Any], list[tuple[str, Any]]]:
    """Split a request into its prompt fields and its (name, value) parameter pairs."""
    fields = dict(request)
    if fields.pop("stream", None):
        raise InputError("stream is true, but this server does not stream. Omit stream.")
    nested = fields.pop("params", None)
    if not isinstance(nested, Mapping | None):
        raise InputError(f"params must be an object, not {reprlib.repr(nested)}.")
    reject_unknown_keys(nested or {}, PARAMETERS, "params")
    pairs = list((nested or {}).items())
    if any(key in fields for key in INLINE_PROMPT_KEYS):
        names = [name for name in (*PARAMETERS, *PARAMETER_ALIASES) if name in fields]
        pairs += [(PARAMETER_ALIASES.get(name, name), fields.pop(name)) for name in names]
    return fields, pairs


def validate_parameters(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Return a value for each of `PARAMETERS`. A value of None selects the default."""
    provided: dict[str, Any] = {}
    for name, value in pairs:
        if value is None:
            continue
        if name in provided and provided[name] != value:
            values = f"{reprlib.repr(provided[name])} and {reprlib.repr(value)}"
            raise InputError(f"{name} has two values, {values}. Set it once.")
        provided[name] = value
    parameters = {name: default for name, (_, default) in PARAMETERS.items()} | provided
    for name, types, minimum, maximum, expected in (
        ("scale", (int, float), -MAX_SCALE, MAX_SCALE, f"from -{MAX_SCALE} to {MAX_SCALE}"),
        ("temperature", (int, float), 0, sys.float_info.max, "a finite number, 0 or more"),
        ("max_new_tokens", (int,), 0, sys.maxsize, "a positive integer"),
        ("raw", (bool,), False, True, "true or false"),
    ):
        value = parameters[name]
        if type(value) not in types or not minimum <= value <= maximum:
            raise InputError(f"{name} must be {expected}, not {reprlib.repr(value)}.")
    return parameters


def extract_prompts(inputs: Any, fields: list[str], max_prompts: int) -> list[Any]:
    """Return the prompts in `inputs`: texts, dicts of the template's `fields`, or chats."""
    inputs = _unwrap_prompt(inputs, fields)
    if isinstance(inputs, list) and not is_chat(inputs):
        check_prompt_count(len(inputs), max_prompts)
        return [_unwrap_prompt(row, fields) for row in inputs]
    column_names = [name for name in fields if name not in (OPTIONS_FIELD, LETTERS_FIELD)]
    if isinstance(inputs, Mapping) and column_names and isinstance(inputs[column_names[0]], list):
        row_count = len(inputs[column_names[0]])
        check_prompt_count(row_count, max_prompts)
        if not all(isinstance(v, list) and len(v) == row_count for v in inputs.values()):
            raise InputError(f"The fields {', '.join(inputs)} must be lists of equal length.")
        return [dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True)]
    return [inputs]


def unwrap_single_column(records: Sequence[Mapping[Any, Any]]) -> list[Any]:
    """Return a table's rows, or its values if it has one column, which may have any name."""
    columns = {name for record in records for name in record}
    if len(columns) == 1 and all(records) and columns.isdisjoint(PARAMETERS):
        return [value for record in records for value in record.values()]
    return list(records)


def convert_to_builtins(value: Any) -> Any:
    """Convert data frames, NumPy arrays and NumPy scalars to lists, dicts and scalars."""
    if hasattr(value, "columns"):
        value = unwrap_single_column(value.to_dict("records"))
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: convert_to_builtins(item) for key, item in value.items()}
    return list(map(convert_to_builtins, value)) if isinstance(value, list | tuple) else value


def check_prompt_count(prompt_count: int, max_prompts: int) -> None:
    if prompt_count > max_prompts:
        raise InputError(
            f"A request may hold {max_prompts} prompts (max_prompts), not {prompt_count:,}. "
            "Send several requests."
        )


def reject_unknown_keys(keys: Iterable[Any], allowed: Collection[str], location: str) -> None:
    for key in keys:
        if key in allowed:
            continue
        name = PARAMETER_ALIASES.get(key, key)
        advice = (
            f'Give it under params, as "params": {{"{name}": ...}}.'
            if name in PARAMETERS
            else f"Expected: {', '.join(allowed) or 'none'}."
        )
        raise InputError(f"Unexpected field {reprlib.repr(key)} in {location}. {advice}")


def _unwrap_prompt(value: Any, fields: list[str]) -> Any:
    """Strip wrappers such as `{"prompt": ...}`, and validate the keys of what they contain."""
    if is_chat(value):
        _check_chat_keys(value)
    if not isinstance(value, Mapping):
        return value
    if len(fields) > 1 and set(value) >= set(fields) - {LETTERS_FIELD}:
        reject_unknown_keys(value, fields, "a prompt")
        return value
    reject_unknown_keys(value, dict.fromkeys([*fields, *PROMPT_KEYS]), "the request")
    if len(value) != 1 or value.keys().isdisjoint([*PROMPT_KEYS, *fields[:1]]):
        raise InputError(
            f"The request needs exactly one of prompt, messages, or {' with '.join(fields)}, "
            f"but has {', '.join(value) or 'none'}."
        )
    return _unwrap_prompt(next(iter(value.values())), fields)


def _check_chat_keys(turns: list[Mapping[str, Any]]) -> None:
    for turn in turns:
        reject_unknown_keys(turn, TURN_KEYS, "a chat message")
        parts = turn.get("content")
        for part in parts if isinstance(parts, list) else []:
            # PromptFormat rejects the other types of part.
            if isinstance(part, Mapping) and part.get("type") == "text":
                reject_unknown_keys(part, TEXT_PART_KEYS, "a text part")
