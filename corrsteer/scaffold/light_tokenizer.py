"""Loads the build's tokenizer without importing torch, which takes several seconds."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from corrsteer.models.identity import ModelIdentity
from corrsteer.models.pretrained import load_tokenizer


@contextmanager
def open_tokenizer(identity: ModelIdentity, root: Path) -> Iterator[Any]:
    """Yield the tokenizer. Inside the block, transformers may be unable to load a model.

    transformers imports torch if it is installed, and has no switch for that. So torch is hidden
    during the import, and transformers is unloaded afterwards: it caches that torch is missing.
    """
    if "torch" in sys.modules or "transformers" in sys.modules:
        yield load_tokenizer(identity, root)
        return
    try:
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # about missing torch
            tokenizer = load_tokenizer(identity, root)
        finally:
            del sys.modules["torch"]
        yield tokenizer
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "transformers"]:
            del sys.modules[name]
