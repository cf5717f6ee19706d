"""What both trainers work with: the job, the sampler, the best metric and the random state."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch.nn.utils.rnn import pad_sequence

from workbench.engine.distributed import ProcessGroup
from workbench.engine.events import TrainingPoint
from workbench.engine.reporter import Reporter
from workbench.engine.resume import Commit, ResumeStore
from workbench.engine.shards import Shards
from workbench.errors import Notice
from workbench.models.source import ModelSource
from workbench.models.tasks import Task
from workbench.planning.options import TrainingOptions
from workbench.planning.plan import Plan
from workbench.recipe.recipe import Recipe
from workbench.samples import Sample, Samples
from workbench.training.config import TrainingConfig
from workbench.training.student import Student


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """All that a rank needs for one training stage. It pickles, so it can be sent to the ranks that the call starts."""

    config: TrainingConfig
    recipe: Recipe
    """The steps that train, and those that hold zeros. None of them changes a weight in one shot."""
    options: TrainingOptions
    samples: Sequence[Sample]
    held_out: Sequence[Sample]
    student: ModelSource
    teacher: ModelSource | None
    unrounded: ModelSource
    """The model that is likeliest to have the weights that quantized layers had before they were rounded."""
    output: Path
    """The folder into which rank 0 writes the weights and config.json."""


class TrainerState:
    """A job as one rank holds it. `plan` is that of the job's recipe, and so says how the checkpoint is stored."""

    def __init__(
        self,
        job: TrainingJob,
        plan: Plan,
        accelerator: Any,
        store: ResumeStore,
        reporter: Reporter,
        world: ProcessGroup,
    ) -> None:
        self.job, self.plan, self.accelerator = job, plan, accelerator
        self.store, self.reporter, self.world = store, reporter, world
        self.config, self.device = job.config, job.options.device
        self.student = Student(plan, job.config, job.unrounded.open(), reporter)
        self.sampler = Sampler(job.samples, job.config, world, plan.skeleton.task)

    def shards(self, folder: Path, written: set[str] | None = None) -> Shards:
        """The files that rank 0 writes. Unless some tensors are `written`, they begin as a copy of the checkpoint."""
        shards = Shards(self.plan, folder if self.world.is_main else None, written)
        if self.world.is_main and written is None:
            shards.carry_over()
        return shards

    def commit(self, done: int, written: Sequence[str] = (), durable: bool = False) -> None:
        """Count `done` steps or blocks as finished, on all ranks. Their state is in the store already."""
        store = self.store
        store.commit(Commit(store.done, done, done, 1, [*written], **self.reporter.to_commit(store.entries)), durable)
        self.world.all_gather(None)
        store.drop_states_but(done)
        self.reporter.resume_point(store.folder, done, store.total, store.unit)


@dataclass(frozen=True)
class MicroBatch:
    """What goes through the model at once. Short samples are padded at the end, where no earlier token can see it."""

    samples: Samples
    weights: torch.Tensor
    """Each position's weight in the mean over all micro-batches of all ranks. It is 0 where nothing is predicted."""

    @classmethod
    def of(cls, samples: Sequence[Sample], among: Sequence[Sample], task: Task) -> Self:
        """Samples with extras, and those of a task that sees all their tokens, must come one at a time."""
        ids = pad_sequence([x.ids for x in samples], batch_first=True, padding_value=int(samples[0].ids[-1]))
        weights = pad_sequence([_weights(sample, task) for sample in samples], batch_first=True)
        return cls(Samples(ids, samples[0].extras), weights / max(sum(_weights(x, task).sum() for x in among), 1))


def _weights(sample: Sample, task: Task) -> torch.Tensor:
    """A sample that has one output spreads its weight over its tokens."""
    counted = task.counted(sample.alone())
    weights = torch.ones(len(sample), device="cpu") if counted is None else counted[0].float()
    if task.predicts_next:
        weights[-1] = 0
    return weights if task.is_per_token else weights / len(sample)


class Sampler:
    """Deals the samples into batches of one optimizer step each, once. Every epoch takes them in another order."""

    def __init__(self, samples: Sequence[Sample], config: TrainingConfig, world: ProcessGroup, task: Task) -> None:
        self._config, self._world, self._task = config, world, task
        self._samples = [samples[number] for number in self._permutation(len(samples), 0)]
        self.batches = min(-(-len(samples) // config.samples_per_step), config.steps)

    def batch_at(self, step: int) -> int:
        epoch, place = divmod(step, self.batches)
        return self._permutation(self.batches, epoch)[place] if epoch else place

    def micro_batches(self, batch: int) -> list[MicroBatch]:
        """This rank's share of a batch. The last batch is filled up from the first."""
        size, micro_size = self._config.samples_per_step, self._config.micro_batch_size
        samples = [self._samples[number % len(self._samples)] for number in range(batch * size, (batch + 1) * size)]
        own = samples[self._world.rank :: self._world.size]
        starts = range(0, len(own), micro_size)
        return [MicroBatch.of(own[start : start + micro_size], samples, self._task) for start in starts]

    def _permutation(self, count: int, epoch: int) -> list[int]:
        generator = torch.Generator("cpu").manual_seed((self._config.seed * 1_000_003 + epoch) % 2**63)
        return torch.randperm(count, generator=generator, device="cpu").tolist()


_NEGLIGIBLE_KL = 0.01
"""A model that starts with less KL than this has none to win back, and can only gain some by learning the text."""


@dataclass(frozen=True)
class BestMetric:
    """How the held-out metric has gone, over the states that have the final masks, or else at the latest one."""

    metric: str
    first: float
    last: float
    best: float
    best_step: int
    traded_for_text: bool
    """Whether the metric is the KL, while the loss on the text was trained too and has fallen."""

    @classmethod
    def of(cls, points: Sequence[TrainingPoint], config: TrainingConfig) -> Self:
        measured = [point for point in points if point.held_out_loss is not None]
        learns_text = config.text_weight(0) > 0 and not config.blockwise
        first_kl = measured[0].kl
        by_kl = config.distills and first_kl is not None
        if learns_text and not config.gradual and (first_kl or 0.0) < _NEGLIGIBLE_KL:
            by_kl = False

        comparable = [point for point in measured if point.step >= config.masks_final_at] or measured[-1:]
        losses = [point.held_out_loss or 0.0 for point in comparable]
        values = [point.kl or 0.0 for point in comparable] if by_kl else losses
        best = min(values)
        return cls(
            metric="KL" if by_kl else "loss",
            first=values[0],
            last=values[-1],
            best=best,
            best_step=comparable[values.index(best)].step,
            traded_for_text=by_kl and learns_text and losses[-1] < losses[0],
        )

    @property
    def has_worsened(self) -> bool:
        return self.last > self.first

    def warning(self, keeps_best: bool) -> Notice:
        best = f"the state after step {self.best_step:,}" if self.best_step else "the model as it was before training"
        saved = f"so the best was saved instead: {best} ({self.best:.4g})" if keeps_best else "and keep_best is off"
        remedy = "Try a lower learning_rate, or more data."
        if self.traded_for_text:
            remedy = "It did learn the text, which leads away from the teacher. To prevent that, set orig_scale: 0."
            remedy += " To keep what it learnt, set keep_best: false." * keeps_best
        change = f"{self.first:.4g} to {self.last:.4g}"
        return Notice("warning", f"The held-out {self.metric} ended worse than it began ({change}), {saved}. {remedy}")


def random_state(device: torch.device) -> list[torch.Tensor]:
    """The state of the CPU's generator, and then of the device's."""
    state = [torch.get_rng_state()]
    if device.type != "cpu":
        state.append(torch.get_device_module(device).get_rng_state(device))
    return state


def set_random_state(state: list[torch.Tensor], device: torch.device) -> None:
    torch.set_rng_state(state[0].clone())
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state[1].clone(), device)


def seeded_state(seed: int, device: torch.device) -> list[torch.Tensor]:
    """A random state for this device alone, where `torch.manual_seed` would seed every GPU."""
    places = dict.fromkeys([torch.device("cpu"), device])
    return [torch.Generator(place).manual_seed(seed % 2**63).get_state() for place in places]
