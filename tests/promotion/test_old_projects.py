"""Projects and their registries as earlier code wrote them: two versions, promoted in turn.

Format 1 is from commit e672a79, and format 2 from release 0.1.0, without its images and reports.
Never regenerate these archives: every later release must open them.
"""

import tarfile
from pathlib import Path

import pytest

from tests.projects import PACK, ProjectFixture
from tests.synthetic_model import HARD_SIGNALS, SIGNALS, build_synthetic_rows


@pytest.mark.parametrize("version", [1, 2])
def test_an_old_project_supports_every_command_and_a_new_challenger(tmp_path, version):
    with tarfile.open(Path(__file__).with_name(f"format_{version}_project.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    workspace = ProjectFixture(tmp_path)
    shown = workspace.run_json("show", PACK)
    assert (shown["version"], shown["test"]["steered"], shown["gate"]["passed"]) == (2, 1, True)
    assert [move["version"] for move in workspace.run_json("history", PACK)["history"]] == [1, 2]
    assert workspace.run_json("generate", PACK, "w30 w31 w2 w7") == {"steered": "green"}
    assert workspace.run_json("evaluate", PACK, "--data", "rows.csv")["steered"] == 1
    assert (
        workspace.run_cli("pull", PACK, "pulled").status
        == workspace.run_cli("verify", "pulled").status
        == 0
    )
    assert workspace.run_cli("report", PACK).status == 0
    assert workspace.run_json("rollback", PACK)["version"] == 1

    workspace.write_rows(build_synthetic_rows(300, [*SIGNALS, *HARD_SIGNALS]))
    workspace.build()
    verdict = workspace.run_json("check", f"{PACK}/latest")
    assert verdict["passed"] and verdict["checks"][-1]["rule"] == "against version 1"
