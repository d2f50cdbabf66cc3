"""The commands that create a project and use a pack."""

import shutil
from pathlib import Path

import pytest

import corrsteer
from tests.projects import PACK, ProjectFixture
from tests.synthetic_model import build_synthetic_model, build_synthetic_rows, write_rows
from tests.tiny_models import build_tiny_tokenizer


@pytest.fixture(scope="module")
def promoted(tmp_path_factory, synthetic_directory, empty_store):
    root = tmp_path_factory.mktemp("promoted") / "100% mine?"
    workspace = ProjectFixture.create(
        root, synthetic_directory, build_synthetic_rows(300), empty_store
    )
    workspace.build()
    assert workspace.run_cli("promote", f"{PACK}/latest").status == 0
    return workspace


@pytest.mark.parametrize(
    "reference", [PACK, f"{PACK}@champion", f"{PACK}/1", f"{PACK}/latest", f"models:/{PACK}/1"]
)
def test_every_reference_syntax_resolves_to_the_version(promoted, reference):
    document = promoted.run_json("show", reference)
    assert (document["name"], document["version"], document["aliases"]) == (PACK, 1, ["champion"])
    assert set(document["test"]) >= {"n", "unsteered", "steered", "fixed", "broken", "p"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "colors"], 'No pack is registered as "colors". The registry has: colours'),
        (["show", f"{PACK}/7"], "has no version 7"),
        (["show", "x' OR '1"], "is not a pack"),
        (["verify", "rows.csv"], "is not a directory"),
        (["rollback", PACK], "nothing to roll back to"),
        (["promote", PACK, "--force"], "--force needs --reason"),
        (["pull", PACK, "."], "holds something other than a pack"),
        (["evaluate", PACK, "--data", "none.csv"], "is not a file"),
        (["generate", PACK, "w0", "--scale", "nan"], "finite"),
        (["init", "."], "already has params.yaml"),
        (["init", "new", "--name", "../up"], "cannot name a pack"),
        (["init", "new", "--data", "rows.csv"], "go together"),
        (
            ["init", "new", "--data", "rows.csv", "--prompt-column=colour", "--answer-column=text"],
            "Check which columns",
        ),
    ],
)
def test_bad_input_exits_with_2_and_names_the_cause(promoted, arguments, message):
    result = promoted.run_cli(*arguments)
    assert (result.status, result.out) == (2, "") and message in result.err
    assert not (promoted.root / "new").exists()


def test_generate_compares_with_the_unsteered_model(promoted):
    assert promoted.run_json("generate", PACK, "w30 w31 w2 w4", "--compare") == {
        "unsteered": "dark",
        "steered": "green",
    }
    assert promoted.run_cli("generate", PACK, "w30 w31 w2 w4", "--scale", "0").out == "dark\n"


def test_evaluate_counts_changes_on_another_file(promoted, tmp_path):
    rows = [("w30 w1 w0", "red"), ("w30 w2 w4", "green"), ("w30 w3 w5", "blue")]
    data = write_rows(tmp_path / "other.csv", rows, header=("question", "truth"))
    columns = ["--prompt-column", "question", "--answer-column", "truth"]
    result = promoted.run_json("evaluate", PACK, "--data", data, *columns)
    assert [result[key] for key in ("n", "steered", "fixed", "broken", "p")] == [3, 1, 2, 0, 0.25]


def test_evaluate_reports_held_out_rows_first(promoted):
    splits = promoted.run_json("preview")["splits"]
    result = promoted.run_json("evaluate", PACK, "--data", "rows.csv")
    assert (result["n"], result["unseen"]["n"]) == (sum(splits.values()), splits["test"])
    first, second = promoted.run_cli("evaluate", PACK, "--data", "rows.csv").out.splitlines()
    assert f"on {splits['test']} examples" in first
    assert f"chosen on {splits['fit'] + splits['validation']} of these rows" in second


def test_a_pack_pulled_from_a_moved_project_steers_a_transformers_model(promoted, tmp_path):
    moved = ProjectFixture(promoted.root.rename(promoted.root.with_name("moved")))
    try:
        moved.run("corrsteer", "pull", f"models:/{PACK}@champion", tmp_path / "pack")
    finally:
        moved.root.rename(promoted.root)
    pack = corrsteer.load_pack(tmp_path / "pack")
    model, tokenizer = build_synthetic_model(), build_tiny_tokenizer()
    with pack.steer(model):
        output = model.generate(**pack.inputs(tokenizer, ["w3 w4", "w40 w1 w5"]), **pack.decoding)
    assert tokenizer.batch_decode(output[:, -1:]) == ["blue", "red"]


def test_a_pulled_directory_does_not_shadow_the_registry(promoted):
    assert promoted.run_cli("pull", PACK, PACK).status == 0
    try:
        result = promoted.run_cli("pull", PACK, PACK)
        assert result.status == 2 and f"Write ./{PACK} for the directory" in result.err
        assert promoted.run_json("show", f"./{PACK}")["version"] is None
        assert promoted.run_json("show", f"models:/{PACK}")["version"] == 1
    finally:
        shutil.rmtree(promoted.root / PACK)


def test_a_setting_outside_its_pack_is_rejected(workspace):
    with (workspace.root / "params.yaml").open("a") as params:
        params.write("gate: {min_gain: 0.9}\n")
    assert "gate is outside any pack" in workspace.run_cli("preview").err


def test_a_pulled_pack_contains_no_example_text(promoted, tmp_path):
    promoted.run_cli("pull", PACK, tmp_path)
    # MLflow's tools download the pack together with the MLflow model's files.
    (model,) = promoted.project.store.parent.rglob("MLmodel")
    files = [*tmp_path.iterdir(), *filter(Path.is_file, model.parent.rglob("*"))]
    content = "".join(path.read_text(errors="replace") for path in files)
    content += corrsteer.load_pack(tmp_path).features.to_json()
    assert "top_examples" in content
    assert not [text for text, _ in build_synthetic_rows(300) if text in content]


def test_preview_loads_no_weights(workspace, synthetic_directory, tmp_path):
    shutil.copytree(
        synthetic_directory / "model", tmp_path / "model", ignore=lambda *_: ["model.safetensors"]
    )
    workspace.update_settings({"model.id": str(tmp_path / "model")})
    preview = workspace.run_json("preview")
    assert sum(preview["splits"].values()) == 300
    assert preview["labels"] == ["blue", "green", "red"] and len(preview["examples"]) == 3


def test_a_misspelled_setting_gets_a_suggestion(workspace):
    workspace.update_settings({"gate.min_gian": 0.1})
    result = workspace.run_cli("preview")
    assert result.status == 2
    assert "packs.colours.gate.min_gian: no such setting. Did you mean min_gain?" in result.err
