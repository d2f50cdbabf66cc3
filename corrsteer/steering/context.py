"""Tracks which steering applies to each thread, task or generator that calls a shared model."""

import contextlib
import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import NamedTuple, NoReturn

from torch.compiler import is_compiling

from corrsteer.errors import InputError
from corrsteer.steering.state import SteeringState


class _Block(NamedTuple):
    steering: SteeringState
    generator: FrameType | None  # the generator that contains the `with` statement, if any


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.steering: SteeringState | None = None
        self.inherited: SteeringState | None = None


class SteeringContextRegistry:
    def __init__(self) -> None:
        self._context: ContextVar[SteeringState | None] = ContextVar("steering", default=None)
        # Compiled code cannot read a context variable, so the thread keeps a copy.
        self._thread = _ThreadState()
        self._blocks: dict[int, _Block] = {}

    def get_current(self) -> SteeringState | None:
        """Return the steering that `find_current` stored. Fast enough to call in each layer."""
        steering = self._thread.steering if is_compiling() else self._context.get()
        while steering is not None and not steering.is_open:
            steering = steering.outer
        return steering

    def find_current(self) -> SteeringState | None:
        """Resolve the caller's steering, store it for `get_current`, and return it."""
        steering = self.get_current()
        if is_compiling():
            return steering
        # A generator's block follows its frame: a web server resumes it in a new context each time.
        blocks = list(self._blocks.values())
        state_by_generator = {
            block.generator: block.steering for block in blocks if block.generator
        }
        if state_by_generator and (steering is None or steering.prompts is None):
            generator_state = next(
                filter(None, map(state_by_generator.get, _iterate_frames())), None
            )
            if generator_state is not None and not (
                steering and steering.is_inside(generator_state)
            ):
                steering = generator_state
        self._set_current(steering)
        return steering

    def find_enclosing(self) -> SteeringState | None:
        """Return the steering around the caller. A paused generator's block is not around it."""
        steering = self.find_current()
        block = self._blocks.get(id(steering))
        is_paused = block and block.generator and block.generator not in _iterate_frames()
        return None if is_paused else steering

    def find_outer(self) -> SteeringState | None:
        """Return the steering that a new block adds to. Inherited steering is replaced instead."""
        steering, inherited = self.find_enclosing(), self._thread.inherited
        return None if steering and inherited and inherited.is_inside(steering) else steering

    @contextmanager
    def inherit_steering(self, steering: SteeringState) -> Iterator[None]:
        """Apply another thread's `steering` in this thread, without closing it afterwards."""
        previous, previous_inherited = self.get_current(), self._thread.inherited
        self._set_current(steering)
        self._thread.inherited = steering
        try:
            yield
        finally:
            self._set_current(previous)
            self._thread.inherited = previous_inherited

    def release_parent_block(self) -> None:
        """Let the block that started this thread exit: the thread has fixed its own steering."""
        inherited = self._thread.inherited
        if inherited and (event := inherited.threads.pop(threading.current_thread(), None)):
            event.set()

    @contextmanager
    def open_block(self, steering: SteeringState) -> Iterator[None]:
        self._blocks[id(steering)] = _Block(steering, _find_opening_generator())
        try:
            with self.activate(steering):
                yield
        finally:
            del self._blocks[id(steering)]

    @contextmanager
    def activate(self, steering: SteeringState) -> Iterator[None]:
        # ContextVar.reset would fail here: a generator may exit its block in another context.
        previous = self.get_current()
        self._set_current(steering)
        try:
            yield
        finally:
            steering.is_open = False
            if self._context.get() is steering:
                self._set_current(previous)

    def _set_current(self, steering: SteeringState | None) -> None:
        self._context.set(steering)
        self._thread.steering = steering

    def __reduce__(self) -> NoReturn:
        raise InputError("A model cannot be copied or pickled while any thread is steering it.")


def _iterate_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame := frame and frame.f_back:
        yield frame


def _find_opening_generator() -> FrameType | None:
    """Return the frame of the `with` statement, skipping context managers, if it is a generator."""
    for frame in _iterate_frames():
        files = (frame.f_code.co_filename, frame.f_back and frame.f_back.f_code.co_filename)
        if contextlib.__file__ not in files:
            return frame if frame.f_code.co_flags & inspect.CO_GENERATOR else None
    return None
