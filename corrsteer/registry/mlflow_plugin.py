"""MLflow's `runs:` artifact repository, with the paths of a moved project corrected first.

MLflow loads this entry point while it is itself being imported, so the imports are deferred.
"""

from contextlib import suppress
from typing import Any


def create_runs_repository(
    artifact_uri: str, tracking_uri: str | None = None, registry_uri: str | None = None
) -> Any:
    """Return MLflow's own repository. Only CorrSteer's experiments in a SQLite store change."""
    import sqlite3

    import mlflow
    from mlflow.store.artifact.runs_artifact_repo import RunsArtifactRepository

    from corrsteer.registry.sqlite import ARTIFACTS_DIRECTORY, parse_sqlite_path, relocate_artifacts

    # This runs in any program that uses MLflow. With a read-only, locked, empty or corrupt
    # database, that program must get MLflow's own behaviour.
    with suppress(sqlite3.Error, OSError):
        database_path = parse_sqlite_path(tracking_uri or mlflow.get_tracking_uri())
        if database_path and (database_path.parent / ARTIFACTS_DIRECTORY).is_dir():
            relocate_artifacts(database_path)
    return RunsArtifactRepository(artifact_uri, tracking_uri, registry_uri)
