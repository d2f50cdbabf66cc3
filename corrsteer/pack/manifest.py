"""Reads and writes pack.json: a pack's metadata, and the hashes of its files.

The stored keys are the literals in each `to_dict` and `from_dict`. To add a key to the current
format, add it to both, with None as its value when absent, and list it in `FORMAT_3_KEYS`. If it
changes a reply or its score, list it in `FORMAT_3_HASHED_KEYS` too. Existing hashes stay valid.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, Self

from corrsteer.errors import InputError
from corrsteer.limits import MAX_PACK_FILE_BYTES
from corrsteer.models.identity import ModelIdentity
from corrsteer.models.sites import Positions
from corrsteer.models.tokenizer_signature import TokenizerIdentity
from corrsteer.prompts.formatting import PromptFormat
from corrsteer.utils.io import hash_file, hash_value, write_json

FORMAT_VERSION = 3
DEFAULT_TYPE = "additive"
MANIFEST_FILE = "pack.json"
VECTORS_FILE = "vectors.safetensors"
FEATURES_FILE = "features.parquet"
HASHED_FILES = (VECTORS_FILE, FEATURES_FILE)
PACK_FILES = (*HASHED_FILES, MANIFEST_FILE)

# The hashed keys of a released format are frozen: a change invalidates every stored pack.
FORMAT_1_HASHED_PROMPT_KEYS = ("template", "opener", "system", "chat")
FORMAT_2_HASHED_PROMPT_KEYS = (
    *FORMAT_1_HASHED_PROMPT_KEYS,
    *("conversation", "thinking", "thought_tags", "stop"),
)
type KeyPath = tuple[str, ...]
# The keys that formats 1 and 2 do not have.
FORMAT_3_KEYS: tuple[KeyPath, ...] = (
    ("prompt", "date"),
    ("tokenizer",),
    ("end_tokens",),
    ("type",),
    ("trigger",),
)
FORMAT_3_HASHED_KEYS: tuple[KeyPath, ...] = (
    ("files", VECTORS_FILE),
    ("scale",),
    ("positions",),
    ("task_only",),
    ("model", "fingerprint"),
    ("tokenizer",),
    ("end_tokens",),
    ("trigger",),
    *(("prompt", key) for key in (*FORMAT_2_HASHED_PROMPT_KEYS, "date")),
    *(("grading", key) for key in ("grader", "labels", "max_new_tokens", "options", "pin")),
)


@dataclass(frozen=True)
class Grading:
    """The grader's configuration, stored so that other examples can be scored identically."""

    grader: str
    answer_column: str | None
    labels: list[str]
    max_new_tokens: int
    options: dict[str, Any] = field(default_factory=dict)  # grader-specific settings
    pin: str | None = None  # the commit or hash of the grader's model or source
    columns: dict[str, Any] = field(default_factory=dict)  # settings for option and chat columns

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Self:
        return cls(
            grader=content["grader"],
            answer_column=content["answer_column"],
            labels=content["labels"],
            max_new_tokens=content["max_new_tokens"],
            options=content.get("options", {}),
            pin=content.get("pin"),
            columns=content.get("columns", {}),
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "grader": self.grader,
            "answer_column": self.answer_column,
            "labels": self.labels,
            "max_new_tokens": self.max_new_tokens,
            "options": self.options,
            "pin": self.pin,
            "columns": self.columns,
        }


@dataclass(frozen=True)
class Manifest:
    """The contents of pack.json, available as `pack.manifest`.

    Attributes:
        name: The pack's name in params.yaml and in the registry.
        variant: The fitting method that produced the pack.
        model: The id, revision, fingerprint and shape of the model that it was built for.
        sites: The sites that it steers, such as `blocks.3.hook_resid_post`.
        scale: The factor by which the stored vectors were multiplied in the evaluation.
        prompt: The prompt format.
        grading: The grader's configuration.
        saes: The hash of each site's SAE.
        task_only: Whether it was fitted without an anchor, and is exempt from the drift rule.
        anchor_weight: The weight of the anchor in the fit, if any.
        origin: Provenance, which the pack's hash does not cover.
        files: The SHA-256 of each of the other files.
        positions: The token positions that it steers: `generation` or `all`.
        weights: A sample of the model's weights, which `Pack.check_model` compares.
        format_version: The version of the stored format.
        tokenizer: Hashes of the tokenizer's behaviour. None in formats 1 and 2.
        end_tokens: The token ids that end a reply. None in formats 1 and 2.
        intervention_type: The type of the intervention, stored under the key `type`.
        trigger: The trigger's `type` and parameters. None if the pack steers every prompt.
    """

    name: str
    variant: str
    model: ModelIdentity
    sites: list[str]
    scale: float
    prompt: PromptFormat
    grading: Grading
    saes: dict[str, str]
    task_only: bool = False
    anchor_weight: float | None = None
    origin: dict[str, Any] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    positions: Positions = "generation"
    weights: dict[str, str] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION
    tokenizer: TokenizerIdentity | None = None
    end_tokens: list[int] | None = None
    intervention_type: str = DEFAULT_TYPE
    trigger: dict[str, Any] | None = None

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Self:
        tokenizer = content.get("tokenizer")
        return cls(
            format_version=content["format_version"],
            name=content["name"],
            intervention_type=content.get("type", DEFAULT_TYPE),
            trigger=content.get("trigger"),
            variant=content["variant"],
            model=ModelIdentity.from_dict(content["model"], content["format_version"]),
            tokenizer=None if tokenizer is None else TokenizerIdentity.from_dict(tokenizer),
            end_tokens=content.get("end_tokens"),
            sites=content["sites"],
            scale=content["scale"],
            prompt=PromptFormat.from_dict(content["prompt"]),
            grading=Grading.from_dict(content["grading"]),
            saes=content["saes"],
            task_only=content["task_only"],
            anchor_weight=content["anchor_weight"],
            origin=content["origin"],
            files=content["files"],
            positions=content.get("positions", "generation"),
            weights=content.get("weights", {}),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return every key of the current format, also for a manifest of an earlier format."""
        return {
            "format_version": self.format_version,
            "name": self.name,
            "type": self.intervention_type,
            "variant": self.variant,
            "model": self.model.to_dict(),
            "tokenizer": None if self.tokenizer is None else self.tokenizer.to_dict(),
            "end_tokens": self.end_tokens,
            "sites": self.sites,
            "scale": self.scale,
            "prompt": self.prompt.to_dict(),
            "grading": self.grading.to_dict(),
            "saes": self.saes,
            "task_only": self.task_only,
            "anchor_weight": self.anchor_weight,
            "origin": self.origin,
            "files": self.files,
            "positions": self.positions,
            "weights": self.weights,
            "trigger": self.trigger,
        }

    @property
    def trigger_name(self) -> str:
        """The value of the `trigger` setting: `template`, `probe` or `none`."""
        return self.trigger["type"] if self.trigger else "none"

    @property
    def hash(self) -> str:
        """The hash of the pack's behaviour and grading. It excludes the name and provenance."""
        return hash_value(HASHED_VALUE_SELECTORS[self.format_version](self.to_dict()))

    def check_tokenizer(self, tokenizer: Any) -> None:
        """Raise an InputError if `tokenizer` differs from the recorded one, if one is recorded."""
        if self.tokenizer and (changed := self.tokenizer.find_changed_components(tokenizer)):
            raise InputError(
                f"This pack was evaluated with the tokenizer of {self.model.id}, and the tokenizer "
                f"{tokenizer.name_or_path!r} differs from it in: {', '.join(changed)}. "
                "Load the original tokenizer, or build a pack with this one."
            )


def _select_format_1_values(content: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "vectors": content["files"][VECTORS_FILE],
        "scale": content["scale"],
        "model": content["model"]["fingerprint"],
        "prompt": {key: content["prompt"][key] for key in FORMAT_1_HASHED_PROMPT_KEYS},
        "max_new_tokens": content["grading"]["max_new_tokens"],
        "grader": [content["grading"]["grader"], content["grading"]["labels"]],
        "task_only": content["task_only"],
    }


def _select_format_2_values(content: Mapping[str, Any]) -> dict[str, Any]:
    return _select_format_1_values(content) | {
        "prompt": {key: content["prompt"][key] for key in FORMAT_2_HASHED_PROMPT_KEYS},
        "grader_options": [content["grading"]["options"], content["grading"]["pin"]],
        "positions": content["positions"],
    }


def _select_format_3_values(content: Mapping[str, Any]) -> dict[str, Any]:
    """Select the hashed values. None is omitted, so a new optional key changes no hash."""
    values: dict[str, Any] = {
        "/".join(path): reduce(getitem, path, content) for path in FORMAT_3_HASHED_KEYS
    }
    values["type"] = None if content["type"] == DEFAULT_TYPE else content["type"]
    return {key: value for key, value in values.items() if value is not None}


HASHED_VALUE_SELECTORS = {
    1: _select_format_1_values,
    2: _select_format_2_values,
    3: _select_format_3_values,
}


def _to_stored_dict(manifest: Manifest) -> dict[str, Any]:
    content = manifest.to_dict()
    for *parents, key in FORMAT_3_KEYS if manifest.format_version < 3 else ():
        del reduce(getitem, parents, content)[key]
    return content


def _find_unknown_keys(content: Mapping[str, Any], expected: Mapping[str, Any]) -> list[str]:
    unknown = [key for key in content if key not in expected]
    for key, value in expected.items():
        if isinstance(value, dict) and key in content:
            unknown += [f"{key}.{name}" for name in _find_unknown_keys(content[key], value)]
    return unknown


def write_manifest(directory: Path, manifest: Manifest) -> Manifest:
    """Hash the pack's files in `directory`, and write pack.json with those hashes."""
    hashed_manifest = replace(
        manifest, files={name: hash_file(directory / name) for name in HASHED_FILES}
    )
    content = {"format_version": hashed_manifest.format_version, "hash": hashed_manifest.hash}
    content |= _to_stored_dict(hashed_manifest)
    # Unlike the pack's hash, the checksum covers every key.
    write_json(directory / MANIFEST_FILE, content | {"checksum": hash_value(content)})
    return hashed_manifest


def read_manifest(directory: Path) -> Manifest:
    return read_pack_files(directory)[0]


def read_pack_files(directory: Path) -> tuple[Manifest, dict[str, bytes]]:
    """Return the manifest and the verified contents of the other files, each read only once."""
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory.")
    manifest = _parse_manifest(directory / MANIFEST_FILE, _read_pack_file(directory, MANIFEST_FILE))
    files = {name: _read_pack_file(directory, name) for name in HASHED_FILES}
    for name, content in files.items():
        if hashlib.sha256(content).hexdigest() != manifest.files[name]:
            raise InputError(f"{directory / name} does not match its hash. Pull the pack again.")
    return manifest, files


def _read_pack_file(directory: Path, name: str) -> bytes:
    path = directory / name
    if not path.resolve().is_relative_to(directory.resolve()):
        raise InputError(
            f"{path} is a link that leaves the pack's directory. Replace it with the file."
        )
    if not path.is_file():
        raise InputError(
            f"{directory} is not a complete pack: it has no {name}. Run `corrsteer pull REF DIR`."
        )
    if (size := path.stat().st_size) > MAX_PACK_FILE_BYTES:
        raise InputError(
            f"{path} holds {size / 2**20:,.1f} MiB, and a pack's file holds at most "
            f"{MAX_PACK_FILE_BYTES / 2**20:g} MiB. Check that this directory is a pack."
        )
    return path.read_bytes()


def _parse_manifest(path: Path, data: bytes) -> Manifest:
    try:
        content = json.loads(data)
        if (version := content["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this CorrSteer reads up to "
                f"{FORMAT_VERSION}. Upgrade CorrSteer."
            )
        if unknown_files := sorted(set(content["files"]) - set(HASHED_FILES)):
            raise InputError(
                f"{path} names {unknown_files[0]!r}, which is outside the pack's own files. "
                "Pull the pack again."
            )
        is_intact = version == 1 or content.pop("checksum") == hash_value(content)
        recorded_hash = content.pop("hash")
        manifest = Manifest.from_dict(content)
        # Ignoring an unknown key could change the pack's behaviour.
        if is_intact and (unknown := _find_unknown_keys(content, _to_stored_dict(manifest))):
            raise InputError(
                f"{path} has the key {unknown[0]!r}, which this CorrSteer does not know in format "
                f"{version}. Upgrade CorrSteer, or pull the pack again."
            )
        is_intact &= manifest.hash == recorded_hash and len(manifest.files) == len(HASHED_FILES)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Pull the pack again.") from error
    if not is_intact:
        raise InputError(f"{path} does not match its hash. Pull the pack again.")
    return manifest
