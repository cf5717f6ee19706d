"""Choosing a device, the precision and the attention kernels that it computes with, and its memory."""

import ctypes
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import psutil
import torch

from workbench.errors import WorkbenchError

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
# The files with the limit and the use, and the lines of memory.stat that count file pages, which can be reclaimed.
_CGROUP_V2 = ("memory.max", "memory.current", ("inactive_file", "active_file"))
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))


def named_devices(device: Any) -> list[Any]:
    """The entries of a `device` argument, which is one device, a list, or names with commas between them."""
    if isinstance(device, str):
        return [name.strip() for name in device.split(",")]
    if not isinstance(device, list | tuple):
        return [device]
    if not device:
        raise WorkbenchError("device=[] names no device. Use 'auto', 'cpu' or a list like ['cuda:0', 'cuda:1'].")
    return list(device)


def pick_device(device: Any = "auto") -> torch.device:
    """The device that was asked for, or the first of several. "auto" is the accelerator if there is one."""
    name = named_devices(device)[0]
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        name = accelerator or "cpu"
    try:
        asked = torch.device(name)
    except (RuntimeError, TypeError):
        raise WorkbenchError(f"device={name!r} is not a device here. Use 'auto', 'cpu' or one like 'cuda:0'.") from None
    if asked.type == "cpu":
        return torch.device("cpu")
    if accelerator is None or asked.type != accelerator.type or (asked.index or 0) >= torch.accelerator.device_count():
        present = f"{torch.accelerator.device_count()} {accelerator.type} device(s)" if accelerator else "no GPU"
        raise WorkbenchError(f"device={name!r} is not available: torch finds {present}. Use 'auto' or 'cpu'.")
    return torch.device(asked.type, torch.accelerator.current_device_index() if asked.index is None else asked.index)


def compute_dtype(device: torch.device, stored: torch.dtype) -> torch.dtype:
    """The model's own dtype where the hardware multiplies it natively, and else fp32, which beats emulation."""
    if stored not in (torch.bfloat16, torch.float16):
        return torch.float32
    if device.type == "cpu":
        has_units = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        return stored if stored == torch.bfloat16 and has_units else torch.float32
    return torch.float32 if stored == torch.bfloat16 and is_before_ampere(device) else stored


def arithmetic_of(device: torch.device) -> list[object]:
    """What decides how a device's sums are rounded, beside the libraries' versions."""
    cpu_name = torch.cpu.get_capabilities().get("cpu_name") if hasattr(torch.cpu, "get_capabilities") else None
    of_cpu = [cpu_name, torch.backends.cpu.get_cpu_capability(), torch.cpu._is_amx_tile_supported(), prefers_onednn()]
    name = torch.cuda.get_device_properties(device).name if device.type == "cuda" else device.type
    return [name, *of_cpu, torch.get_num_threads()]


def is_before_ampere(device: torch.device) -> bool:
    """Whether it is a GPU like the T4 or the V100, which has fp16 but neither bf16 nor flash attention."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


@cache
def prefers_onednn() -> bool:
    """Whether fp32 products should go to oneDNN, which on AMD's CPUs with AVX-512 is twice as fast as torch's MKL.

    Allowing bf16 sends them there, and without AMX it still computes in fp32. A product in which bf16 would show
    checks that.
    """
    if not torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported():
        return False
    with _fp32_precision(mkldnn="bf16"), torch.autocast("cpu", enabled=False):
        odd = torch.full((256, 256), 1 + 2**-12, dtype=torch.float32, device="cpu")
        return (odd @ torch.ones_like(odd)).equal(256 * odd)


def exact_products() -> AbstractContextManager[None]:
    """Within this, fp32 products never use TF32 or bf16, whatever the caller has set. The solvers need that."""
    return _fp32_precision(cuda="ieee", mkldnn="bf16" if prefers_onednn() else "ieee")


@contextmanager
def _fp32_precision(**by_backend: str) -> Iterator[None]:
    backends = [attrgetter(f"{name}.matmul")(torch.backends) for name in by_backend]
    before = [backend.fp32_precision for backend in backends]
    for backend, precision in zip(backends, by_backend.values(), strict=True):
        backend.fp32_precision = precision
    try:
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


def device_bytes(device: torch.device) -> int | None:
    """The memory that this process has in use on an accelerator, or None for the CPU."""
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


@dataclass(frozen=True)
class Capacity:
    """The memory of one device."""

    device: str
    name: str
    free_bytes: int
    total_bytes: int


def capacities() -> list[Capacity]:
    """The capacity of the CPU, and then that of each accelerator."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator else 0
    others = [torch.device(accelerator.type, index) for index in range(count)] if accelerator else []
    return [capacity(device) for device in (torch.device("cpu"), *others)]


def capacity(device: torch.device) -> Capacity:
    """The free and total memory of a device. For the CPU that is RAM, within the limits of the container."""
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        free = _free_bytes_from_driver(str(properties.uuid))
        free = torch.cuda.mem_get_info(device)[0] if free is None else free
        return Capacity(str(device), properties.name, free, properties.total_memory)
    if device.type not in ("cpu", "mps"):
        return Capacity(str(device), device.type.upper(), *torch.get_device_module(device).mem_get_info(device))
    memory = psutil.virtual_memory()
    frees, totals = zip((memory.available, memory.total), *_container_limits(), strict=True)
    return Capacity(str(device), "RAM" if device.type == "cpu" else "shared with RAM", min(frees), min(totals))


def _free_bytes_from_driver(uuid: str) -> int | None:
    """Asking torch would open a CUDA context, which holds hundreds of megabytes of the GPU until the kernel ends."""
    command = ["nvidia-smi", f"--id=GPU-{uuid}", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    try:
        return int(subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout) * 2**20
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def _container_limits() -> Iterator[tuple[int, int]]:
    """The free and total bytes of this process's control group and of those above it, wherever one has a limit."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_file, use_file, reclaimable = _CGROUP_V1 if controllers else _CGROUP_V2
        group = Path(path.lstrip("/"))
        for folder in (_CGROUPS / controllers / part for part in (group, *group.parents)):
            with suppress(OSError, ValueError):  # No such group in this mount, or a limit of "max".
                limit, used = (int((folder / name).read_text()) for name in (limit_file, use_file))
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield max(limit - used + sum(int(counts.get(name, 0)) for name in reclaimable), 0), limit
