"""The optimizer step, and the accelerate session in which it runs."""

import math
import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import distributed, nn

from workbench.engine.distributed import PATIENCE, ProcessGroup
from workbench.errors import ModelError, first_line
from workbench.planning.options import TrainingOptions
from workbench.training.config import TrainingConfig
from workbench.training.student import ParameterGroup, Trainable

_RELATIVE_RATES = {"adamw": 1e-3, "adafactor": 1e-3, "sgd": 1e-2}
"""Without a learning_rate, a step moves weights by up to about this share of their size."""
_AFTER_A_CUT = 0.3
"""A cut leaves most weights right, and the usual rate undoes more of that than it repairs."""
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
"""accelerate would take these to mean that it is one of several processes."""


class Diverged(Exception):
    """The loss, its gradient or a held-out metric is not finite. Every rank raises it at the same step."""


class Optimizer:
    """A torch optimizer and its schedule. `objective` holds the weights, and returns a micro-batch's loss."""

    def __init__(
        self, accelerator: Any, objective: nn.Module, trainables: dict[str, Trainable], config: TrainingConfig
    ) -> None:
        from transformers import get_scheduler

        settings = config.settings
        self._accelerator, self._trainables = accelerator, trainables
        self._max_grad_norm = settings.max_grad_norm or math.inf
        groups = [group for each in trainables.values() if each.parameter.requires_grad for group in each.groups]
        self._tensors = [group.tensor for group in groups]
        optimizer = _torch_optimizer(groups, config)
        warmup = settings.warmup_ratio if settings.warmup_steps is None else settings.warmup_steps
        warmup_steps = warmup if isinstance(warmup, int) else int(warmup * config.steps)
        self._schedule = get_scheduler(settings.lr_scheduler_type, optimizer, warmup_steps, config.steps)
        self._objective, self._optimizer = accelerator.prepare(objective, optimizer)

    def step(self, micro_batches: Sequence[tuple[Any, ...]]) -> float:
        """Update the weights once, and return the loss. Each micro-batch is the objective's arguments.

        Raises Diverged before it changes a weight.
        """
        accelerator = self._accelerator
        total = torch.zeros((), device=accelerator.device)
        for arguments in micro_batches:
            with accelerator.accumulate(self._objective), torch.enable_grad():
                loss = self._objective(*arguments)
                self._backward(loss * len(micro_batches) * accelerator.num_processes)  # accelerate divides by both.
            total += loss.detach()
        for trainable in self._trainables.values():
            trainable.route_gradient()
        norm = accelerator.clip_grad_norm_(self._tensors, self._max_grad_norm)
        value = float(accelerator.reduce(total, "sum"))
        # In fp16, a gradient that overflows only has the scaler skip the step.
        if not math.isfinite(value) or not (accelerator.scaler or math.isfinite(norm)):
            raise Diverged
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._schedule.step()
        for trainable in self._trainables.values():
            trainable.project()
        return value

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._stateful().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])

    def _stateful(self) -> dict[str, Any]:
        scaler = {"scaler": self._accelerator.scaler} if self._accelerator.scaler else {}
        return {"optimizer": self._optimizer, "schedule": self._schedule, **scaler}

    def _backward(self, loss: torch.Tensor) -> None:
        try:
            self._accelerator.backward(loss)
        except (torch.OutOfMemoryError, distributed.DistError):
            raise
        except RuntimeError as error:
            cause = first_line(error)
            raise ModelError(f"This model cannot be trained: its backward pass failed ({cause}).") from error


def _torch_optimizer(groups: list[ParameterGroup], config: TrainingConfig) -> torch.optim.Optimizer:
    """Each tensor gets a learning rate of its own, in proportion to its size unless the settings fix one."""
    settings, kind = config.settings, config.optimizer
    # Biases begin at zero, and so do some norms' weights, so vectors count as at least as large as a usual matrix.
    usual_size = statistics.median([group.size for group in groups if group.tensor.dim() > 1] or [0.0]) or 0.02
    options, usual_rate = [], _RELATIVE_RATES[kind] * (_AFTER_A_CUT if config.is_cut else 1)
    for group in groups:
        is_matrix = group.tensor.dim() > 1
        size = group.size if is_matrix and group.size else max(group.size, usual_size)
        rate = usual_rate if settings.learning_rate is None else settings.learning_rate / size
        unit = 1.0 if group.is_relative else size
        decay = settings.weight_decay if is_matrix and not group.is_relative else 0.0
        if kind == "adafactor":  # It multiplies the rate by the tensor's size itself, or by the second eps if more.
            options.append({"params": [group.tensor], "lr": rate, "weight_decay": decay * unit, "eps": (1e-18, unit)})
        else:
            options.append({"params": [group.tensor], "lr": rate * unit, "weight_decay": decay})
    if kind == "adafactor":
        return torch.optim.Adafactor(options, foreach=False)
    if kind == "sgd":
        return torch.optim.SGD(options, momentum=settings.adam_beta1)
    betas = (settings.adam_beta1, settings.adam_beta2)
    is_fused = groups[0].tensor.device.type in ("cpu", "cuda")
    return torch.optim.AdamW(options, betas=betas, eps=settings.adam_epsilon, fused=is_fused)


@contextmanager
def accelerating(options: TrainingOptions, world: ProcessGroup, accumulation_steps: int) -> Iterator[Any]:
    """An Accelerator that is data-parallel over the ranks of `world`. The caller's own is left as it was."""
    from accelerate import Accelerator, DistributedDataParallelKwargs
    from accelerate.state import AcceleratorState, GradientState, PartialState

    device = options.device
    with ExitStack() as stack:
        stack.enter_context(_replaced(os.environ, _environment(options, world)))
        for kind in (PartialState, AcceleratorState, GradientState):
            stack.enter_context(_replaced(kind._shared_state, {}))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if world.size > 1 and not distributed.is_initialized():
            backend = distributed.get_default_backend_for_device(device)
            distributed.init_process_group(
                backend, timeout=PATIENCE, store=world.new_store(), rank=world.rank, world_size=world.size
            )
            stack.callback(distributed.destroy_process_group)
        yield Accelerator(
            cpu=device.type == "cpu",
            mixed_precision=options.mixed_precision,
            gradient_accumulation_steps=accumulation_steps,
            device_placement=False,
            kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)],
        )


def _environment(options: TrainingOptions, world: ProcessGroup) -> dict[str, str]:
    """The variables from which accelerate learns its device and its rank."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if name not in _LAUNCHER_VARIABLES and not name.startswith("ACCELERATE_")
    }
    variables["ACCELERATE_TORCH_DEVICE"] = str(options.device)
    if world.size > 1:
        numbers = {
            "RANK": world.rank,
            "LOCAL_RANK": options.device.index or 0,
            "WORLD_SIZE": world.size,
            "LOCAL_WORLD_SIZE": options.ranks_here,
            "OMP_NUM_THREADS": torch.get_num_threads(),
        }
        variables |= {name: str(number) for name, number in numbers.items()}
    if len(options.devices) > 1:  # The ranks that the call starts are all on this machine.
        loopback = "lo" if os.uname().sysname == "Linux" else "lo0"
        variables |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    return variables


@contextmanager
def _replaced(mapping: Any, entries: Mapping[str, Any]) -> Iterator[None]:
    """Unlike `patch.dict`, it never empties the mapping, which other threads may be reading."""

    def put(wanted: Mapping[str, Any]) -> None:
        for key in mapping.keys() - wanted.keys():
            del mapping[key]
        mapping.update(wanted)

    before = dict(mapping)
    put(entries)
    try:
        yield
    finally:
        put(before)
