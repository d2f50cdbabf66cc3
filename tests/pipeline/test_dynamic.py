"""Variant D and the triggers, from params.yaml to a served version, on the synthetic model."""

import shutil

import mlflow
import pandas as pd
import pytest
import torch
import transformers as hf

import corrsteer
from corrsteer.evaluation.answers import FEW_SHOT_ARM, PROBE_ARM
from corrsteer.evaluation.results import Evidence
from corrsteer.methods.candidates import read_candidates
from corrsteer.pipeline.artifacts import BuildArtifacts
from corrsteer.registry.client import get_tracking_uri
from corrsteer.study.runner import run_study
from corrsteer.study.settings import ExperimentName, StudySettings
from tests.classifiers import save_classifier
from tests.projects import PACK, ProjectFixture
from tests.synthetic_model import (
    CUE_WORDS,
    build_synthetic_model,
    build_synthetic_rows,
    write_rows,
)
from tests.tiny_models import LABELS, build_tiny_tokenizer

DYNAMIC = {"variants": ["S", "A", "P", "D"], "task_only": False, "dynamic.features_per_site": 8}
TEMPLATE = {"trigger": "template", "task.prompt": "colour {text}", "gate.min_kept": 0.98}
# Each cue is answered with the next colour, which no constant vector can bring about.
ROTATED = dict(zip(LABELS, [*LABELS[1:], LABELS[0]], strict=True))


def build_rotated_rows(count):
    return [(text, ROTATED[colour]) for text, colour in build_synthetic_rows(count)]


@pytest.fixture(scope="module")
def built_project(tmp_path_factory, synthetic_directory, empty_store):
    root = tmp_path_factory.mktemp("dynamic") / "project"
    workspace = ProjectFixture.create(
        root, synthetic_directory, build_rotated_rows(400), empty_store
    )
    workspace.update_settings(DYNAMIC | TEMPLATE)
    workspace.build()
    workspace.run_gate()
    return workspace


@pytest.fixture(scope="module")
def version(built_project):
    return built_project.run_json("show", PACK)


def test_d_learns_a_mapping_that_static_variants_cannot(version):
    scores = {arm["arm"]: arm["steered"] for arm in version["arms"]}
    assert (version["variant"], version["aliases"]) == ("D", ["champion"])
    assert version["test"]["steered"] == 1
    assert all(scores.get(arm, 0) < 0.6 for arm in ("S", "A", "P", "random features"))


def test_evidence_has_the_firing_rates_and_the_drift_with_the_trigger_forced_on(version):
    assert version["trigger"]["fires_on"] == {"test": 1, "general prompts": 0}
    assert version["drift"] == {"first": 1, "reply": 1}
    assert version["trigger"]["forced_drift"]["first"] < 0.5


def test_controls_include_few_shot_and_a_classifier_that_suffices(built_project, version):
    arms = {arm["arm"]: arm for arm in version["arms"]}
    assert arms[FEW_SHOT_ARM]["steered"] < 0.6 and arms[PROBE_ARM]["steered"] == 1
    assert version["classifier_suffices"]
    assert "A classifier would do as well" in built_project.run_cli("show", PACK).out


def test_show_leads_with_the_score_and_describes_the_features(built_project, version):
    lines = built_project.run_cli("show", PACK).out.splitlines()
    assert lines[0].startswith(f"{PACK}/1 (champion): 100.0% right, from 0.0% unsteered")
    assert any("without it" in line for line in lines)
    features = pd.DataFrame(version["features"])
    assert set(features["active_labels"].explode().dropna()) == set(LABELS)
    validation = pd.read_parquet(built_project.build_directory / "examples/validation.parquet")
    by_id = validation.set_index("id")["answer"]
    for row in features[features["active_labels"].str.len() == 1].itertuples():
        assert by_id[row.active_examples[0]] == row.active_labels[0]


def test_report_quotes_the_examples_on_which_a_feature_is_active(built_project, tmp_path):
    assert built_project.run_cli("report", PACK, "--output", tmp_path / "r.html").status == 0
    page = (tmp_path / "r.html").read_text()
    assert "Active on the labels" in page and "<blockquote" in page
    assert "template trigger fires on 100.0% of test prompts" in page


def test_python_api_command_line_and_mlflow_reproduce_the_evidence(built_project, monkeypatch):
    evidence = Evidence.load(built_project.build_directory / "evidence")
    texts = [message.removeprefix("colour ") for message in evidence.examples["message"]]
    expected = list(evidence.pack_answers["reply"])
    pack = corrsteer.load_pack(built_project.build_directory / "pack")
    assert pack.generate(build_synthetic_model(), build_tiny_tokenizer(), texts) == expected
    assert built_project.run_json("generate", PACK, texts[0])["steered"] == expected[0]
    raw = built_project.run_json("generate", PACK, f"w30 {texts[0]}", "--raw", "--compare")
    assert raw["steered"] == expected[0] != raw["unsteered"]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", get_tracking_uri(built_project.project))
    assert mlflow.pyfunc.load_model(f"models:/{PACK}@champion").predict(texts) == expected


def test_control_vector_export_refuses_a_dynamic_pack(built_project, tmp_path):
    result = built_project.run_cli("export", PACK, "--format", "gguf", "--output", tmp_path / "v")
    assert result.status == 2 and "type='dynamic'" in result.err and "T instead of D" in result.err


def test_study_refits_d_on_random_directions_beside_an_embedding_classifier(
    built_project, tmp_path
):
    settings = StudySettings(embedding_model=save_classifier(tmp_path, ["a"], hf.BertModel))
    build = BuildArtifacts(built_project.project, PACK)
    ((_, record),) = run_study(build, [ExperimentName.CONTROLS], settings)
    scores = {row["name"]: row["steered"] for row in record["rows"]}
    assert list(scores) == ["the pack", "D, random directions", "embedding classifier"]
    assert scores["the pack"] == 1 and min(scores.values()) > 0.4


def test_memory_limit_does_not_change_the_pack(built_project, tmp_path):
    hashes = []
    for memory_gib in (2, 0.0003):
        copy = built_project.copy(tmp_path / str(memory_gib))
        copy.update_settings({"tune.memory_gib": memory_gib, "dynamic.min_steps": 20})
        copy.build("tune")
        hashes.append((copy.build_directory / "tuned.parquet").read_bytes())
    assert hashes[0] == hashes[1]


def test_probe_fires_on_its_own_prompts_only(workspace):
    workspace.write_rows(build_rotated_rows(400))
    workspace.update_settings(DYNAMIC | {"trigger": "probe", "gate.min_kept": 0.98})
    workspace.build()
    version = workspace.run_json("show", f"{PACK}/1")
    assert version["gate"]["passed"] and version["test"]["steered"] >= 0.98
    assert version["trigger"]["fires_on"]["general prompts"] <= 0.01
    assert version["pack"]["trigger"]["type"] == "probe"


@pytest.mark.parametrize("positions", ["generation", "all"])
def test_without_a_trigger_the_anchor_limits_drift(workspace, positions):
    workspace.update_settings(DYNAMIC | {"variants": ["D"], "positions": positions})
    workspace.build()
    version = workspace.run_json("show", f"{PACK}/1")
    assert version["gate"]["passed"] and version["pack"]["anchor_weight"] > 0
    assert version["test"]["steered"] == 1 and min(version["drift"].values()) >= 0.8


def test_anchored_guard_in_the_template_is_still_anchored(workspace):
    # The guard has the cue of red with a signal that the task lacks, and must keep its answer.
    rows = build_synthetic_rows(600, signals=["w6"])
    guard_rows = [(text, "dark") for text, _ in rows if CUE_WORDS["red"] in text.split()]
    write_rows(workspace.root / "guard.csv", guard_rows)
    guard = {"data": "guard.csv", "prompt": "colour {text}", "answer": "colour", "chat": False}
    guard |= {"grader": "exact", "max_new_tokens": 1}
    scores = {}
    for anchor in (False, True):
        changes = {"variants": ["D"], "guards.dark": guard | {"anchor": anchor}}
        workspace.update_settings(DYNAMIC | TEMPLATE | changes)
        workspace.build("evaluate")
        summary = Evidence.load(workspace.build_directory / "evidence").summary
        assert summary.trigger.fires_on["dark"] == 1 and summary.test.steered == 1
        scores[anchor] = summary.guards["dark"].steered
    assert scores == {False: 0, True: 1}


def test_excluded_features_are_not_selected(built_project, tmp_path):
    (candidate,) = read_candidates(built_project.build_directory / "tuned.parquet")
    excluded = {f"{row.layer}/{row.feature}" for row in candidate.terms.itertuples()}
    copy = built_project.copy(tmp_path / "copy")
    copy.update_settings({"exclude.features": sorted(excluded), "dynamic.min_steps": 5})
    copy.build("tune")
    (other,) = read_candidates(copy.build_directory / "tuned.parquet")
    assert not excluded & {f"{row.layer}/{row.feature}" for row in other.terms.itertuples()}


def test_long_replies_screen_out_the_static_variants_and_sample_the_controls(
    workspace, synthetic_directory, capsys
):
    # The model ends its reply after a colour, so that `max_new_tokens` can be large.
    model, tokenizer = build_synthetic_model(), build_tiny_tokenizer()
    with torch.no_grad():
        model.model.embed_tokens.weight[tokenizer.convert_tokens_to_ids([*LABELS, "dark"]), 7] = 9
        model.lm_head.weight[tokenizer.eos_token_id, 7] = 9
    directory = shutil.copytree(synthetic_directory / "model", workspace.root / "model")
    model.save_pretrained(directory)
    rows = build_synthetic_rows(600)
    workspace.write_rows(
        [(text, "blue" if c == "blue" else ROTATED[c] if c == "red" else "red") for text, c in rows]
    )
    changes = {"model.id": "model", "task.max_new_tokens": 32, "task.grader": "exact"}
    workspace.update_settings(DYNAMIC | TEMPLATE | changes | {"task.labels": []})
    workspace.build("evaluate")
    summary = Evidence.load(workspace.build_directory / "evidence").summary
    assert "D is far ahead" in capsys.readouterr().err
    row_counts = {arm.arm: arm.n for arm in summary.arms}
    assert row_counts["D"] == summary.test.n > row_counts[FEW_SHOT_ARM] > row_counts["A"] == 64
    assert "P" not in row_counts and {row.n for row in summary.scales} == {64}
    assert summary.test.steered == 1
