"""Crashes, a full disk and corrupt files. benchmarks/fault_injection.py covers more cases."""

import os
import resource
import shutil
import sqlite3
import subprocess
from contextlib import closing, contextmanager, redirect_stderr
from io import StringIO
from unittest import mock

import psutil
import pytest
from dvc.exceptions import ReproductionError
from matplotlib.figure import Figure
from sqlalchemy import event
from sqlalchemy.orm import Session

from corrsteer.errors import CorrSteerError, InputError, TransientError
from corrsteer.features.shards import SHARD_EXAMPLES, Shard
from corrsteer.pipeline.dvc_runner import reproduce_stage
from corrsteer.pipeline.runner import run_stage
from corrsteer.pipeline.stage_inputs import STAGES
from corrsteer.refit.error_mapping import translate_errors
from corrsteer.registry.client import open_store
from corrsteer.registry.errors import RegistryUnavailableError
from corrsteer.registry.event_log import PromotionEventLog
from corrsteer.registry.versions import list_versions
from corrsteer.utils.io import hash_file, write_atomically, write_json
from tests.projects import PACK, ProjectFixture
from tests.servers import wait_until
from tests.synthetic_model import HARD_SIGNALS, SIGNALS, build_synthetic_rows


@pytest.fixture(scope="module")
def pending(tmp_path_factory, synthetic_directory, empty_store):
    """A project with a champion and a better, unregistered build."""
    root = tmp_path_factory.mktemp("faults")
    rows = build_synthetic_rows(700, [*SIGNALS, *HARD_SIGNALS])
    workspace = ProjectFixture.create(root / "p", synthetic_directory, rows, empty_store)
    workspace.update_settings({"variants": ["S"], "calibrate.scales": [1]})
    workspace.build()
    workspace.run_gate()
    workspace.update_settings({"calibrate.scales": [2]})
    workspace.build("evaluate")
    return workspace


@contextmanager
def limit_file_size(size):
    """Make writes beyond `size` bytes of any file fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with redirect_stderr(StringIO()):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_in_every_stage_does_not_change_the_result(pending, tmp_path):
    workspace, failed_stages = pending.copy(tmp_path / "p", "build", "cache"), set()
    champion = workspace.get_champion_hash()

    @contextmanager
    def fail_first_attempt(stage):
        is_first = stage not in failed_stages
        failed_stages.add(stage)
        with limit_file_size(200 if is_first else resource.RLIM_INFINITY):
            yield

    for _ in STAGES:
        with pytest.raises(ReproductionError):
            workspace.repro(fail_first_attempt)
        assert workspace.get_champion_hash() == champion
    workspace.repro()
    assert failed_stages == set(STAGES) and workspace.result() == pending.result()
    assert not list(workspace.root.rglob("*.partial"))


def test_a_crash_or_a_corrupt_file_recomputes_only_one_shard(pending, tmp_path, capsys):
    workspace, save = pending.copy(tmp_path / "p", "build", "cache"), Shard.save
    saves = iter([save, mock.Mock(side_effect=KeyboardInterrupt)])
    with (
        mock.patch.object(Shard, "save", lambda *a: next(saves)(*a)),
        pytest.raises(KeyboardInterrupt),
    ):
        workspace.build()
    for is_corrupt in (False, True):
        if is_corrupt:
            shards = workspace.project.cache.rglob("*.safetensors")
            smallest = min(shards, key=lambda path: path.stat().st_size)
            smallest.write_bytes(smallest.read_bytes()[:-1] + b"!")
        capsys.readouterr()
        workspace.build("evaluate")
        assert f"to answer, {SHARD_EXAMPLES} reused" in capsys.readouterr().err
        assert workspace.result() == pending.result()


def test_a_retry_after_a_kill_at_any_registry_commit_promotes_exactly_one_version(
    pending, tmp_path, monkeypatch
):
    # Rendering charts dominates the time of `register`, and does not write to the database.
    monkeypatch.setattr(Figure, "draw", lambda *_: None)
    workspace, snapshots = pending.copy(tmp_path / "p"), {}
    old, (new, _) = workspace.get_champion_hash(), pending.result()

    def register_and_promote(workspace):
        run_stage(workspace.project, f"register@{PACK}")
        return workspace.run_gate()[1].outcome

    def take_snapshot(_session):
        if (state := hash_file(workspace.project.store)) not in snapshots:
            snapshots[state] = workspace.copy(tmp_path / state)

    event.listen(Session, "after_commit", take_snapshot)
    try:
        assert register_and_promote(workspace) == "promoted"
    finally:
        event.remove(Session, "after_commit", take_snapshot)
    assert len(snapshots) > 10
    for killed in snapshots.values():
        assert killed.get_champion_hash() in (old, new)
        assert register_and_promote(killed) in ("promoted", "champion already")
        assert killed.get_champion_hash() == new
        with open_store(killed.project) as store:
            assert len(list_versions(store, PACK)) == 2
            events = [(e.action, e.version) for e in PromotionEventLog(store, PACK).events]
        assert events == [("attempt", 1), ("promote", 1), ("attempt", 2), ("promote", 2)]


def test_a_registry_error_in_a_stage_keeps_its_message_and_exit_status(pending, tmp_path):
    workspace = pending.copy(tmp_path / "p")
    workspace.project.store.write_bytes(b"not a database" * 1000)
    with pytest.raises(RegistryUnavailableError) as expected:
        run_stage(workspace.project, f"register@{PACK}")
    with pytest.raises(InputError) as actual, translate_errors(workspace.root):
        reproduce_stage(workspace.project, "register", PACK, print)
    assert (str(actual.value), actual.value.exit_status) == (str(expected.value), 2)


def test_an_atomic_write_deletes_only_stale_temporary_files(tmp_path):
    path, stale = tmp_path / "[a].json", tmp_path / ".[a].json.1.partial"
    stale.touch()
    os.utime(stale, (0, 0))
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("2")
        write_json(path, 1)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "2"


@pytest.fixture
def one_stage_project(workspace):
    """A built project whose only stage copies a file."""
    stage = {"cmd": "cp rows.csv a && cp rows.csv b", "deps": ["rows.csv"], "outs": ["a", "b"]}
    write_json(
        workspace.root / "dvc.yaml", {"stages": {"prepare": {"foreach": [PACK], "do": stage}}}
    )
    assert reproduce_stage(workspace.project, "prepare", PACK, print)
    return workspace


def write_rwlock(workspace, pid, modified_at=None):
    path = workspace.root / ".dvc/tmp/rwlock"
    write_json(path, {"write": {str(workspace.root / "a"): {"pid": pid, "cmd": "dvc repro"}}})
    os.utime(path, modified_at and (modified_at, modified_at))


def test_reproduce_repairs_corrupt_dvc_state(one_stage_project):
    root, lock = one_stage_project.root, one_stage_project.root / "dvc.lock"
    intact = lock.read_text()

    def is_repaired():
        reproduce_stage(one_stage_project.project, "prepare", PACK, print)
        return lock.read_text() == intact and (root / "b").is_file()

    lock.write_text(intact[: intact.index("'2.0") + 2])
    assert is_repaired()
    lock.write_text(intact[: intact.index("cmd")])
    (root / ".dvc/tmp/rwlock").write_text("")
    assert is_repaired()

    for has_partial_file in (True, False):
        lock.unlink()
        (entry,) = root.glob(".dvc/cache/runs/*/*/*")
        if has_partial_file:
            entry.with_name(".draft.tmp").write_text(entry.read_text().partition("- path: b")[0])
        entry.unlink()
        assert is_repaired()

    with subprocess.Popen(["true"]) as unreaped:
        wait_until(lambda: psutil.Process(unreaped.pid).status() == psutil.STATUS_ZOMBIE)
        write_rwlock(one_stage_project, unreaped.pid)
        assert is_repaired()
    write_rwlock(one_stage_project, os.getpid(), modified_at=1)  # A reused process id.
    assert is_repaired()


def test_library_errors_on_a_full_disk_are_translated(workspace, monkeypatch):
    with closing(sqlite3.connect(workspace.root / "small.db")) as database:
        database.execute("PRAGMA max_page_count = 1")
        with (
            pytest.raises(CorrSteerError, match="The disk is full"),
            translate_errors(workspace.root),
        ):
            database.execute("CREATE TABLE runs (id)")
    with pytest.raises(KeyError), translate_errors(workspace.root):
        raise KeyError
    monkeypatch.setattr(shutil, "disk_usage", lambda _: mock.Mock(free=4096))
    with pytest.raises(CorrSteerError, match="The disk is full"), translate_errors(workspace.root):
        raise KeyError


def test_a_live_lock_and_a_merge_conflict_are_not_repaired(one_stage_project):
    write_rwlock(one_stage_project, os.getpid())
    with pytest.raises(TransientError, match="is busy"):
        reproduce_stage(one_stage_project.project, "prepare", PACK, print)
    conflict = "<<<<<<< ours\nschema: '2.0'\n=======\n>>>>>>> theirs\n"
    (one_stage_project.root / "dvc.lock").write_text(conflict)
    with pytest.raises(CorrSteerError, match="stage of colours failed"):
        reproduce_stage(one_stage_project.project, "prepare", PACK, print)
    assert (one_stage_project.root / "dvc.lock").read_text() == conflict
