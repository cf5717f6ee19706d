"""The devices of this machine, and how much memory each has free."""

import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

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
