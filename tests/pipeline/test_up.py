"""`corrsteer up`, with real servers on this machine."""

import signal
import socket
from contextlib import contextmanager

import httpx
import psutil
import pytest

from corrsteer.pipeline.stage_inputs import STAGES
from tests.projects import PACK, ProjectFixture
from tests.servers import find_free_port, wait_for_exit, wait_until
from tests.synthetic_model import build_synthetic_rows

TIMEOUT_SECONDS = 480


def poll_until(condition):
    return wait_until(condition, TIMEOUT_SECONDS, 0.5)


class Servers:
    def __init__(self, process, mlflow, prefect):
        self.process, self.mlflow, self.prefect = process, mlflow, prefect

    def post(self, path, **body):
        response = httpx.post(f"{self.prefect}/api/{path}", json=body, trust_env=False, timeout=60)
        return response.raise_for_status().json()

    def list_runs(self, *states):
        return self.post("flow_runs/filter", flow_runs={"state": {"type": {"any_": states}}})

    def get_champion_versions(self):
        url = f"{self.mlflow}/api/2.0/mlflow/registered-models/get"
        model = httpx.get(url, params={"name": PACK}, trust_env=False, timeout=60).json()
        return [alias["version"] for alias in model["registered_model"].get("aliases", [])]

    def list_descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)


@contextmanager
def start_servers(workspace):
    ports = ["--mlflow-port", find_free_port(), "--prefect-port", find_free_port()]
    with workspace.start("corrsteer", "up", *ports) as process:
        try:
            lines = [process.stdout.readline() for _ in range(2)]
            assert all(lines), process.stderr.read()
            yield Servers(process, *(line.split()[1] for line in lines))
        finally:
            process.send_signal(signal.SIGINT)


def test_a_port_in_use_is_reported(workspace):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        result = workspace.run("corrsteer", "up", "--mlflow-port", port, status=2)
    assert f"Port {port} on 127.0.0.1 is taken" in result.err


@pytest.fixture(scope="module")
def served(tmp_path_factory, synthetic_directory, empty_store):
    workspace = ProjectFixture.create(
        tmp_path_factory.mktemp("up") / "p",
        synthetic_directory,
        build_synthetic_rows(300),
        empty_store,
    )
    workspace.update_settings({"schedule.cron": "* * * * *", "variants": ["S", "T"]})
    workspace.repro()
    with start_servers(workspace) as servers:
        yield workspace, servers


# The next three tests run in order and share the servers, which are slow to start.
def test_a_scheduled_run_promotes(served):
    _, servers = served
    assert servers.get_champion_versions() == []
    (run,) = poll_until(lambda: servers.list_runs("COMPLETED", "FAILED", "CRASHED"))
    assert (run["state_name"], run["auto_scheduled"]) == ("Promoted", True)
    assert servers.get_champion_versions() == ["1"]
    run_filter = {"flow_runs": {"id": {"any_": [run["id"]]}}}
    names = {*STAGES, "gate"}
    poll_until(
        lambda: {task["name"] for task in servers.post("task_runs/filter", **run_filter)} == names
    )
    pages = {page["key"]: page["data"] for page in servers.post("artifacts/filter", **run_filter)}
    assert set(pages) == {f"{PACK}-verdict", f"{PACK}-features"}
    assert all(f"{servers.mlflow}/#/experiments/" in page for page in pages.values())


def test_cancelling_a_run_terminates_its_stage(served):
    workspace, servers = served
    workspace.update_settings({"tune.search_steps": 10**7})
    (deployment,) = servers.post("deployments/filter")
    servers.post(f"deployments/{deployment['id']}/create_flow_run")

    def find_tune_processes():
        for process in servers.list_descendants():
            try:
                if process.environ().get("DVC_STAGE") == f"tune@{PACK}":
                    return [process, process.parent()]
            except psutil.Error:
                continue
        return None

    processes = poll_until(find_tune_processes)
    (run,) = servers.list_runs("RUNNING")
    servers.post(f"flow_runs/{run['id']}/set_state", state={"type": "CANCELLING"})
    assert not wait_for_exit(processes, TIMEOUT_SECONDS)
    poll_until(
        lambda: run["id"] in [cancelled["id"] for cancelled in servers.list_runs("CANCELLED")]
    )


def test_servers_listen_on_loopback_and_sigint_stops_every_process(served):
    _, servers = served
    processes = servers.list_descendants()
    pids = {process.pid for process in processes}
    listening = [c for c in psutil.net_connections() if c.pid in pids and c.status == "LISTEN"]
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
    servers.process.send_signal(signal.SIGINT)
    assert servers.process.wait(TIMEOUT_SECONDS) == 0
    assert not wait_for_exit(processes, TIMEOUT_SECONDS)
