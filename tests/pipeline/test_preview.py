"""`preview` accepts and refuses what the build does, and lists the rows that are set aside."""

import json
import os
import subprocess
import sys

import pytest

from corrsteer.errors import InputError
from corrsteer.utils.io import PACKAGE_DIRECTORY
from tests.synthetic_model import build_synthetic_rows, write_rows

LONG_PROMPT = "w20 " * 300
EXACT = {"task.grader": "exact", "task.labels": [], "task.max_new_tokens": 2}
GUARD = {"data": "guard.csv", "prompt": "{text}", "answer": "colour", "chat": False}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"task.sample": 0.02}, "too few examples"),
        ({"task.group": "colour"}, "groups in its test split|too few examples"),
        ({"task.system": LONG_PROMPT}, "300 of 300 rows cannot be used.*prompt is too long"),
        ({"task.max_new_tokens": 256}, "fills the model's context length"),
        ({"saes.layers": [99]}, r"layers names \[99\]"),
        ({"saes.folder": "flows"}, "holds no SAE"),
        ({"general_prompts": {"data": "few.csv", "column": "text"}}, "too few to anchor"),
        ({"guards.other": GUARD}, "guard.csv is not a file"),
        (EXACT | {"task.grader": "checks:missing"}, "missing"),
    ],
)
def test_preview_refuses_with_the_error_of_the_build(workspace, settings, expected):
    write_rows(workspace.root / "few.csv", build_synthetic_rows(30))
    (workspace.root / "checks.py").write_text("def present(reply, answer):\n    return 1\n")
    workspace.update_settings(settings)
    with pytest.raises(InputError, match=expected) as error:
        workspace.build("prepare")
    result = workspace.run_cli("preview")
    assert result.status == 2 and str(error.value) in result.err


def test_a_label_longer_than_a_reply_is_refused_and_not_dropped(workspace):
    workspace.write_rows([*build_synthetic_rows(300), ("w21 w22", "red or green")])
    workspace.update_settings(
        {"task.labels": ["red", "green", "blue", "red or green"], "task.max_new_tokens": 2}
    )
    result = workspace.run_cli("preview")
    assert result.status == 2 and "Set max_new_tokens to 3 or more" in result.err


def test_preview_lists_the_rows_that_the_build_sets_aside(workspace):
    workspace.write_rows(
        [(LONG_PROMPT, "red"), *build_synthetic_rows(300), ("w21 w22", "red or green")]
    )
    write_rows(workspace.root / "guard.csv", [*build_synthetic_rows(20), ("w21", "")])
    workspace.update_settings(EXACT | {"guards.other": GUARD})
    preview = workspace.run_json("preview")
    assert preview["set_aside"] == {
        "prompt is too long": 1,
        "answer is longer than a reply may be": 1,
    }
    assert [(row["guard"], row["file"], row["line"]) for row in preview["set_aside_rows"]] == [
        (None, "rows.csv", 2),
        (None, "rows.csv", 303),
        ("other", "guard.csv", 22),
    ]
    listing = workspace.run_cli("preview", "--set-aside").out
    assert "rows.csv, line 2: prompt is too long: it has 301 tokens" in listing
    assert "guard.csv, line 22: no answer" in listing
    workspace.build("prepare")
    metrics = json.loads((workspace.build_directory / "metrics/prepare.json").read_text())
    assert metrics == preview["splits"] | {"set_aside": 2}


def test_preview_imports_no_torch_and_leaves_transformers_usable(workspace):
    code = (
        "import sys; from corrsteer.cli.project import preview_pack\n"
        "preview_pack(as_json=True)\n"
        "assert 'torch' not in sys.modules\n"
        "from transformers.utils import is_torch_available; assert is_torch_available()"
    )
    environment = os.environ | {"PYTHONPATH": str(PACKAGE_DIRECTORY.parent)}
    result = subprocess.run(
        [sys.executable, "-c", code],
        cwd=workspace.root,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert json.loads(result.stdout) == workspace.run_json("preview")
