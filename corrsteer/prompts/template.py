"""Prompt templates: a string or a list of chat turns, with `{column}` placeholders."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from string import ascii_uppercase as LETTERS
from typing import Any

from corrsteer.errors import InputError

Turn = dict[str, str]  # a role and its content
Template = str | list[Turn]

# Not str.format, which reads dots and colons in column names as attributes and format specs.
PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}\n]+)\}")
STANDALONE_FIELD = re.compile(r"^\{([^{}\n]+)\}\n+", re.MULTILINE)
# Both fields are filled from a list of options.
OPTIONS_FIELD, LETTERS_FIELD = "options", "letters"

STRFTIME_DIRECTIVE = re.compile(r"%[-_0^#]?[A-Za-z]")
# Shadows transformers' `strftime_now`. A macro, since a chat template takes only plain data as
# arguments. Jinja drops the final newline, and reads what follows as the start of a line.
PINNED_CLOCK_MACRO = (
    "{% macro strftime_now(format) %}"
    "{% for part in format.split('%%') %}{% set result = namespace(text=part) %}"
    "{% for directive, value in pinned_date_fields.items() %}"
    "{% set result.text = result.text.replace(directive, value) %}{% endfor %}"
    "{{ result.text }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
)


def list_template_fields(template: Template) -> list[str]:
    if isinstance(template, str):
        return list(_find_fields(template))
    return list(dict.fromkeys(name for turn in template for name in _find_fields(turn["content"])))


@lru_cache(maxsize=256)
def _find_fields(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for name in PLACEHOLDER.findall(text) if name))


def get_newest_turn(template: Template) -> str:
    return template if isinstance(template, str) else template[-1]["content"]


def has_own_wording(template: Template) -> bool:
    """Whether the newest turn has a letter or a digit outside its fields."""
    return any(map(str.isalnum, "".join(list_literals(template))))


def escape_braces(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def fill_text(template: str, values: Mapping[str, str]) -> str:
    """Fill `template` in one pass, so braces in a value are literal. Drop an empty field's line."""
    if not all(values.values()):
        template = STANDALONE_FIELD.sub(lambda line: line[0] if values[line[1]] else "", template)
    return PLACEHOLDER.sub(lambda match: values[match[1]] if match[1] else match[0][0], template)


def rename_field(template: Template, name: str) -> Template:
    """Rename the only field of `template` to `name`."""
    if not isinstance(template, str):
        return [{**turn, "content": str(rename_field(turn["content"], name))} for turn in template]
    return PLACEHOLDER.sub(lambda match: f"{{{name}}}" if match[1] else match[0], template)


def nest_template(outer: Template, inner: str) -> Template:
    """Return `outer` with `inner` in place of its last field, and without its other fields."""
    if not isinstance(outer, str):
        turns = [{**turn, "content": _replace_fields(turn["content"], {})} for turn in outer[:-1]]
        return [*turns, {**outer[-1], "content": str(nest_template(outer[-1]["content"], inner))}]
    return _replace_fields(outer, dict.fromkeys(list_template_fields(outer)[-1:], inner))


def list_literals(template: Template) -> list[str]:
    """Return the newest turn's text before, between and after its fields, as it is rendered."""
    separators = dict.fromkeys(list_template_fields(template), "\0")
    return fill_text(get_newest_turn(template), separators).split("\0")


def _replace_fields(template: str, values: Mapping[str, str]) -> str:
    """Unlike `fill_text`, return a template: escaped braces stay escaped."""
    return PLACEHOLDER.sub(
        lambda match: values.get(match[1], "") if match[1] else match[0], template
    )


def pin_template_date(chat_template: str, date: str) -> dict[str, Any]:
    """Return `apply_chat_template` arguments that fix `strftime_now` at `date` (ISO 8601)."""
    if "strftime_now" not in chat_template:
        return {}
    pinned = datetime.fromisoformat(date)
    directives = STRFTIME_DIRECTIVE.findall(chat_template)
    return {
        "chat_template": PINNED_CLOCK_MACRO + chat_template,
        "pinned_date_fields": {directive: pinned.strftime(directive) for directive in directives},
    }


def is_text(value: object) -> bool:
    """Whether `value` is a string or a number, but not NaN, which is pandas' missing value."""
    return isinstance(value, str | int) or (isinstance(value, float) and not math.isnan(value))


def join_text_parts(content: object) -> str | None:
    """Return a chat message's `content` as one string, or None if it is not only text."""
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and is_text(part.get("text")) for part in content
    ):
        return "".join(str(part["text"]) for part in content)
    return content if isinstance(content, str) else None


def check_options(options: Sequence[object], description: str) -> None:
    if not 2 <= len(options) <= len(LETTERS) or not all(map(is_text, options)):
        raise InputError(f"{description} is not 2 to {len(LETTERS)} options, each a text.")


def format_lettered_options(values: Mapping[str, Any]) -> Mapping[str, Any]:
    options = values.get(OPTIONS_FIELD)
    if options is None or isinstance(options, str) or not isinstance(options, Sequence):
        return values
    check_options(options, str(options)[:80])
    lines = [f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=False)]
    *others, last = list(LETTERS[: len(options)])
    letter_list = ", ".join(others) + ("," if len(others) > 1 else "") + f" or {last}"
    return {**values, OPTIONS_FIELD: "\n".join(lines), LETTERS_FIELD: letter_list}


def iterate_input_texts(value: Any) -> Iterator[str]:
    """Yield the strings in a prompt's values, with fields in sorted order."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield item["content"] if isinstance(item, dict) else item
    else:
        for name in sorted(value):
            yield from iterate_input_texts(value[name])


def get_example_text(inputs: str) -> str:
    """Return an example's input strings joined, without the template."""
    return " / ".join(iterate_input_texts(json.loads(inputs)))
