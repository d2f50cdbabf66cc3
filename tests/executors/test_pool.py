import os
import signal
from itertools import count

import pytest

from corrsteer.errors import CorrSteerError, InputError
from corrsteer.executors.ray_cluster import start_local_cluster


@pytest.fixture(scope="module")
def ray_pool():
    with start_local_cluster(cpus=1, gpus=0):
        from corrsteer.executors import ray_pool

        yield ray_pool


@pytest.fixture(scope="module")
def pool(ray_pool):
    return ray_pool.WorkerPool(workers=2, cpus=0, gpus=0)


def test_map_consumes_items_lazily(pool):
    items = count()
    results = pool.map(lambda _, item: item, items)
    assert len({next(results) for _ in range(50)}) == 50
    assert next(items) <= 55


def test_corrsteer_errors_keep_their_class_and_message(pool):
    def raise_input_error(*_):
        raise InputError("No such column.")

    with pytest.raises(InputError) as raised:
        list(pool.map(raise_input_error, [0]))
    assert type(raised.value) is InputError and str(raised.value) == "No such column."


def test_remote_directory_reassembles_a_chunked_file(pool, tmp_path, monkeypatch):
    from corrsteer.executors import ray_worker

    monkeypatch.setattr(ray_worker, "CHUNK_BYTES", 1000)
    (tmp_path / "inner").mkdir()
    (path := tmp_path / "inner/weights").write_bytes(content := os.urandom(3500))
    remote_directory = ray_worker.RemoteDirectory(tmp_path, [path])
    path.unlink()
    results = pool.map(lambda *_: (remote_directory() / "inner/weights").read_bytes(), [0])
    assert list(results) == [content]


def test_item_that_kills_every_worker_raises_after_max_attempts(pool):
    with pytest.raises(CorrSteerError, match="3 Ray workers were lost on the same examples"):
        list(pool.map(lambda *_: os.kill(os.getpid(), signal.SIGKILL), [0]))


def test_worker_with_a_different_package_hash_is_rejected(ray_pool, monkeypatch):
    monkeypatch.setattr(ray_pool, "compute_package_hash", lambda: "an older release")
    with pytest.raises(InputError, match="runs different code"):
        list(ray_pool.WorkerPool(workers=1, cpus=0, gpus=0).map(lambda *_: 0, [0]))
