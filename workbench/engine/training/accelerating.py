"""An Accelerator for the length of one training. accelerate keeps its state in globals, which are the user's."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import distributed

from workbench.engine.options import Options
from workbench.engine.planning.lesson_cost import precision_of
from workbench.engine.running.team import PATIENCE, Team

# accelerate would take these to mean that it is one of several processes.
_OF_A_LAUNCHER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")


@contextmanager
def accelerating(options: Options, team: Team, accumulation: int) -> Iterator[Any]:
    """Its processes are the ranks of `team`, each with a whole copy of what is trained."""
    from accelerate import Accelerator, DistributedDataParallelKwargs
    from accelerate.state import AcceleratorState, GradientState, PartialState

    device = options.device
    with ExitStack() as stack:
        stack.enter_context(_replaced(os.environ, _environment(options, team)))
        for kind in (PartialState, AcceleratorState, GradientState):
            stack.enter_context(_replaced(kind._shared_state, {}))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if team.size > 1 and not distributed.is_initialized():
            backend = distributed.get_default_backend_for_device(device)
            where = {"store": team.new_store(), "rank": team.rank, "world_size": team.size}
            distributed.init_process_group(backend, timeout=PATIENCE, **where)
            stack.callback(distributed.destroy_process_group)
        yield Accelerator(
            cpu=device.type == "cpu",
            mixed_precision=precision_of(options),
            gradient_accumulation_steps=accumulation,
            device_placement=False,
            kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)],
        )


def _environment(options: Options, team: Team) -> dict[str, str]:
    found = {
        name: value
        for name, value in os.environ.items()
        if name not in _OF_A_LAUNCHER and not name.startswith("ACCELERATE_")
    }
    found["ACCELERATE_TORCH_DEVICE"] = str(options.device)
    if team.size > 1:
        numbers = {"RANK": team.rank, "LOCAL_RANK": options.device.index or 0, "WORLD_SIZE": team.size}
        numbers |= {"LOCAL_WORLD_SIZE": options.ranks_here, "OMP_NUM_THREADS": torch.get_num_threads()}
        found |= {name: str(number) for name, number in numbers.items()}
    if len(options.devices) > 1:  # Our own ranks are all on this machine.
        loopback = "lo" if os.uname().sysname == "Linux" else "lo0"
        found |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    return found


@contextmanager
def _replaced(held: Any, entries: Mapping[str, Any]) -> Iterator[None]:
    def put(wanted: Mapping[str, Any]) -> None:
        for key in held.keys() - wanted.keys():
            del held[key]
        held.update(wanted)

    before = dict(held)
    put(entries)
    try:
        yield
    finally:
        put(before)
