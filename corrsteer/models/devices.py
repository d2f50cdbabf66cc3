"""Resolves the device and the dtype, and queries the device's memory."""

import os

import torch

from corrsteer.errors import InputError


def resolve_device(name: str = "auto") -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return accelerator or torch.device("cpu")
    device = torch.device(name)
    if device.type != "cpu" and (accelerator is None or accelerator.type != device.type):
        raise InputError(f"This machine has no {name} device. Set the pack's model.device to auto.")
    return device


def resolve_dtype(device: torch.device, name: str = "auto") -> torch.dtype:
    """Resolve `auto` to bfloat16 if it is native, else float32, which is faster than emulation."""
    if name not in ("auto", "float32", "bfloat16", "float16"):
        raise InputError(f"dtype={name!r} is invalid. Use auto, float32, bfloat16 or float16.")
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if is_native else torch.float32


def resolve_dtype_name(device: str, dtype: str) -> str:
    """Return the name of the dtype that these settings select here, such as "float32"."""
    return str(resolve_dtype(resolve_device(device), dtype)).removeprefix("torch.")


def copy_to_device_async(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """Copy `tensor` to `device`, without blocking the host if that is a CUDA device."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def get_free_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    import psutil  # Served models bundle this module, and do not install psutil.

    return int(psutil.virtual_memory().available)


def get_total_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
