"""The `runs:` plugin runs in any program that uses MLflow, and must not affect it."""

import shutil

import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from corrsteer.registry.mlflow_plugin import create_runs_repository
from corrsteer.registry.sqlite import ARTIFACT_ROOT_TAG, build_sqlite_uri

# SQLite treats a file with a write version above 2 as read-only, even for root.
WRITE_VERSION_OFFSET = 18


def create_copied_store(tmp_path, empty_store, *, is_corrsteer_experiment):
    """Log a run with one artifact, copy the store, and return the copy's database and the URI."""
    artifact_root = tmp_path / "original/artifacts"
    artifact_root.mkdir(parents=True)
    shutil.copy(empty_store, tmp_path / "original/mlflow.db")
    client = MlflowClient(build_sqlite_uri(tmp_path / "original/mlflow.db"))
    tags = {ARTIFACT_ROOT_TAG: artifact_root.as_uri()} if is_corrsteer_experiment else {}
    run_id = client.create_run(
        client.create_experiment("experiment", artifact_root.as_uri(), tags)
    ).info.run_id
    client.log_text(run_id, "text", "notes/a.txt")
    copy = shutil.copytree(tmp_path / "original", tmp_path / "copy")
    return copy / "mlflow.db", f"runs:/{run_id}/notes"


def test_a_copied_corrsteer_store_is_relocated(tmp_path, empty_store):
    database, uri = create_copied_store(tmp_path, empty_store, is_corrsteer_experiment=True)
    repository = get_artifact_repository(uri, build_sqlite_uri(database))
    assert repository.repo.artifact_uri.startswith(database.parent.as_uri())


@pytest.mark.parametrize("case", ["foreign", "read-only", "without artifacts"])
def test_any_other_store_is_read_and_left_unchanged(tmp_path, empty_store, case):
    database, uri = create_copied_store(
        tmp_path, empty_store, is_corrsteer_experiment=case != "foreign"
    )
    content = bytearray(database.read_bytes())
    if case == "read-only":
        content[WRITE_VERSION_OFFSET] = 3
        database.write_bytes(content)
    if case == "without artifacts":
        shutil.rmtree(database.with_name("artifacts"))
    repository = create_runs_repository(uri, build_sqlite_uri(database))
    assert [file.path for file in repository.repo.list_artifacts()] == ["a.txt"]
    assert database.read_bytes() == content


def test_a_database_without_tables_gives_mlflows_own_error(tmp_path):
    (tmp_path / "artifacts").mkdir()
    (tmp_path / "mlflow.db").touch()
    with pytest.raises(MlflowException, match="not found"):
        create_runs_repository(f"runs:/{'0' * 32}/notes", build_sqlite_uri(tmp_path / "mlflow.db"))
