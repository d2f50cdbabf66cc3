"""Infers what a column of answers holds, and the grader and settings that suit it."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import permutations
from typing import Any

from corrsteer.errors import InputError
from corrsteer.graders.instructions import MAX_SHORT_ANSWER_WORDS, AnswerType
from corrsteer.graders.labels import split_label_list
from corrsteer.graders.literals import format_item, has_string_item, parse_container
from corrsteer.graders.normalization import normalize_text
from corrsteer.graders.number import parse_number_answer
from corrsteer.graders.registry import get_grader_class
from corrsteer.scaffold.label_inference import (
    NUMERIC_LABEL,
    describe_labels,
    has_label_combinations,
    infer_labels,
    infer_set_labels,
)

# The fraction of rows that must have a property for the column to have it.
MAJORITY_FRACTION = 0.8
# Fewer empty cells than this are omissions, and not absent values.
MIN_ABSENT_FRACTION = 0.02
# More empty cells than this, beside labels that are copied from their prompts, are absent values.
MAX_MISSING_LABEL_FRACTION = 0.3
MAX_SEARCHED_ANSWERS = 1000
# Up to this many answers that occur in their prompts are labels, and not extracted text.
MAX_SPAN_LABEL_COUNT = 12
# A plain number without a leading zero, or a worked solution that marks its result.
NUMBER_ANSWER = re.compile(r"-?[$€£]?(?!0\d)[\d.,/]+%?|.*(?:####|\\boxed).*", re.DOTALL)
JSON_NOTES = {
    "json": "The answers are JSON, and a reply must equal its answer.",
    "json_fields": "The answers are JSON objects, and a reply scores the fraction of "
    "correct fields. With --grader json, only the whole object scores.",
}


def infer_answer_type(
    cells: Sequence[str], prompts: Sequence[str], grader: str | None, is_reply: bool = False
) -> AnswerType:
    """Infer the type of `cells`, for `grader` if the user chose one.

    `is_reply` means that each cell is a whole reply from a chat, so a list in it is JSON.
    """
    prompts = list(map(normalize_text, prompts))
    values = list(map(parse_container, cells))
    rows = [_list_items(cell, value) for cell, value in zip(cells, values, strict=True)]
    json_grader = _infer_json_grader(cells, values, is_reply)
    if grader in JSON_NOTES or (grader is None and json_grader):
        return _build_json_type(grader or json_grader or "json", cells)
    has_lists = not is_reply and any(isinstance(value, list) for value in values)
    label_rows = [
        row if isinstance(value, list) else split_label_list(cell)
        for row, value, cell in zip(rows, values, cells, strict=True)
    ]
    if grader == "label_set" or (grader is None and _is_label_set(label_rows, has_lists)):
        return _build_label_set_type(label_rows, cells, has_lists)
    if grader is None and has_lists and _is_json_array(rows, prompts):
        return _build_json_type("json", cells)
    if grader and get_grader_class(grader).splits_lists == "with_strings":
        # As in `parse_answers`: for these graders, [1, 2, 3] is the expected reply.
        has_lists &= any(map(has_string_item, values))
    if not has_lists:
        rows = [[cell] if cell else [] for cell in cells]
    answer_type = _build_text_type(rows, prompts, grader)
    if has_lists:
        answer_type.answer_lists = True
        answer_type.notes.append(
            "A list is read as several right answers: any scores, and the first is learned. "
            "If a reply must give all of them, use --grader json or --grader label_set."
        )
    return answer_type


def _list_items(cell: str, value: object) -> list[str]:
    return list(filter(None, map(format_item, value) if isinstance(value, list) else [cell]))


def _is_majority(flags: Iterable[object]) -> bool:
    counts = Counter(map(bool, flags))
    return counts[True] > 0 and counts[True] >= MAJORITY_FRACTION * counts.total()


def _infer_json_grader(cells: Sequence[str], values: Sequence[Any], is_reply: bool) -> str | None:
    """Return a grader if the answers are objects, or arrays that cannot be lists of texts."""
    non_empty_values = [value for cell, value in zip(cells, values, strict=True) if cell]
    if not _is_majority(value is not None for value in non_empty_values):
        return None
    arrays = [value for value in non_empty_values if isinstance(value, list)]
    if _is_majority(isinstance(value, dict) for value in non_empty_values):
        return "json_fields"
    is_nested = any(isinstance(item, list | dict) for array in arrays for item in array)
    return "json" if is_reply or is_nested else None


def _is_json_array(rows: Sequence[list[str]], prompts: Sequence[str]) -> bool:
    """Whether each list is one answer: numbers, or separate spans of the prompt."""
    multiple = [
        (keys, prompt)
        for row, prompt in zip(rows, prompts, strict=True)
        if len(keys := set(map(normalize_text, row))) > 1
    ]
    return _is_majority(
        all(key in prompt for key in keys) and not any(a in b for a, b in permutations(keys, 2))
        for keys, prompt in multiple
    ) or _is_majority(
        all(map(NUMERIC_LABEL.fullmatch, keys)) and len(set(map(parse_number_answer, keys))) > 1
        for keys, _ in multiple
    )


def _is_label_set(rows: Sequence[list[str]], has_lists: bool) -> bool:
    if not (labels := infer_set_labels(rows)):
        return False
    if not all(map(NUMERIC_LABEL.fullmatch, labels)):
        # One label that contains a comma is not written in two orders.
        sequences = {tuple(map(normalize_text, row)) for row in rows}
        is_reordered = len(set(map(frozenset, sequences))) < len(sequences)
        return has_label_combinations(rows) or (is_reordered and not has_lists)
    # Label ids also occur alone and do not repeat, unlike the parts of "1,200" and [3, 1, 3].
    combined = [row for row in rows if len(row) > 1]
    single_labels = {row[0] for row in rows if len(row) == 1}
    return (
        has_label_combinations(rows)
        and _is_majority(label in single_labels for label in labels)
        and _is_majority(len(set(row)) == len(row) for row in combined)
        and (has_lists or not _has_decimal_commas(combined))
    )


def _has_decimal_commas(rows: Sequence[list[str]]) -> bool:
    """Whether rows of several numbers, such as "3,5", are better read as one decimal each."""
    is_ascending = all((len(row[0]), row[0]) < (len(row[1]), row[1]) for row in rows)
    has_one_fraction = len({row[1] for row in rows}) == 1
    return all(len(row) == 2 for row in rows) and (has_one_fraction or not is_ascending)


def _build_json_type(grader: str, cells: Sequence[str]) -> AnswerType:
    texts = list(filter(None, cells))
    return AnswerType(grader, texts, notes=[JSON_NOTES[grader]] if texts else [])


def _build_label_set_type(
    rows: Sequence[list[str]], cells: Sequence[str], has_lists: bool
) -> AnswerType:
    labels, items = infer_set_labels(rows), [item for row in rows for item in row]
    answer_type = AnswerType("label_set", [", ".join(row) for row in rows if row], labels)
    answer_type.notes.append(
        "Rows have several labels, and a reply must give all of them, in any order."
        + " If any one of them is right, use --grader label." * has_lists
    )
    answer_type.notes += describe_labels(items, labels) if labels else []
    # `[]` states that no label applies. An empty cell may be a row that was never labelled.
    if any(cell and not row for cell, row in zip(cells, rows, strict=True)):
        answer_type.empty_answers = True
        answer_type.notes.append("An empty list or cell means that no label applies.")
    elif "" in cells:
        answer_type.notes.append(
            "If an empty cell means that no label applies, set task.empty_answers: true."
        )
    return answer_type


def _build_text_type(
    rows: Sequence[list[str]], prompts: Sequence[str], grader: str | None
) -> AnswerType:
    texts = [text for row in rows for text in row]
    empty_prompts = [prompt for row, prompt in zip(rows, prompts, strict=True) if not row]
    is_span = _is_majority(
        any(normalize_text(text) in prompt for text in row)
        for row, prompt in zip(rows, prompts, strict=True)
        if row
    )
    is_absent = is_span and not _contain_known_answers(empty_prompts, texts)
    absent_fraction = len(empty_prompts) / len(rows) if is_absent else 0.0
    labels = infer_labels(texts) if grader in (None, "label") else []
    if grader == "label" and not labels:
        raise InputError(
            "--grader is label, but the answers are no closed set. Use --grader exact."
        )
    if labels and (grader or _is_label_task(rows, labels, is_span, absent_fraction)):
        notes = describe_labels(texts, labels)
        if absent_fraction:
            notes.append("If an empty answer means that the value is absent, use --grader exact.")
        return AnswerType("label", texts, labels, notes=notes)

    answer_type = AnswerType(grader or "exact", texts, is_span=is_span)
    if grader is None and not is_span:
        if _is_majority(map(_is_number, texts)):
            answer_type.grader = "number"
        elif answer_type.word_count > MAX_SHORT_ANSWER_WORDS:
            answer_type.grader = "token_f1"
    if absent_fraction >= MIN_ABSENT_FRACTION:
        answer_type.empty_answers = True
        answer_type.notes.append(
            f"Rows with an empty answer: {len(empty_prompts):,}. The value is taken to be absent "
            "there, so the right reply is empty. If they were never labelled, remove "
            "task.empty_answers."
        )
    elif empty_prompts:
        answer_type.notes.append(
            "If an empty answer means that the value is absent, set task.empty_answers: true."
        )
    return answer_type


def _is_label_task(
    rows: Sequence[list[str]], labels: list[str], is_span: bool, absent_fraction: float
) -> bool:
    """Whether the closed set `labels` holds classes, and not aliases or the values of a slot."""
    if _is_majority(len(row) > 1 for row in rows if row):
        return False
    if not is_span or len(labels) <= MAX_SPAN_LABEL_COUNT:
        return absent_fraction <= MAX_MISSING_LABEL_FRACTION
    texts = [text for row in rows for text in row]
    return absent_fraction < MIN_ABSENT_FRACTION and bool(
        infer_labels(texts, allow_long_tail=False)
    )


def _contain_known_answers(prompts: Sequence[str], answers: Iterable[str]) -> bool:
    """Whether most `prompts` contain another row's answer, as rows that are unlabelled do."""
    counts = Counter(map(normalize_text, answers)).most_common(MAX_SEARCHED_ANSWERS)
    choices = "|".join(re.escape(answer) for answer, _ in counts)
    pattern = re.compile(rf"(?<!\w)(?:{choices})(?!\w)")
    return 2 * sum(bool(pattern.search(prompt)) for prompt in prompts) > len(prompts)


def _is_number(text: str) -> bool:
    return bool(NUMBER_ANSWER.fullmatch(text)) and parse_number_answer(text) is not None
