"""Parses the cells of a task's answer column, without importing pandas.

An example stores its first right answer in `answer`, as the plain text that is the target, and
any further right answers in `alternatives`, as a JSON list.
"""

import json
from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from corrsteer.data.settings import TaskSettings
from corrsteer.graders.base import Conversion, Options, list_answers
from corrsteer.graders.labels import group_labels
from corrsteer.graders.literals import SURROGATE, format_item, has_string_item, parse_container
from corrsteer.graders.normalization import normalize_text

if TYPE_CHECKING:
    import pandas as pd

NO_ANSWER = "no answer"


class ParsedAnswer(NamedTuple):
    answer: str = ""
    alternatives: str = ""  # the other right answers as a JSON list; "" if there are none
    key: str = ""  # equal for rows that have the same right answers
    set_aside_reason: str = ""  # "" for a usable row
    new_labels: tuple[str, ...] = ()  # of a row that is set aside: those not in `task.labels`


def parse_answers(
    cells: Sequence[str], task: TaskSettings, options: Sequence[Options] | None = None
) -> list[ParsedAnswer]:
    """Parse a whole answer column. `options` holds each row's options, for the letter grader."""
    grader = task.grader_class
    if grader.default_answer and not task.answer:
        return [ParsedAnswer(grader.default_answer, key=grader.default_answer)] * len(cells)
    row_options = options or [None] * len(cells)
    rows = _split_cells(cells, task, row_options)
    pairs = [
        (text, choices) for row, choices in zip(rows, row_options, strict=True) for text in row
    ]
    conversions = iter(grader.convert_answers(pairs, dict(task)))
    return [_merge_conversions(list(islice(conversions, len(row))), task) for row in rows]


def format_answers(answer: str, alternatives: str) -> str:
    """Format the right answers of an example for display."""
    return " | ".join(text or "(empty)" for text in list_answers(answer, alternatives))


def describe_answers(task: TaskSettings, table: pd.DataFrame) -> list[str]:
    """Return a notice for each way of reading the answers in `table` that `task` does not state."""
    equal_labels = [labels for labels in group_labels(tuple(task.labels)).values() if labels[1:]]
    if equal_labels:
        return [
            f"The labels {' and '.join(labels)} are the same number, and count as {labels[0]}. "
            "Keep one of them in task.labels and task.prompt."
            for labels in equal_labels
        ]
    if task.answer_lists is None and (row_count := int((table["alternatives"] != "").sum())):
        return [
            f"Rows that list several right answers, any of which scores: {row_count:,}. Set "
            "task.answer_lists to true to confirm this, or to false if the list is the answer."
        ]
    return []


def _split_cells(
    cells: Sequence[str], task: TaskSettings, row_options: Sequence[Options]
) -> list[list[str]]:
    """Return the texts of each row's right answers: the items of its list, or else its cell."""
    rows = [[cell] for cell in cells]
    mode = task.grader_class.splits_lists
    # Without an answer column, the cell is a chat's last message, which is one reply.
    if task.answer_lists or (task.answer_lists is None and task.answer and mode != "never"):
        lists = {
            index: items
            for index, (cell, options) in enumerate(zip(cells, row_options, strict=True))
            if isinstance(items := parse_container(cell), list)
            and cell not in (options or task.labels)
        }
        # In a text task, a column of lists such as [1, 2, 3] holds the expected replies.
        has_strings = any(map(has_string_item, lists.values()))
        if task.answer_lists or has_strings or mode == "always":
            for index, items in lists.items():
                rows[index] = list(map(format_item, items)) or [""]
    return [[text for text in row if text or task.empty_answers] for row in rows]


def _merge_conversions(conversions: list[Conversion], task: TaskSettings) -> ParsedAnswer:
    """Keep the usable answers of one row, and set it aside if there are none."""
    if not conversions:
        is_required = task.grader_class.needs_answers or task.answer is not None
        return ParsedAnswer(set_aside_reason=NO_ANSWER if is_required else "")
    answers = list(dict.fromkeys(text for item in conversions for text in item.answers))
    if not answers:
        new_labels = dict.fromkeys(label for item in conversions for label in item.new_labels)
        reason = task.grader_class.invalid_answer_reason
        return ParsedAnswer(set_aside_reason=reason, new_labels=tuple(new_labels))
    if answers == [""] and not task.empty_answers:
        return ParsedAnswer(set_aside_reason=NO_ANSWER)
    if any(map(SURROGATE.search, answers)):
        return ParsedAnswer(set_aside_reason="answer has an unpaired surrogate")
    first, *rest = answers
    key = "\n".join(sorted(set(map(normalize_text, answers))))
    return ParsedAnswer(first, json.dumps(rest, ensure_ascii=False) if rest else "", key)
