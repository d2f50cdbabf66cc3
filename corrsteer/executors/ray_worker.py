"""The Ray actor, and the transfer of files to it through the object store, with no shared disk."""

import tempfile
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from corrsteer.utils.privacy import disable_telemetry
from corrsteer.utils.source_hash import compute_package_hash

if TYPE_CHECKING:
    from corrsteer.engine.engine import Engine

# A weights file may be larger than memory. The object store spills chunks to disk as it fills.
CHUNK_BYTES = 2**26


class Worker:
    def __init__(self) -> None:
        # A worker of a joined cluster does not inherit the driver's environment.
        disable_telemetry()
        self._engine: Engine | None = None
        self._reference, self._work = None, None

    def get_package_hash(self) -> str:
        return compute_package_hash()

    def run(self, references: list[Any], item: Any) -> Any:
        """Run the work function on `item`. It is fetched once per map, and keeps its state."""
        if references[0] != self._reference:
            self._work, self._reference = ray.get(references[0]), references[0]
        assert self._work is not None
        return self._work(self, item)

    # Quoted, since Ray evaluates the annotations of an actor's methods.
    def get_engine(self, load: Callable[[], "Engine"]) -> "Engine":  # noqa: UP037
        self._engine = self._engine or load()
        return self._engine

    def __ray_shutdown__(self) -> None:
        get_temporary_directory().cleanup()


class RemoteDirectory:
    def __init__(self, directory: Path, files: Iterable[Path]) -> None:
        self._chunks = {path.relative_to(directory): _put_chunks(path) for path in files}

    def __call__(self) -> Path:
        """Write the files on this worker, and return their directory."""
        directory = Path(tempfile.mkdtemp(dir=get_temporary_directory().name))
        for name, chunks in self._chunks.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            with (directory / name).open("wb") as file:
                file.writelines(map(ray.get, chunks))
        return directory


@cache
def get_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    """Return this worker's temporary directory, which is deleted when it exits."""
    return tempfile.TemporaryDirectory(prefix="corrsteer-")


def _put_chunks(path: Path) -> list[Any]:
    with path.open("rb") as file:
        return list(map(ray.put, iter(partial(file.read, CHUNK_BYTES), b"")))
