"""Block-wise distillation: each block learns to turn the student's activations into the teacher's.

Only one block is ever loaded. The activations of both models are on the disk, in the resume store.
"""

import math
from collections.abc import Callable

import torch
from torch import nn

from workbench.engine.activations import ActivationCache, ActivationStream, BatchSlice
from workbench.engine.events import TrainingPoint
from workbench.engine.shards import Shards
from workbench.errors import Notice
from workbench.models.devices import release_cache, release_heap
from workbench.models.runner import Batch, SequentialRunner, runner_for
from workbench.models.source import ModelSource
from workbench.quality.evaluate import HeldOut, measure_quality, quantize_activations
from workbench.training.losses import output_loss
from workbench.training.optimizer import Diverged, Optimizer
from workbench.training.state import BestMetric, MicroBatch, TrainerState
from workbench.training.student import Trainable


def train_blockwise(state: TrainerState) -> int | None:
    """Train, and write the weights that are to be kept. Returns the step at which it diverged, if it did."""
    job, config, store, reporter = state.job, state.config, state.store, state.reporter
    written = None
    if store.done:
        written = {key for commit in store.entries for key in commit.written}
        reporter.restore(store, len(state.plan.blocks))
    elif state.world.is_main:
        _evaluate(state, job.student, 0)
    shards = state.shards(store.weights, written)
    diverged_at = _BlockTrainer(state, shards).run()
    if not state.world.is_main:
        return diverged_at

    shards.close()
    _evaluate(state, job.student.of_folder(store.weights), len(state.plan.blocks) * config.steps)
    best = BestMetric.of(reporter.points, config)
    if best.has_worsened:
        reporter.notice(best.warning(config.settings.keep_best))
    if best.has_worsened and config.settings.keep_best:
        reporter.layers.clear()
        state.shards(job.output).close()
    else:
        store.hand_over(job.output)
    return diverged_at


def _evaluate(state: TrainerState, model: ModelSource, step: int) -> None:
    """Report the held-out metrics of the whole model."""
    assert state.job.teacher
    held_out = state.job.held_out
    student = runner_for(model.open(), state.device, held_out)
    teacher = HeldOut.of(runner_for(state.job.teacher.open(), state.device, held_out), held_out)
    quality = measure_quality(student, teacher, "", lambda *_: state.reporter.tick())
    loss = math.log(quality.perplexity) if quality.perplexity else quality.damage
    state.reporter.point(TrainingPoint(step, None, loss, quality.damage))


class _BlockTrainer:
    def __init__(self, state: TrainerState, shards: Shards) -> None:
        assert state.job.teacher
        self._state, self._config, self._shards = state, state.config, shards
        teacher, samples = state.job.teacher.open(), [*state.job.samples, *state.job.held_out]
        self._student = SequentialRunner(state.plan.skeleton, state.device, torch.float32, samples)
        self._teacher = runner_for(teacher, state.device, samples)
        quantize_activations(state.plan.skeleton)
        quantize_activations(teacher)

        sampler, held_out, world = state.sampler, state.job.held_out, state.world
        self._micro_batches = [each for batch in range(sampler.batches) for each in sampler.micro_batches(batch)]
        self._first_held_out = len(self._micro_batches)
        own = held_out[world.rank :: world.size]
        self._micro_batches += [MicroBatch.of([sample], held_out, self._student.task) for sample in own]
        inputs, folder = [each.samples for each in self._micro_batches], state.store.states
        self._inputs = ActivationStream(self._student, inputs, ActivationCache(folder, 0, 0))
        self._targets = ActivationStream(self._teacher, inputs, ActivationCache(folder, 0, 0, "teacher-"))
        self._inputs.at = self._targets.at = state.store.done

    def run(self) -> int | None:
        """Returns the step at which it diverged, if it did. That block and the later ones then stay as they were."""
        state, blocks, steps = self._state, len(self._state.plan.blocks), self._config.steps
        for index in range(state.store.done, blocks):
            try:
                self._block(index)
            except Diverged:
                return 1 + max([index * steps, *(point.step for point in state.reporter.points)])
            state.commit(index + 1, self._shards.take_written())
            release_heap()
        state.reporter.progress("train", blocks * steps, blocks * steps)
        return None

    def _block(self, index: int) -> None:
        state, name = self._state, self._state.plan.blocks[index]
        self._progress(index, 0)
        with self._teacher.module_loader.loaded(self._teacher.blocks[index]):
            self._forward(self._targets, index)
        with self._student.module_loader.loaded(name):
            trainables = state.student.trainables(f"{name}.")
            is_kept = bool(trainables) and self._train(index, trainables)
            if is_kept and state.world.is_main:
                state.student.write(trainables, self._shards)
            del trainables
            if is_kept:
                self._forward(self._inputs, index)
        if not is_kept:  # Loading the block again undoes the training.
            with self._student.module_loader.loaded(name):
                self._forward(self._inputs, index)
        self._inputs.move_on()
        self._targets.move_on()

    def _train(self, index: int, trainables: dict[str, Trainable]) -> bool:
        """Returns whether the trained block is the one to keep."""
        state, config = self._state, self._config
        objective = _BlockObjective(self._student, index)
        error_before = self._held_out_error(objective)
        is_called = index in self._inputs.batch(self._slice(0)).calls
        if is_called and any(trainable.parameter.requires_grad for trainable in trainables.values()):
            self._optimize(index, objective, trainables)
            state.accelerator.free_memory()
            release_cache(state.device)
        else:
            for step in range(config.steps):
                state.student.prune(trainables, step)
        if self._held_out_error(objective) <= error_before or config.gradual or not config.settings.keep_best:
            return True
        message = f"Training made the held-out error of {state.plan.blocks[index]} worse, so it stays as it was."
        state.reporter.notice(Notice("note", message))
        return False

    def _optimize(self, index: int, objective: nn.Module, trainables: dict[str, Trainable]) -> None:
        state, config = self._state, self._config
        optimizer = Optimizer(state.accelerator, objective, trainables, config)
        per_step = config.micro_batches
        for step in range(config.steps):
            self._progress(index, step)
            state.student.prune(trainables, step)
            first = state.sampler.batch_at(step) * per_step
            loss = optimizer.step([self._arguments(number) for number in range(first, first + per_step)])
            state.reporter.point(TrainingPoint(index * config.steps + step + 1, loss))

    def _held_out_error(self, objective: nn.Module) -> float:
        state = self._state
        total = torch.zeros((), device=state.device)
        with state.accelerator.autocast():
            for number in range(self._first_held_out, len(self._micro_batches)):
                total += objective(*self._arguments(number))
        state.world.all_reduce_(total)
        if not total.isfinite():
            raise Diverged
        return float(total)

    def _arguments(self, number: int) -> tuple[Callable[[], Batch], torch.Tensor, torch.Tensor]:
        """The objective's arguments for one micro-batch."""
        whole, device = self._slice(number), self._state.device
        target = self._targets.batch(whole, ahead=True).hidden
        return lambda: self._inputs.batch(whole), target.to(device), self._micro_batches[number].weights.to(device)

    def _slice(self, number: int) -> BatchSlice:
        return BatchSlice(number, 0, len(self._micro_batches[number].samples))

    def _forward(self, activations: ActivationStream, index: int) -> None:
        for _ in activations.through(index, keep=True):
            self._state.reporter.tick()

    def _progress(self, index: int, step: int) -> None:
        blocks, steps = self._state.plan.blocks, self._config.steps
        self._state.reporter.progress("train", index * steps + step, len(blocks) * steps, blocks[index])


class _BlockObjective(nn.Module):
    def __init__(self, runner: SequentialRunner, index: int) -> None:
        super().__init__()
        self.block = runner.model.get_submodule(runner.blocks[index])
        self._runner, self._index = runner, index

    def forward(self, batch: Callable[[], Batch], target: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """The batch comes as a function, since DistributedDataParallel would rebuild and move a dataclass."""
        return output_loss("relative", self._runner.output(self._index, batch()), target, weights)
