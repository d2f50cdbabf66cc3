"""Opens the MLflow store: a tracking server, or the project's SQLite database."""

import os
import shlex
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlflow
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Experiment, LifecycleStage
from mlflow.exceptions import MlflowException
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.rest_utils import http_request

from corrsteer.errors import CorrSteerError, InputError, TransientError
from corrsteer.project import Project
from corrsteer.registry.errors import RegistryUnavailableError
from corrsteer.registry.project_record import RESOLUTION_ADVICE, list_expected_packs, protect_store
from corrsteer.registry.sqlite import (
    ARTIFACT_ROOT_TAG,
    CORRUPTION_MESSAGE,
    build_corruption_error,
    build_sqlite_uri,
    get_artifact_root,
    initialize_database,
    parse_sqlite_path,
)
from corrsteer.utils.io import hash_value
from corrsteer.utils.privacy import redact_credentials

TRANSIENT_ERROR_CODES = {"INTERNAL_ERROR", "TEMPORARILY_UNAVAILABLE", "REQUEST_LIMIT_EXCEEDED"}
# MLflow's own defaults wait four minutes for a server that is down.
HTTP_MAX_RETRIES = 2
PROBE_TIMEOUT_SECONDS = 5
PROBE_ENDPOINT = "/api/2.0/mlflow/registered-models/search"


@dataclass(frozen=True)
class RegistryClient:
    client: MlflowClient
    uri: str  # the tracking URI
    registry_uri: str
    project: Project | None  # the project whose record this registry must match

    @property
    def is_default(self) -> bool:
        """Whether this is the project's own SQLite store."""
        database_path = parse_sqlite_path(self.registry_uri)
        return self.project is not None and database_path == self.project.store.resolve()

    def get_experiment_id(self, pack: str) -> str:
        """Return the id of the experiment of `pack`, creating the experiment if it is missing."""
        name = f"corrsteer-{pack}"
        if experiment := self.client.get_experiment_by_name(name):
            self.check_experiment_active(experiment)
            return str(experiment.experiment_id)
        if (database_path := parse_sqlite_path(self.uri)) is None:
            return self.client.create_experiment(name)
        root = get_artifact_root(database_path)
        return self.client.create_experiment(name, f"{root}/{pack}", {ARTIFACT_ROOT_TAG: root})

    def check_experiment_active(self, experiment: Experiment) -> None:
        if experiment.lifecycle_stage != LifecycleStage.ACTIVE:
            arguments = f"experiments restore --experiment-id {experiment.experiment_id}"
            raise InputError(
                f'The experiment "{experiment.name}" was deleted in MLflow, with the runs that '
                f"hold its versions and history. Restore it with:\n"
                f"  {self.format_mlflow_command(arguments)}"
            )

    def format_mlflow_command(self, arguments: str) -> str:
        return f"MLFLOW_TRACKING_URI={shlex.quote(redact_credentials(self.uri))} mlflow {arguments}"

    def lock(self, pack: str) -> FileLock:
        """Return the lock that serializes this user's writes to `pack` on this machine."""
        key = hash_value([self.uri, pack, os.getuid()])[:24]
        return FileLock(Path(tempfile.gettempdir()) / f"corrsteer-{key}.lock")


def get_tracking_uri(project: Project | None = None) -> str:
    if mlflow.is_tracking_uri_set():
        return mlflow.get_tracking_uri()
    # Versions on a server would be unusable elsewhere if their runs stayed in the local store.
    if uri := os.environ.get("MLFLOW_REGISTRY_URI"):
        return uri
    if (project := project or Project.find_nearest()) is None:
        raise InputError(
            "There is no registry to look in. Run this inside a CorrSteer project, or set "
            "MLFLOW_TRACKING_URI to a server or to sqlite:///PROJECT/mlflow/store/mlflow.db."
        )
    return build_sqlite_uri(project.store)


def get_registry_uri(project: Project | None = None) -> str:
    """Return where models are registered. `mlflow.set_registry_uri` sets the variable too."""
    return os.environ.get("MLFLOW_REGISTRY_URI") or get_tracking_uri(project)


@contextmanager
def open_store(
    project: Project | None = None,
    create: bool = False,
    uri: str | None = None,
    registry_uri: str | None = None,
) -> Iterator[RegistryClient]:
    """Open the registry at `uri`, or the configured one of `project` or the nearest project.

    Inside the block, MLflow's errors are converted to `CorrSteerError`, with credentials redacted.
    """
    if uri is None:
        project = project or Project.find_nearest()
        uri, registry_uri = get_tracking_uri(project), get_registry_uri(project)
    registry_uri = registry_uri or uri
    configured_uris = dict.fromkeys((uri, registry_uri))
    location = " and ".join(dict.fromkeys(map(redact_credentials, configured_uris)))
    try:
        uris = {key: _prepare_backend(project, key, create) for key in configured_uris}
        if project:
            protect_store(project)
        uri, registry_uri = uris[uri], uris[registry_uri]
        store = RegistryClient(MlflowClient(uri, registry_uri), uri, registry_uri, project)
        _close_pooled_connections(store)
        yield store
    except CorrSteerError:
        raise
    except Exception as error:
        if corruption := CORRUPTION_MESSAGE.search(str(error)):
            raise build_corruption_error(location, corruption[0]) from None
        # Matched by name: mlflow-skinny has no SQLAlchemy, and sqlite3 defines its own class.
        is_database_error = type(error).__name__ == "OperationalError"
        has_credentials = redact_credentials(str(error)) != str(error)
        if not (isinstance(error, MlflowException) or is_database_error or has_credentials):
            raise
        cause = redact_credentials(str(error).splitlines()[0])
        if getattr(error, "error_code", "INTERNAL_ERROR") in TRANSIENT_ERROR_CODES:
            raise TransientError(
                f"The MLflow registry at {location} did not answer: {cause[:400]}\n"
                "Start it or correct MLFLOW_TRACKING_URI, then run again. Finished work is kept."
            ) from None
        raise CorrSteerError(f"The MLflow registry at {location} refused: {cause}") from None


def _prepare_backend(project: Project | None, uri: str, create: bool) -> str:
    """Check that `uri` is usable, and return its canonical form."""
    if database_path := parse_sqlite_path(uri):
        if project and not database_path.exists() and (names := list_expected_packs(project)):
            raise RegistryUnavailableError(
                f"This project has registered versions of {', '.join(names)}, but its registry is "
                f"missing: {database_path} does not exist. A git clone does not include it.\n"
                + RESOLUTION_ADVICE
            )
        return initialize_database(database_path, create)
    if uri.startswith(("http://", "https://")):
        # The client reads its retry count only from the environment, which is the host program's.
        http_request(
            get_default_host_creds(uri),
            PROBE_ENDPOINT,
            "GET",
            max_retries=int(os.environ.get("MLFLOW_HTTP_REQUEST_MAX_RETRIES", HTTP_MAX_RETRIES)),
            timeout=int(os.environ.get("MLFLOW_HTTP_REQUEST_TIMEOUT", PROBE_TIMEOUT_SECONDS)),
            params={"max_results": 1},
        )
    return uri


def _close_pooled_connections(store: RegistryClient) -> None:
    """Reconnect to SQLite, or a long-lived process would read a file that has been replaced."""
    client: Any = store.client
    if parse_sqlite_path(store.uri):
        client._tracking_client.store.engine.dispose()
    if parse_sqlite_path(store.registry_uri):
        client._get_registry_client().store.engine.dispose()


def retry_on_insert_conflict(set_value: Callable[..., object], *arguments: str) -> None:
    """Set a tag or an alias. MLflow selects and then inserts, so concurrent inserts conflict."""
    try:
        set_value(*arguments)
    except MlflowException as error:
        if error.error_code != "BAD_REQUEST":
            raise
        set_value(*arguments)


def has_store(project: Project | None = None) -> bool:
    """Return False only if nothing was ever registered; `open_store` reports a lost store."""
    project = project or Project.find_nearest()
    path = parse_sqlite_path(get_registry_uri(project))
    return path is None or path.exists() or bool(project and list_expected_packs(project))
