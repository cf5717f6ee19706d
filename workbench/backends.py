"""Which dtypes a device supports. The CPU does the work on any that it lacks."""

from functools import cache

import torch


def is_on_every_device(dtype: torch.dtype) -> bool:
    """Whether any accelerator can hold this dtype. Apple's GPUs have neither FP8 nor float64."""
    return not dtype.is_floating_point or dtype.itemsize in (2, 4)


@cache
def with_float8(device: torch.device) -> torch.device:
    """The device itself if it supports FP8, and else the CPU."""
    try:
        torch.zeros(1, device=device).to(torch.float8_e4m3fn)
    except torch.OutOfMemoryError:
        raise
    except (TypeError, RuntimeError):
        return torch.device("cpu")
    return device
