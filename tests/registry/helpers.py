import subprocess
import tarfile
from pathlib import Path

from corrsteer.pipeline.runner import run_stage
from corrsteer.registry.client import open_store
from tests.projects import PACK, ProjectFixture


def run_git(directory, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", *identity, *arguments], cwd=directory, check=True, capture_output=True)


def commit_all(directory):
    run_git(directory, "add", "--all")
    run_git(directory, "commit", "--message", "Save")


def clone_project(workspace, directory):
    commit_all(workspace.root)
    run_git(workspace.root, "clone", ".", directory)
    return ProjectFixture(directory)


def extract_released_project(directory, format_version=2):
    archive_path = Path(__file__).parents[1] / f"promotion/format_{format_version}_project.tar.xz"
    with tarfile.open(archive_path) as archive:
        archive.extractall(directory, filter="data")
    return ProjectFixture(directory)


def get_state(workspace):
    """Return the versions with their aliases, the pause and the history."""
    (pack,) = workspace.run_json("list")["packs"]
    versions = [(v["version"], v["aliases"], v["steered"], v["gate"]) for v in pack["versions"]]
    return versions, pack["paused"], workspace.run_json("history", PACK)["history"]


def get_client(workspace):
    with open_store(workspace.project) as store:
        return store.client


def register_and_gate(workspace):
    run_stage(workspace.project, f"register@{PACK}")
    return workspace.run_gate()[1].outcome


def assert_fails(workspace, command, *expected_texts):
    result = workspace.run_cli(*command)
    assert result.status == 2 and "Traceback" not in result.err, result
    assert all(text in result.err for text in expected_texts), result.err
