"""A project keeps its registry, and detects one that is missing, stale or different."""

import hashlib
import shutil
from pathlib import Path

import pytest
from mlflow import MlflowClient

from corrsteer.errors import InputError
from corrsteer.pipeline.runner import run_stage
from corrsteer.project import Project
from corrsteer.registry.preflight import check_registry_before_refit
from corrsteer.registry.project_record import (
    PackRecord,
    find_local_path,
    list_record_paths,
    write_record,
)
from corrsteer.registry.sqlite import build_sqlite_uri
from corrsteer.utils.io import hash_file, read_json
from tests.projects import PACK, ProjectFixture
from tests.registry.helpers import (
    assert_fails,
    clone_project,
    commit_all,
    extract_released_project,
    get_client,
    get_state,
    register_and_gate,
    run_git,
)
from tests.synthetic_model import build_synthetic_rows

RESOLUTIONS = ("MLFLOW_TRACKING_URI", "corrsteer restore FILE", "corrsteer adopt-registry")


def test_git_clean_keeps_versions_history_and_pause(workspace):
    run_git(workspace.root, "add", "params.yaml", "dvc.yaml", "rows.csv")
    workspace.run_json("rollback", PACK)
    expected = get_state(workspace)
    run_git(workspace.root, "clean", "-xfd")
    assert not workspace.build_directory.exists() and get_state(workspace) == expected


@pytest.mark.parametrize("flags", ["-xfd", "-Xfd"])
def test_any_command_protects_a_released_store_in_a_subdirectory(tmp_path, flags):
    workspace = extract_released_project(tmp_path / "services/routing")
    (tmp_path / ".gitignore").write_text("mlflow/\n**/store/\n")
    run_git(tmp_path, "init")
    commit_all(tmp_path)
    workspace.run_cli("--help")
    run_git(tmp_path, "clean", flags)
    assert [move["version"] for move in workspace.run_json("history", PACK)["history"]] == [1, 2]


def test_a_store_removed_with_the_uncommitted_record_is_reported_missing(workspace):
    run_git(workspace.root, "add", "params.yaml", "dvc.yaml", "rows.csv")
    run_git(workspace.root, "clean", "-xffd")
    assert_fails(workspace, ["list"], "missing", *RESOLUTIONS)


def test_a_clone_reads_and_promotes_nothing_until_it_adopts_a_registry(workspace, tmp_path):
    clone = clone_project(workspace, tmp_path / "clone")
    for command in (["list"], ["check", PACK], ["promote", f"{PACK}/1"], ["backup", "file"]):
        assert_fails(clone, command, "missing", *RESOLUTIONS)
    with pytest.raises(InputError, match="missing"):
        check_registry_before_refit(clone.project, PACK)
    shutil.copytree(workspace.build_directory, clone.build_directory)
    run_stage(clone.project, f"register@{PACK}")
    assert read_json(clone.build_directory / "version.json")["version"] is None
    assert not clone.project.store.exists()

    shutil.copytree(workspace.project.store.parent, clone.project.store.parent)
    assert get_state(clone) == get_state(workspace)


def test_a_new_registry_does_not_promote_the_pack_that_was_rolled_back(workspace, empty_store):
    workspace.run_json("rollback", PACK)
    shutil.copy(empty_store, workspace.project.store)
    assert_fails(workspace, ["list"], "no such model", *RESOLUTIONS)
    assert workspace.run_json("adopt-registry")["outdated_packs"] == [PACK]
    assert register_and_gate(workspace) == "rolled back"
    assert workspace.run_json("promote", f"{PACK}/1")["outcome"] == "promoted"


def test_dvc_lock_is_the_record_of_a_released_project(workspace, tmp_path):
    for path in list_record_paths(workspace.project):
        path.unlink()
    md5 = hashlib.md5((workspace.build_directory / "version.json").read_bytes()).hexdigest()
    (workspace.root / "dvc.lock").write_text(
        f"schema: '2.0'\nstages:\n  register@{PACK}:\n    cmd: corrsteer stage\n    outs:\n"
        f"    - path: data/build/{PACK}/version.json\n      hash: md5\n"
        f"      md5: {md5}\n"
    )
    clone = clone_project(workspace, tmp_path / "clone")
    assert_fails(clone, ["list"], "missing")
    assert len(get_state(workspace)[0]) == 2
    shutil.copytree(workspace.project.store.parent, clone.project.store.parent)
    get_client(clone).delete_model_version(PACK, "2")
    assert_fails(clone, ["list"], "lacks the version that dvc.lock records")


def test_a_stale_copy_of_the_store_is_refused_after_git_reverts_the_record(workspace):
    commit_all(workspace.root)
    stale = workspace.project.store.read_bytes()
    workspace.run_json("rollback", PACK)
    run_git(workspace.root, "checkout", ".")
    workspace.project.store.write_bytes(stale)
    assert_fails(workspace, ["promote", f"{PACK}/2"], "stale", *RESOLUTIONS)


def test_another_registry_with_the_same_pack_name_is_refused(workspace, tmp_path, monkeypatch):
    other = extract_released_project(tmp_path / "other")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", build_sqlite_uri(other.project.store))
    assert_fails(workspace, ["rollback", PACK], "another registry", *RESOLUTIONS)
    with pytest.raises(InputError, match="another registry"):
        check_registry_before_refit(workspace.project, "a-new-pack")


def test_mlflow_registry_uri_holds_the_models(workspace, tmp_path, empty_store, monkeypatch):
    registry_uri = build_sqlite_uri(Path(shutil.copy(empty_store, tmp_path / "models.db")))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", build_sqlite_uri(workspace.project.store))
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", registry_uri)
    workspace.run_json("adopt-registry")
    assert register_and_gate(workspace) == "promoted"
    client = MlflowClient(registry_uri, registry_uri)
    assert int(client.get_model_version_by_alias(PACK, "champion").version) == 1
    assert client.get_experiment_by_name(f"corrsteer-{PACK}") is None


def test_an_experiment_registers_in_the_real_project_and_is_not_promoted(
    workspace, tmp_path, monkeypatch
):
    copy = workspace.copy(tmp_path / "temporary", "store", ".git")
    version_file_hash = hash_file(workspace.build_directory / "version.json")
    history = get_state(workspace)[2]
    monkeypatch.setenv("DVC_ROOT", str(workspace.root))
    monkeypatch.setenv("DVC_EXP_NAME", "same-pack")
    evidence_run = workspace.run_json("show", PACK)["gate"]["evidence_run"]
    run_stage(copy.project, f"register@{PACK}")
    assert workspace.run_json("show", PACK)["gate"]["evidence_run"] == evidence_run

    monkeypatch.setenv("DVC_EXP_NAME", "weak-pack")
    copy.update_settings({"calibrate.scales": [1]})
    copy.build()
    versions = workspace.run_json("list")["packs"][0]["versions"]
    assert [v["experiment"] for v in versions] == [None, None, "weak-pack"]
    assert get_state(workspace)[2] == history and not copy.project.store.exists()
    assert hash_file(workspace.build_directory / "version.json") == version_file_hash


def test_init_deletes_the_record_of_an_earlier_project_at_the_same_path(
    workspace, synthetic_directory
):
    root = workspace.root / "nested"
    record = PackRecord("0" * 32)
    write_record(find_local_path(Project(root)), PACK, record)
    recreated = ProjectFixture.create(root, synthetic_directory, build_synthetic_rows(300))
    assert recreated.run_json("list") == {"packs": []}
