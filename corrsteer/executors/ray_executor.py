"""An executor whose engines run on Ray workers. The cluster starts on first use."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from corrsteer.engine.batching import TokenBudget
from corrsteer.engine.engine import Engine
from corrsteer.engine.executor import DirectoryHandle, Executor, ProgressCallback, WorkFunction
from corrsteer.engine.loading import load_engine
from corrsteer.errors import InputError
from corrsteer.executors.ray_cluster import (
    connect_to_cluster,
    get_cluster_address,
    start_local_cluster,
)
from corrsteer.executors.settings import RaySettings
from corrsteer.models.devices import resolve_dtype_name
from corrsteer.models.fingerprint import list_model_files
from corrsteer.models.identity import ModelIdentity
from corrsteer.models.pretrained import load_tokenizer
from corrsteer.models.settings import ModelSettings
from corrsteer.models.sites import Positions
from corrsteer.project import Project

# Ray reads its environment when it is imported, so these are imported once a cluster runs.
if TYPE_CHECKING:
    from corrsteer.executors.ray_pool import WorkerPool
    from corrsteer.executors.ray_worker import Worker


class RayRuntime(NamedTuple):
    pool: WorkerPool
    device: str
    threads: int


class RayExecutor(Executor, ExitStack):
    def __init__(
        self,
        settings: RaySettings,
        identity: ModelIdentity,
        project: Project,
        model: ModelSettings,
        positions: Positions = "generation",
    ) -> None:
        super().__init__()
        self._settings, self._identity, self._project = settings, identity, project
        self._model, self.positions, self._address = model, positions, get_cluster_address()

    def map[Item, Result](
        self,
        work: WorkFunction[Item, Result],
        items: Iterable[Item],
        on_progress: ProgressCallback = lambda _: None,
    ) -> Iterator[Result]:
        pool = self._runtime.pool
        for result, example_count in pool.map(partial(_run_work, self._loader, work), items):
            on_progress(example_count)
            yield result

    def share_directory(self, directory: Path, files: Iterable[Path]) -> DirectoryHandle:
        assert self._runtime  # Starts the cluster.
        from corrsteer.executors.ray_worker import RemoteDirectory

        return RemoteDirectory(directory, files)

    @cached_property
    def dtype_name(self) -> str:
        """The dtype of all workers. One of them resolves "auto", without loading the model."""
        if self._model.dtype != "auto":
            return self._model.dtype
        (name,) = self._runtime.pool.map(
            lambda _, device: resolve_dtype_name(device, "auto"), [self._runtime.device]
        )
        return str(name)

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self._identity, self._project.root)

    @cached_property
    def end_tokens(self) -> list[int]:  # type: ignore[override]
        return self.call(lambda engine: engine.end_tokens)

    @cached_property
    def budget(self) -> TokenBudget:  # type: ignore[override]
        return self.call(lambda engine: engine.budget)

    @cached_property
    def _runtime(self) -> RayRuntime:
        workers, device = self._settings.workers, self._model.device
        default_cpus = 1 if self._address else max(1, torch.get_num_threads() // workers)
        cpus = self._settings.cpus or default_cpus
        if self._address:
            self.enter_context(connect_to_cluster(self._address))
            import ray

            gpus = self._get_gpus_per_worker(ray.cluster_resources().get("GPU", 0))
        else:
            gpus = self._get_gpus_per_worker(available_gpus := torch.cuda.device_count())
            if workers * gpus > available_gpus:
                raise InputError(
                    f"The Ray workers need {workers * gpus} GPUs, and this machine has "
                    f"{available_gpus}. Lower ray.workers or ray.gpus, or set RAY_ADDRESS."
                )
            self.enter_context(start_local_cluster(workers * cpus, workers * gpus))
        from corrsteer.executors.ray_pool import WorkerPool

        pool = self.enter_context(closing(WorkerPool(workers, cpus, gpus)))
        # A worker without an assigned GPU must not use another worker's.
        return RayRuntime(pool, "cpu" if device == "auto" and not gpus else device, cpus)

    def _get_gpus_per_worker(self, available_gpus: float) -> int:
        default_gpus = int(available_gpus > 0 and self._model.device != "cpu")
        return default_gpus if self._settings.gpus is None else self._settings.gpus

    @cached_property
    def _loader(self) -> Callable[[], Engine]:
        identity, directory = self._identity, self._project.resolve_path(self._identity.id)
        files = [] if identity.revision else list_model_files(directory)
        handle = self.share_directory(directory, files)
        overrides = {"dtype": self.dtype_name, "device": self._runtime.device}
        model, threads = self._model.model_copy(update=overrides), self._runtime.threads
        identity = identity if identity.revision else replace(identity, id=".")
        return partial(_load_worker_engine, identity, handle, model, self.positions, threads)


def _load_worker_engine(
    identity: ModelIdentity,
    directory: DirectoryHandle,
    model: ModelSettings,
    positions: Positions,
    threads: int,
) -> Engine:
    torch.set_num_threads(threads)
    return load_engine(identity, directory(), model, positions)


def _run_work[Item, Result](
    load: Callable[[], Engine], work: WorkFunction[Item, Result], worker: Worker, item: Item
) -> tuple[Result, int]:
    counts: list[int] = []
    return work(worker.get_engine(load), item, counts.append), sum(counts)
