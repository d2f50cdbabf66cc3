"""Propagates a block's steering to the threads that it starts and the pool tasks that it submits.

Python passes context variables to neither. The standard library's methods are wrapped only while
a block is open, and the wrappers change nothing for a caller outside a block.
"""

from collections.abc import Callable, Hashable, Iterator
from concurrent import futures
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from multiprocessing.pool import ThreadPool
from threading import Thread
from typing import Any

from corrsteer.steering.shared_patches import acquire_shared_patch, patch_attribute

# Applies the captured steering in the thread that enters it.
Scope = Callable[[], AbstractContextManager[None]]
# Captures the caller's steering, if any, for a new thread, or for a pool task (None).
Capture = Callable[[Thread | None], Scope | None]

POOL_METHODS = {
    futures.ThreadPoolExecutor: ("submit", "map"),
    ThreadPool: (
        *("apply_async", "map", "map_async", "starmap", "starmap_async"),
        *("imap", "imap_unordered"),
    ),
}
# joblib submits further tasks from `callback`.
FUNCTION_PARAMETERS = ("fn", "func", "callback", "error_callback")
# These packages' threads serve all callers, not only the one that started them.
SHARED_THREAD_PACKAGES = {"concurrent", "multiprocessing", "socketserver", "anyio", "tqdm"}

_captures: dict[Hashable, Capture] = {}


@contextmanager
def propagate_steering(key: Hashable, capture: Capture) -> Iterator[None]:
    """Consult `capture` for each new thread and pool task, until the last user of `key` exits."""

    def register_capture(stack: ExitStack) -> None:
        _captures[key] = capture
        stack.callback(_captures.pop, key)

    with (
        acquire_shared_patch(__name__, _wrap_standard_library),
        acquire_shared_patch((__name__, key), register_capture),
    ):
        yield


def _wrap_standard_library(stack: ExitStack) -> None:
    stack.enter_context(patch_attribute(Thread, "start", _wrap_thread_start(Thread.start)))
    for pool_class, names in POOL_METHODS.items():
        for name in names:
            method = _wrap_pool_method(getattr(pool_class, name))
            stack.enter_context(patch_attribute(pool_class, name, method))


def _wrap_thread_start(start: Callable[[Thread], None]) -> Callable[[Thread], None]:
    @wraps(start)
    def start_thread(thread: Thread) -> None:
        target = getattr(thread, "_target", None) or thread.run
        package = str(getattr(target, "__module__", "")).partition(".")[0]
        is_eligible = thread.ident is None and package not in SHARED_THREAD_PACKAGES
        if is_eligible and (scopes := _capture_scopes(thread)):
            vars(thread)["run"] = _bind_scopes(thread.run, scopes)
        start(thread)

    return start_thread


def _wrap_pool_method(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def submit_tasks(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        # This subclass pickles its tasks, and cannot share the model.
        is_isolated = isinstance(pool, getattr(futures, "InterpreterPoolExecutor", ()))
        if is_isolated or not (scopes := _capture_scopes(None)):
            return method(pool, *args, **kwargs)
        if args:
            args = (_bind_scopes(args[0], scopes), *args[1:])
        # The keyword arguments of `submit` belong to the task.
        for name in FUNCTION_PARAMETERS if method.__name__ != "submit" else ():
            if kwargs.get(name):
                kwargs[name] = _bind_scopes(kwargs[name], scopes)
        return method(pool, *args, **kwargs)

    return submit_tasks


def _capture_scopes(thread: Thread | None) -> list[Scope]:
    return [scope for capture in list(_captures.values()) if (scope := capture(thread))]


def _bind_scopes(function: Callable[..., Any], scopes: list[Scope]) -> Callable[..., Any]:
    def run_in_scopes(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for scope in scopes:
                stack.enter_context(scope())
            return function(*args, **kwargs)

    return run_in_scopes
