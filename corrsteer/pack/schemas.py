"""The schema of a pack's features.parquet."""

from pathlib import Path

import pandas as pd
import pandera.pandas as pa

from corrsteer.models.sites import SITE_PATTERN
from corrsteer.pack.manifest import FEATURES_FILE
from corrsteer.utils.parquet import FINITE, FRACTION, build_table_schema, read_table

FEATURE_KEY = ["site", "feature"]
KEY_COLUMNS = {
    "site": pa.Column(str, pa.Check.str_matches(SITE_PATTERN)),
    "layer": pa.Column("int64", pa.Check.ge(0)),
    "feature": pa.Column("int64", pa.Check.ge(0)),
}
# A feature's statistics over the fit examples. r is 0 where it is undefined.
STATISTIC_COLUMNS = {
    "r": pa.Column("float64", pa.Check.in_range(-1, 1)),
    "firing_rate": pa.Column("float64", FRACTION),
    "firing_rate_success": pa.Column("float64", FRACTION),
    "firing_rate_failure": pa.Column("float64", FRACTION),
    "top_examples": pa.Column(object),
}
SELECTION_COLUMNS = {
    "coefficient": pa.Column("float64", [pa.Check.gt(0), FINITE]),
    "chosen_by": pa.Column(str, pa.Check.str_matches(r"^\w+$")),
}

# How many features `show` lists, and for how many of D's or T's `removal_cost` is measured.
LEADING_FEATURE_COUNT = 15
# A feature's behaviour on the validation split. Packs of formats 1 and 2 lack these columns.
ANALYSIS_COLUMNS = {
    "removal_loss": pa.Column("float64", FINITE, nullable=True, required=False),
    "removal_cost": pa.Column("float64", pa.Check.in_range(-1, 1), nullable=True, required=False),
    "active_labels": pa.Column(object, required=False),
    "active_tokens": pa.Column(object, required=False),
    "active_examples": pa.Column(object, required=False),
    "promotes_in_replies": pa.Column(object, required=False),
}

PACK_FEATURES = build_table_schema(
    "pack features",
    {
        **KEY_COLUMNS,
        **SELECTION_COLUMNS,
        **STATISTIC_COLUMNS,
        "promotes": pa.Column(object),
        "kind": pa.Column(str, pa.Check.isin(["structural", "semantic"])),
        "neuronpedia": pa.Column(str),
        **ANALYSIS_COLUMNS,
    },
    unique=FEATURE_KEY,
)


def read_features(pack_directory: Path) -> pd.DataFrame:
    return read_table(pack_directory / FEATURES_FILE, PACK_FEATURES)
