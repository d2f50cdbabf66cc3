"""The feature table: one row of statistics for each feature that fired on the fit split."""

from collections.abc import Mapping

import pandas as pd
import pandera.pandas as pa

from corrsteer.data.splits import ID_DIGITS
from corrsteer.features.selectors import SELECTORS, Selector
from corrsteer.features.statistics import FeatureStatistics
from corrsteer.models.sites import Site
from corrsteer.pack.schemas import FEATURE_KEY, KEY_COLUMNS, STATISTIC_COLUMNS
from corrsteer.utils.parquet import FINITE, build_table_schema

FEATURES = build_table_schema(
    "features",
    {
        **KEY_COLUMNS,
        **STATISTIC_COLUMNS,
        "mean_success": pa.Column("float64", FINITE),
        "mean_failure": pa.Column("float64", FINITE),
        # The selector's name, and its `FeatureScores`.
        "selector": pa.Column(str),
        "merit": pa.Column("float64", FINITE),
        "coefficient": pa.Column("float64", FINITE),
    },
    unique=FEATURE_KEY,
)


def build_feature_table(
    statistics: Mapping[Site, FeatureStatistics], selector: Selector = SELECTORS["correlation"]
) -> pd.DataFrame:
    tables = [_tabulate_site(site, statistics[site], selector) for site in sorted(statistics)]
    return pd.concat(tables, ignore_index=True)


def add_measurements(terms: pd.DataFrame, features: pd.DataFrame) -> pd.DataFrame:
    """Add r and firing rates to `terms`; zero for a feature that fired on no fit example."""
    table = terms.merge(features[[*FEATURE_KEY, *STATISTIC_COLUMNS]], on=FEATURE_KEY, how="left")
    table["top_examples"] = pd.Series(
        [[] if isinstance(ids, float) else list(ids) for ids in table["top_examples"]], dtype=object
    )
    return table.fillna({name: 0.0 for name in STATISTIC_COLUMNS if name != "top_examples"})


def _tabulate_site(site: Site, statistics: FeatureStatistics, selector: Selector) -> pd.DataFrame:
    rates, means = statistics.firing_rates, statistics.means
    scores = selector.rank_features(statistics)
    top_ids, top_values = statistics.top_ids.tolist(), statistics.top_values.tolist()
    top_examples = [
        [f"{id_:0{ID_DIGITS}x}" for id_, value in zip(ids, values, strict=True) if value > 0]
        for ids, values in zip(top_ids, top_values, strict=True)
    ]
    return pd.DataFrame(
        {
            "site": str(site),
            "layer": site.layer,
            "feature": statistics.features,
            "r": statistics.correlation,
            "firing_rate": rates[:, 0],
            "firing_rate_success": rates[:, 1],
            "firing_rate_failure": rates[:, 2],
            "top_examples": pd.Series(top_examples, dtype=object),
            "mean_success": means[:, 0],
            "mean_failure": means[:, 1],
            "selector": selector.name,
            "merit": scores.selection_score,
            "coefficient": scores.coefficient,
        }
    )
