"""`corrsteer backup` and `corrsteer restore`."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from zipfile import ZipFile

import pytest

from corrsteer.registry.backups import open_backup, write_backup
from corrsteer.registry.client import open_store
from corrsteer.registry.event_log import PromotionEventLog, run_transaction
from corrsteer.registry.events import Event
from corrsteer.registry.sqlite import build_sqlite_uri
from corrsteer.registry.versions import get_champion
from tests.projects import PACK
from tests.registry.helpers import (
    assert_fails,
    clone_project,
    get_client,
    get_state,
    register_and_gate,
)


@pytest.fixture
def backup_file(workspace, tmp_path):
    assert workspace.run_json("backup", tmp_path / "backup.zip")["packs"] == [PACK]
    return tmp_path / "backup.zip"


def test_a_clone_restores_versions_history_and_pause(workspace, tmp_path):
    workspace.run_json("rollback", PACK)
    workspace.run_json("backup", tmp_path / "backup.zip")
    expected, champion_hash = get_state(workspace), workspace.get_champion_hash()
    clone = clone_project(workspace, tmp_path / "clone")
    shutil.rmtree(workspace.root)
    assert clone.run_json("restore", tmp_path / "backup.zip")["previous_store"] is None
    assert get_state(clone) == expected and clone.get_champion_hash() == champion_hash


def test_restore_keeps_the_store_that_it_replaces(workspace, backup_file):
    expected = get_state(workspace)
    workspace.run_json("rollback", PACK)
    result = workspace.run_json("restore", backup_file)
    assert result["outdated_packs"] == [PACK] and get_state(workspace) == expected
    with open_store(uri=build_sqlite_uri(Path(result["previous_store"], "mlflow.db"))) as store:
        assert PromotionEventLog(store, PACK).paused


def test_restore_repairs_a_truncated_database(workspace, backup_file):
    expected = get_state(workspace)
    workspace.project.store.write_bytes(workspace.project.store.read_bytes()[:5000])
    workspace.run_json("restore", backup_file)
    assert get_state(workspace) == expected


def test_an_invalid_backup_changes_nothing(workspace, backup_file, tmp_path):
    expected, truncated = get_state(workspace), tmp_path / "truncated.zip"
    truncated.write_bytes(backup_file.read_bytes()[:-100])
    with ZipFile(backup_file, "a") as archive:
        archive.writestr("artifacts/../../outside", "")
    for path in (truncated, backup_file, workspace.root / "rows.csv"):
        assert_fails(workspace, ["restore", path], "not a complete CorrSteer backup")
    assert get_state(workspace) == expected and not list(tmp_path.rglob("outside"))


def test_backup_replaces_only_an_earlier_backup(workspace, backup_file):
    assert workspace.run_cli("backup", backup_file).status == 0
    for path in ("rows.csv", workspace.project.store, "data"):
        assert_fails(workspace, ["backup", path], "not a CorrSteer backup")


def test_a_backup_of_another_registry_needs_force(workspace, backup_file, empty_store):
    shutil.copy(empty_store, workspace.project.store)
    workspace.run_json("adopt-registry")
    register_and_gate(workspace)
    assert_fails(workspace, ["restore", backup_file], "another registry", "--force")
    workspace.run_json("restore", backup_file, "--force")
    assert workspace.run_json("show", PACK)["version"] == 2


def test_backups_are_consistent_while_the_champion_changes(workspace, tmp_path):
    def move_champion(store):
        for number in (1, 2) * 5:
            run_transaction(store, PACK, lambda log, n=number: log.append(Event("force", n)))

    paths = [tmp_path / f"{index}.zip" for index in range(3)]
    with open_store(workspace.project) as store, ThreadPoolExecutor(1) as pool:
        writer = pool.submit(move_champion, store)
        for path in paths:
            write_backup(store, path)
        writer.result()
    for path in paths:
        with open_backup(path) as database, open_store(uri=build_sqlite_uri(database)) as store:
            assert PromotionEventLog(store, PACK).champion == get_champion(store, PACK).number


def test_restore_moves_a_pack_to_another_registry(workspace, tmp_path, empty_store, monkeypatch):
    workspace.run_json("promote", f"{PACK}/1", "--force", "--reason", "test")
    workspace.run_json("rollback", PACK)
    get_client(workspace).delete_model_version(PACK, "1")
    workspace.run_json("backup", tmp_path / "backup.zip")
    expected, champion_hash = get_state(workspace), workspace.get_champion_hash()
    team_uri = build_sqlite_uri(Path(shutil.copy(empty_store, tmp_path / "team.db")))
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", team_uri)
        workspace.run_json("restore", tmp_path / "backup.zip")
        assert get_state(workspace) == expected and workspace.get_champion_hash() == champion_hash
        assert register_and_gate(workspace) == "champion already"
    assert_fails(workspace, ["rollback", PACK], "another registry")
