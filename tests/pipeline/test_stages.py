"""The stages' outputs for the synthetic model, and their errors when no pack can be built."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import corrsteer
from corrsteer.errors import InputError
from corrsteer.models.sites import Site
from corrsteer.utils.io import read_json
from tests.projects import PACK
from tests.synthetic_model import (
    PLANTED,
    build_axis_sae,
    build_synthetic_model,
    build_synthetic_rows,
    write_rows,
)
from tests.tiny_models import LABELS, LAYER_COUNT, build_tiny_tokenizer, generate_reference


def read_arms(workspace):
    summary = read_json(workspace.build_directory / "evidence/summary.json")
    return {arm["arm"]: arm for arm in summary["arms"]}


def test_the_planted_feature_is_found_and_steering_with_it_raises_the_score(workspace):
    workspace.build()
    document = workspace.run_json("show", f"{PACK}/1")
    assert [(f["feature"], f["chosen_by"]) for f in document["features"]] == [
        (PLANTED, "correlation")
    ]
    (feature,) = document["features"]
    assert feature["r"] == pytest.approx(1)
    assert set(feature["promotes"][:3]) == set(LABELS) and feature["kind"] == "semantic"
    assert document["test"]["unsteered"] < 0.5 and document["test"]["steered"] == 1
    assert document["gate"]["passed"] and document["aliases"] == []
    assert {"S", "A", "P", "commonest answer", "random features"} <= set(read_arms(workspace))
    assert read_arms(workspace)["commonest answer"]["steered"] < 0.5
    assert read_arms(workspace)["labels only"]["steered"] == 1


def test_variant_a_at_scale_one_is_the_papers_pack(workspace):
    workspace.update_settings({"variants": ["A"], "calibrate.scales": [1]})
    workspace.build("calibrate")
    pack = corrsteer.load_pack(workspace.build_directory / "pack")
    fit = pd.read_parquet(workspace.build_directory / "examples/fit.parquet")
    model, tokenizer = build_synthetic_model(), build_tiny_tokenizer()
    sites = [Site(layer) for layer in range(LAYER_COUNT)]
    runs = [
        generate_reference(model, tokenizer.encode(text), 1, {}, sites) for text in fit["message"]
    ]
    y = np.array([tokenizer.decode(tokens) for tokens, _ in runs]) == fit["answer"].to_numpy()

    assert (pack.manifest.variant, pack.manifest.scale) == ("A", 1)
    for site in sites:
        sae = build_axis_sae(site)
        z = torch.stack([sae.encode(states[site]).amax(0) for _, states in runs]).double().numpy()
        r = [stats.pearsonr(column, y * 1.0).statistic if column.std() else 0 for column in z.T]
        best = np.argmax(r)
        torch.testing.assert_close(pack.vectors[site], z[y, best].mean() * sae.W_dec[best])


def test_t_learns_from_expected_answers_when_every_fit_example_fails(workspace, capsys):
    workspace.write_rows(build_synthetic_rows(300, signals=["w4", "w5"]))
    workspace.update_settings({"variants": ["S", "T"]})
    workspace.build()
    document = workspace.run_json("show", f"{PACK}/1")
    assert "every fit example wrong" in capsys.readouterr().err
    assert document["variant"] == "T" and len(document["features"]) <= 8
    assert all(f["coefficient"] > 0 and f["chosen_by"] == "gradient" for f in document["features"])
    assert (document["test"]["unsteered"], document["test"]["steered"]) == (0, 1)


@pytest.mark.parametrize(
    ("signals", "message"),
    [
        (["w4", "w5"], r"every fit example wrong.*'dark'.*corrsteer preview"),
        (["w0"], r"every fit example right.*Add examples"),
    ],
    ids=["all fail", "all succeed"],
)
def test_a_constant_outcome_raises_and_registers_nothing(workspace, signals, message):
    workspace.write_rows(build_synthetic_rows(120, signals))
    with pytest.raises(InputError, match=message):
        workspace.build()
    assert workspace.run_json("list") == {"packs": []}


def test_excluding_every_feature_raises_an_input_error(workspace):
    features = itertools.product(range(LAYER_COUNT), range(64))
    workspace.update_settings(
        {"exclude.features": [f"{layer}/{feature}" for layer, feature in features]}
    )
    with pytest.raises(InputError, match="No usable feature correlates positively"):
        workspace.build()


def test_an_excluded_feature_is_in_no_variant(workspace):
    workspace.update_settings(
        {"exclude.features": [f"{layer}/{PLANTED}" for layer in range(LAYER_COUNT)]}
    )
    workspace.update_settings({"variants": ["S", "A", "T"]})
    workspace.build("calibrate")
    finalists = pd.read_parquet(workspace.build_directory / "finalists.parquet")
    assert set(finalists["variant"]) == {"S", "A", "T"}
    assert PLANTED not in set(finalists["feature"])


def test_without_t_there_is_no_backward_pass(workspace, monkeypatch):
    monkeypatch.delattr(torch.autograd, "grad")
    monkeypatch.delattr(torch.autograd, "backward")
    workspace.build("evaluate")
    assert "T" not in read_arms(workspace)


def test_added_rows_reuse_shards_and_trained_saes(workspace, capsys):
    workspace.update_settings({"saes.folder": None, "saes.training": {"steps": 20, "active": 8}})
    workspace.build("generate")
    saes = pd.read_parquet(workspace.build_directory / "saes/saes.parquet")
    cached = pd.read_parquet(workspace.build_directory / "fit_answers.parquet")
    workspace.write_rows(build_synthetic_rows(360))
    workspace.build("generate")
    new = len(pd.read_parquet(workspace.build_directory / "fit_answers.parquet")) - len(cached)
    assert f"{new} fit examples to answer, {len(cached)} reused" in capsys.readouterr().err
    pd.testing.assert_frame_equal(
        pd.read_parquet(workspace.build_directory / "saes/saes.parquet"), saes
    )


def test_the_gate_refuses_a_pack_that_harms_a_guard(workspace):
    rows = [(text, "dark") for text, _ in build_synthetic_rows(80, signals=["w4"])]
    write_rows(workspace.root / "guard.csv", rows)
    guard = {"data": "guard.csv", "prompt": "{text}", "answer": "colour", "chat": False}
    workspace.update_settings({"guards.silence": guard | {"max_new_tokens": 1}})
    workspace.build()
    result = workspace.run_cli("check", f"{PACK}/1")
    assert result.status == 1 and "FAIL guard silence: -100.0 points" in result.out


def test_a_pack_that_drifts_is_refused_unless_task_only_is_set(workspace):
    workspace.update_settings({"task_only": False, "calibrate.scales": [1]})
    workspace.build()
    (reason,) = workspace.run_json("check", f"{PACK}/1")["reasons"]
    assert reason.startswith("drift:")
    workspace.update_settings({"task_only": True})
    assert workspace.run_cli("check", f"{PACK}/1").status == 1
    workspace.build()
    document = workspace.run_json("show", f"{PACK}/2")
    assert document["gate"]["passed"] and document["pack"]["task_only"]


def test_the_test_split_does_not_affect_the_pack(workspace):
    workspace.update_settings({"variants": ["S", "A", "P", "T"]})
    workspace.build("calibrate")
    before = read_json(workspace.build_directory / "pack/pack.json")["hash"]
    test_messages = set(
        pd.read_parquet(workspace.build_directory / "examples/test.parquet")["message"]
    )
    workspace.write_rows(
        [(t, "red" if t in test_messages else label) for t, label in build_synthetic_rows(300)]
    )
    workspace.build("calibrate")
    assert read_json(workspace.build_directory / "pack/pack.json")["hash"] == before
