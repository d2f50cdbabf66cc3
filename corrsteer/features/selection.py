"""Variants S and A: the features that the selector ranks highest."""

from collections.abc import Callable, Sequence
from itertools import batched, chain, compress, islice

import pandas as pd
import pandera.pandas as pa

from corrsteer.models.sites import Positions, Site
from corrsteer.pack.schemas import FEATURE_KEY, KEY_COLUMNS
from corrsteer.utils.parquet import build_table_schema

# Maps a site and feature indices to one boolean per feature.
FeatureFilter = Callable[[Site, list[int]], list[bool]]

SELECTION = build_table_schema(
    "selection",
    {"variant": pa.Column(str, pa.Check.isin(["S", "A"])), **KEY_COLUMNS},
    unique=["variant", *FEATURE_KEY],
)


def build_feature_filter(
    excluded_names: Sequence[str],
    flag_excluded: FeatureFilter | None = None,
    positions: Positions = "generation",
) -> FeatureFilter:
    """Allow features that are neither in `excluded_names` (LAYER/FEATURE) nor flagged."""
    excluded = {tuple(map(int, name.split("/"))) for name in excluded_names}

    def flag_allowed(site: Site, features: list[int]) -> list[bool]:
        # A pack that steers all positions must be exportable to llama.cpp.
        if positions == "all" and not site.is_exportable:
            return [False] * len(features)
        flags = flag_excluded(site, features) if flag_excluded else [False] * len(features)
        return [
            not flag and (site.layer, feature) not in excluded
            for feature, flag in zip(features, flags, strict=True)
        ]

    return flag_allowed


def take_allowed_features(
    site: Site, ranked: list[int], count: int, feature_filter: FeatureFilter
) -> list[int]:
    """Return the first `count` features of `ranked` that `feature_filter` allows."""
    # Filter lazily, in batches: the structural test projects onto the whole vocabulary.
    batches = batched(ranked, max(8, count), strict=False)
    allowed = (compress(batch, feature_filter(site, list(batch))) for batch in batches)
    return list(islice(chain.from_iterable(allowed), count))


def select_features(features: pd.DataFrame, feature_filter: FeatureFilter) -> pd.DataFrame:
    """Select the best positively scored feature of each site (A) and of all sites (S)."""
    positive = features[(features["merit"] > 0) & (features["coefficient"] > 0)]
    ranked = positive.sort_values(["merit", "layer", "feature"], ascending=[False, True, True])
    is_best = pd.Series(False, ranked.index)
    for site, rows in ranked.groupby("site", sort=False)["feature"]:
        allowed = take_allowed_features(Site.parse(str(site)), list(rows), 1, feature_filter)
        is_best[rows.index[rows.isin(allowed)]] = True
    best = ranked[is_best]
    variants = [best.head(1).assign(variant="S"), best.sort_index().assign(variant="A")]
    selection = pd.concat(variants, ignore_index=True)[list(SELECTION.columns)]
    return selection.astype({"variant": "str"})


def explain_empty_selection(fit_score: float, completions: list[str]) -> str:
    if fit_score == 1:
        return (
            "The model already gets every fit example right, so there is nothing to fix. "
            "Add examples that it gets wrong, or use it unsteered."
        )
    if fit_score == 0:
        return (
            "The model gets every fit example wrong, so no feature correlates with success. Its "
            f"most frequent outputs are {', '.join(map(repr, completions))}. Check task.prompt, "
            "task.opener and task.max_new_tokens with `corrsteer preview`, or try a larger model."
        )
    return (
        "No usable feature correlates positively with success. Add fit examples, exclude fewer "
        "features, or use larger SAEs or more layers."
    )
