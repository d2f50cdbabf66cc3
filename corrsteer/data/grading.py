"""`corrsteer.grade`: the pipeline's score for one reply, without a refit."""

import json
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from corrsteer.data.answers import NO_ANSWER, parse_answers
from corrsteer.data.benchmark_catalog import load_json_schema
from corrsteer.data.settings import TaskSettings
from corrsteer.errors import CorrSteerError, InputError
from corrsteer.graders.base import GradingInput, is_score, list_answers
from corrsteer.graders.registry import GRADER_SETTINGS, GRADERS, get_grader_class, load_grader
from corrsteer.pack.manifest import Grading
from corrsteer.project import Project

KEYWORD_SETTINGS = [
    name for name in (*GRADER_SETTINGS, "answer_lists", "first_option") if name != "labels"
]


def grade(
    reply: str,
    answer: object = None,
    grader: str = "exact",
    labels: Iterable[object] = (),
    *,
    options: Sequence[str] | None = None,
    row: Mapping[str, object] | None = None,
    **settings: Any,
) -> float:
    """Return the score from 0 to 1 that a refit gives to `reply`.

    Args:
        reply: The model's completion, without `task.opener`.
        answer: The content of the answer cell: a text, a number, a list of right answers, or a
            JSON value. None or "" is the empty answer, or no answer if `grader` needs none.
        grader: A built-in grader, or `module:function` in the project or the working directory.
        labels: The closed set of labels, for `label` and `label_set`.
        options: The row's options, for `letter` if `answer` is an option's text.
        row: The row's columns, for a function that takes `row`.
        **settings: `pattern`, `json_schema`, `grader_model`, `threshold`, `answer_lists` or
            `first_option`, as under `task` in params.yaml.

    Raises:
        InputError: The settings are invalid, or a refit would set the row aside.

    Example:
        >>> grade("NYC", ["New York", "NYC"])
        1.0
    """
    if not isinstance(reply, str):
        raise InputError(f"reply is {reply!r:.80}, not a str. Pass the text of one reply.")
    project = Project.find_nearest()
    root, cell = project.root if project else Path.cwd(), _format_cell(answer, "answer")
    task = _build_task(grader, labels, load_json_schema(settings, root), has_answer=bool(cell))
    (parsed,) = parse_answers([cell], task, [list(options) if options else None])
    if parsed.set_aside_reason:
        cause = "it is empty" if parsed.set_aside_reason == NO_ANSWER else parsed.set_aside_reason
        raise InputError(
            f"The {grader} grader cannot use answer={answer!r:.80}: {cause}. A refit sets such a "
            f"row aside. Correct answer{' or labels' if parsed.new_labels else ''}."
        )
    scorer = load_grader(Grading(grader, task.answer, task.labels, 0, task.grader_options), root)
    row_json = json.dumps({key: _format_cell(value, "row") for key, value in (row or {}).items()})
    answers = list_answers(parsed.answer, parsed.alternatives)
    scores = []
    for score in scorer.score_batch([GradingInput(reply, text, row_json) for text in answers]):
        if not is_score(score):
            raise CorrSteerError(
                f"The grader {grader} returned {score!r:.80}, not a score from 0 to 1. "
                "Correct the grader."
            )
        scores.append(float(score))
    return max(scores)


def _build_task(
    grader: str, labels: Iterable[object], settings: Mapping[str, Any], has_answer: bool
) -> TaskSettings:
    if unknown_keys := [name for name in settings if name not in KEYWORD_SETTINGS]:
        raise InputError(
            f"grade has no keyword {unknown_keys[0]}. Use labels, options, row, "
            f"{', '.join(KEYWORD_SETTINGS)}."
        )
    if isinstance(labels, str):
        raise InputError(f"labels is the str {labels!r:.80}. Pass a list of labels.")
    if not isinstance(grader, str):
        raise InputError(f"grader is {grader!r:.80}, not a str. Pass a name, or module:function.")
    values = {
        "data": "corrsteer.grade",
        "prompt": "{prompt}",
        "answer": "answer" if has_answer or get_grader_class(grader).needs_answers else None,
        "grader": grader,
        "labels": [_format_cell(label, "labels") for label in labels],
        "empty_answers": grader in GRADERS and GRADERS[grader].allows_empty_answers,
    }
    try:
        return TaskSettings.model_validate(values | dict(settings))
    except ValidationError as error:
        detail = error.errors()[0]
        name = detail["loc"][0] if detail["loc"] else None
        parameter = f"{name}={detail['input']!r:.80}" if name else f"grader={grader!r}"
        cause = detail["msg"].removeprefix("Value error, ")
        raise InputError(f"grade cannot use {parameter}: {cause}.") from error


def _format_cell(value: Any, parameter: str) -> str:
    """Return the text that the file readers give for a cell that holds `value`."""
    if hasattr(value, "tolist"):  # a NumPy array or scalar, or a pandas Series
        value = value.tolist()
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    if value is not None and not isinstance(value, str):
        from corrsteer.data.columns import format_cell  # Imports pandas.

        if (text := format_cell(value)) is None:
            raise InputError(f"{parameter} holds {value!r:.80}. Pass text, numbers or JSON values.")
        value = text
    return unicodedata.normalize("NFC", value or "").strip()
