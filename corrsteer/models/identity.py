"""Resolves a model and pins its version, without importing torch or loading weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from corrsteer.errors import InputError
from corrsteer.models.context_length import get_context_length
from corrsteer.models.fingerprint import (
    FileHasher,
    compute_fingerprint,
    matches_format_2_fingerprint,
)
from corrsteer.models.hub_errors import raise_for_hub_error
from corrsteer.project import Project
from corrsteer.utils.io import hash_value, read_json


@dataclass(frozen=True)
class ModelIdentity:
    id: str
    revision: str | None  # the Hub commit, or None for a local directory
    fingerprint: str
    architecture: str
    layers: int
    width: int  # hidden_size
    # Not stored: it follows from the pack's format version.
    has_format_2_fingerprint: bool = field(default=False, compare=False)

    def matches_directory(self, directory: Path, hash_file: FileHasher) -> bool:
        """Whether `fingerprint` was computed from the model files that are in `directory`."""
        if not directory.is_dir():
            return False
        if self.has_format_2_fingerprint:
            return matches_format_2_fingerprint(directory, self.fingerprint, hash_file)
        return compute_fingerprint(directory, hash_file) == self.fingerprint

    def with_directory(self, directory: Path) -> Self:
        return replace(self, id=str(directory), revision=None)

    @classmethod
    def from_dict(cls, content: Mapping[str, Any], format_version: int) -> Self:
        return cls(
            id=content["id"],
            revision=content["revision"],
            fingerprint=content["fingerprint"],
            architecture=content["architecture"],
            layers=content["layers"],
            width=content["width"],
            has_format_2_fingerprint=format_version < 3,
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "revision": self.revision,
            "fingerprint": self.fingerprint,
            "architecture": self.architecture,
            "layers": self.layers,
            "width": self.width,
        }


@dataclass(frozen=True)
class ModelInfo:
    identity: ModelIdentity
    context_length: int | None
    parameters: int  # estimated from config.json


def pin_model(name: str, revision: str | None, project: Project) -> tuple[Path, str | None, str]:
    """Return the directory, Hub commit (if any) and fingerprint of `name`, a path or a Hub id."""
    directory = project.resolve_path(name)
    if (directory / "config.json").is_file():
        return directory, None, compute_fingerprint(directory, project.hash_large_file)
    directory = _download_config(name, revision)
    return directory, directory.name, hash_value([name, directory.name])


def find_model(name: str, revision: str | None, project: Project) -> ModelInfo:
    directory, commit, fingerprint = pin_model(name, revision, project)
    config = read_json(directory / "config.json")
    config = config.get("text_config") or config
    layer_count = config.get("num_hidden_layers") or config.get("n_layer")
    hidden_size = config.get("hidden_size") or config.get("n_embd")
    if not layer_count or not hidden_size:
        raise InputError(f"{name} is not a decoder-only language model: see its config.json.")
    mlp_size = config.get("intermediate_size") or 8 * hidden_size // 3
    block_parameters = 3 * hidden_size * (hidden_size + mlp_size)
    return ModelInfo(
        ModelIdentity(name, commit, fingerprint, config["model_type"], layer_count, hidden_size),
        get_context_length(config),
        layer_count * block_parameters + config.get("vocab_size", 0) * hidden_size,
    )


def has_local_model_changed(identity: ModelIdentity, project: Project) -> bool:
    """Whether a file that affects a local model's behaviour differs from `identity`'s.

    False for a Hub model, whose commit cannot change, and for a directory that is missing:
    loading that raises a ModelNotFoundError.
    """
    directory = project.resolve_path(identity.id)
    if identity.revision or not directory.is_dir():
        return False
    return not identity.matches_directory(directory, project.hash_large_file)


def _download_config(name: str, revision: str | None) -> Path:
    """Download config.json, and return its snapshot directory, whose name is the commit."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    try:
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent
    except (OSError, ValueError, httpx.HTTPError) as error:
        raise_for_hub_error(name, revision, error)
        raise InputError(
            f'The model "{name}" is not a directory with a config.json, and its download failed. '
            "Check the name, and HF_TOKEN if the model is gated.\n"
            f"Hub error: {str(error).partition('\n')[0]}"
        ) from error
