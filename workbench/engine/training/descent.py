"""Steps of gradient descent on some trainable weights, over every rank."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from workbench.engine.planning.lesson import Lesson
from workbench.errors import ModelError, first_line
from workbench.methods.trainable import Knob, Trainable

_RELATIVE_RATES = {"adamw": 1e-3, "adafactor": 1e-3, "sgd": 1e-2}
"""Without a learning_rate, a step moves weights by up to about this share of their size."""


class Diverged(Exception):
    """The loss, its gradient or a held-out figure is not finite, on every rank alike."""


class Descent:
    """`objective` holds the weights, and gives a micro-batch's share of a step's loss."""

    def __init__(
        self, accelerator: Any, objective: nn.Module, trainables: dict[str, Trainable], lesson: Lesson
    ) -> None:
        from transformers import get_scheduler

        self._accelerator, self._trainables, self._settings = accelerator, trainables, lesson.settings
        knobs = [knob for each in trainables.values() if each.held.requires_grad for knob in each.knobs]
        self._tensors, optimizer, settings = [knob.tensor for knob in knobs], _optimizer(knobs, lesson), lesson.settings
        share = settings.warmup_ratio if settings.warmup_steps is None else settings.warmup_steps
        warmup = share if isinstance(share, int) else int(share * lesson.steps)
        self._schedule = get_scheduler(settings.lr_scheduler_type, optimizer, warmup, lesson.steps)
        self._objective, self._optimizer = accelerator.prepare(objective, optimizer)

    def step(self, batches: Sequence[tuple[Any, ...]]) -> float:
        """One update from this rank's batches, each the objective's arguments. Raises before it changes a weight."""
        accelerator, total = self._accelerator, torch.zeros((), device=self._accelerator.device)
        for arguments in batches:
            with accelerator.accumulate(self._objective), torch.enable_grad():
                loss = self._objective(*arguments)
                self._backward(loss * len(batches) * accelerator.num_processes)  # accelerate takes the mean of both.
            total += loss.detach()
        for trainable in self._trainables.values():
            trainable.take_gradient()
        norm = accelerator.clip_grad_norm_(self._tensors, self._settings.max_grad_norm or math.inf)
        value = float(accelerator.reduce(total, "sum"))
        # In fp16, a gradient that overflows only has the scaler skip the step.
        if not math.isfinite(value) or not (accelerator.scaler or math.isfinite(norm)):
            raise Diverged
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._schedule.step()
        for trainable in self._trainables.values():
            trainable.settle()
        return value

    def state(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._stateful().items()}

    def load(self, state: dict[str, Any]) -> None:
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])

    def _stateful(self) -> dict[str, Any]:
        scaler = {"scaler": self._accelerator.scaler} if self._accelerator.scaler else {}
        return {"optimizer": self._optimizer, "schedule": self._schedule, **scaler}

    def _backward(self, loss: torch.Tensor) -> None:
        try:
            self._accelerator.backward(loss)
        except (torch.OutOfMemoryError, torch.distributed.DistError):
            raise
        except RuntimeError as error:
            cause = first_line(error)
            raise ModelError(f"This model cannot be trained: its backward pass failed ({cause}).") from error


def _optimizer(knobs: list[Knob], lesson: Lesson) -> torch.optim.Optimizer:
    settings, kind = lesson.settings, lesson.optimizer
    # Biases begin at zero, and so do some norms' weights.
    usual = statistics.median([knob.size for knob in knobs if knob.tensor.dim() > 1] or [0.0]) or 0.02
    groups = []
    for knob in knobs:
        is_matrix = knob.tensor.dim() > 1
        size = knob.size if is_matrix and knob.size else max(knob.size, usual)
        share = _RELATIVE_RATES[kind] if settings.learning_rate is None else settings.learning_rate / size
        unit, decay = 1.0 if knob.is_relative else size, settings.weight_decay * (is_matrix and not knob.is_relative)
        if kind == "adafactor":  # It multiplies the rate by the tensor's size itself, or by the second eps if more.
            groups.append({"params": [knob.tensor], "lr": share, "weight_decay": decay * unit, "eps": (1e-18, unit)})
        else:
            groups.append({"params": [knob.tensor], "lr": share * unit, "weight_decay": decay})
    if kind == "adafactor":
        return torch.optim.Adafactor(groups, foreach=False)
    if kind == "sgd":
        return torch.optim.SGD(groups, momentum=settings.adam_beta1)
    betas, is_fused = (settings.adam_beta1, settings.adam_beta2), knobs[0].tensor.device.type in ("cpu", "cuda")
    return torch.optim.AdamW(groups, betas=betas, eps=settings.adam_epsilon, fused=is_fused)
