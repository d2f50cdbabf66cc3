"""`init --prompt`, and data outside the project."""

import os
import shutil
import sys
from contextlib import chdir

import pytest
from dvc.repo import Repo

from corrsteer.cli import project as project_commands
from corrsteer.config.loading import load_pack_settings
from corrsteer.data.examples import load_examples
from tests.projects import ProjectFixture
from tests.synthetic_model import build_synthetic_rows, write_rows

COLUMNS = ["--prompt-column", "text", "--answer-column", "colour"]
INIT = ["init", "new", "--data", "rows.csv", *COLUMNS]


@pytest.fixture
def parent(tmp_path):
    write_rows(tmp_path / "rows.csv", build_synthetic_rows(40))
    return ProjectFixture(tmp_path)


def read_task(root):
    return load_pack_settings(ProjectFixture(root).project, "rows").task


@pytest.mark.parametrize(
    "template",
    [
        "Price: ${text}, ${{oops}} ${{a[}} \\${{b}} # not: a comment",
        "  indented\n\t{text}\r\n\x1b\u2028\x85 \n\n",
        "{text}",
        "- 'yes'\n\n---\n *{text} \n&last",
    ],
)
def test_a_template_is_unchanged_by_yaml_and_dvc(parent, template):
    arguments = ["--data", "rows.csv", "--answer-column", "colour", "--prompt", template]
    assert parent.run_cli("init", "new", *arguments).status == 0
    assert read_task(parent.root / "new").prompt == template
    with chdir(parent.root / "new"), Repo() as repository:
        (stage,) = repository.stage.collect("resolve@rows")
        assert stage.params[0].read_params()["packs.rows"]["task"]["prompt"] == template


def test_an_inferred_token_limit_fits_the_context_length(parent, synthetic_directory):
    write_rows(parent.root / "rows.csv", [(f"w{n} w1", 3 * n) for n in range(50)])
    model = synthetic_directory / "model"
    assert parent.run_cli(*INIT, "--grader", "number", "--model", model).status == 0
    assert sum(ProjectFixture(parent.root / "new").run_json("preview")["splits"].values()) == 50


def test_data_outside_the_project_is_read_in_place_and_reported(parent):
    result = parent.run_cli(*INIT)
    assert read_task(parent.root / "new").data == str(parent.root / "rows.csv")
    assert "outside the project" in result.out and "--copy-data" in result.out
    assert "--copy-data" not in parent.run_cli("init", ".", *INIT[2:]).out


@pytest.mark.parametrize("data", ["rows.csv", "."])
def test_a_project_with_copied_data_works_without_the_original(parent, tmp_path_factory, data):
    arguments = ["--data", data, *COLUMNS, "--name", "rows", "--copy-data"]
    assert parent.run_cli("init", "new", *arguments).status == 0
    clone = shutil.move(parent.root / "new", tmp_path_factory.mktemp("elsewhere") / "clone")
    (parent.root / "rows.csv").unlink()
    assert len(load_examples(read_task(clone), clone, 0).table) == 40


def test_a_copy_replaces_no_file(parent):
    existing = parent.root / "new/data/rows.csv"
    existing.parent.mkdir(parents=True)
    existing.write_text("mine")
    result = parent.run_cli(*INIT, "--copy-data")
    assert result.status == 2 and "rows.csv exists" in result.err
    assert existing.read_text() == "mine" and not (parent.root / "new/params.yaml").exists()


@pytest.mark.parametrize(
    ("user_input", "is_copied"), [(b"y\n", True), (b"\n", False), (b"", False)]
)
def test_the_copy_prompt_defaults_to_no_on_timeout(parent, monkeypatch, user_input, is_copied):
    controller, terminal = os.openpty()
    os.write(controller, user_input)
    monkeypatch.setattr(project_commands, "QUESTION_TIMEOUT_SECONDS", 0.2)
    with (
        os.fdopen(controller, "rb", buffering=0) as controller_file,
        os.fdopen(terminal) as stdin,
        os.fdopen(os.dup(terminal), "w") as stdout,
        monkeypatch.context() as patch,
    ):
        patch.setattr(sys, "stdin", stdin)
        patch.setattr(sys, "stdout", stdout)
        project_commands.init_project(
            parent.root / "new", str(parent.root / "rows.csv"), "text", None, "colour"
        )
        assert b"Copy it into the project?" in controller_file.read(4096)
    assert (parent.root / "new/data/rows.csv").exists() == is_copied
