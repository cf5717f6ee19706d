"""Which form of the column sweep a device gets. A fused one must first give what the plain one gives."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module

import torch

from workbench.errors import first_line
from workbench.methods.grid import BlockGrid, Grid
from workbench.methods.kernels.columns import Columns, round_columns_, subtract_product_

RoundColumns = Callable[[torch.Tensor, torch.Tensor, Columns, bool], None]

BLOCK = 32
"""The most columns that a kernel is given at once, unless it asks for more."""
_FUSED = {"cpu": "workbench.methods.kernels.on_cpu", "cuda": "workbench.methods.kernels.on_gpu"}
_GRIDS = (Grid(4), Grid(3, symmetric=False), Grid(4, floating=True), BlockGrid(2, levels=(-9, -2, 1, 6)))


@dataclass(frozen=True)
class Kernel:
    round_columns_: RoundColumns
    fault: str | None = None
    """Why the device's fused form has stepped aside."""
    width: int = BLOCK


@cache
def kernel_for(device: torch.device) -> Kernel:
    if device.type not in _FUSED:
        return Kernel(round_columns_)
    try:
        fused = import_module(_FUSED[device.type])
        if agrees(fused.round_columns_, device):
            return Kernel(fused.round_columns_, width=getattr(fused, "WIDTH", BLOCK))
        return Kernel(round_columns_, "its results differ from torch's")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A compiler that is missing, or does not know the device, fails in its own ways.
        return Kernel(round_columns_, f"{type(error).__name__}: {first_line(error)}")


def round_wide_block_(targets: torch.Tensor, pull: torch.Tensor, columns: Columns, revisit: bool) -> None:
    """As a kernel does, also for more columns than it takes."""
    kernel = kernel_for(targets.device)
    if targets.shape[1] <= kernel.width:
        kernel.round_columns_(targets, pull, columns, revisit)
        return
    for start in range(0, targets.shape[1], kernel.width):
        span, later = slice(start, start + kernel.width), slice(start + kernel.width, None)
        kernel.round_columns_(targets[:, span], pull[:, span, span], columns.part(span), revisit)
        subtract_product_(targets[:, later], pull[:, span, later].mT, targets[:, span])


def fused_search(device: torch.device, name: str = "least_squares_choice") -> Callable[..., torch.Tensor] | None:
    """One of the searches of `on_cpu`, where it runs. A GPU has the bandwidth for the plain ones."""
    is_usable = device.type == "cpu" and not kernel_for(device).fault
    return getattr(import_module(_FUSED["cpu"]), name) if is_usable else None


def agrees(fused: RoundColumns, device: torch.device) -> bool:
    """On every kind of grid, with and without zeros, in the sweep and on a revisit."""
    for grid in _GRIDS:
        for with_zeros, revisit in ((False, False), (False, True), (True, False), (True, True)):
            results = []
            for form in (fused, round_columns_):
                targets, pull, columns = trial(grid, with_zeros, device)
                form(targets, pull, columns, revisit)
                results.append(torch.stack([targets, columns.rounded]))
            if not torch.equal(*results):
                return False
    return True


def trial(grid: Grid, with_zeros: bool, device: torch.device) -> tuple[torch.Tensor, torch.Tensor, Columns]:
    """A kernel's arguments. The numbers have so few bits that no sum is rounded, so any two forms agree exactly."""
    generator, count, rows = torch.Generator().manual_seed(0), 2, 70

    def whole(low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, (count, *shape), generator=generator, device="cpu").to(device)

    steps = (2 * whole(0, 2, 3, rows) - 1) * 2.0 ** whole(-2, 1, 3, rows)
    points = None if grid.symmetric else whole(-2, 3, 3, rows).float()
    zeros = whole(0, 4, BLOCK, rows) == 0 if with_zeros else None
    pull = whole(-1, 2, BLOCK, BLOCK) * (whole(0, 8, BLOCK, BLOCK) == 0)
    columns = Columns(grid, steps, points, whole(0, 3, BLOCK), zeros, whole(-8, 8, BLOCK, rows) / 4)
    return whole(-64, 64, BLOCK, rows) / 16, pull.float(), columns
