"""Derives ids, groups, samples and splits from hashes, so that new rows move no existing row.

The examples of a group stay in one split, and count once in significance tests.
"""

import re
import string
import unicodedata
from collections.abc import Collection, Iterable

import pandas as pd

from corrsteer.data.settings import Split, SplitSettings
from corrsteer.utils.io import hash_value

SPLITS: tuple[Split, ...] = ("fit", "validation", "test")
# Split names in source data. `train` becomes fit, and also validation if the data defines none.
SPLIT_NAMES = {"fit": "fit", "train": "train", "training": "train", "test": "test"}
SPLIT_NAMES |= dict.fromkeys(["validation", "valid", "val", "dev"], "validation")
# 60 bits, so that an id also fits a signed 64-bit tensor.
ID_DIGITS = 15
# Single quotation marks and their substitutes. They are deleted, so that "don't" equals "dont".
APOSTROPHES = frozenset("'`\u00b4\u02bc\u2018\u2019\u201a\u201b\u2032")
# An operator or a separator between digits changes the question, so the first branch keeps it.
MARK_PATTERN = re.compile(r"(?<=\d)( ?[-+*/^<>=] ?|[.:])(?=\d)|[^\w\s]|_")


def compute_text_id(texts: Iterable[str]) -> str:
    """Return an id of `texts` that ignores letter case and whitespace."""
    return hash_value(["sample", [" ".join(text.casefold().split()) for text in texts]])[:ID_DIGITS]


def hash_to_unit_interval(hex_digits: str) -> float:
    return int(hex_digits[:13], 16) / float(16**13)


def assign_splits(
    groups: Iterable[str], predefined_splits: Collection[str], seed: int, fractions: SplitSettings
) -> list[str]:
    """Return each row's predefined split, or else the split that its group's hash selects."""
    training_fraction = fractions.fit + fractions.validation
    train_span = fractions.fit if "validation" in set(predefined_splits) else training_fraction

    def assign_split(group: str, predefined: str) -> str:
        if predefined in SPLITS:
            return predefined
        draw = hash_to_unit_interval(hash_value(["split", seed, group]))
        draw *= train_span if predefined else 1
        return (
            "fit" if draw < fractions.fit else "validation" if draw < training_fraction else "test"
        )

    return list(map(assign_split, groups, predefined_splits, strict=True))


def compute_sample_threshold(ids: Iterable[str], limit: int) -> float:
    """Return the shortest decimal below which exactly `limit` of `ids` hash."""
    draws = sorted(map(hash_to_unit_interval, ids))
    if limit >= len(draws):
        return 1.0
    last, following = draws[limit - 1 : limit + 1]
    midpoints = (round((last + following) / 2, digits) for digits in range(1, 17))
    return next((threshold for threshold in midpoints if last < threshold <= following), following)


def compute_near_copy_ids(texts: Iterable[str]) -> tuple[str, str]:
    """Identify `texts` without punctuation: once with word boundaries, and once without.

    The first id decides the split. Without punctuation, it equals `compute_text_id(texts)`.
    The second is not hashed or stored, and also matches spellings such as "e-mail" and "email".
    """
    originals = list(texts)
    stripped = [MARK_PATTERN.sub(_replace_mark, text) for text in originals]
    if not any(text.strip() for text in stripped):  # ":)" is not a copy of ":(".
        stripped = originals
    return compute_text_id(stripped), "\n".join(
        ["".join(text.casefold().split()) for text in stripped]
    )


def merge_linked_groups(groups: pd.Series[str], near_copy_ids: pd.Series[str]) -> pd.Series[str]:
    """Give groups that are connected through near copies the smallest of their ids."""
    merged, values = pd.factorize(groups, sort=True)
    codes = pd.Series(merged, groups.index)
    while True:
        linked = codes.groupby(near_copy_ids).transform("min").groupby(merged).transform("min")
        if linked.equals(codes):
            return pd.Series(values[codes.to_numpy()], groups.index, "str")
        codes = linked


def exclude_overlapping_examples(training: pd.DataFrame, examples: pd.DataFrame) -> pd.DataFrame:
    """Return the `examples` whose group has no id or group in common with `training`.

    `training` may have been grouped under other settings, so a matching id excludes its group.
    """
    overlaps = examples["id"].isin(training["id"]) | examples["group"].isin(training["group"])
    return examples[~examples["group"].isin(examples["group"][overlaps])]


def _replace_mark(match: re.Match[str]) -> str:
    mark = match[0]
    if match[1]:
        return mark.strip()
    if mark in APOSTROPHES:
        return ""
    is_punctuation = mark in string.punctuation or unicodedata.category(mark).startswith("P")
    return " " if is_punctuation else mark
