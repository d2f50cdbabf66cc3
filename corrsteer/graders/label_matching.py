"""Finds the labels that a text mentions, and whether each mention is negated."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import regex

from corrsteer.errors import InputError
from corrsteer.graders.normalization import (
    SPACED_CHARACTER,
    UNSPACED_SCRIPTS,
    normalize_text,
    strip_markup,
)

KATAKANA = r"[\p{Katakana}\u30fc]"
INSIDE_KATAKANA_WORD = rf"(?<={KATAKANA})(?={KATAKANA})"
# Whole words and numbers: not "car" in "card", "s" in "it's", or "1" in "1.5" and "-1".
LEFT_BOUNDARY = (
    rf"(?:(?<!{SPACED_CHARACTER})|(?=[{UNSPACED_SCRIPTS}]))(?!{INSIDE_KATAKANA_WORD})"
    r"(?!(?<=[-\u2212]|\d[.,])\d)(?!(?<=\w['\u2019])[a-z]{1,2}\b)"
)
# Korean has spaces, but attaches particles and verb endings to the word.
RIGHT_BOUNDARY = (
    rf"(?:(?!{SPACED_CHARACTER})|(?<=[{UNSPACED_SCRIPTS}])|(?=\p{{Hangul}}))"
    rf"(?!\p{{M}}|{INSIDE_KATAKANA_WORD}|(?<=\d)[.,]\d)"
)
NEGATOR = (
    r"(?:\b(?:not|non|never|neither|nor|cannot|hardly|without|rather than|instead of|far from"
    r"|anything but|nothing|isnt|nicht|kein(?:e[mnrs]?)?|pas|não|niet|geen|не|नहीं)|n['\u2019]t)"
)
# Words that can stand between a negator and the label that it negates.
NEGATION_FILLER = (
    r"(?:an?|the|any|at|all|very|so|too|that|quite|most|(?!only|merely|simply)[a-z]{3,12}ly"
    r"|describe[ds]?|regard(?:ed)?|categori[sz]ed?|count|qualify|deemed|rated?"
    r"|even|longer|be|been|being|is|it|it['\u2019]s|this|as|to"
    r"|of|for|in|about|like|considered|consider|classif(?:y|ied)|label(?:l?ed)?|call(?:ed)?"
    r"|marked|seems?|appears?|looks?|sounds?|feels?|think|believe|say|related|contain|express"
    r"|show|signs?|message|text|email|review|es|é|è|un[ae]?|uma?|du|de|eine?)"
)
# Searched backwards from the start of a mention.
NEGATION_BEFORE = regex.compile(
    rf"(?r)(?:(?:{NEGATOR}(?: {NEGATION_FILLER}){{0,5}}"
    r"|\bno(?: longer| es| (?:signs?|hint|trace) of)?)"
    r"[- \u2010][(\"'\u201c\u2018$]?"
    r"|(?:[不非没沒无無未]|不是|不属于|不屬於|不太|不算|不够|没有|沒有|并非|而非|ไม่|ไม่ใช่)"
    r"(?:一[个個条條封种種]|很)? ?[\"\u201c\u300c]?|\b안 )"
)
NEGATION_AFTER = regex.compile(
    r"[\"'\u201d\u300d]?(?:的?(?:では|じゃ|で)(?:な[いく]|ありません)"
    r"|(?:적)?[이가은는]? ?아[니닙닌님]"
    r"|(?:적이|하)?지는? ?않| नहीं| ?[:?=] ?(?:no|false)(?: ?[.,;!\n]|$)"
    r"| (?:is not|isn['\u2019]t) (?:the (?:right|correct|answer)|right|correct|it\b)"
    r"| (?:is|would be) (?:wrong|incorrect)\b| (?:does not|doesn['\u2019]t) (?:apply|fit)\b)"
)
# A negation extends over alternatives: "not spam or phishing".
ALTERNATIVE_SEPARATOR = regex.compile(r"[\"'\u201d]? ?(?:or|/) ?(?:an? )?[\"'\u201c]?")
NEGATIVE_LABEL_PREFIX = regex.compile(r"(?:not|non|no) (?:an? )?|non|不是|[不非]")


class LabelMention(NamedTuple):
    label: str | None  # None for a negated mention
    start: int
    end: int


class LabelMatcher:
    """Matches a closed set of labels, the longest at each position."""

    def __init__(self, labels: Sequence[str]) -> None:
        key_counts = Counter(map(normalize_text, labels))
        if duplicates := [label for label in labels if key_counts[normalize_text(label)] > 1]:
            raise InputError(
                f"These labels are equal after normalization: {', '.join(duplicates)}. Keep one."
            )
        # Labels such as "*" and "**" consist of markup, so then markup is significant.
        stripped_keys = {normalize_text(strip_markup(label)) for label in labels}
        self._strips_markup = len(stripped_keys - {""}) == len(key_counts.keys() - {""})
        self.label_by_key = {self.normalize_text(label): label for label in labels}
        # "isn't spam" mentions the label "not spam", if there is one.
        self._negative_label_by_key = {
            key[prefix.end() :]: label
            for key, label in self.label_by_key.items()
            if (prefix := NEGATIVE_LABEL_PREFIX.match(key))
        }
        keys = sorted(filter(None, self.label_by_key), key=len, reverse=True)
        choices = "|".join(map(regex.escape, keys)) or "(?!)"
        self._pattern = regex.compile(
            f"{LEFT_BOUNDARY}(?:{choices}){RIGHT_BOUNDARY}", regex.VERSION1
        )

    def normalize_text(self, text: str) -> str:
        return normalize_text(strip_markup(text) if self._strips_markup else text)

    def normalize_lines(self, text: str) -> str:
        """Normalize each line separately, since no negation extends over a line break."""
        return "\n".join(filter(None, map(self.normalize_text, text.splitlines())))

    def get_label(self, text: str) -> str | None:
        """Return the label that the whole of `text` equals, if any."""
        return self.label_by_key.get(self.normalize_text(text))

    def find_mentions(self, text: str) -> Iterator[LabelMention]:
        """Yield the mentions in an output of `normalize_lines`, from left to right."""
        previous_end, is_negated = 0, False
        for match in self._pattern.finditer(text):
            start, end = match.span()
            is_negated = bool(
                (is_negated and ALTERNATIVE_SEPARATOR.fullmatch(text, previous_end, start))
                or NEGATION_BEFORE.match(text, previous_end, start)
                or NEGATION_AFTER.match(text, end)
            )
            label_by_key = self._negative_label_by_key if is_negated else self.label_by_key
            yield LabelMention(label_by_key.get(match[0]), start, end)
            previous_end = end


@lru_cache(maxsize=32)
def get_label_matcher(labels: tuple[str, ...]) -> LabelMatcher:
    return LabelMatcher(labels)
