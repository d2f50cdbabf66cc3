"""Evaluation results, and the evidence: the results that are stored with a version."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import pandas as pd
import pandera.pandas as pa

from corrsteer.data.examples import EXAMPLES, ID
from corrsteer.evaluation.answers import ANSWERS, TEST, UNSTEERED_ARM, filter_answers
from corrsteer.evaluation.statistics import (
    Comparison,
    compare_scores,
    compute_gain_interval,
    compute_score_interval,
)
from corrsteer.evaluation.summary import LabelMetrics, Summary, TokenAgreement
from corrsteer.graders.registry import get_grader_class
from corrsteer.pack.manifest import Grading
from corrsteer.utils.io import read_json, write_json
from corrsteer.utils.parquet import build_table_schema, read_table, write_table

SEEN = build_table_schema("seen examples", {"id": pa.Column(str, ID), "group": pa.Column(str, ID)})
TABLES = {"examples": EXAMPLES, "seen": SEEN, "answers": ANSWERS}
SUMMARY_FILE = "summary.json"


@dataclass(frozen=True)
class EvaluationResult:
    """Graded answers, and the token agreement on general prompts of each arm measured."""

    answers: pd.DataFrame  # with the schema ANSWERS
    first_token_agreement: Mapping[str, float] = field(default_factory=dict)
    reply_agreement: Mapping[str, float] = field(default_factory=dict)

    def compare(self, arm: str, benchmark: str = TEST) -> Comparison:
        """Compare `arm` with the unsteered model."""
        return compare_answers(*self._select_pair(arm, benchmark))

    def describe(self, arm: str, benchmark: str = TEST) -> dict[str, float]:
        """Return the metrics of `compare`, with their confidence intervals."""
        return compute_metrics_with_intervals(*self._select_pair(arm, benchmark))

    def get_token_agreement(self, arm: str) -> TokenAgreement:
        first, reply = self.first_token_agreement[arm], self.reply_agreement[arm]
        return TokenAgreement(first=first, reply=reply)

    def _select_pair(self, arm: str, benchmark: str) -> list[pd.DataFrame]:
        return [filter_answers(self.answers, name, benchmark) for name in (UNSTEERED_ARM, arm)]


@dataclass(frozen=True)
class Evidence:
    examples: pd.DataFrame  # the test split
    seen: pd.DataFrame  # the examples that the pack was fitted or calibrated on
    answers: pd.DataFrame
    summary: Summary

    def save(self, directory: Path) -> None:
        for name, schema in TABLES.items():
            write_table(directory / f"{name}.parquet", getattr(self, name), schema)
        write_json(directory / SUMMARY_FILE, self.summary.to_dict())

    @classmethod
    def load(cls, directory: Path) -> Self:
        tables = {name: read_table(directory / f"{name}.parquet", TABLES[name]) for name in TABLES}
        return cls(**tables, summary=read_summary(directory))

    @property
    def pack_answers(self) -> pd.DataFrame:
        """The pack's answers on the test split."""
        return filter_answers(self.answers, self.summary.variant)

    @property
    def result(self) -> EvaluationResult:
        arm, drift = self.summary.variant, self.summary.drift
        return EvaluationResult(self.answers, {arm: drift.first}, {arm: drift.reply})


def read_summary(evidence_directory: Path) -> Summary:
    return Summary.model_validate(read_json(evidence_directory / SUMMARY_FILE))


def compare_answers(before: pd.DataFrame, after: pd.DataFrame) -> Comparison:
    """Compare two arms' answer tables on the examples that both have."""
    pairs = _pair_scores(before, after)
    return compare_scores(pairs["score_before"], pairs["score"], pairs["group"])


def comparison_to_dict(comparison: Comparison) -> dict[str, float]:
    """Return the keys that represent a comparison in JSON output and MLflow metrics."""
    stored = {key: value for key, value in comparison.to_dict().items() if key != "z"}
    return stored | {"gain": comparison.gain, "ser": comparison.ser}


def compute_metrics_with_intervals(before: pd.DataFrame, after: pd.DataFrame) -> dict[str, float]:
    """Return the metrics, with two-sided 95% intervals for the score (low, high) and the gain."""
    pairs = _pair_scores(before, after)
    low, high = compute_score_interval(pairs["score"], pairs["group"])
    gains = compute_gain_interval(pairs["score"] - pairs["score_before"], pairs["group"])
    bounds = {"low": low, "high": high, "gain_low": gains[0], "gain_high": gains[1]}
    return comparison_to_dict(compare_answers(before, after)) | bounds


def score_labels(answers: pd.DataFrame, grading: Grading) -> pd.DataFrame:
    """Return one arm's `answers` with a row for each true label, scored on that label alone."""
    if not (grader := get_grader_class(grading.grader)).is_multilabel:
        return answers
    expected = [sorted(grader.parse_labels(text, grading.labels)) for text in answers["answer"]]
    predicted = [grader.parse_labels(text, grading.labels) for text in answers["reply"]]
    scores = [
        [float(label in predicted_labels) for label in labels]
        for labels, predicted_labels in zip(expected, predicted, strict=True)
    ]
    rows = answers.assign(answer=pd.Series(expected, answers.index, object))
    rows = rows.assign(score=pd.Series(scores, answers.index, object))
    rows = rows.explode(["answer", "score"], ignore_index=True).dropna(subset="answer")
    return rows.astype({"answer": "str", "score": float})


def compute_label_scores(
    answers: pd.DataFrame, arm: str, grading: Grading
) -> dict[str, LabelMetrics]:
    before, after = (
        score_labels(filter_answers(answers, name), grading).groupby("answer")["score"]
        for name in (UNSTEERED_ARM, arm)
    )
    table = pd.DataFrame({"n": before.size(), "unsteered": before.mean(), "steered": after.mean()})
    rows = table.to_dict("index")
    return {str(label): LabelMetrics.model_validate(row) for label, row in rows.items()}


def _pair_scores(before: pd.DataFrame, after: pd.DataFrame) -> pd.DataFrame:
    return after.merge(before[["id", "score"]], on="id", suffixes=("", "_before"))
