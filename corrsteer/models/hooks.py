"""Reads and edits the residual stream of a transformers model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from corrsteer.errors import InputError
from corrsteer.models.sites import Site

# Takes and returns the hidden states at one site: [batch, length, hidden_size].
Edit = Callable[[Site, Tensor], Tensor]


def unwrap_model(model: Any) -> Any:
    """Return the transformers model inside any PEFT or `torch.compile` wrapper."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if hasattr(type(module), "get_decoder"):
            return module
    raise InputError(f"A pack steers a transformers language model, not a {type(model).__name__}.")


def find_decoder(model: Any) -> tuple[nn.Module, nn.ModuleList]:
    """Return the module that runs the decoder blocks, and the list of those blocks."""
    model = unwrap_model(model)
    layer_count = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        for child in module.children():
            if isinstance(child, nn.ModuleList) and len(child) == layer_count:
                return module, child
    raise InputError(
        f"{type(model).__name__} has no list of {layer_count} decoder blocks to steer."
    )


@contextmanager
def register_residual_hooks(
    blocks: nn.ModuleList, sites: Iterable[Site], edit: Edit
) -> Iterator[None]:
    with ExitStack() as hooks:
        for site in sites:
            block, site_edit = blocks[site.layer], partial(edit, site)
            if site.point == "resid_pre":
                hook = block.register_forward_pre_hook(
                    partial(edit_input, site_edit), with_kwargs=True
                )
            else:
                # Prepended, so that hooks which record the block's output see the edit.
                hook = block.register_forward_hook(partial(edit_output, site_edit), prepend=True)
            hooks.enter_context(hook)
        yield


def edit_input(
    edit: Callable[[Tensor], Tensor], _block: object, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    if args:
        return (edit(args[0]), *args[1:]), kwargs
    return args, {**kwargs, "hidden_states": edit(kwargs["hidden_states"])}


def edit_output(edit: Callable[[Tensor], Tensor], _block: object, _args: Any, output: Any) -> Any:
    # Blocks return a tensor or a tuple, depending on the architecture and the version.
    return edit(output) if isinstance(output, Tensor) else (edit(output[0]), *output[1:])
