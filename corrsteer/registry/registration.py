"""Registers a pack. One pack hash is one version; new evidence for it is a new run."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mlflow.entities import Dataset, DatasetInput, Param

from corrsteer.errors import InputError
from corrsteer.pack.manifest import Manifest
from corrsteer.registry.client import RegistryClient
from corrsteer.registry.errors import MissingArtifactError
from corrsteer.registry.event_log import PromotionEventLog
from corrsteer.registry.evidence import load_evidence
from corrsteer.registry.flavor import write_flavors
from corrsteer.registry.identity import check_registry_for_build, update_record
from corrsteer.registry.runs import build_metrics, get_run, is_active
from corrsteer.registry.versions import (
    EVENT_LOG_TAG,
    EVIDENCE_TAG,
    EXPERIMENT_TAG,
    HASH_TAG,
    PACK_ARTIFACTS,
    Version,
    find_registered_model,
    list_versions,
    load_manifest,
)

EVIDENCE_HASH_TAG = "corrsteer.evidence_hash"
MAX_PARAMETER_LENGTH = 6000


@dataclass(frozen=True)
class RegistrationRequest:
    manifest: Manifest
    evidence_hash: str
    parameters: Mapping[str, object]
    metrics: Mapping[str, float]
    description: str
    serving: Mapping[str, str]  # defaults for the served model
    # Writes the run's artifacts to an empty directory. Not called if nothing has changed.
    write_artifacts: Callable[[Path], None]
    experiment: str | None = None  # the name of the DVC experiment that built the pack


def register_pack(
    store: RegistryClient, request: RegistrationRequest, staging_directory: Path
) -> tuple[Version, bool]:
    """Register the pack. Return its version, and whether a run or a version was added."""
    manifest, client = request.manifest, store.client
    name = manifest.name
    with store.lock(name):
        check_registry_for_build(store, name)
        _ensure_model(store, name)
        event_log = PromotionEventLog(store, name)
        event_log.check_writable()
        update_record(store, name, event_log.to_record(), add=True)
        version = _find_version_by_hash(store, manifest)
        if version and _has_evidence(store, version, request):
            return version, False
        # The version is created last, so it never references an incomplete run.
        run_id = _log_run(store, request, staging_directory)
        if version and request.experiment:
            # The version's verdict depends on its evidence, so an experiment must not replace that.
            client.update_run(run_id, name=f"{version} in {request.experiment}")
            return version, True
        if version:
            client.update_model_version(name, str(version.number), request.description)
            client.set_model_version_tag(name, str(version.number), EVIDENCE_TAG, run_id)
        else:
            client.create_model_version(
                name,
                source=f"runs:/{run_id}/{PACK_ARTIFACTS}",
                run_id=run_id,
                tags={HASH_TAG: manifest.hash, EVIDENCE_TAG: run_id, "variant": manifest.variant}
                | _build_experiment_tags(request),
                description=request.description,
            )
        version = _find_version_by_hash(store, manifest)
        assert version is not None
        client.update_run(run_id, name=str(version))
        return version, True


def _find_version_by_hash(store: RegistryClient, manifest: Manifest) -> Version | None:
    """Return the newest version with this pack hash whose files are intact."""
    for version in reversed(list_versions(store, manifest.name)):
        if version.tags[HASH_TAG] == manifest.hash:
            with suppress(MissingArtifactError):
                load_manifest(store, version)
                return version
    return None


def _has_evidence(store: RegistryClient, version: Version, request: RegistrationRequest) -> bool:
    """Return whether the version's evidence run is intact and matches `request`."""
    try:
        evidence_run = get_run(store, version.evidence_run)
        load_evidence(store, version.evidence_run)
    except MissingArtifactError:
        return False
    tags = {EVIDENCE_HASH_TAG: request.evidence_hash} | _build_experiment_tags(request)
    return is_active(evidence_run) and tags.items() <= evidence_run.data.tags.items()


def _build_experiment_tags(request: RegistrationRequest) -> dict[str, str]:
    return {EXPERIMENT_TAG: request.experiment} if request.experiment else {}


def create_history_run(store: RegistryClient, name: str) -> str:
    history = store.client.create_run(store.get_experiment_id(name), run_name="history")
    run_id: str = history.info.run_id
    store.client.set_terminated(run_id)
    return run_id


def _ensure_model(store: RegistryClient, name: str) -> None:
    model = find_registered_model(store, name)
    if model and EVENT_LOG_TAG in model.tags:
        return
    if model:
        raise InputError(
            f'The registry already has a model "{name}" that is not a steering pack. '
            "Give the pack another name in params.yaml."
        )
    tags = {EVENT_LOG_TAG: create_history_run(store, name)}
    description = f"A CorrSteer steering pack. Production pulls `models:/{name}@champion`."
    store.client.create_registered_model(name, tags, description)


def _log_run(store: RegistryClient, request: RegistrationRequest, staging_directory: Path) -> str:
    manifest, client = request.manifest, store.client
    origin = manifest.origin
    tags = {
        HASH_TAG: manifest.hash,
        EVIDENCE_HASH_TAG: request.evidence_hash,
        "corrsteer.version": origin["corrsteer"],
        "corrsteer.code_hash": origin["code_hash"],
        "corrsteer.data_hash": origin["data_hash"],
        "mlflow.source.name": "corrsteer",
        "mlflow.note.content": request.description[:MAX_PARAMETER_LENGTH],
    } | _build_experiment_tags(request)
    if origin["git_commit"]:
        tags["mlflow.source.git.commit"] = origin["git_commit"]
    run_id: str = client.create_run(store.get_experiment_id(manifest.name), tags=tags).info.run_id
    params = [Param(k, str(v)[:MAX_PARAMETER_LENGTH]) for k, v in request.parameters.items()]
    client.log_batch(run_id, build_metrics(request.metrics), params)
    source = json.dumps({"uri": origin["data"]})
    dataset = Dataset(origin["data"], origin["data_hash"][:32], "local", source)
    client.log_inputs(run_id, [DatasetInput(dataset)])
    request.write_artifacts(staging_directory)
    write_flavors(staging_directory / PACK_ARTIFACTS, manifest, run_id, request.serving)
    client.log_artifacts(run_id, str(staging_directory))
    paths = sorted(staging_directory.glob("*.table.json"))
    tables = [{"path": path.name, "type": "table"} for path in paths]
    client.set_tag(run_id, "mlflow.loggedArtifacts", json.dumps(tables))
    client.set_terminated(run_id)
    return run_id
