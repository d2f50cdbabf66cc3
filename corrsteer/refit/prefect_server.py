"""Configures Prefect, and runs an ephemeral server (no UI, no scheduler) for one refit.

Prefect reads its settings at import, so this module does not import it at the top level.
Prefect's built-in ephemeral server is not used, since it outlives a refit that is killed.
"""

import atexit
import os
import socket
import sys
from contextlib import ExitStack
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies_environment

import httpx
from filelock import FileLock

from corrsteer.errors import CorrSteerError
from corrsteer.pipeline.processes import start_subprocess
from corrsteer.project import Project
from corrsteer.utils.runtime import configure_garbage_collector

HOST = "127.0.0.1"
STARTUP_TIMEOUT_SECONDS = 240
# Set by `corrsteer up`, whose flows write to the store directly and not through its server.
MLFLOW_UI_VARIABLE = "CORRSTEER_MLFLOW_UI"


def configure_prefect(project: Project) -> None:
    """Set Prefect's environment variables, keeping those that the user has set."""
    defaults = {
        # Progress reaches the terminal directly; Prefect's own log is for its UI.
        "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
        "PREFECT_RESULTS_PERSIST_BY_DEFAULT": "false",
    }
    if api_url := os.environ.get("PREFECT_API_URL"):
        _move_credentials(api_url)
    else:
        home = project.root / "flows" / ".prefect"
        home.mkdir(parents=True, exist_ok=True)
        defaults["PREFECT_HOME"] = str(home)
        _bypass_proxy()
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def get_server_environment(port: int) -> dict[str, str]:
    """Return the environment variables for a Prefect server on `port`."""
    return {
        # Its default lets any page in the user's browser start flow runs.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"http://{HOST}:{port}",
        "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "INFO",
    }


def _move_credentials(api_url: str) -> None:
    """Move credentials from `api_url`, which Prefect logs, to a setting that it redacts."""
    if credentials := urlsplit(api_url).netloc.rpartition("@")[0]:
        os.environ["PREFECT_API_AUTH_STRING"] = unquote(credentials)
        os.environ["PREFECT_API_URL"] = api_url.replace(f"{credentials}@", "", 1)


def _bypass_proxy() -> None:
    """Add `HOST` to `no_proxy`, so that requests to the local server skip the user's proxy."""
    proxies = getproxies_environment()
    if proxies.keys() & {"http", "all"} and proxies.get("no") != "*":
        os.environ["no_proxy"] = ",".join(filter(None, [proxies.get("no"), HOST]))


def start_ephemeral_server(project: Project) -> None:
    """Start a server and set PREFECT_API_URL. Call this before importing Prefect."""
    # Prefect sends its last logs as Python exits, so the server must run until then.
    stack = ExitStack()
    atexit.register(stack.close)
    log_path = project.get_log_path("refit-prefect")
    log_path.parent.mkdir(parents=True, exist_ok=True)
    # Two servers must not initialize the database concurrently.
    with FileLock(project.cache / "prefect.lock"), log_path.open("w") as log:
        with socket.create_server((HOST, 0)) as listener:
            port, descriptor = listener.getsockname()[1], listener.fileno()
            command = [sys.executable, "-P", "-m", __name__, str(descriptor)]
            options = {"stdout": log, "stderr": log, "pass_fds": [descriptor]}
            stack.enter_context(
                start_subprocess(command, project.root, get_server_environment(port), **options)
            )
        api = f"http://{HOST}:{port}/api"
        try:
            httpx.get(
                f"{api}/health", timeout=STARTUP_TIMEOUT_SECONDS, trust_env=False
            ).raise_for_status()
        except httpx.HTTPError as error:
            raise CorrSteerError(f"Prefect's server did not start. See {log_path}.") from error
    os.environ["PREFECT_API_URL"] = api


def _run_server(descriptor: int) -> None:
    import uvicorn
    from prefect.server.api.server import create_app

    config = uvicorn.Config(create_app(ephemeral=True, final=True), log_level="error")
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    configure_garbage_collector()
    _run_server(int(sys.argv[1]))
