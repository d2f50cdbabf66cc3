"""Checks that a tokenizer loaded for a pack is the one that the pack was evaluated with."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from corrsteer.errors import InputError
from corrsteer.models.hub_errors import probe_hub
from corrsteer.models.identity import ModelIdentity
from corrsteer.models.pretrained import get_model_directory, load_tokenizer
from corrsteer.models.tokenizer_signature import TokenizerIdentity
from corrsteer.pack.manifest import Manifest
from corrsteer.utils.io import hash_file


def check_loaded_tokenizer(
    manifest: Manifest, tokenizer: Any, loaded_from: ModelIdentity, root: Path
) -> None:
    """Raise an InputError unless `tokenizer` matches the one that the pack was evaluated with.

    `tokenizer` is the result of `load_tokenizer(loaded_from, root)`. For a pack that records no
    tokenizer, this may hash every file of a local model.
    """
    if manifest.tokenizer is None and not loaded_from.revision:
        directory = get_model_directory(loaded_from, root)
        _check_unrecorded_tokenizer(manifest, tokenizer, directory, root)
    try:
        manifest.check_tokenizer(tokenizer)
    except InputError:
        # A Hub commit cannot change, but one of its files may have failed to download.
        if loaded_from.revision:
            probe_hub(loaded_from.id, loaded_from.revision)
        raise


def _check_unrecorded_tokenizer(
    manifest: Manifest, tokenizer: Any, directory: Path, root: Path
) -> None:
    """Check a pack of format 1 or 2 by its model's fingerprint, or by the original tokenizer."""
    model, source = manifest.model, get_model_directory(manifest.model, root)
    if model.revision:
        if (original := _load_cached_tokenizer(model)) is None:
            return  # The fingerprint of a Hub model covers only its name and commit.
    elif model.matches_directory(directory, hash_file):
        return
    elif source != directory and model.matches_directory(source, hash_file):
        original = load_tokenizer(model, root)
    else:
        raise InputError(
            f"The model files in {directory} differ from those that this pack was evaluated with, "
            f"and a pack of format {manifest.format_version} does not record its tokenizer "
            f"separately. Use an unchanged copy of {model.id}, or run `corrsteer refit`."
        )
    expected = TokenizerIdentity.from_tokenizer(original, manifest.prompt.chat)
    replace(manifest, tokenizer=expected).check_tokenizer(tokenizer)


def _load_cached_tokenizer(identity: ModelIdentity) -> Any | None:
    from huggingface_hub import try_to_load_from_cache
    from transformers import AutoTokenizer

    cached = try_to_load_from_cache(identity.id, "tokenizer.json", revision=identity.revision)
    if not isinstance(cached, str):
        return None
    return AutoTokenizer.from_pretrained(Path(cached).parent, trust_remote_code=False)
