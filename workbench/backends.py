"""What a device's backend lacks. The CPU does that part of the work."""

from functools import cache

import torch


def is_on_every_device(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point or dtype.itemsize in (2, 4)


@cache
def has_float8(device: torch.device) -> bool:
    """Apple's GPUs have no such dtype."""
    try:
        torch.zeros(1, device=device).to(torch.float8_e4m3fn)
    except torch.OutOfMemoryError:
        raise
    except (TypeError, RuntimeError):
        return False
    return True


def with_float8(device: torch.device) -> torch.device:
    """Where to work on FP8 numbers for this device."""
    return device if has_float8(device) else torch.device("cpu")
