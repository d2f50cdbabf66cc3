"""The interface between request handling and an inference library, and its default."""

from pathlib import Path
from typing import Any, Protocol

from corrsteer.models.context_length import get_context_length, read_text_config
from corrsteer.models.identity import ModelIdentity
from corrsteer.models.loading import load_model
from corrsteer.pack.pack import Pack


class ServingBackend(Protocol):
    model: Any
    context_length: int | None

    def __init__(self, identity: ModelIdentity, root: Path, device: str, dtype: str) -> None: ...

    def check_pack(self, pack: Pack) -> None:
        """Raise an InputError if this backend or its weights cannot serve `pack`."""

    def generate(self, pack: Pack, tokenizer: Any, prompts: list[Any], **options: Any) -> list[str]:
        """Return a completion for each prompt. `options` are those of `Pack.generate`."""


class TransformersBackend:
    def __init__(self, identity: ModelIdentity, root: Path, device: str, dtype: str) -> None:
        self.model = load_model(identity, root, device, dtype)
        self.context_length = get_context_length(read_text_config(self.model))

    def check_pack(self, pack: Pack) -> None:
        pack.check_model(self.model)

    def generate(self, pack: Pack, tokenizer: Any, prompts: list[Any], **options: Any) -> list[str]:
        # `check_pack` has compared the weights, and serving never changes them.
        return pack.generate(self.model, tokenizer, prompts, other_weights=True, **options)
