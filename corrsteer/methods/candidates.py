"""Candidates: features with coefficients, and the interventions that they form."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import pandera.pandas as pa
import torch
from torch import Tensor

from corrsteer.engine.batching import Arm, scale_arm
from corrsteer.methods.base import load_methods
from corrsteer.models.sites import Positions, Site
from corrsteer.pack.schemas import FEATURE_KEY, KEY_COLUMNS, SELECTION_COLUMNS
from corrsteer.steering.dynamic import DynamicIntervention, SiteParameters
from corrsteer.steering.interventions import AdditiveIntervention, get_first_site
from corrsteer.steering.triggers import Trigger
from corrsteer.utils.parquet import FINITE, build_empty_table, build_table_schema, read_table

if TYPE_CHECKING:
    from corrsteer.saes.loading import SiteSae

FINITE_ARRAY = pa.Check(lambda x: np.isfinite(x).all(), element_wise=True)
TERM_COLUMNS = {
    **KEY_COLUMNS,
    **SELECTION_COLUMNS,
    "direction": pa.Column(object, FINITE_ARRAY),
}
# The fields of `SiteParameters`, for a dynamic candidate. Its `coefficient` is only descriptive.
DYNAMIC_COLUMNS = {
    "reader": pa.Column(object, FINITE_ARRAY, nullable=True),
    "bias": pa.Column("float64", FINITE, nullable=True),
    "mean": pa.Column(object, FINITE_ARRAY, nullable=True),
    "norm": pa.Column("float64", FINITE, nullable=True),
}
STATIC_VALUES: dict[str, Any] = {"reader": None, "bias": np.nan, "mean": None, "norm": np.nan}
CANDIDATE_COLUMNS = {
    "candidate_id": pa.Column("int64"),
    "variant": pa.Column(str, pa.Check.isin(list(load_methods()))),
    "anchor_weight": pa.Column("float64", [pa.Check.ge(0), FINITE]),
    "scale": pa.Column("float64", [pa.Check.gt(0), FINITE]),
    "positions": pa.Column(str),
}
CANDIDATES = build_table_schema(
    "candidates",
    {**CANDIDATE_COLUMNS, **TERM_COLUMNS, **DYNAMIC_COLUMNS},
    unique=["candidate_id", *FEATURE_KEY],
)


@dataclass(frozen=True, eq=False)
class Candidate:
    variant: str
    terms: pd.DataFrame  # a row for each feature, with TERM_COLUMNS and any DYNAMIC_COLUMNS
    anchor_weight: float = 0.0
    scale: float = 1.0
    positions: Positions = "generation"  # of a dynamic candidate; vectors apply at any
    trigger: Trigger | None = None  # set on validation, and not stored in a table
    violates_constraints: bool = False  # a fallback, which is over a drift or guard limit

    @property
    def is_dynamic(self) -> bool:
        return "bias" in self.terms and bool(self.terms["bias"].notna().any())

    @property
    def sites(self) -> list[Site]:
        return sorted(map(Site.parse, self.terms["site"].unique()))

    @property
    def first_site(self) -> Site:
        return get_first_site(self.sites)

    def build_parameters(self) -> dict[Site, SiteParameters]:
        """Return the tensors of a dynamic candidate."""

        def stack(column: pd.Series[Any]) -> Tensor:
            return torch.tensor(np.stack(column.tolist())).float()

        return {
            Site.parse(str(site)): SiteParameters(
                mean=stack(terms["mean"])[0],
                norm=stack(terms["norm"])[0],
                reader=stack(terms["reader"]).T.contiguous(),
                bias=stack(terms["bias"]),
                directions=stack(terms["direction"]),
            )
            for site, terms in self.terms.groupby("site")
        }

    def compute_vectors(self) -> dict[Site, Tensor]:
        """Return Σ coefficient · direction at each site, without the scale."""
        return {
            Site.parse(str(site)): torch.tensor(
                terms["coefficient"].to_numpy() @ stack_directions(terms)
            ).float()
            for site, terms in self.terms.groupby("site")
        }

    def build_arm(self) -> Arm:
        if self.is_dynamic:
            tensors = DynamicIntervention.flatten_parameters(self.build_parameters())
            return DynamicIntervention(tensors, self.positions, self.scale, self.trigger)
        vectors = scale_arm(self.compute_vectors(), self.scale)
        if self.trigger is None:
            return vectors
        return AdditiveIntervention({str(s): v for s, v in vectors.items()}, trigger=self.trigger)

    def with_scale(self, scale: float) -> Self:
        return replace(self, scale=scale)

    def split_by_feature(self) -> list[Self]:
        return [self.select_features([row], self.variant) for row in range(len(self.terms))]

    def select_features(self, rows: list[int], variant: str) -> Self:
        return replace(self, variant=variant, terms=self.terms.iloc[rows])


def build_candidates_from_selection(
    selection: pd.DataFrame, features: pd.DataFrame, saes: Mapping[Site, SiteSae]
) -> list[Candidate]:
    """Build S and A with the selector's coefficients."""
    terms = selection.merge(features[[*FEATURE_KEY, "coefficient", "selector"]], on=FEATURE_KEY)
    terms = terms.rename(columns={"selector": "chosen_by"})
    return [
        Candidate(str(variant), add_directions(rows, saes))
        for variant, rows in terms.groupby("variant", sort=False)
    ]


def add_directions(terms: pd.DataFrame, saes: Mapping[Site, SiteSae]) -> pd.DataFrame:
    """Return `terms` with a `direction` column, sorted by layer and feature."""
    tables = []
    for (_, site), rows in terms.sort_values("feature").groupby(["layer", "site"]):
        directions = saes[Site.parse(str(site))].compute_directions(list(rows["feature"]))
        tables.append(rows.assign(direction=list(directions.numpy())))
    return pd.concat(tables, ignore_index=True)[list(TERM_COLUMNS)]


def stack_directions(terms: pd.DataFrame) -> np.ndarray:
    """Return the `direction` column as an array: [features, hidden_size]."""
    return np.stack(terms["direction"].tolist())


def build_candidate_table(candidates: list[Candidate]) -> pd.DataFrame:
    tables = [
        (candidate.terms if candidate.is_dynamic else candidate.terms.assign(**STATIC_VALUES))[
            [*TERM_COLUMNS, *DYNAMIC_COLUMNS]
        ].assign(
            positions=candidate.positions,
            candidate_id=index,
            variant=candidate.variant,
            anchor_weight=float(candidate.anchor_weight),
            scale=float(candidate.scale),
        )
        for index, candidate in enumerate(candidates)
    ]
    return pd.concat(tables) if tables else build_empty_table(CANDIDATES)


def read_candidates(path: Path) -> list[Candidate]:
    return [
        Candidate(
            terms["variant"].iloc[0],
            terms[[*TERM_COLUMNS, *DYNAMIC_COLUMNS]].reset_index(drop=True),
            float(terms["anchor_weight"].iloc[0]),
            float(terms["scale"].iloc[0]),
            terms["positions"].iloc[0],
        )
        for _, terms in read_table(path, CANDIDATES).groupby("candidate_id")
    ]


def read_best_candidates(path: Path) -> dict[str, Candidate]:
    """Read a table that holds the best candidate of each variant."""
    return {candidate.variant: candidate for candidate in read_candidates(path)}
