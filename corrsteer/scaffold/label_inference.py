"""Infers from a column of answers whether they are labels, and which."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from corrsteer.graders.labels import ZERO_DECIMALS, compute_label_key

MAX_LABEL_COUNT = 200
# Beyond a rating scale, numbers are results of a calculation, not classes.
MAX_NUMERIC_LABEL_COUNT = 12
MAX_LABEL_LENGTH = 80
# The fraction of answers seen once estimates how often a new row would bring a new answer.
MAX_SINGLETON_FRACTION = 0.05
# In a label set with a long tail, the labels with this many rows cover this fraction of rows.
FREQUENT_LABEL_ROWS = 5
MIN_FREQUENT_FRACTION = 0.7
NUMERIC_LABEL = re.compile(r"[-+\d.,]+")


def count_labels(answers: Iterable[str]) -> Counter[str]:
    """Count the answers by label. Each label has its most frequent spelling; `1.0` becomes `1`."""
    spelling_by_key: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for answer, count in sorted(Counter(answers).items(), key=lambda item: (-item[1], item[0])):
        spelling = ZERO_DECIMALS.sub(r"\1", answer)
        counts[spelling_by_key.setdefault(compute_label_key(answer), spelling)] += count
    return counts


def infer_labels(
    answers: Sequence[str],
    allow_long_tail: bool = True,
    max_numeric_count: int = MAX_NUMERIC_LABEL_COUNT,
) -> list[str]:
    """Return the sorted labels, or `[]` if `answers` is an open set."""
    counts = count_labels(answers)
    is_numeric = all(map(NUMERIC_LABEL.fullmatch, counts))
    if is_numeric and len(counts) > max_numeric_count:
        return []
    labels = [label for label in counts if len(label) <= MAX_LABEL_LENGTH]
    singleton_count = sum(count == 1 for count in counts.values())
    has_few_short_labels = len(labels) == len(counts) <= MAX_LABEL_COUNT
    if not has_few_short_labels or singleton_count > MAX_SINGLETON_FRACTION * len(answers):
        frequent = [label for label in labels if counts[label] >= FREQUENT_LABEL_ROWS]
        frequent_row_count = sum(counts[label] for label in frequent)
        # Exclude the most frequent answer, so that free text with many "N/A" rows is no label set.
        top_count = max(counts.values())
        is_covered = frequent_row_count >= MIN_FREQUENT_FRACTION * len(answers) and (
            2 * (frequent_row_count - top_count) >= len(answers) - top_count
        )
        if not (allow_long_tail and is_covered and len(frequent) <= MAX_LABEL_COUNT):
            return []
        labels = labels if len(labels) <= MAX_LABEL_COUNT else frequent
    labels.sort(key=lambda label: (len(label) if is_numeric else 0, label.casefold()))
    return labels if len(labels) > 1 else []


def infer_set_labels(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the labels that the items of `rows` are drawn from, which may be numeric ids."""
    items = [item for row in rows for item in row]
    return infer_labels(items, max_numeric_count=MAX_LABEL_COUNT)


def has_label_combinations(rows: Iterable[Sequence[str]]) -> bool:
    """Whether most items that share a row also occur in another combination, or alone.

    Labels do. The aliases of one answer, and the parts of "Lyon, France", do not.
    """
    combinations = {frozenset(map(compute_label_key, row)) for row in rows}
    counts = Counter(key for combination in combinations for key in combination)
    combined = {key for combination in combinations if len(combination) > 1 for key in combination}
    return 2 * sum(counts[key] > 1 for key in combined) > len(combined)


def describe_labels(answers: Sequence[str], labels: Sequence[str]) -> list[str]:
    """Return notes on the rare labels, and on numbers that are written in several ways."""
    counts, notes = count_labels(answers), []
    rare_limit = min(FREQUENT_LABEL_ROWS, max(counts.values()) / FREQUENT_LABEL_ROWS)
    if rare := [f"{label} ({counts[label]})" for label in labels if counts[label] < rare_limit]:
        notes.append(
            f"Rare labels, with too few rows to learn from: {', '.join(rare)}. Add rows, correct "
            "them in the data, or remove them from task.labels and task.prompt."
        )
    spellings = set(answers)
    merged = [
        f"{answer} and {integer}"
        for answer in sorted(spellings)
        if (integer := ZERO_DECIMALS.sub(r"\1", answer)) != answer and integer in spellings
    ]
    if merged:
        notes.append(f"Answers that are the same number are one label: {'; '.join(merged)}.")
    return notes
