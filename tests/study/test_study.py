"""The study on the synthetic model, whose one relevant feature is known."""

import json

import pytest
import transformers as hf
from ruamel.yaml import YAML

from corrsteer.engine.engine import Engine
from corrsteer.pipeline.runner import run_stage
from corrsteer.registry.client import open_store
from corrsteer.registry.references import resolve_version
from corrsteer.registry.studies import STUDY_TAG, load_study
from corrsteer.study import workflow
from corrsteer.study.ablations import find_pareto_front
from corrsteer.study.settings import ExperimentName
from tests.classifiers import save_classifier
from tests.projects import PACK, ProjectFixture
from tests.synthetic_model import PLANTED, build_synthetic_rows
from tests.tiny_models import LAYER_COUNT

METRIC_KEYS = {"low", "high", "gain_low", "gain_high", "fixed", "broken", "ser"}


@pytest.fixture(scope="module")
def built_project(tmp_path_factory, synthetic_directory, empty_store):
    """Two packs, built without DVC, which avoids each stage's import time."""
    workspace = ProjectFixture.create(
        tmp_path_factory.mktemp("s") / "p",
        synthetic_directory,
        build_synthetic_rows(300),
        empty_store,
    )
    yaml = YAML(typ="safe")
    params = yaml.load(workspace.root / "params.yaml")
    params["packs"]["twin"] = json.loads(json.dumps(params["packs"][PACK])) | {"seed": 1}
    yaml.dump(params, workspace.root / "params.yaml")
    guard = params["packs"][PACK]["task"] | {"sample": 0.2}
    workspace.update_settings({"variants": ["S", "A", "P", "T"], "guards.again": guard})
    workspace.build()
    workspace.build("calibrate", "twin")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workflow, "reproduce_stage", lambda *_: False)
        yield workspace


@pytest.fixture(scope="module")
def parts(built_project, synthetic_directory, tmp_path_factory):
    encoder = save_classifier(tmp_path_factory.mktemp("encoder"), ["a"], hf.BertModel)
    options = ["--base-model", synthetic_directory / "model", "--lora-epochs", 6]
    options += ["--lora-rate", 0.02, "--embedding-model", encoder]
    return built_project.run_json("study", PACK, *options)["parts"]


def index_rows(part):
    return {row["name"]: row for row in part["rows"]}


def test_every_part_has_rows_with_intervals_and_answer_changes(parts):
    assert list(parts) == list(ExperimentName)
    for name, part in parts.items():
        assert part["rows"], name
        for row in part["rows"]:
            assert set(row) >= METRIC_KEYS
            assert row["low"] <= row["steered"] + 1e-9 <= row["high"] + 2e-9
            assert (
                row["gain_low"]
                <= row["steered"] - row["unsteered"] + 1e-9
                <= row["gain_high"] + 2e-9
            )


def test_selectors_find_the_relevant_feature_only_where_it_activates(parts):
    rows = index_rows(parts["baselines"])
    for method in ("correlation", "SPARE", "DSG", "CAA", "CAA on the whole stream"):
        assert rows[f"{method}, generation"]["steered"] == 1, method
    # The signal is the last prompt token, so the context holds no trace of it.
    assert rows["correlation, context"]["steered"] < 1
    assert rows["the pack"]["unsteered"] == pytest.approx(1 / 3, abs=0.1)


def test_the_layer_ablation_uses_each_layers_best_feature(parts):
    assert list(index_rows(parts["layers"])) == [
        f"layer {n}, feature {PLANTED}" for n in range(LAYER_COUNT)
    ]


def test_the_sweep_starts_unsteered_and_marks_the_pareto_front(parts):
    rows = index_rows(parts["sweep"])
    assert rows["scale 0"]["gain"] == rows["scale 0, guard again"]["gain"] == 0
    assert rows["scale 1"]["pareto"] and not rows["scale 0"]["pareto"]


def test_the_pareto_front_excludes_only_dominated_points():
    points = [(1, 0), (0, 1), (0.5, 0.5), (0.5, 0.5), (0.5, 0.4), (0, 0.9)]
    assert find_pareto_front(points) == [True, True, True, True, False, False]


def test_transfer_excludes_the_source_packs_training_rows(parts, built_project):
    transferred, in_task = (
        index_rows(parts["transfer"])[f"twin on {PACK}, A"],
        parts["layers"]["rows"][0],
    )
    assert 0 < transferred["n"] < in_task["n"]
    assert transferred["steered"] == 1


def test_other_seeds_have_other_splits_and_find_the_same_feature(parts):
    rows, notes = index_rows(parts["seeds"]), parts["seeds"]["notes"]
    assert len({rows[f"A, seed {seed}"]["unsteered"] for seed in range(3)}) > 1
    assert "A: 100.0 ± 0.0% over 3 seeds. Two seeds share 100% of their features." in notes
    assert "Published" not in " ".join(notes)


def test_lora_is_compared_with_the_original_model_and_steered_lora_with_lora(parts):
    rows = index_rows(parts["finetuning"])
    assert rows["LoRA"]["unsteered"] == rows["the pack"]["unsteered"]
    assert rows["LoRA"]["gain"] > 0.2
    assert rows["LoRA + the pack"]["unsteered"] == rows["LoRA"]["steered"]
    assert rows["T"]["seconds"] > 0 and rows["LoRA"]["bytes"] > 0


def test_parts_are_nested_runs_and_reach_the_report(parts, built_project, tmp_path):
    with open_store(built_project.project) as store:
        version = resolve_version(store, f"{PACK}/latest")
        parent = store.client.get_run(version.evidence_run).data.tags[STUDY_TAG]
        nested = store.client.search_runs(
            [store.get_experiment_id(PACK)], f"tags.mlflow.parentRunId = '{parent}'"
        )
    metrics = {run.info.run_name: run.data.metrics for run in nested}
    assert set(metrics) == set(ExperimentName)
    assert metrics["sweep"]["scale_1.steered"] == index_rows(parts["sweep"])["scale 1"]["steered"]
    assert version.aliases == []
    assert built_project.run_cli("report", version, "--output", tmp_path / "r.html").status == 0
    assert "CAA on the whole stream, context" in (tmp_path / "r.html").read_text()


def test_rerunning_a_part_uses_cached_statistics_and_keeps_the_other_parts(
    parts, built_project, monkeypatch
):
    generate = Engine.generate

    def generate_without_recording(*arguments, record=(), **options):
        assert not record
        return generate(*arguments, **options)

    monkeypatch.setattr(Engine, "generate", generate_without_recording)
    rerun = built_project.run_json("study", PACK, "--part", "baselines")["parts"]
    assert list(rerun) == ["baselines"]
    assert rerun["baselines"]["rows"] == parts["baselines"]["rows"]
    with open_store(built_project.project) as store:
        assert set(load_study(store, resolve_version(store, f"{PACK}/latest"))) == set(
            ExperimentName
        )


@pytest.mark.parametrize(
    ("selector", "activations", "steered"),
    [("spare", "generation", True), ("caa", "all", True), ("dsg", "context", False)],
)
def test_a_pack_uses_the_configured_selector_and_activations(
    workspace, selector, activations, steered
):
    workspace.update_settings({"selector": selector, "activations": activations})
    workspace.build("calibrate")
    features = workspace.run_json("show", workspace.build_directory / "pack")["features"]
    assert {feature["chosen_by"] for feature in features} == {selector}
    assert (PLANTED in {feature["feature"] for feature in features}) == steered


def test_the_study_builds_and_registers_a_pack_that_is_not_built(workspace, monkeypatch):
    def run_in_process(project, stage, pack, _log):
        run_stage(project, f"{stage}@{pack}")

    monkeypatch.setattr(workflow, "reproduce_stage", run_in_process)
    workspace.update_settings({"variants": ["S"]})
    result = workspace.run_json("study", PACK, "--part", "sweep")
    expected = workspace.run_json("show", f"{PACK}/{result['version']}")["test"]["steered"]
    assert index_rows(result["parts"]["sweep"])["scale 1"]["steered"] == expected


def test_each_part_is_printed_and_an_empty_part_keeps_the_earlier_result(parts, built_project):
    result = built_project.run_cli("study", PACK, "--part", "pooling", "--part", "base")
    assert "all tokens" in result.out and "SER" in result.out and "--base-model" in result.out
    with open_store(built_project.project) as store:
        assert load_study(store, resolve_version(store, f"{PACK}/latest"))["base"] == parts["base"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--part", "sweep", "--skip", "sweep"], "no part"),
        (["--part", "swep"], "sweep"),
        (["--base-model", "./nowhere"], "nowhere"),
    ],
)
def test_bad_options_are_refused_before_any_part_runs(built_project, options, cause):
    result = built_project.run_cli("study", PACK, *options)
    assert result.status == 2 and cause in result.err and "studying" not in result.err
