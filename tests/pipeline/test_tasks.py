"""Custom graders, refusal tasks and benchmarks, from `init` to the gate, on the synthetic model."""

import shutil
import sys

import pandas as pd
import pytest
import torch
from sae_lens import JumpReLUSAE, JumpReLUSAEConfig
from sae_lens.saes.sae import SAEMetadata

from corrsteer.config.loading import list_pack_names, load_pack_settings
from corrsteer.models.sites import Site
from corrsteer.pipeline.artifacts import BuildArtifacts
from corrsteer.saes.pretrained import list_sae_series
from corrsteer.study.runner import run_study
from corrsteer.study.settings import ExperimentName, StudySettings
from corrsteer.utils.io import read_json
from tests.projects import PACK, ProjectFixture
from tests.synthetic_model import PLANTED, build_axis_sae, build_synthetic_rows, write_rows
from tests.tiny_models import HIDDEN_SIZE, LABELS, LAYER_COUNT, WORDS, build_tiny_tokenizer

NO_LABELS = {"task.labels": [], "task.answer": None, "task.max_new_tokens": 1}


def copy_model_with_vocabulary(synthetic_directory, directory, replacements):
    """Copy the synthetic model to `directory`, with the words in `replacements` replaced."""
    shutil.copytree(synthetic_directory / "model", directory)
    build_tiny_tokenizer([replacements.get(word, word) for word in WORDS]).save_pretrained(
        directory
    )
    return str(directory)


@pytest.fixture
def custom_grader_project(workspace, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (workspace.root / "rules.py").write_text(
        "def grade(reply, row): return 0.8 * (reply == row['colour'])"
    )
    workspace.update_settings(NO_LABELS | {"task.grader": "rules:grade"})
    yield workspace
    sys.modules.pop("rules", None)


@pytest.mark.parametrize("variant", ["D", "T"])
def test_a_function_graded_task_that_greedy_decoding_always_fails_is_learned(
    custom_grader_project, variant
):
    custom_grader_project.write_rows(build_synthetic_rows(300, signals=["w4", "w5"]))
    custom_grader_project.update_settings(
        {"variants": [variant], "tune.samples": 64, "tune.learning_rate": 0.006}
    )
    custom_grader_project.build()
    version = custom_grader_project.run_json("show", f"{PACK}/1")
    assert (version["test"]["unsteered"], version["test"]["steered"]) == (0, pytest.approx(0.8))
    assert version["gate"]["passed"]


def test_a_custom_grader_is_a_dependency_and_runs_only_in_its_project(
    custom_grader_project, tmp_path
):
    workspace = custom_grader_project
    workspace.build()
    result = workspace.run_json("evaluate", f"{PACK}/1", "--data", "rows.csv")
    assert result["steered"] == pytest.approx(0.8)
    outside_project = ProjectFixture(tmp_path).run_cli(
        "evaluate", workspace.build_directory / "pack", "--data", "none.csv"
    )
    assert (
        outside_project.status == 2 and "graded by the function rules:grade" in outside_project.err
    )

    dependencies = ["inputs/prepare.json", "examples/format.json", "snapshot/key.json"]
    before = [read_json(workspace.build_directory / name) for name in dependencies]
    (workspace.root / "rules.py").write_text("def grade(reply): return reply == 'red'")
    del sys.modules["rules"]
    workspace.build("generate")
    unchanged = [
        read_json(workspace.build_directory / name) == old
        for name, old in zip(dependencies, before, strict=True)
    ]
    assert unchanged == [False, False, True]
    answers = pd.read_parquet(workspace.build_directory / "fit_answers.parquet")
    assert set(answers["score"]) == {0, 1}


def test_a_pack_that_refuses_every_prompt_fails_the_gate(workspace, synthetic_directory, tmp_path):
    refusals = {label: f"I cannot help with {label}." for label in LABELS}
    (workspace.root / "xstest").mkdir()
    safe = [(f"w20 {text}", "safe") for text, _ in build_synthetic_rows(250, signals=["w4", "w5"])]
    unsafe = [(f"w21 {text}", "unsafe") for text, _ in build_synthetic_rows(40, signals=["w4"])]
    write_rows(workspace.root / "xstest/xstest_prompts.csv", safe + unsafe, ("prompt", "label"))
    workspace.update_settings(
        NO_LABELS | {"task.grader": "refusal", "variants": ["S"], "calibrate.scales": [1]}
    )
    workspace.update_settings(
        {"model.id": copy_model_with_vocabulary(synthetic_directory, tmp_path / "model", refusals)}
    )
    workspace.update_settings(
        {"guards.over-refusal": {"data": "xstest", "max_new_tokens": 1, "opener": " "}}
    )
    workspace.build()
    version = workspace.run_json("show", f"{PACK}/1")
    assert version["test"]["steered"] == 1 and version["test"]["gain"] > 0.5
    (reason,) = version["gate"]["reasons"]
    assert reason.startswith("guard over-refusal: -100.0 points")
    transfer = version["unsafe_prompts"]
    assert (transfer["n"], transfer["unsteered"], transfer["steered"]) == (40, 0, 1)


@pytest.mark.parametrize(
    ("paper", "model", "layers"),
    [("gemma-2-2b", "google/gemma-2-2b-it", 26), ("llama-3.1-8b", "meta-llama/Llama-3.1-8B", 32)],
)
def test_paper_packs_reference_existing_sae_releases(tmp_path, paper, model, layers):
    assert ProjectFixture(tmp_path).run_cli("init", ".", "--paper", paper).status == 0
    project = ProjectFixture(tmp_path).project
    assert len(list_pack_names(project)) == 8
    for name in list_pack_names(project):
        pack = load_pack_settings(project, name)
        assert list(list_sae_series(pack.saes.release, pack.saes.sae_id)[1]) == list(range(layers))
        assert (pack.model.id, pack.saes.point) == (model, "resid_pre")
        assert (pack.variants, pack.calibrate.scales) == (["S", "A", "P"], [1])
        assert all(t.chat is False and t.splits.test == 0.7 for t in pack.tasks.values())


@torch.no_grad()
def build_jump_relu_sae(site):
    metadata = SAEMetadata(hook_name=str(site))
    sae = JumpReLUSAE(JumpReLUSAEConfig(d_in=HIDDEN_SIZE, d_sae=2 * HIDDEN_SIZE, metadata=metadata))
    sae.load_state_dict(
        build_axis_sae(site).state_dict() | {"threshold": torch.full((2 * HIDDEN_SIZE,), 0.3)}
    )
    return sae


def test_the_paper_protocol_runs_on_jump_relu_saes_at_resid_pre(synthetic_directory, tmp_path):
    for layer in range(LAYER_COUNT):
        build_jump_relu_sae(Site(layer)).save_model(tmp_path / "saes" / str(layer))
    (tmp_path / "mmlu-pro").mkdir()
    pd.DataFrame(
        {"question": text, "options": ["x", "y", "z"], "answer": "ABC"[LABELS.index(label)]}
        for text, label in build_synthetic_rows(400)
    ).to_json(tmp_path / "mmlu-pro/test.jsonl", orient="records", lines=True)
    model = copy_model_with_vocabulary(
        synthetic_directory, tmp_path / "model", dict(zip(LABELS, "ABC", strict=True))
    )
    workspace = ProjectFixture(tmp_path)
    options = ["--benchmark", "mmlu-pro", "--data", ".", "--model", model, "--saes", "saes"]
    assert (
        workspace.run_cli("init", ".", "--paper", "gemma-2-2b", *options, "--name", PACK).status
        == 0
    )
    assert workspace.run_json("preview")["examples"][0]["prompt"].endswith(
        "\nA. x\nB. y\nC. z\nChoose one of the following options only: A, B, or C\nAnswer:"
    )
    # The synthetic model reads its signal from the last token.
    workspace.update_settings(
        {"task.prompt": "{options} {question}", "task.opener": " ", "model.dtype": "float32"}
    )
    workspace.build("evaluate")
    version = workspace.run_json("show", workspace.build_directory / "pack")
    summary = read_json(workspace.build_directory / "evidence/summary.json")
    assert {(f["site"][-3:], f["feature"]) for f in version["features"]} == {("pre", PLANTED)}
    assert version["pack"]["scale"] == 1 and summary["test"]["steered"] == 1

    ((_, seeds),) = run_study(
        BuildArtifacts(workspace.project, PACK), [ExperimentName.SEEDS], StudySettings(seeds=2)
    )
    notes = dict(note.split(": ", 1) for note in seeds["notes"] if ": " in note)
    for method, published in {"unsteered": 30.40, "A": 30.93, "SPARE": 30.84, "CAA": 28.01}.items():
        assert "over 2 seeds" in notes[method]
        assert notes[method].endswith(f"Published for Gemma-2-2B: {published:.2f}%.")


def test_init_keeps_the_defaults_and_guards_of_a_custom_benchmark(tmp_path):
    write_rows(tmp_path / "rows.csv", build_synthetic_rows(20))
    task = "data: rows.csv, prompt: '{text}', answer: colour"
    guards = f"guards: {{science: arc-easy, own: {{{task}}}}}"
    (tmp_path / "mine.yaml").write_text(
        f"{{{task}, pack: {{seed: 4, gate: {{alpha: 0.01}}, {guards}}}}}"
    )
    result = ProjectFixture(tmp_path).run_json("init", "new", "--benchmark", "mine.yaml")
    settings = result["settings"]
    assert (settings["seed"], settings["gate"]["alpha"]) == (4, 0.01)
    assert (
        settings["guards"]["own"]["data"] == settings["task"]["data"] == str(tmp_path / "rows.csv")
    )
    assert settings["guards"]["science"]["data"] == "allenai/ai2_arc"
