import ipaddress
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from corrsteer.errors import InputError, TransientError
from corrsteer.executors import ray_cluster
from tests.auditing import build_audit_environment, read_audit_log

BUSY_CLUSTER = """
import time
from corrsteer.executors.ray_cluster import start_local_cluster

with start_local_cluster(cpus=1, gpus=0):
    from corrsteer.executors.ray_pool import WorkerPool

    for _ in WorkerPool(1, 1, 0).map(lambda _, seconds: time.sleep(seconds), [0, 600]):
        print("busy", flush=True)
"""


def is_loopback(host):
    return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_local_cluster_binds_to_loopback_and_exits_when_its_parent_is_killed(tmp_path):
    log = tmp_path / "audit"
    environment = os.environ | build_audit_environment(log)
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as temporary_directory,
        subprocess.Popen(
            [sys.executable, "-c", BUSY_CLUSTER],
            env=environment | {"TMPDIR": temporary_directory},
            stdout=subprocess.PIPE,
        ) as parent,
    ):
        try:
            assert parent.stdout.readline() == b"busy\n"
            processes = [root := psutil.Process(parent.pid), *root.children(recursive=True)]
            commands = " ".join(" ".join(process.cmdline()) for process in processes)
            hosts = {sock.laddr.ip for process in processes for sock in process.net_connections()}
        finally:
            parent.kill()
        deadline = time.monotonic() + 30
        while not all(map(has_ended, processes)):
            assert time.monotonic() < deadline, [p for p in processes if not has_ended(p)]
            time.sleep(0.1)
        assert not list(Path(temporary_directory).glob("ray*/session*"))
    assert "ray::Worker" in commands and "dashboard/dashboard.py" not in commands
    assert hosts and all(map(is_loopback, hosts))
    assert all(map(is_loopback, read_audit_log(log, "host")))


@pytest.mark.parametrize(
    "address", ["ray://me:hunter2@127.0.0.1:10001", "127.0.0.1:6379?token=hunter2"]
)
def test_address_with_credentials_is_rejected_without_echoing_them(address, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(InputError, match="RAY_AUTH_TOKEN") as raised:
        ray_cluster.get_cluster_address()
    assert "hunter2" not in str(raised.value)


def test_unreachable_cluster_raises_transient_error():
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed_socket.getsockname()[1]}"
        with pytest.raises(TransientError, match=address), ray_cluster.connect_to_cluster(address):
            pass


def test_missing_ray_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match="`ray` extra"):
        ray_cluster.get_cluster_address()
