"""Reads YAML. Separate from io.py, which must import without ruamel.yaml when serving."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from corrsteer.errors import InputError


def read_yaml(path: Path) -> Any:
    try:
        # YAML 1.2, as DVC reads it: `no` is a string and 1e-3 a number.
        return YAML(typ="safe", pure=True).load(path)
    except YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
