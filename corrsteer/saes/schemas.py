"""The tables of a pack's SAEs, and of the prompt snapshot that they are trained and checked on."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import pandera.pandas as pa

from corrsteer.data.examples import TEXT
from corrsteer.pack.schemas import KEY_COLUMNS
from corrsteer.saes.settings import SnapshotSettings
from corrsteer.utils.parquet import FINITE, FRACTION, build_table_schema

SAES = build_table_schema(
    "SAEs",
    {
        "site": KEY_COLUMNS["site"],
        "layer": KEY_COLUMNS["layer"],
        "release": pa.Column(str),  # empty for a local directory
        "location": pa.Column(str),  # the id in the release, or the directory
        "hash": pa.Column(str, pa.Check.str_length(64, 64)),
        "neuronpedia": pa.Column(str),
        "features": pa.Column("int64", pa.Check.gt(0)),
        "variance_explained": pa.Column("float64", [pa.Check.le(1), FINITE]),
        "dead_share": pa.Column("float64", FRACTION),
        "active_count": pa.Column("float64", [pa.Check.ge(0), FINITE]),
    },
    unique=["site"],
)
# Adding rows to the data does not change the snapshot; deleting its rows does.
SNAPSHOT = build_table_schema(
    "snapshot",
    {"kind": pa.Column(str, pa.Check.isin(["fit", "general"])), "message": pa.Column(str, TEXT)},
)
# Completions are truncated: SAE training benefits more from many prompts than from long outputs.
SNAPSHOT_COMPLETION_TOKENS = 32


def find_sae_directories(directory: Path) -> list[Path]:
    return sorted(path.parent for path in directory.rglob("cfg.json"))


def build_neuronpedia_links(features: pd.DataFrame, saes: pd.DataFrame) -> list[str]:
    """Return each feature's Neuronpedia URL, or "" if its SAE is not on Neuronpedia."""
    sae_ids = dict(zip(saes["site"], saes["neuronpedia"], strict=True))
    return [
        f"https://www.neuronpedia.org/{sae_ids[site]}/{feature}" if sae_ids[site] else ""
        for site, feature in zip(features["site"], features["feature"], strict=True)
    ]


def take_snapshot(
    fit: Sequence[str], general: Sequence[str], settings: SnapshotSettings
) -> pd.DataFrame:
    rows = [("fit", message) for message in fit[: settings.fit_prompts]]
    rows += [("general", message) for message in general[: settings.general_prompts]]
    return pd.DataFrame(rows, columns=list(SNAPSHOT.columns), dtype="str")
