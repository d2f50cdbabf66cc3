"""Compares each label's recall between a baseline and a pack."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import pandas as pd

from corrsteer.evaluation.results import score_labels
from corrsteer.evaluation.statistics import CONFIDENCE, MeanScore, compute_decline_p
from corrsteer.graders.normalization import normalize_text
from corrsteer.graders.registry import get_grader_class
from corrsteer.pack.manifest import Grading

# However over-predicted a label was, it must keep this fraction of its recall.
MIN_RECALL_RATIO = 0.5


class LabelChange(NamedTuple):
    label: str
    row_count: int
    before: MeanScore
    after: MeanScore
    predicted_count: int  # rows of any true label for which the baseline predicted this one

    def compute_required_ratio(self, max_drop: float) -> float:
        """Return the fraction of recall to retain, which is lower for an over-predicted label."""
        rows_per_prediction = self.row_count / max(1, self.predicted_count)
        return min(1 - max_drop, max(MIN_RECALL_RATIO, rows_per_prediction))


def compare_labels(
    before: pd.DataFrame, after: pd.DataFrame, grading: Grading
) -> list[LabelChange]:
    """Compare two arms' answer tables on the examples that both have."""
    baseline = score_labels(before, grading)
    pairs = score_labels(after, grading).merge(
        baseline[["id", "answer", "score"]], on=["id", "answer"], suffixes=("", "_before")
    )
    predicted_counts = _count_predictions(before, grading)
    return [
        LabelChange(
            str(label),
            len(rows),
            MeanScore.from_scores(rows["score_before"], rows["group"]),
            MeanScore.from_scores(rows["score"], rows["group"]),
            predicted_counts[str(label)],
        )
        for label, rows in pairs.groupby("answer")
    ]


def find_harmed_labels(changes: Sequence[LabelChange], max_drop: float) -> list[LabelChange]:
    """Return the labels whose recall is significantly below what is required, worst first.

    The level is divided by the number of labels (Bonferroni).
    """
    level = (1 - CONFIDENCE) / len(changes)
    harmed = [
        change
        for change in changes
        if compute_decline_p(change.before, change.after, change.compute_required_ratio(max_drop))
        <= level
    ]
    return sorted(harmed, key=lambda change: change.after.value - change.before.value)


def _count_predictions(answers: pd.DataFrame, grading: Grading) -> Counter[str]:
    if (grader := get_grader_class(grading.grader)).is_multilabel:
        labels = (grader.parse_labels(text, grading.labels) for text in answers["reply"])
        return Counter(chain.from_iterable(labels))
    # With any grader, a reply that is graded correct for a label predicts that label.
    replies, is_correct = answers["reply"].map(normalize_text), answers["score"] == 1
    label_by_reply = dict(zip(replies[is_correct], answers["answer"][is_correct], strict=True))
    return Counter(replies.map(label_by_reply).dropna())
