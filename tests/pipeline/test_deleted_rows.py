"""Deleted rows are removed from the build and the cache, and git ignores reports."""

import subprocess

import pandas as pd

from corrsteer.features.shards import read_shard_answers
from tests.projects import PACK
from tests.synthetic_model import build_synthetic_rows


def read_snapshot(workspace):
    return list(pd.read_parquet(workspace.build_directory / "snapshot/prompts.parquet")["message"])


def test_a_deleted_row_is_removed_from_the_snapshot_and_the_caches(workspace):
    workspace.update_settings({"variants": ["T"], "tune.search_steps": 20, "tune.refit_steps": 2})
    workspace.build("tune")
    deleted = pd.read_parquet(workspace.build_directory / "examples/fit.parquet").iloc[0]
    cache = workspace.project.cache / PACK

    def get_cached_ids():
        return {
            answer.id
            for path in cache.rglob("*.safetensors")
            for answer in read_shard_answers(path)
        }

    assert deleted["message"] in read_snapshot(workspace) and deleted["id"] in get_cached_ids()
    assert list(cache.glob("lessons/*/*.json"))
    workspace.write_rows([row for row in build_synthetic_rows(300) if row[0] != deleted["message"]])
    workspace.build("prepare")
    assert deleted["message"] not in read_snapshot(workspace)
    assert deleted["id"] not in get_cached_ids()
    assert not list(cache.glob("lessons/*/*.json"))


def test_new_rows_that_displace_fit_rows_keep_the_snapshot(workspace):
    workspace.update_settings({"task.max_fit": 32})
    workspace.build("prepare")
    snapshot = read_snapshot(workspace)
    workspace.write_rows(build_synthetic_rows(600))
    workspace.build("prepare")
    fit = pd.read_parquet(workspace.build_directory / "examples/fit.parquet")
    assert (
        not set(fit["message"]).issuperset(snapshot[:32]) and read_snapshot(workspace) == snapshot
    )


def test_the_default_report_is_ignored_by_git(workspace):
    def get_git_status():
        return subprocess.check_output(
            ["git", "status", "--porcelain", "-uall"], cwd=workspace.root
        )

    workspace.build()
    status_before = get_git_status()
    for _ in range(2):
        assert workspace.run_cli("report", f"{PACK}/1").status == 0
    assert (workspace.root / f"{PACK}-1.html").is_file() and get_git_status() == status_before
    assert (workspace.root / ".git/info/exclude").read_text().count(".html") == 1
