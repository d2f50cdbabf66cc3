"""Reference-counted patches, for objects that several threads modify in the same way."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_lock = threading.RLock()
_reference_counts: Counter[Hashable] = Counter()
_cleanup_stacks: dict[Hashable, ExitStack] = {}


@contextmanager
def acquire_shared_patch(
    key: Hashable, apply_patch: Callable[[ExitStack], object]
) -> Iterator[None]:
    """Call `apply_patch(stack)` for the first holder of `key`; close `stack` after the last."""
    with _lock:
        if not _reference_counts[key]:
            with ExitStack() as stack:
                apply_patch(stack)
                _cleanup_stacks[key] = stack.pop_all()
        _reference_counts[key] += 1
    try:
        yield
    finally:
        with _lock:
            _reference_counts[key] -= 1
            if not _reference_counts[key]:
                del _reference_counts[key]
                _cleanup_stacks.pop(key).close()


@contextmanager
def patch_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    previous = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        # If other code has replaced the attribute in the meantime, keep its value.
        if vars(owner).get(name) is value:
            delattr(owner, name) if previous is None else setattr(owner, name, previous)
