"""What both trainers share: the sampler, the optimizer step, the best metric and the trainer state."""

import math
import pickle
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from workbench.engine.distributed import ProcessGroup
from workbench.engine.events import TrainingPoint
from workbench.engine.reporter import Reporter
from workbench.engine.shards import Shards
from workbench.errors import CheckpointError, ModelError, Notice, first_line
from workbench.models.skeleton import Skeleton
from workbench.models.source import ModelSource
from workbench.planning.plan import Plan
from workbench.storage.writer import sync
from workbench.training.config import Lesson
from workbench.training.student import Knob, Student, Trainable


@dataclass(frozen=True)
class MicroBatch:
    """What goes through the model at once. Short rows are padded at the end, where no earlier token can see it."""

    ids: torch.Tensor
    weights: torch.Tensor
    """Of each position in the mean over all the micro-batches of all ranks; 0 where no token follows."""

    @classmethod
    def of(cls, rows: Sequence[torch.Tensor], among: Sequence[torch.Tensor]) -> "MicroBatch":
        ids = pad_sequence(list(rows), batch_first=True, padding_value=int(rows[0][-1]))
        predicts = torch.arange(ids.shape[1]) < torch.tensor([[len(row) - 1] for row in rows])
        return cls(ids, predicts / sum(len(row) - 1 for row in among))


class Curriculum:
    """The rows are dealt into groups of one step each, once. Every epoch takes the groups in another order."""

    def __init__(self, rows: Sequence[torch.Tensor], lesson: Lesson, world: ProcessGroup) -> None:
        self._lesson, self._world = lesson, world
        self._rows = [rows[number] for number in self._shuffled(len(rows), 0)]
        self.groups = min(-(-len(rows) // lesson.rows_per_step), lesson.steps)

    def group_at(self, step: int) -> int:
        epoch, place = divmod(step, self.groups)
        return self._shuffled(self.groups, epoch)[place] if epoch else place

    def micro_batches(self, group: int) -> list[MicroBatch]:
        """This rank's. The last group is filled up from the first."""
        size, height = self._lesson.rows_per_step, self._lesson.settings.per_device_train_batch_size
        rows = [self._rows[number % len(self._rows)] for number in range(group * size, (group + 1) * size)]
        own = rows[self._world.rank :: self._world.size]
        return [MicroBatch.of(own[start : start + height], rows) for start in range(0, len(own), height)]

    def _shuffled(self, count: int, epoch: int) -> list[int]:
        generator = torch.Generator().manual_seed((self._lesson.seed * 1_000_003 + epoch) % 2**63)
        return torch.randperm(count, generator=generator, device="cpu").tolist()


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


_AS_ITS_TEACHER = 0.01
"""A model with less KL than this has none to win back, so it can only lose some by learning the text."""


@dataclass(frozen=True)
class Standing:
    """Of the measured states that have the final masks; while there is none, of the latest alone."""

    measure: str
    first: float
    last: float
    best: float
    best_step: int
    traded: bool
    """Whether the text, as part of the loss, was learnt at the cost of the KL."""

    @classmethod
    def of(cls, points: Sequence[TrainingPoint], lesson: Lesson) -> "Standing":
        measured = [point for point in points if point.held_out_loss is not None]
        start, learns_text = measured[0].kl, lesson.text_weight(0) > 0 and not lesson.blockwise
        by_kl = bool(
            lesson.distills and start is not None and (start >= _AS_ITS_TEACHER or not learns_text or lesson.gradual)
        )
        settled = [point for point in measured if point.step >= lesson.settled_at] or measured[-1:]
        figures = [((point.kl if by_kl else point.held_out_loss) or 0.0, point.step) for point in settled]
        traded = by_kl and learns_text and (settled[-1].held_out_loss or 0.0) < (settled[0].held_out_loss or 0.0)
        return cls("KL" if by_kl else "loss", figures[0][0], figures[-1][0], *min(figures), traded)

    @property
    def has_worsened(self) -> bool:
        return self.last > self.first

    def warning(self, keeps_best: bool) -> Notice:
        best = f"the state after step {self.best_step:,}" if self.best_step else "the model as it was before training"
        saved = f"so the best was saved instead: {best} ({self.best:.4g})" if keeps_best else "and keep_best is off"
        remedy = "Try a lower learning_rate, or more data."
        if self.traded:
            remedy = "It did learn the text, which leads away from the teacher. To prevent that, set orig_scale: 0."
            remedy += " To keep what it learnt, set keep_best: false." * keeps_best
        change = f"{self.first:.4g} to {self.last:.4g}"
        return Notice("warning", f"The held-out {self.measure} ended worse than it began ({change}), {saved}. {remedy}")


class States:
    """The leader writes, and every rank reads."""

    def __init__(self, folder: Path, world: ProcessGroup) -> None:
        self._folder, self._world = folder, world

    def write(self, name: str, state: dict[str, Any]) -> None:
        if self._world.is_main:
            draft = self._folder / "state.partial"
            with draft.open("wb") as file:
                try:
                    torch.save(state, file)
                except RuntimeError as error:  # torch's word for a write that failed.
                    raise CheckpointError(f"Cannot write {draft}: {error}. Is the disk full?") from error
            sync(draft)
            draft.replace(self._folder / f"{name}.pt")
            sync(self._folder)
        self._world.all_gather(None)

    def read(self, name: str) -> dict[str, Any] | None:
        """None if there is none. It is mapped, so what is not used takes no memory."""
        if not (path := self._folder / f"{name}.pt").exists():
            return None
        try:
            return torch.load(path, "cpu", weights_only=True, mmap=True)
        except (RuntimeError, OSError, pickle.UnpicklingError) as error:
            raise CheckpointError(f"{path} is damaged. Pass resume=False (--no-resume) to start over.") from error

    def keep_only(self, *names: str) -> None:
        for path in self._folder.glob("*.pt") if self._world.is_main else ():
            if path.stem not in names:
                path.unlink()


def random_state(device: torch.device) -> list[torch.Tensor]:
    return [torch.get_rng_state()] + (
        [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    )


def set_random_state(state: list[torch.Tensor], device: torch.device) -> None:
    torch.set_rng_state(state[0].clone())
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state[1].clone(), device)


def seeded_state(seed: int, device: torch.device) -> list[torch.Tensor]:
    """`torch.manual_seed` would reach every GPU's generator."""
    places = dict.fromkeys([torch.device("cpu"), device])
    return [torch.Generator(place).manual_seed(seed % 2**63).get_state() for place in places]


@dataclass(frozen=True)
class Material:
    """The same for every rank."""

    lesson: Lesson
    rows: Sequence[torch.Tensor]
    held_out: Sequence[torch.Tensor]
    folder: Path
    """Where it keeps what it would resume from."""


@dataclass(frozen=True)
class Classroom:
    material: Material
    plan: Plan
    """Of the checkpoint under training, with no step that changes it."""
    teacher: ModelSource | None
    unrounded: Skeleton
    """The likeliest to have the weights that quantized layers had before they were rounded."""
    reporter: Reporter
    world: ProcessGroup

    @property
    def lesson(self) -> Lesson:
        return self.material.lesson

    @property
    def device(self) -> torch.device:
        return self.plan.options.device

    def shards(self, folder: Path, written: set[str] | None = None) -> Shards:
        """The leader's. Unless some are `written`, they begin as a copy of the checkpoint."""
        shards = Shards(self.plan, folder if self.world.is_main else None, written)
        if self.world.is_main and written is None:
            shards.carry_over()
        return shards

    @cached_property
    def student(self) -> Student:
        return Student(self.plan, self.lesson, self.unrounded, self.reporter)

    @cached_property
    def curriculum(self) -> Curriculum:
        return Curriculum(self.material.rows, self.lesson, self.world)
