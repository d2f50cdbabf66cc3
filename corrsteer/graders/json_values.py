"""Graders for JSON replies: `json` and `json_fields`."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from corrsteer.errors import InputError
from corrsteer.graders.base import Conversion, Grader, TaskValues
from corrsteer.graders.instructions import AnswerType, Instruction
from corrsteer.graders.literals import parse_container, parse_json
from corrsteer.graders.normalization import normalize_text
from corrsteer.pack.manifest import Grading

type FieldPath = tuple[str, ...]

# Values nested more deeply are compared as one field, which bounds the recursion.
MAX_FIELD_DEPTH = 32
MAX_LISTED_KEYS = 30


class _BaseJsonGrader(Grader):
    splits_lists = "never"

    @classmethod
    def validate_settings(cls, task: TaskValues) -> None:
        if task["opener"].lstrip().startswith(("{", "[")):
            raise ValueError("only what follows the opener is graded, so it cannot start the JSON")

    @classmethod
    def convert_answer(cls, text: str, labels: tuple[str, ...]) -> Conversion:
        if parse_json(text):
            return Conversion([text])
        value = parse_container(text)
        return Conversion([] if value is None else [json.dumps(value, ensure_ascii=False)])

    @classmethod
    def draft_instruction(cls, answer_type: AnswerType, noun: str | None) -> Instruction:
        reply_format = "Reply with only a JSON array."
        values = map(parse_container, answer_type.texts)
        if keys := Counter(key for value in values if isinstance(value, dict) for key in value):
            key_list = ", ".join(
                json.dumps(key, ensure_ascii=False) for key, _ in keys.most_common()
            )
            suffix = f" with the keys {key_list}" if len(keys) <= MAX_LISTED_KEYS else ""
            reply_format = f"Reply with only a JSON object{suffix}."
        if any(re.search(r": ?(?:null|None)\b", text) for text in answer_type.texts):
            reply_format += " Use null for a value that is absent."
        task = f"Extract the {noun or 'data'} from the text. {reply_format}"
        return Instruction(task, reply_format, "JSON:")


class JsonGrader(_BaseJsonGrader):
    """Requires the whole reply to be JSON that fits `json_schema` and equals the answer, if any."""

    settings = ("json_schema",)
    needs_answers = False
    invalid_answer_reason = "answer is not JSON"
    min_reply_tokens = 128

    def __init__(self, grading: Grading, root: Path) -> None:
        super().__init__(grading, root)
        from jsonschema import SchemaError, validators
        from referencing import Registry

        # Without a schema a bare "1" would pass, and a collapsed model with it.
        schema = grading.options.get("json_schema") or {"type": ["object", "array"]}
        self._validator_class = validators.validator_for(schema)
        try:
            self._validator_class.check_schema(schema)
        except SchemaError as error:
            raise InputError(f"task.json_schema is not a valid schema: {error.message}") from error
        # An empty registry, so that a $ref fetches nothing.
        self._validator = self._validator_class(schema, registry=Registry())

    def score(self, reply: str, answer: str) -> float:
        values = parse_json(reply)
        if not values or not self._validator.is_valid(values[0]):
            return 0.0
        return float(
            not answer or self._validator_class({"const": json.loads(answer)}).is_valid(values[0])
        )


class JsonFieldsGrader(_BaseJsonGrader):
    invalid_answer_reason = "answer is not a JSON object"
    min_reply_tokens = 64

    @classmethod
    def convert_answer(cls, text: str, labels: tuple[str, ...]) -> Conversion:
        is_object = isinstance(parse_container(text), dict)
        return super().convert_answer(text, labels) if is_object else Conversion()

    def score(self, reply: str, answer: str) -> float:
        """Compute the fraction of fields with equal values in two JSON objects.

        The fields are the leaves of `answer`, and any further non-empty leaves of `reply`. Absent,
        null, `""`, `[]` and `{}` are equal. An empty `answer` is `{}`.
        """
        expected = _parse_fields(answer.strip() or "{}")
        if expected is None:
            raise InputError(
                f"answer {answer[:80]!r} is not a JSON object, which the json_fields grader "
                'requires. Write it as {"field": "value"}, or use the json grader.'
            )
        actual = _parse_fields(reply)
        if actual is None:
            return 0.0
        filled_paths = {path for path, value in actual.items() if value is not None}
        # A null in `answer` is not matched by a value above or below its path.
        filled_parents = {parent for path in filled_paths for parent in _list_parents(path)}
        paths = filled_paths | {
            path
            for path, value in expected.items()
            if value is not None
            or (path not in filled_parents and filled_paths.isdisjoint(_list_parents(path)))
        }
        if not paths:
            return 1.0
        return sum(actual.get(path) == expected.get(path) for path in paths) / len(paths)


def _list_parents(path: FieldPath) -> list[FieldPath]:
    return [path[:length] for length in range(1, len(path))]


def _parse_fields(text: str) -> dict[FieldPath, object] | None:
    values = parse_json(text)
    return _flatten_object(values[0], 0) if values and isinstance(values[0], dict) else None


def _flatten_object(fields: dict[str, Any], depth: int) -> dict[FieldPath, object]:
    leaves: dict[FieldPath, object] = {}
    for key, value in fields.items():
        if isinstance(value, dict) and value and depth < MAX_FIELD_DEPTH:
            nested = _flatten_object(value, depth + 1)
            leaves |= {(key, *path): leaf for path, leaf in nested.items()}
        else:
            leaves[key,] = _normalize_value(value, depth + 1)
    return leaves


def _normalize_value(value: object, depth: int) -> object:
    """Return a comparable form of a JSON value, which is None for every empty value."""
    match value:
        case bool():
            return ("boolean", value)  # In Python, True == 1.
        case str():
            return normalize_text(value) or None
        case list() if depth <= MAX_FIELD_DEPTH:
            return [_normalize_value(item, depth + 1) for item in value] or None
        case dict() if depth <= MAX_FIELD_DEPTH:
            leaves = _flatten_object(value, depth)
            return {path: leaf for path, leaf in leaves.items() if leaf is not None} or None
    return value
