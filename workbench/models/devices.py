"""The devices of this machine: their free memory, the dtype that they compute in, and their attention kernels."""

import ctypes
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.overrides import TorchFunctionMode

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


_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
# The limit, the use, and the line of memory.stat that counts file pages, which the system takes back when it must.
_VERSION_2 = ("memory.max", "memory.current", ("inactive_file", "active_file"))
_VERSION_1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))


@dataclass(frozen=True)
class Capacity:
    device: str
    name: str
    free_bytes: int
    total_bytes: int


def capacities() -> list[Capacity]:
    """The CPU, then each accelerator."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator else 0
    others = [torch.device(accelerator.type, index) for index in range(count)] if accelerator else []
    return [capacity(device) for device in (torch.device("cpu"), *others)]


def capacity(device: torch.device) -> Capacity:
    """For the CPU, that is RAM, within the limits of the container."""
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        free = _asked_of_driver(str(properties.uuid))
        free = torch.cuda.mem_get_info(device)[0] if free is None else free
        return Capacity(str(device), properties.name, free, properties.total_memory)
    if device.type not in ("cpu", "mps"):
        return Capacity(str(device), device.type.upper(), *torch.get_device_module(device).mem_get_info(device))
    memory = psutil.virtual_memory()
    frees, totals = zip((memory.available, memory.total), *_container_limits(), strict=True)
    return Capacity(str(device), "RAM" if device.type == "cpu" else "shared with RAM", min(frees), min(totals))


def _asked_of_driver(uuid: str) -> int | None:
    """Asking torch would open a CUDA context, which holds hundreds of megabytes of the GPU until the kernel ends."""
    command = ["nvidia-smi", f"--id=GPU-{uuid}", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    try:
        return int(subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout) * 2**20
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def _container_limits() -> Iterator[tuple[int, int]]:
    """(free, total) of this process's control group and of those above it, wherever one has a limit."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_file, use_file, reclaimable = _VERSION_1 if controllers else _VERSION_2
        group = Path(path.lstrip("/"))
        for folder in (_CGROUPS / controllers / part for part in (group, *group.parents)):
            with suppress(OSError, ValueError):  # No such group in this mount, or a limit of "max".
                limit, used = (int((folder / name).read_text()) for name in (limit_file, use_file))
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield max(limit - used + sum(int(counts.get(name, 0)) for name in reclaimable), 0), limit


def efficient_attention(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    """On CUDA, only flash attention shares keys between heads, and it needs 16 bits and Ampere or later."""
    lacks_flash = device.type == "cuda" and (dtype == torch.float32 or is_before_ampere(device))
    return RepeatedKeys() if lacks_flash else nullcontext()


def holds_scores(model: Any, device: torch.device) -> bool:
    """Eager attention does, and so does torch's own on devices other than CPUs and CUDA's."""
    return model.config.get_text_config()._attn_implementation == "eager" or device.type not in ("cpu", "cuda")


class RepeatedKeys(TorchFunctionMode):
    """Within this, each head of a grouped-query attention gets keys and values of its own."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.scaled_dot_product_attention and kwargs.get("enable_gqa") and len(args) > 2:
            query, *shared = args[:3]
            repeated = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in shared)
            args, kwargs = (query, *repeated, *args[3:]), kwargs | {"enable_gqa": False}
        return function(*args, **kwargs)
