"""The registry of fitting methods, and the candidate tables that depend on it."""

import numpy as np
import pandas as pd
import pytest

from corrsteer.config.loading import parse_pack
from corrsteer.errors import InputError
from corrsteer.methods.candidates import (
    CANDIDATES,
    Candidate,
    build_candidate_table,
    read_candidates,
)
from corrsteer.methods.model_selection import build_candidates
from corrsteer.utils.parquet import write_table

PACK = {"model": {"id": "m"}, "task": {"data": "rows.csv", "prompt": "{text}", "answer": "label"}}


def create_candidate(variant, feature=0):
    term = {"site": "blocks.0.hook_resid_post", "layer": 0, "feature": feature, "coefficient": 1.0}
    term |= {"chosen_by": "test", "direction": np.ones(4, np.float32)}
    return Candidate(variant, pd.DataFrame([term]))


def test_the_default_variants_are_the_released_ones(tmp_path):
    assert parse_pack("p", PACK, tmp_path).variants == ["S", "A", "P", "T"]


def test_an_unknown_variant_is_rejected_with_the_known_ones(tmp_path):
    with pytest.raises(InputError, match=r"variants\.1: Input should be 'S', 'A', 'P', 'D' or 'T'"):
        parse_pack("p", PACK | {"variants": ["A", "Q"]}, tmp_path)


def test_candidates_are_in_registry_order_and_only_listed_variants_are_scaled():
    fitted = list(map(create_candidate, "TAS"))
    candidates = build_candidates(fitted, ["T", "S"], {"S": [2, 3, 2]}, score_arms=None)
    assert [(c.variant, c.scale) for c in candidates] == [("S", 2), ("S", 3), ("T", 1)]


def test_candidates_with_equal_settings_stay_distinct_in_a_table(tmp_path):
    candidates = [create_candidate("T", feature) for feature in (5, 7, 5)]
    write_table(tmp_path / "tuned.parquet", build_candidate_table(candidates), CANDIDATES)
    stored = read_candidates(tmp_path / "tuned.parquet")
    assert [list(candidate.terms["feature"]) for candidate in stored] == [[5], [7], [5]]
