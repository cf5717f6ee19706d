"""Refusing, before any work, a run that cannot fit."""

import shutil
from pathlib import Path

from workbench.engine.options import Options
from workbench.engine.planning.forecast import LIBRARY_BYTES, Forecast, free_ram
from workbench.errors import CheckpointError, WorkbenchError
from workbench.models.capacity import capacity
from workbench.units import format_size

_REMEDIES = {
    "rotating": "remove SpinQuantModifier",
    "weighing": "use the default effort",
    "tuning": "use GPTQModifier in place of AutoRoundModifier",
    "training": "use shorter or fewer rows at once, gradient_checkpointing=True, optim='adafactor' or blockwise=True",
    "calibrating": "use shorter calibration rows or a smaller batch_size, or pick a recipe that needs no data",
    "solving": "pick a recipe that needs no data, such as fp8 or w8a16",
    "measuring": "use shorter rows, or pass evaluate=False",
    "rounding": "use scales by channel or group, and N:M or Wanda for pruning, which work on a few rows at a time",
}


def check_limits(found: Forecast, options: Options) -> None:
    """Against `max_memory`."""
    limits = (
        ("RAM", found.least_ram, options.max_ram),
        ("GPU memory", found.least_on_device, options.max_device_memory),
    )
    for kind, needed, limit in limits:
        if limit and needed > limit:
            raise _refusal(found, needed, kind, f"over max_memory's {format_size(limit)}", "Raise the limit")


def require_memory(found: Forecast, options: Options) -> None:
    """Against what is free now, within the container's limit."""
    limits = [("RAM", found.least_ram, free_ram(options))]
    if found.device_bytes is not None:
        limits.append((f"memory on {options.device}", found.least_on_device, capacity(options.device).free_bytes))
    for kind, needed, free in limits:
        if needed > free:
            raise _refusal(found, needed, kind, f"and can have {format_size(free)}", "Free some")


def require_disk(found: Forecast, leads: bool, folder: Path, used: int) -> None:
    """`used` is what an earlier attempt has written there."""
    needed, free = (found.disk_bytes if leads else found.rows_on_disk) - used, shutil.disk_usage(folder).free
    if needed > free:
        raise CheckpointError(
            f"This run needs {format_size(needed)} in {folder.parent}, whose disk has {format_size(free)} free. "
            "Free some space, or choose another disk."
        )


def _refusal(found: Forecast, needed: int, kind: str, limit: str, first_remedy: str) -> WorkbenchError:
    is_fixed_cost = kind == "RAM" and needed < 1.2 * LIBRARY_BYTES
    remedy = (
        ": Python and its libraries take nearly all of that" if is_fixed_cost else f", or {_REMEDIES[found.dearest]}"
    )
    return WorkbenchError(f"This run needs about {format_size(needed)} of {kind}, {limit}. {first_remedy}{remedy}.")
