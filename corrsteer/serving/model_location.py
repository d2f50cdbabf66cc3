"""Locates a local model's directory, also after its project was moved or copied."""

from pathlib import Path

import mlflow

from corrsteer.errors import InputError
from corrsteer.models.identity import ModelIdentity
from corrsteer.project import PARAMS_FILE
from corrsteer.registry.serving_config import ServingConfig
from corrsteer.registry.sqlite import parse_sqlite_path


def find_project_roots(version_directory: Path, recorded_root: Path) -> list[Path]:
    """Return the candidate roots for a version's relative model path, the most specific first."""
    database_path = (
        parse_sqlite_path(mlflow.get_tracking_uri()) if mlflow.is_tracking_uri_set() else None
    )
    return [
        *_find_enclosing_projects(version_directory.resolve()),
        *(_find_enclosing_projects(database_path) if database_path else []),
        recorded_root,
        *_find_enclosing_projects(Path.cwd()),
    ]


def locate_model(
    identity: ModelIdentity, config: ServingConfig, roots: list[Path]
) -> ModelIdentity:
    """Return `identity` with the absolute path of its directory, unless it is on the Hub."""
    if config.model_folder:
        return identity.with_directory(Path(config.model_folder).absolute())
    if identity.revision:
        return identity
    candidates = dict.fromkeys((root / Path(identity.id).expanduser()).resolve() for root in roots)
    for directory in candidates:
        if directory.is_dir():
            return identity.with_directory(directory)
    raise InputError(
        f"The model {identity.id} is not at {' or '.join(map(str, candidates))}. "
        "Set CORRSTEER_MODEL_FOLDER, or model_folder in model_config, to its directory."
    )


def _find_enclosing_projects(path: Path) -> list[Path]:
    return [directory for directory in (path, *path.parents) if (directory / PARAMS_FILE).is_file()]
