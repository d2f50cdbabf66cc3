"""Runs MLflow, Prefect and the deployments on the loopback interface, for `corrsteer up`."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import httpx
from pydantic import Field, ValidationError

from corrsteer.config.loading import list_pack_names, load_pack_settings
from corrsteer.errors import CorrSteerError, InputError
from corrsteer.pipeline.processes import start_subprocess
from corrsteer.project import Project
from corrsteer.refit.prefect_server import (
    HOST,
    MLFLOW_UI_VARIABLE,
    STARTUP_TIMEOUT_SECONDS,
    configure_prefect,
    get_server_environment,
)
from corrsteer.registry.client import get_tracking_uri, open_store
from corrsteer.utils.console import print_status
from corrsteer.utils.privacy import redact_credentials
from corrsteer.utils.settings import Settings
from corrsteer.utils.yaml_io import read_yaml

# Logged by Prefect's runner once it has registered the deployments.
RUNNER_READY_MESSAGE = "being served"


class ServerSettings(Settings):
    port: int = Field(ge=1, le=65535)


@dataclass(frozen=True)
class Service:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str]
    is_ready: Callable[[], bool]


def run_services(
    project: Project,
    mlflow_port: int | None,
    prefect_port: int | None,
    on_ready: Callable[[str, str], None],
) -> None:
    """Run until interrupted. A server that the environment names is used instead of a local one.

    `on_ready` receives the URLs of the MLflow and Prefect UIs.
    """
    for name in list_pack_names(project):
        load_pack_settings(project, name)  # Invalid settings fail before any server starts.
    configure_prefect(project)
    servers = []
    mlflow_ui, prefect_api = get_tracking_uri(project), os.environ.get("PREFECT_API_URL")
    if not mlflow_ui.startswith(("http", "databricks")):
        port = _resolve_port(project, "mlflow", mlflow_port, "--mlflow-port")
        mlflow_ui = f"http://{HOST}:{port}"
        servers.append(_build_mlflow_service(project, port))
    if not prefect_api:
        port = _resolve_port(project, "flows", prefect_port, "--prefect-port")
        prefect_api = f"http://{HOST}:{port}/api"
        servers.append(_build_prefect_service(port))
    runner = Service(
        "deployments",
        [sys.executable, str(project.root / "flows" / "deployments.py")],
        {
            "PREFECT_API_URL": prefect_api,
            MLFLOW_UI_VARIABLE: mlflow_ui,
            "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "INFO",
        },
        lambda: RUNNER_READY_MESSAGE in _read_log(project, "deployments"),
    )

    print_status("Starting. Logs are in data/cache/logs.")
    with ExitStack() as stack:
        running: dict[str, subprocess.Popen[str]] = {}
        for group in (servers, [runner]):
            running |= {service.name: _start_service(stack, project, service) for service in group}
            deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
            while waiting := [service.name for service in group if not service.is_ready()]:
                _poll_processes(project, running)
                if time.monotonic() > deadline:
                    log_path = project.get_log_path(waiting[0])
                    raise CorrSteerError(f"{waiting[0]} did not start. See {log_path}.")
        prefect_ui = redact_credentials(prefect_api).removesuffix("/api")
        on_ready(redact_credentials(mlflow_ui), prefect_ui)
        while True:
            _poll_processes(project, running)


def _build_mlflow_service(project: Project, port: int) -> Service:
    with open_store(project, create=True) as store:
        uri = store.uri
    options = ["--host", HOST, "--port", str(port), "--workers", "1"]
    return Service(
        "mlflow",
        [sys.executable, "-m", "mlflow", "server", *options],
        {
            # In the environment, because other users can read a password in a command line.
            "MLFLOW_BACKEND_STORE_URI": uri,
            "MLFLOW_ARTIFACTS_DESTINATION": str(project.store.parent / "artifacts"),
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            "MLFLOW_ENABLE_AI_GATEWAY": "false",
            # If `docker` is on PATH, the server connects to the Docker socket.
            "PATH": "",
        },
        lambda: _is_healthy(f"http://{HOST}:{port}/health"),
    )


def _build_prefect_service(port: int) -> Service:
    return Service(
        "prefect",
        [sys.executable, "-m", "prefect", "server", "start", "--host", HOST, "--port", str(port)],
        get_server_environment(port)
        | {"PREFECT_UI_API_URL": "/api", "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false"},
        lambda: _is_healthy(f"http://{HOST}:{port}/api/health"),
    )


def _resolve_port(project: Project, directory: str, requested: int | None, option: str) -> int:
    """Return `requested`, or the port in `directory`/server.yaml. Raise if it cannot be bound."""
    path = project.root / directory / "server.yaml"
    try:
        port = requested or ServerSettings.model_validate(read_yaml(path)).port
    except (InputError, ValidationError) as error:
        raise InputError(f"{path} must hold one line such as `port: 5000`: {error}") from error
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise InputError(
            f"Port {port} on {HOST} is taken or not allowed ({os.strerror(error.errno or 0)}). "
            f"Stop what uses it, or pass {option}, or change {directory}/server.yaml."
        ) from error
    return port


def _start_service(stack: ExitStack, project: Project, service: Service) -> subprocess.Popen[str]:
    path = project.get_log_path(service.name)
    path.parent.mkdir(parents=True, exist_ok=True)
    log = stack.enter_context(path.open("w"))
    environment = {**service.environment, "PYTHONUNBUFFERED": "1"}
    return stack.enter_context(
        start_subprocess(service.command, project.root, environment, stdout=log, stderr=log)
    )


def _poll_processes(project: Project, running: Mapping[str, subprocess.Popen[str]]) -> None:
    """Sleep for one polling interval, then raise if a process has exited."""
    time.sleep(0.5)
    for name, process in running.items():
        if process.poll() is not None:
            cause = redact_credentials("".join(_read_log(project, name).strip().splitlines()[-1:]))
            raise CorrSteerError(f"{name} stopped: {cause}\nSee {project.get_log_path(name)}.")


def _read_log(project: Project, name: str) -> str:
    return project.get_log_path(name).read_text(errors="replace")


def _is_healthy(url: str) -> bool:
    try:
        return httpx.get(url, timeout=2, trust_env=False).is_success
    except httpx.TransportError:
        return False
