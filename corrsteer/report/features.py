"""Orders and tabulates a pack's features, for the terminal, the report and Prefect."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from corrsteer.report.tables import Table

MAX_EXAMPLE_LENGTH = 60
FEATURES_LEGEND = (
    "without it: the change in the validation score if the feature is removed; for D and T, also "
    "the estimated rise in the loss of the right replies.",
    "promotes: tokens of the task's replies that a late feature raises directly.",
)


def has_analysis(features: pd.DataFrame) -> bool:
    """Whether the features were analysed on validation. Those of formats 1 and 2 were not."""
    return "removal_loss" in features


def rank_features(features: pd.DataFrame) -> pd.DataFrame:
    """Sort by the cost of removal, largest first, or without an analysis by |r|."""
    if not has_analysis(features):
        return features.sort_values("r", key=abs, ascending=False, kind="stable")
    return features.sort_values(["removal_cost", "removal_loss"], ascending=False, kind="stable")


def list_example_texts(row: Mapping[Any, Any], texts: Mapping[str, str]) -> list[str]:
    """Return the stored texts of the examples on which the feature is most active."""
    return [texts[key] for key in row.get("active_examples", row["top_examples"]) if key in texts]


def describe_removal(row: Mapping[Any, Any]) -> str:
    cost, loss = row["removal_cost"], row["removal_loss"]
    parts = [(cost, f"{-100 * cost:+z.1f} points"), (loss, f"loss {loss:+z.3f}")]
    return ", ".join(text for value, text in parts if not math.isnan(value))


def build_features_table(
    features: pd.DataFrame, max_rows: int | None = None, texts: Mapping[str, str] | None = None
) -> Table:
    """Tabulate the first `max_rows` of `rank_features`. `texts` maps example ids to their text."""
    records = rank_features(features).iloc[:max_rows].to_dict("records")
    columns = {"feature": [f"{row['layer']}/{row['feature']}" for row in records]}
    if has_analysis(features):
        examples = ("".join(list_example_texts(row, texts or {})[:1]) for row in records)
        columns |= {
            "without it": list(map(describe_removal, records)),
            "active on labels": [", ".join(row["active_labels"]) for row in records],
            "before tokens": [_format_tokens(row["active_tokens"]) for row in records],
            "most on": [text[:MAX_EXAMPLE_LENGTH] for text in examples],
            "promotes": [_format_tokens(row["promotes_in_replies"][:3]) for row in records],
        }
    else:
        columns |= {
            "coeff.": [f"{row['coefficient']:.3g}" for row in records],
            "r": [f"{row['r']:+.2f}" for row in records],
            "fires": [f"{row['firing_rate']:.0%}" for row in records],
            "chosen by": [row["chosen_by"] for row in records],
            "kind": [row["kind"] for row in records],
        }
    filled = {name: cells for name, cells in columns.items() if any(cells)}
    return Table(list(filled), list(zip(*filled.values(), strict=True)))


def _format_tokens(tokens: Iterable[str]) -> str:
    return " ".join(map(repr, tokens))
