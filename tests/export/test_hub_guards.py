"""A guard on the Hub is read at the commit that the build resolved, whatever its head is now."""

import json
import os
import subprocess
import sys
from pathlib import Path

from corrsteer.promotion.qualification import GUARD_TAG_PREFIX
from corrsteer.registry.client import open_store
from corrsteer.registry.references import resolve_version
from tests.hub import serve_hub
from tests.projects import PACK, ProjectFixture
from tests.synthetic_model import build_synthetic_rows, write_rows


def build_then_commit(root, later_files, later_commit):
    """Runs in a subprocess, since the Hub's clients read their endpoint at import."""
    workspace = ProjectFixture(Path(root))
    workspace.build()
    Path(later_files).rename(later_commit)
    workspace.run_gate()
    print(json.dumps(workspace.run_json("export", f"{PACK}/2", "--output", "pack.gguf")))


def test_the_export_and_the_champion_ignore_a_later_commit_of_a_guard(workspace, tmp_path):
    workspace.update_settings({"variants": ["A"], "calibrate.scales": [1]})
    workspace.build()
    assert workspace.run_gate()[1].outcome == "promoted"

    # The packs break every answer at the first commit, and none at the later one.
    repository, later_files = tmp_path / "hub/someone/guard", tmp_path / "later"
    for directory, row_count, answer in ((repository, 80, "dark"), (later_files, 50, "w9")):
        directory.mkdir(parents=True)
        rows = [(text, answer) for text, _ in build_synthetic_rows(row_count, signals=["w4"])]
        write_rows(directory / "train.csv", rows)
    guard = {"data": "someone/guard", "prompt": "{text}", "answer": "colour", "chat": False}
    workspace.update_settings(
        {"calibrate.scales": [1.5], "guards.silence": guard | {"max_new_tokens": 1}}
    )
    with serve_hub(tmp_path / "hub") as environment:
        arguments = [workspace.root, later_files, f"{repository}@{'d' * 40}"]
        output = subprocess.check_output(
            [sys.executable, "-m", "tests.export.test_hub_guards", *arguments],
            cwd=Path(__file__).parents[2],
            env=os.environ | environment,
        )

    reasons = json.loads(output.splitlines()[-1])["reasons"]
    assert any(reason.startswith("guard silence: -100.0 points") for reason in reasons)
    with open_store(workspace.project) as store:
        measurement = json.loads(
            resolve_version(store, f"{PACK}/1").tags[GUARD_TAG_PREFIX + "silence"]
        )
    assert measurement["result"]["n"] == 80


if __name__ == "__main__":
    build_then_commit(*sys.argv[1:])
