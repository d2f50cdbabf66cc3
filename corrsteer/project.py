"""A project: a directory with params.yaml and dvc.yaml, and the paths inside it."""

import re
import site
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from corrsteer.errors import InputError
from corrsteer.utils.io import hash_file, hash_value, read_json, write_json

PARAMS_FILE = "params.yaml"
# A pack's name is used for a directory, a DVC stage and an MLflow model.
NAME_PATTERN = r"[A-Za-z][A-Za-z0-9_-]{0,63}"


@dataclass(frozen=True)
class Project:
    root: Path

    @classmethod
    def find_nearest(cls) -> Self | None:
        working_directory = Path.cwd()
        for directory in (working_directory, *working_directory.parents):
            if (directory / PARAMS_FILE).is_file() and (directory / "dvc.yaml").is_file():
                return cls(directory)
        return None

    @classmethod
    def current(cls) -> Self:
        if project := cls.find_nearest():
            return project
        raise InputError(
            f"{Path.cwd()} is not in a CorrSteer project: no {PARAMS_FILE} and dvc.yaml here or "
            "above. Change to one, or create one with `corrsteer init DIR`."
        )

    def resolve_path(self, path: str) -> Path:
        """Resolve a path in params.yaml, which is relative to the project's root."""
        return self.root / Path(path).expanduser()

    def get_build_directory(self, pack: str) -> Path:
        """Return the directory of the DVC outputs of `pack`."""
        return self.root / "data" / "build" / check_name(pack)

    @property
    def cache(self) -> Path:
        """The directory of intermediate results outside DVC. It is safe to delete."""
        return self.root / "data" / "cache"

    @property
    def store(self) -> Path:
        """The path of the default MLflow database. Its artifacts are in the same directory."""
        return self.root / "mlflow" / "store" / "mlflow.db"

    def get_log_path(self, name: str) -> Path:
        return self.cache / "logs" / f"{name}.log"

    def hash_large_file(self, path: Path) -> str:
        """Return a file's hash, cached until the file changes: weights take minutes to read."""
        stat = path.stat()
        cache_key = [str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        cache_path = self.cache / "hashes" / f"{hash_value(cache_key)}.json"
        if not cache_path.is_file():
            write_json(cache_path, hash_file(path))
        return str(read_json(cache_path))


def get_scripts_directory() -> Path:
    """Return the directory in which pip installed `corrsteer`, whether or not it is on PATH."""
    is_user_install = Path(__file__).is_relative_to(site.getusersitepackages())
    scheme = sysconfig.get_preferred_scheme("user" if is_user_install else "prefix")
    return Path(sysconfig.get_path("scripts", scheme))


def check_name(name: str) -> str:
    if not re.fullmatch(NAME_PATTERN, name):
        raise InputError(
            f'"{name}" cannot name a pack. Use up to 64 letters, digits, - and _, '
            "starting with a letter."
        )
    return name
