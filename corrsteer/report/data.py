"""The data that a report shows, and the fit diagnostics that are stored with a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import pandas as pd
import pandera.pandas as pa

from corrsteer.data.examples import ID
from corrsteer.evaluation.results import Evidence
from corrsteer.gate.rules import Verdict
from corrsteer.pack.manifest import Manifest
from corrsteer.pack.schemas import FEATURE_KEY, KEY_COLUMNS, STATISTIC_COLUMNS
from corrsteer.prompts.template import get_example_text
from corrsteer.registry.studies import ExperimentRecord
from corrsteer.utils.parquet import FRACTION, build_table_schema, read_table, write_table

REPORT_FILE = "report.html"  # a run artifact
DIAGNOSTICS_ARTIFACTS = "background"
R_COLUMN = {"r": STATISTIC_COLUMNS["r"]}
TABLES = {
    "finalists": build_table_schema(
        "finalists", {"variant": pa.Column(str), **KEY_COLUMNS, **R_COLUMN}
    ),
    "strongest": build_table_schema("strongest", {"layer": KEY_COLUMNS["layer"], **R_COLUMN}),
    "texts": build_table_schema("texts", {"id": pa.Column(str, ID), "text": pa.Column(str)}),
    "trials": build_table_schema(
        "trials",
        {
            "variant": pa.Column(str),
            "score": pa.Column("float64", FRACTION, coerce=True),
            "kept": pa.Column("float64", FRACTION, coerce=True),
            "chosen": pa.Column(bool),
        },
    ),
}


@dataclass(frozen=True)
class FitDiagnostics:
    """Tables about the fit. They contain example texts, so the pack never includes them."""

    finalists: pd.DataFrame  # the features of each variant
    strongest: pd.DataFrame  # each layer's highest r
    texts: pd.DataFrame  # the examples on which the pack's features are most active
    trials: pd.DataFrame  # every candidate, on validation

    @classmethod
    def from_build(
        cls,
        pack_features: pd.DataFrame,
        finalists: pd.DataFrame,
        measured: pd.DataFrame,
        examples: pd.DataFrame,
        trials: pd.DataFrame,
    ) -> Self:
        # D and T can choose a feature that no fit example fired.
        with_r = finalists.merge(measured[[*FEATURE_KEY, "r"]], on=FEATURE_KEY, how="left")
        top_ids = pd.concat([pack_features["top_examples"], pack_features["active_examples"]])
        examples = examples[examples["id"].isin(top_ids.explode())]
        tables = {
            "finalists": with_r.fillna({"r": 0.0}),
            "strongest": measured.groupby("layer", as_index=False).agg(r=("r", "max")),
            "texts": examples.assign(text=examples["inputs"].map(get_example_text).astype(str)),
            "trials": trials,
        }
        return cls(**{name: tables[name][list(TABLES[name].columns)] for name in TABLES})

    def save(self, directory: Path) -> None:
        for name, schema in TABLES.items():
            write_table(directory / f"{name}.parquet", getattr(self, name), schema)

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls(**{n: read_table(directory / f"{n}.parquet", TABLES[n]) for n in TABLES})


@dataclass(frozen=True)
class ReportData:
    """A report's input. A pack directory provides only `title`, `manifest` and `features`."""

    title: str
    manifest: Manifest
    features: pd.DataFrame
    evidence: Evidence | None = None
    diagnostics: FitDiagnostics | None = None
    verdict: Verdict | None = None
    thresholds_changed: bool = False  # since the verdict
    is_champion: bool = False
    baseline_version: ReportData | None = None  # the champion, or the one that this replaced
    study: Mapping[str, ExperimentRecord] = field(default_factory=dict)
