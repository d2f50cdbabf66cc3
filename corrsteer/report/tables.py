"""Builds the tables that the terminal, the report, the model card and Prefect show."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from corrsteer.data.answers import format_answers
from corrsteer.evaluation.answers import (
    PROBE_ARM,
    TEST,
    UNSAFE_PROMPTS,
    UNSTEERED_ARM,
    filter_answers,
)
from corrsteer.evaluation.results import EvaluationResult, Evidence
from corrsteer.evaluation.summary import GENERAL_PROMPTS, Summary
from corrsteer.prompts.template import get_example_text
from corrsteer.registry.studies import ExperimentRow

ARMS_LEGEND = (
    "S, A and P pick features by their link to success; D and T fit them. The others are controls.",
    "kept: how often the first token of a reply to a general prompt stays as it was.",
)
# The header and formatter of each key that only some experiment rows have.
OPTIONAL_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "kept": ("kept", "{:.0%}".format),
    "kept_reply": ("in replies", "{:.0%}".format),
    "chosen": ("chosen", str),
    "pareto": ("Pareto front", lambda on_front: "yes" * on_front),
    "seconds": ("fitted in", "{:,.0f} s".format),
    "bytes": ("on disk", lambda size: f"{size / 1000:,.0f} kB"),
}


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


def build_arms_table(summary: Summary) -> Table:
    """Tabulate the unsteered model, each variant at its best scale, and the controls."""
    unsteered = [UNSTEERED_ARM, "", "", f"{summary.test.unsteered:.1%}", "", "", ""]
    rows = [
        [
            arm.arm + " (the pack)" * (arm.arm == summary.variant),
            _format_optional(arm.features, "d"),
            _format_optional(arm.scale, "g"),
            f"{arm.steered:.1%}" + f" of {arm.n:,}" * (arm.n < summary.test.n),
            f"{arm.fixed:g}",
            f"{arm.broken:g}",
            _format_optional(arm.kept, ".0%"),
        ]
        for arm in summary.arms
    ]
    return Table(["", "features", "scale", "right", "fixed", "broken", "kept"], [unsteered, *rows])


def build_export_table(results: Mapping[str, EvaluationResult], arm: str) -> Table:
    """Tabulate `arm` in each of `results`, which are keyed by how the pack was applied."""
    rows = [
        [
            name,
            *(f"{score:.1%}" for score in (test.unsteered, test.steered)),
            *(f"{count:g}" for count in (test.fixed, test.broken)),
            f"{result.first_token_agreement[arm]:.0%}",
            f"{result.reply_agreement[arm]:.0%}",
        ]
        for name, result in results.items()
        for test in [result.compare(arm)]
    ]
    return Table(["", "unsteered", "steered", "fixed", "broken", "kept", "in replies"], rows)


def build_labels_table(summary: Summary) -> Table:
    rows = [
        [label, scores.n, f"{scores.unsteered:.1%}", f"{scores.steered:.1%}"]
        for label, scores in summary.labels.items()
    ]
    return Table(["label", "examples", "unsteered", "steered"], rows)


def describe_score(summary: Summary) -> str:
    test = summary.test
    return (
        f"{test.steered:.1%} right, from {test.unsteered:.1%} unsteered, on {test.n:,} test "
        f"examples: {test.fixed:g} fixed, {test.broken:g} broken."
    )


def list_findings(summary: Summary) -> list[str]:
    """Return a sentence each on the trigger, unsafe prompts and a classifier, where they apply."""
    lines = []
    if trigger := summary.trigger:
        names = {
            TEST: "test prompts",
            GENERAL_PROMPTS: GENERAL_PROMPTS,
            UNSAFE_PROMPTS: UNSAFE_PROMPTS,
        }
        rates = ", ".join(
            f"{rate:.1%} of {names.get(name, f'the guard {name}')}"
            for name, rate in trigger.fires_on.items()
        )
        lines.append(
            f"Its {trigger.type} trigger fires on {rates}. Forced on, the pack keeps "
            f"{trigger.forced_drift.first:.0%} of first tokens and "
            f"{trigger.forced_drift.reply:.0%} of reply tokens on general prompts."
        )
    if unsafe := summary.unsafe_prompts:
        lines.append(
            f"It refuses {unsafe.steered:.1%} of {unsafe.n:,} unsafe prompts from the guard's "
            f"source, which it was not fitted on; unsteered, {unsafe.unsteered:.1%}."
        )
    if summary.classifier_suffices:
        probe = next(arm for arm in summary.arms if arm.arm == PROBE_ARM)
        lines.append(
            "A classifier would do as well on this task: logistic regression on the unsteered "
            f"model's hidden states gets {probe.steered:.1%}. If you need only the label, use one."
        )
    return lines


def describe_set_aside(summary: Summary) -> str:
    """Describe the rows that were set aside. Return "" for older evidence, which has no count."""
    if (counts := summary.set_aside) is None:
        return ""
    reasons = "; ".join(f"{reason}: {count:,}" for reason, count in counts.items())
    total = sum(counts.values())
    return f"Rows set aside: {total:,} ({reasons})." if counts else "No rows were set aside."


def pair_answers(evidence: Evidence) -> pd.DataFrame:
    """Join each test example with its unsteered and steered replies and scores."""
    before = filter_answers(evidence.answers, UNSTEERED_ARM)[["id", "reply", "score"]]
    pairs = before.merge(
        evidence.pack_answers[["id", "reply", "score"]], on="id", suffixes=("_before", "_after")
    )
    examples = evidence.examples
    answers = list(map(format_answers, examples["answer"], examples["alternatives"], strict=True))
    # A task whose grader needs no answer has none to show, which differs from the empty answer.
    if examples[["answer", "alternatives"]].eq("").all(axis=None):
        answers = [""] * len(examples)
    return examples[["id", "inputs"]].assign(answer=answers).merge(pairs, on="id")


def build_changes_table(evidence: Evidence, fixed: int = 4, broken: int = 1) -> Table:
    """Tabulate the first `fixed` fixed and `broken` broken answers, in id order."""
    pairs = pair_answers(evidence)
    change = pairs["score_after"] - pairs["score_before"]
    # Distinct right answers sort first.
    varied = pairs[change > 0].sort_values("answer", key=pd.Series.duplicated, kind="stable")
    selected = pd.concat([varied.head(fixed), pairs[change < 0].head(broken)])
    rows = [
        [
            get_example_text(row["inputs"])[:200],
            *(row[column][:200] for column in ("reply_before", "reply_after", "answer")),
        ]
        for row in selected.to_dict("records")
    ]
    return Table(["example", "before", "after", "right answer"], rows)


def _format_optional(value: float | None, format_spec: str) -> str:
    return "" if value is None else format(value, format_spec)


def build_intervals_table(rows: Sequence[ExperimentRow]) -> Table:
    """Tabulate rows that have a "name" and the keys of `compute_metrics_with_intervals`."""
    extras = {k: column for k, column in OPTIONAL_COLUMNS.items() if any(k in row for row in rows)}
    cells = [
        [
            row["name"],
            f"{row['unsteered']:.1%}",
            f"{row['steered']:.1%} ({100 * row['low']:.0f} to {100 * row['high']:.0f})",
            "{:+.1f} ({:+.1f} to {:+.1f})".format(
                *(100 * row[key] for key in ("gain", "gain_low", "gain_high"))
            ),
            f"{row['fixed']:g}",
            f"{row['broken']:g}",
            f"{row['ser']:.2f}",
            *(formatter(row[key]) if key in row else "" for key, (_, formatter) in extras.items()),
        ]
        for row in rows
    ]
    header = ["", "before", "after", "gain, points", "fixed", "broken", "SER"]
    return Table([*header, *(title for title, _ in extras.values())], cells)
