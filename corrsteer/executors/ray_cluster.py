"""Connects to the Ray cluster at RAY_ADDRESS, or starts a private one on the loopback interface."""

import logging
import os
import re
import secrets
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from unittest import mock
from urllib.parse import urlsplit

import psutil

from corrsteer.errors import InputError, TransientError
from corrsteer.executors.cleanup_watchdog import start_cleanup_watchdog

# Ray puts its sockets about 75 characters below its directory, and their path limit is 103.
MAX_TEMPORARY_PATH_LENGTH = 20
CONNECT_TIMEOUT_SECONDS = 10
LOCAL_ENVIRONMENT = {
    # On any system, this keeps Ray on 127.0.0.1. Without it, Ray uses the address that routes
    # to 8.8.8.8, and listens on every interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Otherwise any user of this machine could run code through the cluster.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload the whole project.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # By default Ray starts an idle Python process for each CPU.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


def get_cluster_address() -> str | None:
    """Return RAY_ADDRESS, or None for a local cluster. Settings are committed, so it is not one."""
    if find_spec("ray") is None:
        raise InputError(
            "ray.workers is set, and Ray is not installed. "
            "Install CorrSteer with its `ray` extra on Python 3.14, or set ray.workers to 0."
        )
    address = os.environ.get("RAY_ADDRESS", "")
    # Ray writes its address to logs and errors, so reject one that could contain a secret.
    if not re.fullmatch(r"|auto|local|(ray://)?([\w.-]+|\[[\da-fA-F:]+\]):\d+", address):
        raise InputError(
            "RAY_ADDRESS must be auto, HOST:PORT or ray://HOST:PORT, with no user, password or "
            "query. Ray reads a cluster's token from RAY_AUTH_TOKEN."
        )
    return None if address in ("", "local") else address


@contextmanager
def connect_to_cluster(address: str) -> Iterator[None]:
    if address != "auto":
        _check_reachable(address)
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ImportError, ray.exceptions.RayError) as error:
        raise InputError(f"The Ray cluster at {address} cannot be joined: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def start_local_cluster(cpus: int, gpus: int) -> Iterator[None]:
    parent = None if len(tempfile.gettempdir()) <= MAX_TEMPORARY_PATH_LENGTH else "/tmp"
    with (
        tempfile.TemporaryDirectory(
            prefix="ray", dir=parent, ignore_cleanup_errors=True
        ) as directory,
        mock.patch.dict(os.environ, LOCAL_ENVIRONMENT),
        ExitStack() as stack,
    ):
        import ray

        existing_processes = _list_descendants()
        try:
            _init_local_ray(cpus, gpus, directory)
            process_ids = [process.pid for process in _list_descendants() - existing_processes]
            stack.enter_context(start_cleanup_watchdog(directory, process_ids))
            yield
        finally:
            ray.shutdown(wait_for_processes=True)


def _check_reachable(address: str) -> None:
    """Fail fast if nothing listens at `address`: Ray would retry for many minutes."""
    url = urlsplit("//" + address.removeprefix("ray://"))
    try:
        socket.create_connection((url.hostname, url.port or 0), CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise TransientError(
            f"The Ray cluster at {address} is unreachable: {error}. Check RAY_ADDRESS."
        ) from error


def _init_local_ray(cpus: int, gpus: int, directory: str) -> None:
    import ray
    from ray._private import node, ray_constants

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise InputError(
            "Ray was imported before CorrSteer could restrict it to 127.0.0.1. "
            "Run the stage in a separate process, or set RAY_ADDRESS."
        )
    with (
        # With the dashboard and usage statistics both off, Ray still starts the dashboard's
        # process, which then queries three cloud providers' metadata endpoints.
        mock.patch.object(node.Node, "start_api_server"),
        mock.patch.object(node.Node, "start_monitor"),  # The autoscaler.
        mock.patch.dict(os.environ, TMPDIR=directory),  # For the workers' copies of files.
    ):
        ray.init(
            "local",
            num_cpus=cpus,
            num_gpus=gpus,
            resources={"TPU": 0},  # Ray queries a metadata endpoint if it detects a TPU.
            include_dashboard=False,
            logging_level=logging.ERROR,
            _node_ip_address="127.0.0.1",
            _temp_dir=directory,
        )


def _list_descendants() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))
