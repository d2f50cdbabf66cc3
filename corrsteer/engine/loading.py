"""Loads an `Engine` for a model identity or for a pack."""

from pathlib import Path
from typing import TYPE_CHECKING

from corrsteer.engine.engine import Engine
from corrsteer.errors import InputError
from corrsteer.models.identity import ModelIdentity, has_local_model_changed
from corrsteer.models.loading import load_model
from corrsteer.models.pretrained import load_tokenizer
from corrsteer.models.sites import Positions
from corrsteer.pack.manifest import Manifest
from corrsteer.pack.tokenizer_check import check_loaded_tokenizer
from corrsteer.project import Project

if TYPE_CHECKING:
    from corrsteer.models.settings import ModelSettings


def load_engine(
    identity: ModelIdentity,
    root: Path,
    settings: "ModelSettings",
    positions: Positions = "generation",
) -> Engine:
    model = load_model(identity, root, settings.device, settings.dtype, settings.device_map)
    return Engine(model, load_tokenizer(identity, root), settings.batch_tokens, positions)


def load_engine_for_pack(manifest: Manifest, project: Project, settings: "ModelSettings") -> Engine:
    """Load the pack's model, and check that its local files and tokenizer are unchanged."""
    identity = manifest.model
    if has_local_model_changed(identity, project):
        raise InputError(f"The model in {identity.id} has changed since the pack was built for it.")
    engine = load_engine(identity, project.root, settings, manifest.positions)
    if manifest.tokenizer is not None:
        check_loaded_tokenizer(manifest, engine.tokenizer, identity, project.root)
    if manifest.end_tokens is not None:
        engine.end_tokens = manifest.end_tokens
    return engine
