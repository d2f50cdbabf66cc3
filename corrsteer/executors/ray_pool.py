"""A pool of Ray actors that balances items between them and retries those of a failed actor."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import ray
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError, RayTaskError

from corrsteer.errors import CorrSteerError, InputError
from corrsteer.executors.ray_worker import Worker
from corrsteer.utils.console import print_status
from corrsteer.utils.source_hash import compute_package_hash

# One item runs while the next is transferred.
ITEMS_PER_WORKER = 2
MAX_ATTEMPTS = 3
WAIT_TIMEOUT_SECONDS = 60
SHUTDOWN_TIMEOUT_SECONDS = 5
WORKER_FAILURES = (RayActorError, ObjectLostError, OutOfMemoryError)
CODE_MISMATCH_ADVICE = "Install the same CorrSteer on every machine of the cluster."


class Task(NamedTuple):
    item: Any
    attempts: int = 0


class WorkerPool:
    def __init__(self, workers: int, cpus: int, gpus: int) -> None:
        self._actor_class: Any = ray.remote(num_cpus=cpus, num_gpus=gpus)(Worker)
        self._resources, self._package_hash = f"{cpus} CPUs and {gpus} GPUs", compute_package_hash()
        self._ready_workers: list[Any] = []
        self._starting: dict[Any, Task] = {}
        for _ in range(workers):
            self._start_worker()

    def map(self, work: Callable[[Worker, Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """Yield results in completion order. `items` is read only when a worker has capacity."""
        work_references, new_tasks = [ray.put(work)], map(Task, items)
        retries: deque[Task] = deque()
        running: dict[Any, tuple[Any, Task]] = {}
        pending = next(new_tasks, None)
        while pending or running:
            if pending and (worker := self._find_available_worker(running.values())):
                running[worker.run.remote(work_references, pending.item)] = worker, pending
                pending = None
            elif (reference := self._wait_for_reference(running)) in running:
                worker, task = running.pop(reference)
                try:
                    result = _get_result(reference)
                except WORKER_FAILURES as error:
                    retries.append(self._handle_worker_loss(worker, task, error))
                else:
                    yield result
            pending = pending or (retries.popleft() if retries else next(new_tasks, None))

    def close(self) -> None:
        """Terminate the workers gracefully, so that they delete their temporary files."""
        references = [worker.__ray_terminate__.remote() for worker in self._ready_workers]
        ray.wait(references, num_returns=len(references), timeout=SHUTDOWN_TIMEOUT_SECONDS)

    def _find_available_worker(self, running: Iterable[tuple[Any, Task]]) -> Any:
        load = Counter(worker for worker, _ in running)
        least_loaded = min(self._ready_workers, key=load.__getitem__, default=None)
        return least_loaded if load[least_loaded] < ITEMS_PER_WORKER else None

    def _start_worker(self, attempts: int = 0) -> None:
        worker = self._actor_class.remote()
        self._starting[worker.get_package_hash.remote()] = Task(worker, attempts)

    def _wait_for_reference(self, running: Iterable[Any]) -> Any:
        """Wait until an item finishes or a worker starts. Return None on timeout."""
        ready, _ = ray.wait([*self._starting, *running], timeout=WAIT_TIMEOUT_SECONDS)
        if not ready and not self._ready_workers:
            print_status(f"Waiting for the Ray cluster to start a worker with {self._resources}.")
        if ready and ready[0] in self._starting:
            self._register_worker(ready[0])
        return next(iter(ready), None)

    def _register_worker(self, reference: Any) -> None:
        worker, attempts = self._starting.pop(reference)
        try:
            package_hash = ray.get(reference)
        except (*WORKER_FAILURES, RayTaskError) as error:
            if attempts + 1 == MAX_ATTEMPTS:
                raise CorrSteerError(
                    f"A Ray worker cannot start. {CODE_MISMATCH_ADVICE}\n{error}"
                ) from error
            self._start_worker(attempts + 1)
            return
        if package_hash != self._package_hash:
            raise InputError(f"A Ray worker runs different code. {CODE_MISMATCH_ADVICE}")
        self._ready_workers.append(worker)

    def _handle_worker_loss(self, worker: Any, task: Task, error: Exception) -> Task:
        if task.attempts + 1 == MAX_ATTEMPTS:
            raise CorrSteerError(
                f"{MAX_ATTEMPTS} Ray workers were lost on the same examples. If they ran out of "
                f"memory, lower ray.workers or model.batch_tokens. Last error: {error}"
            ) from error
        if worker in self._ready_workers:
            print_status("A Ray worker was lost. Retrying its examples and starting a new worker.")
            self._ready_workers.remove(worker)
            ray.kill(worker)
            self._start_worker()
        return task._replace(attempts=task.attempts + 1)


def _get_result(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except RayTaskError as error:
        if isinstance(error.cause, CorrSteerError):
            raise error.cause from None
        raise
