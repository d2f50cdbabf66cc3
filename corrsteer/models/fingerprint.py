"""The files of a local model that affect its behaviour, and the fingerprint of their contents."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, combinations, islice
from pathlib import Path

from corrsteer.utils.io import hash_value

type FileHasher = Callable[[Path], str]

# What transformers reads for a model, its tokenizer and its adapter, and Mistral's own format.
MODEL_FILE_PATTERNS = (
    *("config.json", "config.*.json", "generation_config.json", "params.json"),
    *("model.safetensors", "model-*-of-*.safetensors", "consolidated*.safetensors"),
    *("*.safetensors.index.json", "quantize_config.json", "quantization_config.json"),
    *("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"),
    *("tokenizer.json", "tokenizer.*.json", "tokenizer_config.json", "tekken.json"),
    *("special_tokens_map.json", "added_tokens.json", "merges.txt", "bpe.codes", "dict.txt"),
    *("vocab.json", "vocab.txt", "vocab-*.json", "*_vocab.json", "*.model", "*.spm"),
    *("emoji.json", "normalizer.json", "byte_maps.json", "word_*.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/default.jinja"),
    *("processor_config.json", "*preprocessor_config.json"),
)
# transformers reads these only if there is no tokenizer.json.
FALLBACK_TOKENIZER_PATTERN = "tokenizer.model.*"
# The fingerprint in packs of formats 1 and 2 covers every top-level file with these suffixes.
FORMAT_2_SUFFIXES = (".safetensors", ".json", ".jinja", ".model", ".txt")
# Every subset of up to 14 unrelated files is tried.
MAX_FILE_SUBSETS = 2**14


def list_model_files(directory: Path) -> list[Path]:
    """List the files that loading reads, which excludes notes, results and trainer state."""
    patterns: tuple[str, ...] = MODEL_FILE_PATTERNS
    if not (directory / "tokenizer.json").is_file():
        patterns += (FALLBACK_TOKENIZER_PATTERN,)
    paths = {path for pattern in patterns for path in directory.glob(pattern)}
    paths.update(directory / name for name in _read_weight_file_names(directory))
    return sorted(path for path in paths if path.is_file())


def compute_fingerprint(directory: Path, hash_file: FileHasher) -> str:
    return hash_value(_hash_files(directory, list_model_files(directory), hash_file))


def matches_format_2_fingerprint(directory: Path, fingerprint: str, hash_file: FileHasher) -> bool:
    """Whether `fingerprint`, of a pack of format 1 or 2, was computed from these model files.

    Such a fingerprint also covers the unrelated files that were in `directory` at the time.
    """
    model_files = list_model_files(directory)
    covered = [
        path for path in directory.iterdir() if path.suffix in FORMAT_2_SUFFIXES and path.is_file()
    ]
    required = _hash_files(directory, [path for path in covered if path in model_files], hash_file)
    unrelated = [path for path in covered if path not in model_files]
    unrelated.sort(key=lambda path: path.stat().st_mtime)
    optional = list(_hash_files(directory, unrelated, hash_file).items())
    sizes = range(len(optional) + 1)
    oldest_first = (optional[:size] for size in sizes)
    subsets = chain.from_iterable(combinations(optional, size) for size in reversed(sizes))
    return any(
        hash_value(required | dict(subset)) == fingerprint
        for subset in chain(oldest_first, islice(subsets, MAX_FILE_SUBSETS))
    )


def _hash_files(directory: Path, paths: list[Path], hash_file: FileHasher) -> dict[str, str]:
    return {path.relative_to(directory).as_posix(): hash_file(path) for path in paths}


def _read_weight_file_names(directory: Path) -> Iterator[str]:
    """Yield the weight files in config.json and the indexes. Loading reports malformed JSON."""
    for path in (directory / "config.json", *directory.glob("*.safetensors.index.json")):
        with suppress(FileNotFoundError, ValueError, AttributeError):
            content = json.loads(path.read_bytes())
            names = {content.get("transformers_weights"), *content.get("weight_map", {}).values()}
            yield from (name for name in names if name and not Path(name).is_absolute())
