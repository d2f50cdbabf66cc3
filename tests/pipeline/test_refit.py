"""The installed commands, through real DVC, MLflow and Prefect."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest

from corrsteer.pipeline.stage_inputs import STAGES
from corrsteer.utils.io import PACKAGE_DIRECTORY
from tests.auditing import build_audit_environment, read_audit_log
from tests.environments import create_environment, install_wheel, list_project_requirements
from tests.projects import ALWAYS_RUN, FAST_SETTINGS, PACK, CommandResult, ProjectFixture
from tests.servers import wait_for_exit, wait_until
from tests.synthetic_model import build_synthetic_rows, write_rows

SECRET = "s3cr3t-w0rd"


def parse_executed_stages(run):
    return set(re.findall(r"(\w+) took \d+ s", run.err))


@dataclass
class NewUser:
    """A user with the wheel in an inactive environment, no git identity, and secret tokens."""

    home: Path
    runs: dict = field(default_factory=dict)
    orphans: dict = field(default_factory=dict)

    @property
    def workspace(self):
        return ProjectFixture(self.home / "a repository/my project")

    @property
    def audit_log(self):
        return self.home / "audit.log"

    def start(self, *arguments, cwd=None, **variables):
        tokens = ["HF_TOKEN", "MLFLOW_TRACKING_TOKEN", "AWS_SECRET_ACCESS_KEY", "PREFECT_API_KEY"]
        environment = {
            "HOME": str(self.home),
            "PATH": os.pathsep.join([str(Path(shutil.which("git")).parent), os.defpath]),
            "GIT_CONFIG_NOSYSTEM": "1",
            **{name: os.environ[name] for name in ("OMP_NUM_THREADS", "DVC_SITE_CACHE_DIR")},
            **dict.fromkeys(tokens, SECRET),
            **build_audit_environment(self.audit_log),
        }
        return subprocess.Popen(
            [self.home / "an environment/bin/corrsteer", *map(str, arguments)],
            cwd=cwd or self.workspace.root,
            env=environment | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            # A shell's background jobs inherit an ignored Ctrl-C.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def wait_for_result(self, name, process):
        out, err = process.communicate()
        self.runs[name] = CommandResult(process.returncode, out, err)

    def interrupt(self, signal_number, stage):
        process = self.start("refit")

        def has_started():
            assert process.poll() is None, process.communicate()
            return f"{stage}@{PACK}" in read_audit_log(self.audit_log, "process")["python"]

        wait_until(has_started)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal_number)
        self.wait_for_result(signal_number.name, process)
        self.orphans[signal_number.name] = wait_for_exit(children, 3)


@pytest.fixture(scope="module")
def user(tmp_path_factory, synthetic_directory):
    """Run refits that end in SIGINT, SIGKILL and a registry outage, then two concurrent ones."""
    user = NewUser(tmp_path_factory.mktemp("home"))
    install_wheel(create_environment(user.home / "an environment", list_project_requirements()))
    root = user.workspace.root
    root.mkdir(parents=True)
    subprocess.run(["git", "init", "--quiet", root.parent], check=True)
    options = ["--data", write_rows(root / "rows.csv", build_synthetic_rows(300)), "--name", PACK]
    options += ["--prompt-column", "text", "--answer-column", "colour"]
    options += ["--model", synthetic_directory / "model", "--saes", synthetic_directory / "saes"]
    user.wait_for_result("demo", user.start("init", "demo", cwd=user.home))
    user.wait_for_result("init", user.start("init", root.name, *options, cwd=root.parent))
    assert user.runs["init"].status == 0, user.runs["init"].err
    user.workspace.update_settings(FAST_SETTINGS | {"variants": ["S", "A", "P", "T"]})

    user.interrupt(signal.SIGINT, "prepare")
    user.interrupt(signal.SIGKILL, "saes")
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        down_url = f"http://me:{SECRET}@127.0.0.1:{not_listening.getsockname()[1]}"
        variables = {"MLFLOW_TRACKING_URI": down_url, "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
        user.wait_for_result("registry down", user.start("refit", **variables))
        # Loopback requests must bypass the proxy, which is also down.
        both = [user.start("refit", "--json", http_proxy=down_url) for _ in range(2)]
        for name, process in zip(["one", "other"], both, strict=True):
            user.wait_for_result(name, process)
    return user


@pytest.fixture
def built(user, tmp_path):
    workspace = user.workspace.copy(tmp_path / "copy")
    subprocess.run(["git", "init", "--quiet", workspace.root], check=True)
    return workspace


def test_the_wheel_creates_the_demo_and_prints_the_next_command(user):
    for name in ("params.yaml", "dvc.yaml", "data/support_messages.csv", ".dvc/config"):
        expected = (PACKAGE_DIRECTORY.parent / name).read_text()
        assert (user.home / "demo" / name).read_text() == expected
    command = user.home / "an environment/bin/corrsteer"
    assert f"Next: cd demo && '{command}' refit" in user.runs["demo"].out
    assert (user.home / "demo/.git").is_dir() and not (user.workspace.root / ".git").exists()


def test_sigint_and_sigkill_leave_no_child_process(user):
    assert user.orphans == {"SIGINT": [], "SIGKILL": []}
    status, _, err = user.runs["SIGINT"]
    assert status == 130 and "Finished stages are kept" in err and "Traceback" not in err, err


def test_a_registry_outage_is_reported_and_finished_stages_are_kept(user):
    failed = user.runs["registry down"]
    assert "did not answer" in failed.err and "Finished work is kept" in failed.err
    assert failed.status == 3 and "Traceback" not in failed.err
    assert parse_executed_stages(failed) == set(STAGES) - {"prepare", "register"}
    for name in ("one", "other"):
        assert parse_executed_stages(user.runs[name]) == ALWAYS_RUN


def test_a_heading_is_printed_when_a_stage_starts(user):
    stderr = user.runs["registry down"].err
    assert stderr.index(f"{PACK}: tune, stage 8 of 11") < stderr.index("tune took")
    assert "prepare, stage" not in stderr and "\\x1b" not in stderr


def test_two_concurrent_refits_promote_one_version(user):
    both = [user.runs["one"], user.runs["other"]]
    assert [run.status for run in both] == [0, 0], both
    results = [json.loads(run.out)["packs"][0] for run in both]
    assert sorted(result["outcome"] for result in results) == ["champion already", "promoted"]
    assert results[0]["test"]["steered"] == 1
    assert len(user.workspace.run_json("list")["packs"][0]["versions"]) == 1


def test_interrupted_refits_produce_the_same_pack_as_a_cold_build(user, tmp_path):
    cold = user.workspace.copy(tmp_path / "cold", "build", "cache", "store")
    cold.build("evaluate")
    assert cold.result() == user.workspace.result()
    assert cold.result()[0] == user.workspace.get_champion_hash()


def test_no_process_connects_to_a_remote_host_or_unpickles(user):
    assert read_audit_log(user.audit_log, "process")["python"] > {f"{s}@{PACK}" for s in STAGES}
    assert set(read_audit_log(user.audit_log, "host")) == {"127.0.0.1"}
    assert read_audit_log(user.audit_log, "unpickled") == {}


def test_no_token_or_password_reaches_a_log_a_run_or_a_pack(user):
    assert not [name for name, run in user.runs.items() if SECRET in run.out + run.err]
    files = [path for path in user.workspace.root.rglob("*") if path.is_file()]
    assert {"prefect.db", "mlflow.db", "pack.json"} <= {path.name for path in files}
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]


def test_dvc_shows_the_metrics_and_the_plots(built):
    metrics = json.loads(built.run("dvc", "metrics", "show", "--json").out)[""]["data"]
    assert metrics[f"data/build/{PACK}/metrics/evaluate.json"]["data"]["steered"] == 1
    plots = json.loads(built.run("dvc", "plots", "show", "--json").out)
    assert not plots.get("errors") and len(plots["data"]) == 5


def test_a_clone_recomputes_nothing_after_dvc_pull(built, tmp_path):
    def run_git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        subprocess.run(["git", *identity, *arguments], cwd=built.root, check=True)

    built.run("dvc", "remote", "add", "--default", "team", tmp_path / "remote")
    built.run("dvc", "push")
    run_git("add", "--all")
    run_git("commit", "--quiet", "--message", "Build the pack")
    run_git("clone", "--quiet", ".", tmp_path / "clone")
    clone = ProjectFixture(tmp_path / "clone")
    assert not clone.build_directory.exists() and not clone.project.store.exists()
    clone.run("dvc", "pull")
    assert set(re.findall(r"Running stage '(\w+)@", clone.run("dvc", "repro").out)) == ALWAYS_RUN
    assert clone.run_cli("list").status == 2 and not clone.project.store.exists()
    built.run_json("backup", tmp_path / "registry.zip")
    clone.run_json("restore", tmp_path / "registry.zip")
    assert clone.run_json("show", f"{PACK}/1")["pack"]["hash"] == built.get_champion_hash()
