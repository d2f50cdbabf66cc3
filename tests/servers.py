"""Servers that tests start, all on 127.0.0.1."""

import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager

import httpx
import psutil


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout_seconds=180, poll_seconds=0.1):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Timed out after {timeout_seconds} seconds."
        time.sleep(poll_seconds)
    return result


def wait_for_exit(processes, timeout_seconds):
    """Return the processes that are still running after `timeout_seconds`."""

    def is_running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + timeout_seconds
    while (remaining := list(filter(is_running, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return remaining


@contextmanager
def run_server(command, port, health="/health", **options):
    """Start a server, and yield an HTTP client once the `health` endpoint responds."""
    with (
        tempfile.TemporaryFile("w+") as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
        subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, start_new_session=True, **options
        ) as process,
    ):

        def is_up():
            assert process.poll() is None, log.seek(0) or log.read()
            try:
                return client.get(health).is_success
            except httpx.TransportError:
                return False

        try:
            wait_until(is_up)
            client.process, client.log = process, log
            yield client
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
