"""The result of one refit, and recommendations for a pack with a low score."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from corrsteer.config.schema import PackSettings
from corrsteer.data.examples import describe_new_labels
from corrsteer.evaluation.results import Evidence, comparison_to_dict
from corrsteer.evaluation.summary import Summary
from corrsteer.promotion.monitoring import MonitoringResult
from corrsteer.promotion.transitions import PromotionResult
from corrsteer.prompts.template import has_own_wording
from corrsteer.registry.versions import Version

LOW_SCORE_THRESHOLD = 0.5
MAX_LISTED_LABELS = 5
TREND_DESCRIPTIONS = {
    "harmful": "now does harm",
    "declined": "has declined",
    "inconclusive": "scores lower, which may be chance,",
    "stable": "holds up",
}


@dataclass(frozen=True)
class RefitResult:
    version: Version
    promotion: PromotionResult
    monitoring: MonitoringResult
    new_labels: dict[str, int]
    evidence: Evidence
    features: pd.DataFrame

    def format_monitoring_lines(self) -> list[str]:
        monitoring, lines = self.monitoring, []
        if (count := monitoring.new_row_count) is not None:
            lines.append(
                f"{count:,} of {monitoring.row_count:,} rows are new since the last refit."
            )
        if self.new_labels:
            lines.append(describe_new_labels(self.new_labels))
        if champion := monitoring.champion_result:
            result = champion.against_unsteered
            lines.append(
                f"The champion, {self.version.name}/{monitoring.champion}, "
                f"{TREND_DESCRIPTIONS[champion.trend]} on the {result.n:,} test rows added since "
                f"its promotion: {result.steered:.1%} right against {result.unsteered:.1%} "
                f"unsteered ({result.fixed:g} fixed, {result.broken:g} broken), and "
                f"{champion.score_at_promotion.value:.1%} when it was promoted."
            )
        return lines + self.promotion.notes

    @property
    def needs_attention(self) -> bool:
        is_worse = self.monitoring.champion_trend in ("harmful", "declined")
        return is_worse or bool(self.promotion.notes)

    def to_json(self) -> dict[str, Any]:
        on_new_rows = self.monitoring.champion_on_new_rows
        champion = self.monitoring.champion_result
        return {
            "name": self.version.name,
            "version": self.version.number,
            "outcome": self.promotion.outcome,
            "variant": self.evidence.summary.variant,
            "test": self.evidence.summary.test.to_dict(),
            "gate": self.promotion.gate_result.to_json(),
            "new_rows": self.monitoring.new_row_count,
            "new_labels": self.new_labels,
            "champion_on_new_rows": on_new_rows and comparison_to_dict(on_new_rows),
            "champion_does_harm": self.monitoring.champion_does_harm,
            "champion_trend": self.monitoring.champion_trend,
            "champion_score_at_promotion": champion and champion.score_at_promotion.value,
            "champion_problems": self.promotion.champion_problems,
            "notes": self.promotion.notes,
        }


def build_recommendations(summary: Summary, settings: PackSettings) -> list[str]:
    """Return lines of advice if the pack, or a label, scores below `LOW_SCORE_THRESHOLD`."""
    scores = {label: row.steered for label, row in summary.labels.items()}
    weak = sorted((score, label) for label, score in scores.items() if score < LOW_SCORE_THRESHOLD)
    if not weak and summary.test.steered >= LOW_SCORE_THRESHOLD:
        return []
    descriptions = [f"{label} ({score:.0%} right)" for score, label in weak[:MAX_LISTED_LABELS]]
    if len(weak) > MAX_LISTED_LABELS:
        descriptions.append(f"{len(weak) - MAX_LISTED_LABELS} more")
    steps = [] if "D" in settings.variants else ["add D to variants"]
    if not settings.task_only and settings.trigger == "none":
        steps.append("set task_only: true, if the pack will steer only this task's prompts")
    steps.append("add rows, or name a larger model")
    return [
        f"Still mostly wrong: {', '.join(descriptions)}."
        if weak
        else "Most answers are still wrong.",
        "For a stronger pack, in params.yaml:",
        *(f"  - {step}" for step in steps),
    ]


def build_upgrade_advice(settings: PackSettings) -> list[str]:
    """Return what to change in a params.yaml that has no `trigger` key, to use D and a trigger."""
    if "trigger" in settings.model_fields_set or settings.positions == "all":
        return []
    steps = [] if "D" in settings.variants else ["variants: [S, A, P, D]"]
    if not (settings.task_only or settings.task.grader_class.needs_over_refusal_guard):
        has_wording = has_own_wording(settings.task.build_prompt_format().template)
        steps += [f"trigger: {'template' if has_wording else 'probe'}", "gate.min_kept: 0.98"]
    if not steps:
        return []
    return [
        "Variant D usually scores higher, and a trigger leaves other prompts unchanged. To use "
        f"them, set in params.yaml: {'; '.join(steps)}. `trigger: none` hides this note."
    ]
