"""Graders for a closed set of labels: `label` and `label_set`."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import regex

from corrsteer.graders.base import Conversion, Grader, TaskValues
from corrsteer.graders.instructions import AnswerType, Instruction
from corrsteer.graders.label_matching import (
    NEGATION_AFTER,
    LabelMatcher,
    LabelMention,
    get_label_matcher,
)
from corrsteer.graders.letter import ENGLISH_WORD
from corrsteer.graders.literals import format_item, parse_container
from corrsteer.graders.normalization import ANSWER_MARKER, normalize_text
from corrsteer.pack.manifest import Grading

LIST_SEPARATOR = regex.compile(r"[,;|\n\u3001\uff0c\uff1b]")
LIST_ITEM_PADDING = " \t\r\"'[]\u201c\u201d\u2018\u2019"
LIST_MARKER = regex.compile(r"^ *+(?:[-*+\u2022]|\d{1,3}[.)]) +(?=\S)", regex.MULTILINE)
EMPTY_SET_REPLY = regex.compile(
    r"\W*+(?:(?:none|nothing|null|n/a|no labels?)(?: of (?:the above|these|them|the labels))?"
    r"(?: appl(?:y|ies))?\W*+)|\[ ?\]"
)
DESCRIPTION_SEPARATOR = regex.compile(r":| [-\u2013\u2014(]")
SHORT_ITEM = regex.compile(
    r"(?!(?:sure|ok|okay|yes|well|certainly|overall|here|so|and|also|both|etc|too|maybe|perhaps"
    r"|probably|mostly|mainly|therefore|however|hmm|thanks?|hope|i|in|of|as|for|no|none)\b)"
    r"\w{1,20}(?: \w{1,20})?"
)
NAMED_ANSWER = regex.compile(rf"{ANSWER_MARKER}[\s:$(\[\"'\u201c\u2018]*+")
CLAUSE_END = regex.compile(r"[.!\n\u3002]|$")
ARTICLE_OR_PRONOUN = regex.compile(
    rf"(?<![\w'-]|(?i:answer is|option|grade|class|type|category|label):? (?=\p{{Lu}}))"
    rf"(?:{ENGLISH_WORD}|a (?=[*_])|I(?=['\u2019]))"
)
# pandas writes the integer 1 as 1.0 once its column has a missing value.
ZERO_DECIMALS = re.compile(r"^([-+]?\d+)\.0{1,2}$")
# Tried before the comma, which a label may contain.
LABEL_SEPARATOR = re.compile(r"[;|\n]")


class LabelList(NamedTuple):
    labels: frozenset[str]
    has_unknown_item: bool


class _BaseLabelGrader(Grader):
    settings = ("labels",)
    invalid_answer_reason = "answer is not among the labels"

    def __init__(self, grading: Grading, root: Path) -> None:
        super().__init__(grading, root)
        self._matcher = get_label_matcher(tuple(grading.labels))


class LabelGrader(_BaseLabelGrader):
    """Requires the label that the reply gives to be the answer."""

    replies_are_labels = True
    splits_lists = "always"

    def score(self, reply: str, answer: str) -> float:
        label = _parse_label(reply, self._matcher)
        return float(label is not None and label == self._matcher.get_label(answer))

    @classmethod
    def validate_settings(cls, task: TaskValues) -> None:
        if len(task["labels"]) < 2:
            raise ValueError("the label grader needs at least two labels")

    @classmethod
    def convert_answer(cls, text: str, labels: tuple[str, ...]) -> Conversion:
        matches = _find_labels(text, labels)
        return Conversion(matches, [] if matches else [text])

    @classmethod
    def draft_instruction(cls, answer_type: AnswerType, noun: str | None) -> Instruction:
        label_text, noun = _join_labels(answer_type.labels, answer_type.labels), noun or "category"
        task = f"Which {noun} does this text belong to: {label_text}?"
        return Instruction(task, f"Reply with one of: {label_text}.", f"{noun.capitalize()}:")


class LabelSetGrader(_BaseLabelGrader):
    """Requires the reply's set of labels to equal the answer's, with no invented label."""

    allows_empty_answers = is_multilabel = True
    splits_lists = "never"

    def score(self, reply: str, answer: str) -> float:
        expected = self.parse_labels(answer, self.grading.labels)
        if self.grading.labels:
            is_equal = _parse_label_list(reply, self._matcher) == LabelList(expected, False)
        else:
            is_equal = not expected or self.parse_labels(reply, []) == expected
        # Unrelated text also contains no label, and must not pass for the empty set.
        first_line = self._matcher.normalize_text(reply.strip().partition("\n")[0])
        states_empty_set = not reply.strip() or EMPTY_SET_REPLY.fullmatch(first_line)
        return float(is_equal and bool(expected or states_empty_set))

    @classmethod
    def parse_labels(cls, text: str, labels: Sequence[str]) -> frozenset[str]:
        """Without `labels`, return the normalized items of the list in `text`."""
        if not labels:
            return frozenset(map(normalize_text, split_label_list(text.strip().removesuffix("."))))
        return _parse_label_list(text, get_label_matcher(tuple(labels))).labels

    @classmethod
    def convert_answer(cls, text: str, labels: tuple[str, ...]) -> Conversion:
        if isinstance(values := parse_container(text), list):
            items = list(filter(None, map(format_item, values)))
        else:
            items = [
                item
                for part in filter(None, map(str.strip, LABEL_SEPARATOR.split(text)))
                for item in ([part] if _find_labels(part, labels) else split_label_list(part))
            ]
        if not labels:
            item_by_key = {normalize_text(item): item for item in reversed(items)}
            return Conversion([", ".join(item_by_key[key] for key in sorted(item_by_key))])
        if new_labels := [item for item in items if not _find_labels(item, labels)]:
            return Conversion([], new_labels)
        # One order for every row, so that a pack is trained on one reply for each set.
        matches = sorted({_find_labels(item, labels)[0] for item in items}, key=labels.index)
        return Conversion([_join_labels(matches, labels)])

    @classmethod
    def draft_instruction(cls, answer_type: AnswerType, noun: str | None) -> Instruction:
        rule = "List all that apply."
        rule += " If none does, reply with nothing." * answer_type.empty_answers
        label_text = _join_labels(answer_type.labels, answer_type.labels)
        choices = f": {label_text}" if label_text else ""
        task = f"Which labels apply to this text{choices}? {rule}"
        return Instruction(task, f"Reply with labels{choices}. {rule}", "Labels:")


def compute_label_key(label: str) -> str:
    """Return a key that is equal for all spellings of one label, such as `1` and `1.0`."""
    return ZERO_DECIMALS.sub(r"\1", normalize_text(label))


def _join_labels(labels: Iterable[str], all_labels: Iterable[str]) -> str:
    """Join `labels` with a separator that none of `all_labels` contains."""
    return ("; " if any("," in label for label in all_labels) else ", ").join(labels)


@lru_cache(maxsize=32)
def group_labels(labels: tuple[str, ...]) -> dict[str, list[str]]:
    labels_by_key: dict[str, list[str]] = {}
    for label in labels:
        labels_by_key.setdefault(compute_label_key(label), []).append(label)
    return labels_by_key


def _find_labels(text: str, labels: tuple[str, ...]) -> list[str]:
    return group_labels(labels).get(compute_label_key(text), [])


def _parse_label(reply: str, matcher: LabelMatcher) -> str | None:
    """Return the label that `reply` starts with, else the last it names, else the first."""
    if (label := matcher.get_label(reply)) is not None:
        return label
    text, mentions = _find_affirmed_mentions(reply, matcher)
    if not mentions:
        return None
    if mentions[0].start == 0 and CLAUSE_END.match(text, mentions[0].end):
        return mentions[0].label
    named_starts = {marker.end() for marker in NAMED_ANSWER.finditer(text)}
    named = [mention for mention in mentions if mention.start in named_starts]
    return (named[-1] if named else mentions[0]).label


def _find_affirmed_mentions(reply: str, matcher: LabelMatcher) -> tuple[str, list[LabelMention]]:
    """Return the normalized `reply`, and its mentions that are not negated."""
    if matcher.label_by_key.keys() & {"a", "i"}:
        reply = ARTICLE_OR_PRONOUN.sub("", reply)
    text = matcher.normalize_lines(reply)
    return text, [mention for mention in matcher.find_mentions(text) if mention.label is not None]


def split_label_list(text: str) -> list[str]:
    """Split a delimited, bulleted, JSON or Python list of labels into its non-empty items."""
    items = LIST_SEPARATOR.split(LIST_MARKER.sub("", text))
    return [stripped for item in items if (stripped := item.strip(LIST_ITEM_PADDING))]


def _parse_label_list(text: str, matcher: LabelMatcher) -> LabelList:
    """Read a list at the start of `text` or after its last answer marker, else every mention."""
    markers = list(NAMED_ANSWER.finditer(text))
    for start in [0, *(marker.end() for marker in markers[-1:])]:
        if (label_list := _read_leading_list(text[start:], matcher)).labels:
            return label_list
    lines = [_remove_item_description(line, matcher) for line in text.splitlines()]
    _, mentions = _find_affirmed_mentions("\n".join(lines), matcher)
    return LabelList(frozenset(str(mention.label) for mention in mentions), False)


def _read_leading_list(text: str, matcher: LabelMatcher) -> LabelList:
    """Read the leading lines that hold only list items. An explanation may follow them."""
    labels: set[str] = set()
    has_unknown_item = False
    for line in text.splitlines():
        line_labels, unknown_items = _classify_items(line, matcher)
        if not all(_is_invented_label(item, matcher) for item in unknown_items):
            if labels and any(line_labels):  # The list continues, mixed with prose.
                return LabelList(frozenset(), False)
            break
        labels |= line_labels
        has_unknown_item |= bool(unknown_items)
    return LabelList(frozenset(labels), has_unknown_item)


def _classify_items(line: str, matcher: LabelMatcher) -> tuple[set[str], list[str]]:
    """Return the labels among the items of `line`, and the other items."""
    if (label := matcher.get_label(line)) is not None:
        return {label}, []
    labels, unknown_items = set(), []
    for item in split_label_list(_remove_item_description(line, matcher).rstrip(". ")):
        if (label := matcher.get_label(item)) is not None:
            labels.add(label)
        else:
            unknown_items.append(item)
    return labels, unknown_items


def _is_invented_label(item: str, matcher: LabelMatcher) -> bool:
    """Whether `item` is an unknown label, as opposed to prose or a label with further text."""
    text = matcher.normalize_text(item)
    if not SHORT_ITEM.fullmatch(text) or any(matcher.find_mentions(text)):
        return False
    # A label can contain a separator itself.
    return not any(text in key and LIST_SEPARATOR.search(key) for key in matcher.label_by_key)


def _remove_item_description(line: str, matcher: LabelMatcher) -> str:
    """Reduce "- pride: she overcame her fear" to "pride"."""
    item = LIST_MARKER.sub("", line)
    head = DESCRIPTION_SEPARATOR.split(item, maxsplit=1)[0]
    is_denied = NEGATION_AFTER.match(item.lower(), len(head))
    return item if is_denied or matcher.get_label(head) is None else head
