"""Where the work runs, and in which dtype."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch

from workbench.errors import WorkbenchError


def named_devices(device: Any) -> list[Any]:
    """One device, a list, or several names with commas between them."""
    found = [name.strip() for name in device.split(",")] if isinstance(device, str) else device
    if isinstance(found, list | tuple) and not found:
        raise WorkbenchError("device=[] names no device. Use 'auto', 'cpu' or a list like ['cuda:0', 'cuda:1'].")
    return list(found) if isinstance(found, list | tuple) else [found]


def pick_device(device: Any = "auto") -> torch.device:
    """The device that was asked for, or the first of several; for "auto", the accelerator if there is one."""
    device = named_devices(device)[0]
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device == "auto":
        device = accelerator or "cpu"
    try:
        found = torch.device(device)
    except (RuntimeError, TypeError):
        raise WorkbenchError(
            f"device={device!r} is not a device here. Use 'auto', 'cpu' or one like 'cuda:0'."
        ) from None
    if found.type == "cpu":
        return torch.device("cpu")
    if accelerator is None or found.type != accelerator.type or (found.index or 0) >= torch.accelerator.device_count():
        present = f"{torch.accelerator.device_count()} {accelerator.type} device(s)" if accelerator else "no GPU"
        raise WorkbenchError(f"device={device!r} is not available: torch finds {present}. Use 'auto' or 'cpu'.")
    return torch.device(found.type, torch.accelerator.current_device_index() if found.index is None else found.index)


def compute_dtype(device: torch.device, stored: torch.dtype) -> torch.dtype:
    """The model's own dtype where the hardware multiplies it natively. Emulating 16 bits is slower than fp32."""
    if stored not in (torch.bfloat16, torch.float16):
        return torch.float32
    if device.type == "cpu":
        has_units = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        return stored if stored == torch.bfloat16 and has_units else torch.float32
    return torch.float32 if stored == torch.bfloat16 and is_before_ampere(device) else stored


def is_before_ampere(device: torch.device) -> bool:
    """Such a GPU, a T4 or a V100, has units for fp16 but none for bf16, and no flash attention."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


def device_bytes(device: torch.device) -> int | None:
    """Memory that this process has in use on an accelerator; None for the CPU."""
    if device.type == "cpu":
        return None
    if device.type == "mps":
        return torch.mps.current_allocated_memory()
    return int(torch.get_device_module(device).memory_allocated(device))


def release_cache(device: torch.device) -> None:
    """Hand an accelerator's unused memory back to the system."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def release_heap() -> None:
    """Hand freed RAM back to the system. glibc keeps it in scraps, which add up from block to block."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@contextmanager
def exact_products() -> Iterator[None]:
    """Within this, fp32 products are fp32, whatever the caller has set. The solvers need that."""
    backends = [attrgetter(f"{name}.matmul")(torch.backends) for name in ("cuda", "mkldnn")]
    before = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision
