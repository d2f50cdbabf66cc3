"""Reads params.yaml."""

import difflib
import re
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from corrsteer.config.schema import PackSettings
from corrsteer.data.benchmark_catalog import expand_pack
from corrsteer.errors import InputError
from corrsteer.project import PARAMS_FILE, Project, check_name
from corrsteer.utils.yaml_io import read_yaml


def list_pack_names(project: Project) -> list[str]:
    return list(_read_packs(project))


def load_pack_settings(project: Project, name: str) -> PackSettings:
    packs = _read_packs(project)
    if name not in packs:
        raise InputError(f'{PARAMS_FILE} has no pack "{name}". It has: {", ".join(packs)}.')
    return parse_pack(name, packs[name], project.root)


def find_pack_settings(project: Project | None, name: str) -> PackSettings | None:
    """Return the pack's settings, or None if `project` is None or does not define the pack."""
    return load_pack_settings(project, name) if project and name in _read_packs(project) else None


def parse_pack(name: str, values: object, root: Path) -> PackSettings:
    try:
        return PackSettings.model_validate(
            expand_pack(values, root) if isinstance(values, dict) else values
        )
    except ValidationError as error:
        causes = "\n".join(f"  {_format_error(name, details)}" for details in error.errors())
        files = [PARAMS_FILE, *dict.fromkeys(re.findall(r"[^'\"]+\.ya?ml\b", str(values)))]
        raise InputError(f"{' or '.join(files)} cannot be used:\n{causes}") from error


def _read_packs(project: Project) -> dict[str, Any]:
    path = project.root / PARAMS_FILE
    content = read_yaml(path)
    packs = content.get("packs") if isinstance(content, dict) else None
    if not packs or not isinstance(packs, dict):
        raise InputError(f"{path} names no packs. Put each under `packs:`, by name.")
    # Other top-level keys belong to the user, for other stages or for YAML anchors.
    if key := next((key for key in content if key in PackSettings.model_fields), None):
        raise InputError(f"{path}: {key} is outside any pack. Indent it under a pack's name.")
    return {check_name(str(name)): values for name, values in packs.items()}


def _format_error(pack: str, details: ErrorDetails) -> str:
    setting_path = ".".join(map(str, ("packs", pack, *details["loc"])))
    if details["type"] != "extra_forbidden":
        return f"{setting_path}: {details['msg'].removeprefix('Value error, ')}"
    section: type[BaseModel] = PackSettings
    for key in details["loc"][:-1]:
        if field := section.model_fields.get(str(key)):
            types = (field.annotation, *get_args(field.annotation))
            section = next(t for t in types if isinstance(t, type) and issubclass(t, BaseModel))
    keys = list(section.model_fields)
    if matches := difflib.get_close_matches(str(details["loc"][-1]), keys, n=1):
        return f"{setting_path}: no such setting. Did you mean {matches[0]}?"
    return f"{setting_path}: no such setting. The settings here are: {', '.join(keys)}."
