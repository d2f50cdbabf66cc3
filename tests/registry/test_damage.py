"""Deleted, purged and corrupt parts of the registry give an error that says how to recover."""

import json
import os
import shutil
import socket
import time

import pytest

from corrsteer.errors import TransientError
from corrsteer.registry.client import open_store
from corrsteer.registry.event_log import PromotionEventLog, WriteConflictError, run_transaction
from corrsteer.registry.events import Event
from tests.projects import PACK
from tests.registry.helpers import assert_fails, get_client, get_state, register_and_gate


def get_history_run(client):
    return client.get_run(client.get_registered_model(PACK).tags["corrsteer.ledger_run"]).info


def purge_run(client, run_id):
    """Do to the database what `mlflow gc` does."""
    client.delete_run(run_id)
    client._tracking_client.store._hard_delete_run(run_id)


@pytest.mark.parametrize("kind", ["run", "experiment"])
def test_rollback_names_the_deleted_history_and_changes_nothing(workspace, kind):
    client, expected = get_client(workspace), get_state(workspace)
    identifier = getattr(get_history_run(client), f"{kind}_id")
    getattr(client, f"delete_{kind}")(identifier)
    command = f"mlflow {kind}s restore --{kind}-id {identifier}"
    assert_fails(workspace, ["rollback", PACK], "deleted", command)
    assert get_state(workspace) == expected and command in workspace.run_cli("list").out
    getattr(client, f"restore_{kind}")(identifier)
    assert workspace.run_json("rollback", PACK)["version"] == 1


def test_a_purged_history_blocks_promotion_but_not_pulling(workspace):
    client = get_client(workspace)
    purge_run(client, get_history_run(client).run_id)
    assert_fails(workspace, ["rollback", PACK], "permanently deleted", "corrsteer restore FILE")
    assert workspace.run_cli("pull", PACK, "pulled").status == 0
    assert len(workspace.run_json("list")["packs"][0]["versions"]) == 2
    workspace.run_json("adopt-registry")
    assert workspace.run_cli("promote", f"{PACK}/1", "--force", "--reason", "test").status == 0


def test_list_keeps_the_other_versions_after_a_run_is_purged(workspace):
    client = get_client(workspace)
    purge_run(client, client.get_model_version(PACK, "1").run_id)
    first, second = workspace.run_json("list")["packs"][0]["versions"]
    assert first["steered"] is None and "permanently deleted" in first["error"]
    assert second["steered"] > 0 and second["error"] is None
    assert f"{PACK}/2" in workspace.run_cli("list").out
    assert_fails(workspace, ["rollback", PACK], "corrsteer restore FILE")
    assert workspace.run_json("show", PACK)["version"] == 2


def test_missing_and_corrupt_artifacts_are_named(workspace):
    for path in workspace.project.store.parent.rglob("evidence/answers.parquet"):
        path.write_bytes(b"PAR1")
    assert_fails(workspace, ["show", PACK], "corrupt", "corrsteer restore FILE")
    shutil.rmtree(workspace.project.store.parent / "artifacts")
    assert_fails(workspace, ["show", PACK], "is missing", "corrsteer restore FILE")


def test_a_rolled_back_pack_is_not_promoted_after_its_version_is_deleted(workspace):
    workspace.run_json("rollback", PACK)
    workspace.run_json("promote", PACK)
    get_client(workspace).delete_model_version(PACK, "2")
    assert register_and_gate(workspace) == "rolled back"
    assert_fails(workspace, ["show", f"{PACK}/2"], "deleted", "corrsteer restore FILE")


def test_an_unapplied_move_to_a_deleted_version_does_not_block_later_moves(workspace):
    client = get_client(workspace)
    with open_store(workspace.project) as store:
        event_log = PromotionEventLog(store, PACK)
        key = f"event.{len(event_log.events) + 1:06d}"
        client.log_param(event_log.run_id, key, Event("force", 1).to_json())
        client.delete_model_version(PACK, "1")
        assert run_transaction(store, PACK, lambda event_log: event_log.champion) == 2


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: data[: len(data) // 2], lambda data: data[:-9], lambda _: b"", bytes.swapcase],
    ids=["half", "last page", "empty", "not SQLite"],
)
def test_a_corrupt_database_is_reported(workspace, corrupt):
    workspace.project.store.write_bytes(corrupt(workspace.project.store.read_bytes()))
    assert_fails(workspace, ["list"], "corrupt", "corrsteer restore FILE")


def test_write_conflicts_are_retried_a_bounded_number_of_times(workspace):
    def raise_conflict(_event_log):
        raise WriteConflictError

    with pytest.raises(TransientError, match="30 attempts"), open_store(workspace.project) as store:
        run_transaction(store, PACK, raise_conflict)


def test_events_have_the_released_keys_and_tolerate_new_ones():
    event = Event("promote", 3, "better")
    content = json.loads(event.to_json())
    expected = "action version reason evidence_run test_hash test_size who when nonce"
    assert list(content) == expected.split()
    assert Event.from_json(json.dumps(content | {"approver": "someone"})) == event


def test_a_server_that_is_down_fails_in_seconds_without_changing_the_environment(monkeypatch):
    monkeypatch.delenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", raising=False)
    environment, start = dict(os.environ), time.monotonic()
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        uri = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        with pytest.raises(TransientError, match="did not answer"), open_store(uri=uri):
            pass
    assert time.monotonic() - start < 20 and dict(os.environ) == environment
