"""Detects a tokenizer that encodes or decodes differently from a pack's recorded tokenizer."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self
from weakref import WeakKeyDictionary

from corrsteer.utils.io import hash_value

# Normalizers, pre-tokenizers and decoders are serialized differently by each library version, so
# they are compared by their effect on this text. Stored packs depend on it: never edit it.
PROBE_TEXT = (
    "User: I'm returning ORDER #12345 (Café Zürich), can't wait!\n\n"
    'Assistant: {"total": 67.80, "note":  "東京 ２ привет 🙂"}\tdone. '  # noqa: RUF001
)

# Up to this many added tokens are hashed at each check. More take tens of milliseconds, so they
# are hashed again only when the tokenizer's size or its special tokens have changed.
MAX_REHASHED_TOKENS = 512

_vocabulary_hashes: WeakKeyDictionary[Any, dict[str, str]] = WeakKeyDictionary()
_added_token_hashes: WeakKeyDictionary[Any, tuple[object, str]] = WeakKeyDictionary()


@dataclass(frozen=True)
class TokenizerIdentity:
    """Hashes of a tokenizer's behaviour, independent of its files and its padding settings."""

    token_count: int
    hashes: dict[str, str]  # by component, such as "vocabulary" or "chat_template"

    @classmethod
    def from_tokenizer(cls, tokenizer: Any, uses_chat_template: bool) -> Self:
        token_count = max(tokenizer.get_vocab().values()) + 1
        return cls(token_count, _hash_components(tokenizer, token_count, uses_chat_template))

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Self:
        return cls(content["token_count"], dict(content["hashes"]))

    def to_dict(self) -> dict[str, Any]:
        return {"token_count": self.token_count, "hashes": self.hashes}

    def find_changed_components(self, tokenizer: Any) -> list[str]:
        actual = _hash_components(tokenizer, self.token_count, "chat_template" in self.hashes)
        return [name for name, expected in self.hashes.items() if actual.get(name) != expected]


def _hash_components(tokenizer: Any, token_count: int, uses_chat_template: bool) -> dict[str, str]:
    if tokenizer not in _vocabulary_hashes:  # The vocabulary of a loaded tokenizer is immutable.
        _vocabulary_hashes[tokenizer] = _hash_vocabulary(tokenizer)
    probe_ids = tokenizer.encode(
        f"{PROBE_TEXT}{tokenizer.eos_token or ''}{PROBE_TEXT}",
        add_special_tokens=not uses_chat_template,
        verbose=False,
    )
    components = {
        "start_and_end_tokens": [tokenizer.bos_token_id, tokenizer.eos_token_id],
        "encoding": [probe_ids, tokenizer.decode(probe_ids, clean_up_tokenization_spaces=False)],
    }
    if uses_chat_template:
        # Jinja ignores the style of line endings and one trailing newline.
        template = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        components["chat_template"] = template.splitlines()
    hashes = {name: hash_value(value) for name, value in components.items()}
    hashes["added_tokens"] = _hash_added_tokens(tokenizer, token_count)
    return _vocabulary_hashes[tokenizer] | hashes


def _hash_added_tokens(tokenizer: Any, token_count: int) -> str:
    pad_token_id = tokenizer.pad_token_id
    state = (token_count, len(tokenizer), pad_token_id, tokenizer.all_special_tokens)
    if (cached := _added_token_hashes.get(tokenizer)) and cached[0] == state:
        return cached[1]
    tokens = [
        [token_id, token.content, token.special, token.lstrip, token.rstrip]
        for token_id, token in sorted(tokenizer.added_tokens_decoder.items())
        # A padding token that the caller appended to the vocabulary is never part of a prompt.
        if token_id < token_count or token_id != pad_token_id
    ]
    digest = hash_value(tokens)
    if len(tokens) > MAX_REHASHED_TOKENS:
        _added_token_hashes[tokenizer] = (state, digest)
    return digest


def _hash_vocabulary(tokenizer: Any) -> dict[str, str]:
    added_tokens = tokenizer.added_tokens_decoder
    vocabulary = sorted(
        (token_id, token)
        for token, token_id in tokenizer.get_vocab().items()
        if token_id not in added_tokens
    )
    backend = getattr(tokenizer, "backend_tokenizer", None)
    merges = json.loads(backend.to_str())["model"].get("merges", []) if backend else []
    return {"vocabulary": hash_value(vocabulary), "merges": hash_value(merges)}
