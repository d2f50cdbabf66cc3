"""Patches a transformers model so that each thread or task can steer it independently.

Each layer's `forward` is wrapped. Hooks would not work: `torch.compile` ignores those added after
compilation. The wrappers are shared between callers, and look up the caller's steering.
"""

import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.compiler import disable, is_compiling

from corrsteer.errors import InputError
from corrsteer.models.hooks import edit_input, edit_output, find_decoder, unwrap_model
from corrsteer.models.sites import Site
from corrsteer.steering.context import SteeringContextRegistry
from corrsteer.steering.direct_calls import record_generation, run_triggered_pass
from corrsteer.steering.edits import apply_edits
from corrsteer.steering.interventions import Intervention
from corrsteer.steering.shared_patches import acquire_shared_patch, patch_attribute
from corrsteer.steering.state import SteeringState, plan_steering
from corrsteer.steering.thread_propagation import Scope, propagate_steering
from corrsteer.steering.validation import (
    check_padding,
    check_untracked_pass,
    get_first_not_none,
    reject_packed_batches,
    validate_generate_call,
)

THREAD_START_TIMEOUT_SECONDS = 1.0
_registries: WeakKeyDictionary[nn.Module, SteeringContextRegistry] = WeakKeyDictionary()


@dataclass
class _PatchState:
    """One installation of the wrappers. Those that other code retains do nothing once it ends."""

    registry: SteeringContextRegistry
    is_active: bool = True


@contextmanager
def apply_steering(
    model: Any, rows: Sequence[Sequence[Intervention]], per_row: bool
) -> Iterator[None]:
    base_model = unwrap_model(model)
    registry = _registries.setdefault(base_model, SteeringContextRegistry())
    block = plan_steering(len(find_decoder(base_model)[1]), rows, per_row, registry.find_outer())
    registry.release_parent_block()
    with _patch_model(model, base_model, registry), registry.open_block(block):
        yield
        late_threads = _wait_for_threads(block)
    if late_threads:
        warnings.warn(
            f"The thread {late_threads[0].name} outlives the block that started it, so its later "
            "calls of the model are unsteered. Join it inside the block, or open a block in it.",
            stacklevel=3,
        )
    if block.outer:
        block.outer.was_used |= block.was_used
    if not (block.was_used or late_threads) and any(block.input_edits + block.output_edits):
        warnings.warn(
            "The pack steered nothing: this thread did not run the model inside the block. "
            "Open the block in the thread that calls the model, on the model that it calls.",
            stacklevel=3,
        )
    has_trigger = any(intervention.trigger for row in rows for intervention in row)
    if has_trigger and block.trigger_outcomes == {False}:
        warnings.warn(
            "The pack's trigger never fired in this block, so it steered nothing. Format prompts "
            "with pack.inputs, or pass trigger=False to steer every prompt.",
            stacklevel=3,
        )


@contextmanager
def _patch_model(model: Any, base_model: Any, registry: SteeringContextRegistry) -> Iterator[None]:
    with ExitStack() as stack:
        wrap_model = partial(_wrap_model, base_model, registry)
        stack.enter_context(acquire_shared_patch(id(base_model), wrap_model))
        # A PEFT model has its own `generate`, which calls that of the base model.
        for cls in {type(model), type(base_model)}:
            if hasattr(cls, "generate"):
                stack.enter_context(acquire_shared_patch(id(cls), partial(_wrap_class, cls)))
        capture = partial(_capture_steering, model, base_model, registry)
        stack.enter_context(propagate_steering(id(model), capture))
        yield


def _capture_steering(
    model: Any, base_model: Any, registry: SteeringContextRegistry, thread: threading.Thread | None
) -> Scope | None:
    """Return a scope that steers `thread` until the block exits, or a whole task if it is None."""
    block = None if is_compiling() else registry.find_enclosing()
    # Threads that `generate` or the compiler starts internally are not steered.
    if block is None or block.prompts is not None:
        return None
    if thread is None:
        block.was_used = True
        return partial(_steer_task, model, base_model, registry, block)
    block.threads[thread] = threading.Event()
    return partial(_steer_thread, registry, block)


@contextmanager
def _steer_task(
    model: Any, base_model: Any, registry: SteeringContextRegistry, block: SteeringState
) -> Iterator[None]:
    task_steering = block.copy_for_task()
    with _patch_model(model, base_model, registry), registry.inherit_steering(task_steering):
        try:
            yield
        finally:
            task_steering.is_open = False


@contextmanager
def _steer_thread(registry: SteeringContextRegistry, block: SteeringState) -> Iterator[None]:
    with registry.inherit_steering(block):
        try:
            yield
        finally:
            registry.release_parent_block()


def _wait_for_threads(block: SteeringState) -> list[threading.Thread]:
    """Wait for the block's threads to call `generate` or end, and return those that do neither.

    Otherwise a thread started on the block's last line would race against its exit.
    """
    deadline = time.monotonic() + THREAD_START_TIMEOUT_SECONDS
    return [
        thread
        for thread, event in list(block.threads.items())
        if not event.wait(max(0, deadline - time.monotonic())) and not thread.daemon
    ]


def _wrap_model(base_model: Any, registry: SteeringContextRegistry, stack: ExitStack) -> None:
    patch = _PatchState(registry)
    stack.callback(setattr, patch, "is_active", False)
    for index, layer in enumerate(find_decoder(base_model)[1]):
        forward = _wrap_layer_forward(layer.forward, index, patch)
        stack.enter_context(patch_attribute(layer, "forward", forward))
    hook = partial(_check_forward_pass, registry)
    stack.enter_context(base_model.register_forward_pre_hook(hook, with_kwargs=True))
    for name, wrap in (
        ("forward", _wrap_model_forward),
        ("prepare_inputs_for_generation", _wrap_input_preparation),
        ("init_continuous_batching", _wrap_continuous_batching),
    ):
        if method := getattr(base_model, name, None):
            stack.enter_context(patch_attribute(base_model, name, wrap(method, patch)))


def _wrap_class(model_class: Any, stack: ExitStack) -> None:
    descriptor = _GenerateDescriptor(model_class.generate)
    stack.enter_context(patch_attribute(model_class, "generate", descriptor))


class _GenerateDescriptor:
    """Captures the steering that is active when `model.generate` is looked up.

    This steers `Thread(target=model.generate)`, the usual way to stream.
    """

    def __init__(self, original: Any) -> None:
        self._original = original

    def __get__(self, model: Any, model_class: type) -> Any:
        if model is None:
            return self._original
        generate = vars(model).get("generate") or self._original.__get__(model, model_class)
        if registry := _registries.get(base_model := unwrap_model(model)):
            return _wrap_generate(generate, model, base_model, registry)
        return generate

    # These make it a data descriptor, which an instance attribute does not shadow.
    def __set__(self, model: Any, generate: Any) -> None:
        vars(model)["generate"] = generate

    def __delete__(self, model: Any) -> None:
        del vars(model)["generate"]


def _wrap_generate(
    generate: Callable[..., Any], model: Any, base_model: Any, registry: SteeringContextRegistry
) -> Callable[..., Any]:
    lookup_thread, captured = threading.current_thread(), registry.find_current()
    if captured:
        captured.was_used = True

    @wraps(generate)
    def steered_generate(*args: Any, **kwargs: Any) -> Any:
        nonlocal captured
        block = registry.find_current()
        if block is None and threading.current_thread() is not lookup_thread:
            block = captured
        # A closed block applies to one more call, since its thread may start just after it exits.
        if captured and not captured.is_open:
            captured = None
        if block is not None:
            block.was_used = True
        registry.release_parent_block()
        if block is None or block.prompts is not None:
            return generate(*args, **kwargs)
        try:
            prompts = validate_generate_call(base_model, args, kwargs)
            block.check_row_count(prompts.row_count)
            steering = block.copy_for_generation(prompts)
        except InputError:
            if (streamer := kwargs.get("streamer")) is not None:
                streamer.end()  # Otherwise the consuming thread blocks forever.
            raise
        with _patch_model(model, base_model, registry), registry.activate(steering):
            output = generate(*args, **kwargs)
        steering.record_trigger_outcomes()
        record_generation(steering, [*kwargs.values()], output)
        return output

    return steered_generate


def _wrap_model_forward(forward: Callable[..., Any], patch: _PatchState) -> Callable[..., Any]:
    """Show the triggers the prompt of a pass that no tracked `generate` call encloses."""

    @wraps(forward)
    def triggered_forward(*args: Any, **kwargs: Any) -> Any:
        block = patch.registry.find_current() if patch.is_active else None
        if block is None or not block.triggers or block.prompts is not None:
            return forward(*args, **kwargs)
        # Matching a template is Python code on token ids, which a compiler cannot trace.
        return disable(run_triggered_pass)(patch.registry, block, forward, args, kwargs)

    return triggered_forward


def _wrap_input_preparation(method: Callable[..., Any], patch: _PatchState) -> Callable[..., Any]:
    """Track where the prompt ends, which a chunked or uncached pass does not reveal."""

    @wraps(method)
    def prepare_inputs(*args: Any, **kwargs: Any) -> Any:
        inputs, steering = method(*args, **kwargs), patch.registry.get_current()
        if patch.is_active and steering is not None and steering.generation_start != 0:
            # Newer versions of transformers name it `cache`.
            cache = inputs.get("cache", inputs.get("past_key_values"))
            cached_length = 0 if cache is None else int(cache.get_seq_length())
            if steering.prompts is None:
                check_untracked_pass(inputs, cached_length)
            else:
                steering.begin_pass(cached_length)
        return inputs

    return prepare_inputs


def _wrap_continuous_batching(method: Callable[..., Any], patch: _PatchState) -> Callable[..., Any]:
    @wraps(method)
    def init_batching(*args: Any, **kwargs: Any) -> Any:
        if patch.registry.find_current() is not None:
            reject_packed_batches()
        return method(*args, **kwargs)

    return init_batching


def _check_forward_pass(
    registry: SteeringContextRegistry, _model: nn.Module, args: Any, kwargs: Any = None
) -> None:
    """Validate a pass outside `generate`. `kwargs` is None while another thread adds this hook."""
    steering = registry.find_current()
    if steering is None or steering.prompts is not None or kwargs is None:
        return
    edits = [edit for layer in steering.input_edits + steering.output_edits for edit in layer]
    if any(edit.positions == "generation" for edit in edits):
        if kwargs.get("labels") is not None:
            raise InputError(
                "A plain forward pass is steered at its last position only, so this loss would be "
                "the unsteered model's. Use generate."
            )
        if not is_compiling():
            check_padding(kwargs.get("attention_mask", args[1] if len(args) > 1 else None))
    inputs = get_first_not_none(*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    steering.check_row_count(inputs.shape[0])


def _wrap_layer_forward(
    forward: Callable[..., Any], layer: int, patch: _PatchState
) -> Callable[..., Any]:
    input_site, output_site = Site(layer, "resid_pre"), Site(layer, "resid_post")

    def steered_forward(*args: Any, **kwargs: Any) -> Any:
        steering = patch.registry.get_current()
        if steering is None or not patch.is_active:
            return forward(*args, **kwargs)
        steering.was_used = True
        if input_edits := steering.input_edits[layer]:
            edit = partial(apply_edits, input_site, input_edits, steering)
            args, kwargs = edit_input(edit, None, args, kwargs)
        output = forward(*args, **kwargs)
        if output_edits := steering.output_edits[layer]:
            edit = partial(apply_edits, output_site, output_edits, steering)
            return edit_output(edit, None, None, output)
        return output

    return steered_forward
