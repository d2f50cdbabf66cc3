"""Parses each row into the values of its prompt, and its answer cell."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from corrsteer.data.columns import Columns, format_cell
from corrsteer.data.row_errors import NO_PROMPT, RowError, UnusableRowError
from corrsteer.data.settings import ROLES, TaskSettings, as_list
from corrsteer.errors import InputError
from corrsteer.graders.literals import SURROGATE, parse_container
from corrsteer.prompts.template import OPTIONS_FIELD, Turn, check_options, join_text_parts

# ShareGPT's and OpenAI's other names for the roles.
ROLE_ALIASES = {"human": "user", "gpt": "assistant", "developer": "system"}
TOOL_ROLES = ("tool", "function", "function_call", "observation")
TOOL_KEYS = ("tool_calls", "function_call")
INVALID_CHAT = "not a valid chat"
INVALID_OPTIONS = "not a valid list of options"


class ParsedRows(NamedTuple):
    inputs: list[dict[str, Any]]  # the prompt's values, for each row without an error
    answers: list[str]  # the answer cells of the same rows
    errors: dict[int, RowError]  # by row position


def get_task_columns(task: TaskSettings) -> Columns:
    other_values = [task.answer, task.split, task.group, list(task.where)]
    names = [*task.prompt_columns, *(name for setting in other_values for name in as_list(setting))]
    structured = [task.messages, task.options, task.answer]
    return Columns(
        list(dict.fromkeys(names)),
        [name for name in structured if isinstance(name, str)],
        task.optional,
        task.rename,
        include_all=task.has_custom_grader,
    )


def parse_rows(rows: pd.DataFrame, task: TaskSettings) -> ParsedRows:
    fields, option_columns = task.fields, as_list(task.options)
    cell_rows = zip(*(rows[name].tolist() for name in task.prompt_columns), strict=True)
    answers = rows[task.answer].tolist() if task.answer else [""] * len(rows)
    parsed = ParsedRows([], [], {})
    for position, (cells, answer) in enumerate(zip(cell_rows, answers, strict=True)):
        values: dict[str, Any] = dict(zip(fields, cells, strict=False))
        try:
            if task.messages:
                values[task.messages], last_reply = _split_last_reply(parse_turns(cells[0]))
                answer = answer if task.answer else last_reply
            elif option_columns:
                values[OPTIONS_FIELD] = _parse_options(cells[len(fields) :])
        except UnusableRowError as error:
            parsed.errors[position] = error.row_error
        else:
            parsed.inputs.append(values)
            parsed.answers.append(answer)
    return parsed


def parse_turns(cell: str) -> list[Turn]:
    """Parse a chat, or raise `UnusableRowError`."""
    turns = list(map(_parse_turn, _parse_list(cell, INVALID_CHAT)))
    if not any(turn["role"] == "user" and turn["content"].strip() for turn in turns):
        raise UnusableRowError(NO_PROMPT, "the chat has no message from the user.")
    return turns


def _parse_turn(turn: object) -> Turn:
    keys = turn if isinstance(turn, dict) else {}
    role = str(keys.get("role") or keys.get("from")).lower()
    if role in TOOL_ROLES or any(map(keys.get, TOOL_KEYS)):
        raise UnusableRowError("chat has a tool call", "only text messages can be used.")
    role = ROLE_ALIASES.get(role, role)
    content = join_text_parts(keys.get("content", keys.get("value")))
    if role not in ROLES or content is None:
        raise UnusableRowError(
            INVALID_CHAT,
            f"{str(turn)[:80]!r} is not a chat message. Each needs a text as its content, and a "
            f"role: {', '.join(ROLES)}.",
        )
    return {"role": role, "content": content}


def _split_last_reply(turns: list[Turn]) -> tuple[list[Turn], str]:
    if turns[-1]["role"] == "assistant":
        return turns[:-1], turns[-1]["content"].strip()
    return turns, ""


def _parse_list(cell: str, reason: str) -> list[Any]:
    if not isinstance(items := parse_container(cell), list):
        raise UnusableRowError(reason, f"{cell[:80]!r} is not a list. Write it as JSON.")
    if "\\u" in cell and SURROGATE.search(json.dumps(items, ensure_ascii=False)):
        raise UnusableRowError(reason, "it holds an unpaired surrogate, such as half an emoji.")
    return items


def _parse_options(cells: Sequence[str]) -> list[str]:
    items = _parse_list(cells[0], INVALID_OPTIONS) if len(cells) == 1 else list(cells)
    texts = [format_cell(item) for item in items]
    while texts and texts[-1] == "":
        texts.pop()
    try:
        check_options(texts, str(items)[:80])
    except InputError as error:
        raise UnusableRowError(INVALID_OPTIONS, str(error)) from error
    return [str(text).strip() for text in texts]
