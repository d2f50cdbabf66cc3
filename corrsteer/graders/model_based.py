"""Runs a grader's model: a refusal classifier, or a cross-encoder for similarity."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from corrsteer.errors import InputError

BATCH_SIZE = 32
MAX_TOKENS = 512


class Classifier:
    def __init__(self, name: str, commit: str | None, root: Path) -> None:
        """Load the model `name`, a directory relative to `root` or a Hub id."""
        directory = root / Path(name).expanduser()
        source, revision = (directory, None) if directory.is_dir() else (name, commit)
        options: dict[str, Any] = {"revision": revision or "main", "trust_remote_code": False}
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(source, **options)
            self._model, loading_info = (
                transformers.AutoModelForSequenceClassification.from_pretrained(
                    source,
                    use_safetensors=True,
                    output_loading_info=True,
                    dtype="float32",
                    **options,
                )
            )
        except (OSError, ValueError) as error:
            raise InputError(f"The grader's model {name} cannot be loaded: {error}") from error
        # transformers initializes missing weights randomly, which would give random scores.
        if loading_info["missing_keys"]:
            raise InputError(f"{name} has no trained classifier head, so it cannot grade.")
        self.labels: dict[int, str] = self._model.config.id2label

    @torch.no_grad()
    def compute_logits(self, *columns: Sequence[str]) -> Tensor:
        """Compute the logits [texts, labels] of one column of texts, or of two as pairs."""
        batch_logits = []
        for start in range(0, len(columns[0]), BATCH_SIZE):
            batch = self._tokenizer(
                *(list(texts[start : start + BATCH_SIZE]) for texts in columns),
                padding=True,
                truncation=True,
                max_length=min(MAX_TOKENS, self._tokenizer.model_max_length),
                return_tensors="pt",
            )
            batch_logits.append(self._model(**batch).logits)
        return torch.cat(batch_logits)
