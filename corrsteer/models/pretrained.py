"""Calls `from_pretrained` for a pinned model. Importing this module imports no torch."""

from pathlib import Path
from typing import Any

from corrsteer.errors import InputError, ModelNotFoundError
from corrsteer.models.hub_errors import probe_hub, raise_for_hub_error
from corrsteer.models.identity import ModelIdentity


def load_tokenizer(identity: ModelIdentity, root: Path) -> Any:
    from transformers import AutoTokenizer

    return load_pretrained(AutoTokenizer, identity, root)


def load_pretrained(loader: Any, identity: ModelIdentity, root: Path, **options: Any) -> Any:
    """Call `loader.from_pretrained`. Raise a TransientError only if a retry may succeed."""
    directory = get_model_directory(identity, root)
    if not identity.revision and not directory.is_dir():
        raise ModelNotFoundError(
            f"The model {identity.id} cannot be loaded: {directory} is not a directory. "
            "Restore it, or set model.id and run `corrsteer refit`."
        )
    try:
        return loader.from_pretrained(
            identity.id if identity.revision else directory,
            revision=identity.revision or "main",
            trust_remote_code=False,
            **options,
        )
    except Exception as error:
        if identity.revision:
            raise_for_hub_error(identity.id, identity.revision, error)
        if not isinstance(error, OSError | ValueError):
            raise
        if identity.revision:
            probe_hub(identity.id, identity.revision)
        raise InputError(f"The model {identity.id} cannot be loaded: {error}") from error


def get_model_directory(identity: ModelIdentity, root: Path) -> Path:
    return root / Path(identity.id).expanduser()
