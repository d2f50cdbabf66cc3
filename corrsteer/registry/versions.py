"""A pack's registered versions, their tags and their files."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlflow.entities.model_registry import RegisteredModel
from mlflow.exceptions import MlflowException

from corrsteer.errors import InputError
from corrsteer.pack.manifest import PACK_FILES, Manifest, read_manifest
from corrsteer.project import NAME_PATTERN
from corrsteer.registry.client import RegistryClient, retry_on_insert_conflict
from corrsteer.registry.errors import MissingArtifactError
from corrsteer.registry.runs import MISSING_ARTIFACT_ADVICE, download_artifacts

CHAMPION = "champion"
PACK_ARTIFACTS = "pack"
# On the registered model.
EVENT_LOG_TAG = "corrsteer.ledger_run"
# On each version.
HASH_TAG = "corrsteer.pack_hash"
EVIDENCE_TAG = "corrsteer.evidence_run"
# On a run that `dvc exp run` logged, and on a version that it created: the experiment's name.
EXPERIMENT_TAG = "corrsteer.experiment"


@dataclass(frozen=True)
class Version:
    name: str
    number: int
    aliases: list[str]
    run: str  # the id of the run with the pack and its first evidence
    tags: dict[str, str]

    @property
    def evidence_run(self) -> str:
        """The id of the run with the newest evidence."""
        return self.tags[EVIDENCE_TAG]

    def __str__(self) -> str:
        return f"{self.name}/{self.number}"


def find_registered_model(store: RegistryClient, name: str) -> RegisteredModel | None:
    try:
        return store.client.get_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None


def list_registered_packs(store: RegistryClient) -> list[str]:
    models = iterate_pages(store.client.search_registered_models)
    names = [model.name for model in models if EVENT_LOG_TAG in model.tags]
    return sorted(name for name in names if re.fullmatch(NAME_PATTERN, name))


def search_model_versions(store: RegistryClient, name: str) -> dict[int, Any]:
    """Return MLflow's `ModelVersion` entities of model `name`, by version number."""
    entities = iterate_pages(store.client.search_model_versions, filter_string=f"name = '{name}'")
    return {int(entity.version): entity for entity in entities}


def list_versions(store: RegistryClient, name: str) -> list[Version]:
    """Return the versions of pack `name`, oldest first."""
    if (model := find_registered_model(store, name)) is None:
        return []
    versions = []
    for number, entity in search_model_versions(store, name).items():
        # A version number is an int in some MLflow stores and a str in others.
        aliases = sorted(alias for alias, value in model.aliases.items() if int(value) == number)
        if HASH_TAG in entity.tags:
            versions.append(Version(name, number, aliases, entity.run_id, entity.tags))
    return sorted(versions, key=lambda version: version.number)


def get_champion(store: RegistryClient, name: str) -> Version | None:
    return next((v for v in list_versions(store, name) if CHAMPION in v.aliases), None)


def set_version_tag(store: RegistryClient, version: Version, tag: str, value: str) -> None:
    set_tag = store.client.set_model_version_tag
    retry_on_insert_conflict(set_tag, version.name, str(version.number), tag, value)


@contextmanager
def open_pack_files(store: RegistryClient, version: Version) -> Iterator[tuple[Path, Manifest]]:
    """Download and verify the pack of `version`. Yield its temporary directory and manifest."""
    with download_artifacts(store, version.run, PACK_ARTIFACTS, PACK_FILES) as directory:
        try:
            manifest = read_manifest(directory)
            if manifest.hash != version.tags[HASH_TAG]:
                raise InputError("They are not the pack that was registered.")
        except InputError as error:
            cause = str(error).replace(str(directory), PACK_ARTIFACTS)
            raise MissingArtifactError(
                f"The registry's files for {version} are unusable: {cause}\n"
                + MISSING_ARTIFACT_ADVICE
            ) from error
        yield directory, manifest


def load_manifest(store: RegistryClient, version: Version) -> Manifest:
    with open_pack_files(store, version) as (_, manifest):
        return manifest


def iterate_pages(search: Any, **options: Any) -> Iterator[Any]:
    page = search(**options)
    yield from page
    while page.token:
        page = search(page_token=page.token, **options)
        yield from page
