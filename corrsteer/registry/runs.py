"""Reads and writes MLflow runs and their artifacts, any of which a user may have deleted."""

import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mlflow.entities import LifecycleStage, Metric, Run
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from corrsteer.errors import InputError
from corrsteer.registry.client import RegistryClient, retry_on_insert_conflict
from corrsteer.registry.errors import RESTORE_ADVICE, MissingArtifactError

MISSING_ARTIFACT_ADVICE = (
    f"To get it back, {RESTORE_ADVICE}. To continue without it, use another version: "
    "`corrsteer promote NAME/VERSION --force --reason TEXT` replaces an unusable champion."
)


def find_run(store: RegistryClient, run_id: str) -> Run | None:
    """Return the run, deleted or not, or None if it was purged."""
    try:
        return store.client.get_run(run_id)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None


def get_run(store: RegistryClient, run_id: str) -> Run:
    if (run := find_run(store, run_id)) is None:
        raise MissingArtifactError(
            f"The MLflow run {run_id} was permanently deleted. {MISSING_ARTIFACT_ADVICE}"
        )
    return run


def is_active(run: Run | None) -> bool:
    return run is not None and run.info.lifecycle_stage == LifecycleStage.ACTIVE


def check_run_active(store: RegistryClient, run: Run) -> None:
    """Raise InputError, with the command that restores it, if `run` is deleted."""
    if not is_active(run):
        store.check_experiment_active(store.client.get_experiment(run.info.experiment_id))
        command = store.format_mlflow_command(f"runs restore --run-id {run.info.run_id}")
        raise InputError(
            f'The run "{run.info.run_name}" was deleted in MLflow. Restore it with:\n  {command}'
        )


def build_metrics(values: Mapping[str, float]) -> list[Metric]:
    timestamp = int(time.time() * 1000)
    return [Metric(key, value, timestamp, step=0) for key, value in values.items()]


def set_run_tag(store: RegistryClient, run_id: str, tag: str, value: str) -> None:
    retry_on_insert_conflict(store.client.set_tag, run_id, tag, value)


def log_run_text(store: RegistryClient, run_id: str, path: str, text: str) -> None:
    store.client.log_text(run_id, text, path)


def log_run_json(store: RegistryClient, run_id: str, path: str, content: dict[str, Any]) -> None:
    store.client.log_dict(run_id, content, path)


def open_artifact_repository(store: RegistryClient, run: Run) -> ArtifactRepository:
    return get_artifact_repository(run.info.artifact_uri, store.uri)


@contextmanager
def download_artifacts(
    store: RegistryClient, run_id: str, path: str, names: Sequence[str] | None = None
) -> Iterator[Path]:
    """Yield a temporary copy of the file `path`, or of the directory `path` with its `names`."""
    repository = open_artifact_repository(store, get_run(store, run_id))
    paths = [path] if names is None else [f"{path}/{name}" for name in names]
    existing_paths = {
        info.path for info in repository.list_artifacts(paths[0].rpartition("/")[0] or None)
    }
    with tempfile.TemporaryDirectory() as directory:
        for remote_path in paths:
            if remote_path not in existing_paths:
                raise MissingArtifactError(
                    f"The file {remote_path} of the MLflow run {run_id} is missing. "
                    + MISSING_ARTIFACT_ADVICE
                )
            local_path = Path(directory, remote_path)
            local_path.parent.mkdir(parents=True, exist_ok=True)
            # The plugin interface's method: `download_artifacts` draws a progress bar, which only
            # a variable in the host process's environment turns off.
            repository._download_file(remote_path, str(local_path))
        yield Path(directory, path)
