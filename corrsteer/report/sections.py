"""Builds the rows of each section of the HTML report."""

from typing import Any, NamedTuple

import pandas as pd

from corrsteer.evaluation.results import Evidence, compute_metrics_with_intervals
from corrsteer.pack.schemas import FEATURE_KEY
from corrsteer.prompts.template import get_example_text
from corrsteer.registry.studies import ExperimentRow
from corrsteer.report.data import ReportData
from corrsteer.report.features import (
    describe_removal,
    has_analysis,
    list_example_texts,
    rank_features,
)
from corrsteer.report.tables import Table, pair_answers
from corrsteer.utils.console import escape_control_characters

# Bounds the report's size. The evidence keeps the full texts.
MAX_TEXT_LENGTH = 2000


class Difference(NamedTuple):
    """The difference between a pack and its baseline version."""

    settings: Table
    shared_features: int
    answers: ExperimentRow | None  # None if no stored answers can be compared


def build_arm_rows(evidence: Evidence) -> list[ExperimentRow]:
    return [
        {"name": arm.arm + " (the pack)" * is_pack, "is_pack": is_pack}
        | evidence.result.describe(arm.arm)
        | ({} if arm.kept is None else {"kept": arm.kept})
        for arm in evidence.summary.arms
        for is_pack in [arm.arm == evidence.summary.variant]
    ]


def build_guard_rows(evidence: Evidence) -> list[ExperimentRow]:
    return [
        {"name": name} | evidence.result.describe(evidence.summary.variant, name)
        for name in evidence.summary.guards
    ]


def build_scale_rows(evidence: Evidence) -> list[ExperimentRow]:
    return [row.to_dict() | {"name": f"scale {row.scale:g}"} for row in evidence.summary.scales]


def list_variant_features(report: ReportData) -> dict[str, pd.DataFrame]:
    if report.diagnostics is None:
        return {report.manifest.variant: report.features}
    finalists = report.diagnostics.finalists
    return {str(variant): rows for variant, rows in finalists.groupby("variant", sort=False)}


def build_feature_rows(report: ReportData) -> list[dict[Any, Any]]:
    """Return the ranked features, with the stored texts of their top examples."""
    texts = dict(report.diagnostics.texts.to_numpy()) if report.diagnostics else {}
    return [
        row
        | {"examples": list_example_texts(row, texts)}
        | {"removal": describe_removal(row) if has_analysis(report.features) else None}
        for row in rank_features(report.features).to_dict("records")
    ]


def list_changed_answers(evidence: Evidence) -> list[list[str]]:
    """Return [kind of change, example, reply before, reply after, right answer] rows."""
    pairs = pair_answers(evidence)
    score_change = pairs["score_after"] - pairs["score_before"]
    pairs["kind"] = pd.Series("same score", pairs.index).case_when(
        [(score_change > 0, "fixed"), (score_change < 0, "broken")]
    )
    pairs = pairs[(score_change != 0) | (pairs["reply_before"] != pairs["reply_after"])]
    pairs["inputs"] = pairs["inputs"].map(get_example_text)
    columns = ["kind", "inputs", "reply_before", "reply_after", "answer"]
    return [
        [escape_control_characters(_truncate_text(text.strip())) for text in row]
        for row in pairs[columns].to_numpy()
    ]


def compute_difference(report: ReportData, baseline: ReportData) -> Difference:
    before, after = _describe_settings(baseline), _describe_settings(report)
    changed = [[name, before[name], after[name]] for name in after if before[name] != after[name]]
    # Feature indices are comparable only within one SAE.
    saes = baseline.manifest.saes.items() & report.manifest.saes.items()
    shared = report.features[FEATURE_KEY].merge(baseline.features[FEATURE_KEY])
    return Difference(
        Table(["", baseline.title, report.title], changed),
        int(shared["site"].isin(dict(saes)).sum()),
        _compare_stored_answers(report, baseline),
    )


def _compare_stored_answers(report: ReportData, baseline: ReportData) -> ExperimentRow | None:
    """Compare the stored answers on the shared test examples, if the graders are equal."""
    gradings = report.manifest.grading, baseline.manifest.grading
    graders = [(grading.grader, grading.options, grading.pin) for grading in gradings]
    if report.evidence is None or baseline.evidence is None or graders[0] != graders[1]:
        return None
    before = baseline.evidence.pack_answers.merge(report.evidence.pack_answers[["id", "answer"]])
    if before.empty:
        return None
    name = f"{baseline.title} to {report.title}"
    return {"name": name} | compute_metrics_with_intervals(before, report.evidence.pack_answers)


def _describe_settings(report: ReportData) -> dict[str, str]:
    manifest, origin = report.manifest, report.manifest.origin
    return {
        "variant": manifest.variant,
        "features": str(len(report.features)),
        "sites": str(len(manifest.sites)),
        "scale": f"{manifest.scale:g}",
        "anchor weight": f"{manifest.anchor_weight or 0:g}",
        "positions": manifest.positions,
        "trigger": manifest.trigger_name,
        "for its task only": "yes" if manifest.task_only else "no",
        "model": f"{manifest.model.id} ({manifest.model.fingerprint[:12]})",
        "system prompt": manifest.prompt.system or "",
        "prompt": str(manifest.prompt.template),
        "opener": manifest.prompt.opener,
        "grader": manifest.grading.grader,
        "labels": ", ".join(manifest.grading.labels),
        "data": f"{origin['data']} ({origin['data_hash'][:12]})",
        "seed": str(origin["seed"]),
    }


def _truncate_text(text: str) -> str:
    """Truncate the middle, since a question or a final answer is usually at the end."""
    half = MAX_TEXT_LENGTH // 2
    return text if len(text) <= MAX_TEXT_LENGTH else f"{text[:half]} […] {text[-half:]}"
