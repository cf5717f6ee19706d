"""Training one block at a time: on the rows as the student has them, towards the teacher's on its own.

Only one block is ever loaded. The rows' states are on the disk, in the same journal as those of a one-shot run.
"""

import math
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.engine.activations import ActivationCache, ActivationStream, BatchSlice
from workbench.engine.events import TrainingPoint
from workbench.engine.resume import Commit, ResumeStore
from workbench.engine.run import rewind
from workbench.engine.shards import Shards
from workbench.errors import Notice
from workbench.models.devices import release_cache, release_heap
from workbench.models.runner import Batch, SequentialRunner, runner_for
from workbench.models.source import ModelSource
from workbench.quality.evaluate import HeldOut, measure_quality, round_activations
from workbench.training.losses import output_loss
from workbench.training.state import Classroom, Descent, Diverged, MicroBatch, Standing


def train_by_block(room: Classroom, accelerator: Any, student: ModelSource, output: Path) -> int | None:
    """Write the trained weights into `output`. Returns the step at which it diverged, if it did."""
    lesson, reporter, world = room.lesson, room.reporter, room.world
    resume_store = ResumeStore(room.material.folder / f"rank-{world.rank}")
    resume_store.folder.mkdir(exist_ok=True)
    rewind(resume_store, True, reporter, world)
    if world.is_main and not resume_store.done:
        reporter.point(_measured(room, student, 0))
    shards = room.shards(
        resume_store.weights, {key for x in resume_store.entries for key in x.written} if resume_store.done else None
    )
    diverged = _Blocks(room, accelerator, resume_store).run(shards)
    if not world.is_main:
        return diverged
    shards.close()
    reporter.point(_measured(room, student.of_folder(resume_store.weights), len(room.plan.blocks) * lesson.steps))
    standing = Standing.of(reporter.points, lesson)
    if standing.has_worsened:
        reporter.notice(standing.warning(lesson.settings.keep_best))
    if standing.has_worsened and lesson.settings.keep_best:
        reporter.layers.clear()
        room.shards(output).close()
    else:
        resume_store.hand_over(output)
    return diverged


def _measured(room: Classroom, student: ModelSource, step: int) -> TrainingPoint:
    assert room.teacher
    own, taught = (runner_for(model.open(), room.device) for model in (student, room.teacher))
    found = measure_quality(own, HeldOut.of(taught, room.material.held_out), "", lambda *_: room.reporter.tick())
    return TrainingPoint(step, None, math.log(found.perplexity), found.kl)


class _Blocks:
    def __init__(self, room: Classroom, accelerator: Any, resume_store: ResumeStore) -> None:
        assert room.teacher
        teacher = room.teacher.open()
        self._room, self._accelerator, self._resume_store, self._lesson = room, accelerator, resume_store, room.lesson
        self._runner, self._teachers = (
            SequentialRunner(room.plan.skeleton, room.device, torch.float32),
            runner_for(teacher, room.device),
        )
        for skeleton in (room.plan.skeleton, teacher):
            round_activations(skeleton)
        rows, world = room.material.held_out, room.world
        self._micro_batches = [
            x for group in range(room.curriculum.groups) for x in room.curriculum.micro_batches(group)
        ]
        self._first_held_out = len(self._micro_batches)
        self._micro_batches += [MicroBatch.of([row], rows) for row in rows[world.rank :: world.size]]
        ids = [x.ids for x in self._micro_batches]
        self._own = ActivationStream(self._runner, ids, ActivationCache(resume_store.rows, 0, 0))
        self._taught = ActivationStream(self._teachers, ids, ActivationCache(resume_store.rows, 0, 0, "teacher-"))

    def run(self, shards: Shards) -> int | None:
        """Returns the step at which it diverged, if it did. That block and the later ones then stay as they were."""
        room, resume_store, blocks = self._room, self._resume_store, self._room.plan.blocks
        self._restore()
        while (index := resume_store.done) < len(blocks):
            layers, points = len(room.reporter.layers), len(room.reporter.points) * bool(index)
            try:
                self._block(index, shards)
            except Diverged:
                return 1 + max([index * self._lesson.steps, *(point.step for point in room.reporter.points)])
            found = (
                [asdict(x) for x in new]
                for new in (room.reporter.layers[layers:], room.reporter.notices, room.reporter.points[points:])
            )
            resume_store.commit(Commit(index, index + 1, index + 1, 1, shards.take_written(), *found))
            room.world.all_gather(None)
            resume_store.drop_rows_but(index + 1)
            room.reporter.resume_point(resume_store.folder, index + 1, len(blocks))
            release_heap()
        room.reporter.progress("train", len(blocks) * self._lesson.steps, len(blocks) * self._lesson.steps)
        return None

    def _block(self, index: int, shards: Shards) -> None:
        room, name = self._room, self._room.plan.blocks[index]
        self._tell(index, 0)
        with self._teachers.module_loader.loaded(self._teachers.blocks[index]):
            self._pass(self._taught, index)
        with self._runner.module_loader.loaded(name):
            trainables = room.student.trainables(f"{name}.")
            is_better = bool(trainables) and self._train(index, trainables)
            if is_better and room.world.is_main:
                room.student.write(trainables, shards)
            del trainables
            if is_better:
                self._pass(self._own, index)
        if not is_better:
            with self._runner.module_loader.loaded(name):
                self._pass(self._own, index)
        self._own.move_on()
        self._taught.move_on()

    def _train(self, index: int, trainables: dict[str, Any]) -> bool:
        """Whether the trained block is the one to keep."""
        room, lesson, objective = self._room, self._lesson, _BlockObjective(self._runner, index)
        count = lesson.settings.gradient_accumulation_steps
        before = self._held_out_error(objective)
        if index in self._own.batch(self._piece(0)).calls and any(x.held.requires_grad for x in trainables.values()):
            descent = Descent(self._accelerator, objective, trainables, lesson)
            for step in range(lesson.steps):
                self._tell(index, step)
                room.student.prune(trainables, step)
                first = room.curriculum.group_at(step) * count
                loss = descent.step([self._arguments(number) for number in range(first, first + count)])
                room.reporter.point(TrainingPoint(index * lesson.steps + step + 1, loss))
            del descent
            self._accelerator.free_memory()
            release_cache(room.device)
        else:
            for step in range(lesson.steps):
                room.student.prune(trainables, step)
        if self._held_out_error(objective) <= before or lesson.gradual or not lesson.settings.keep_best:
            return True
        message = f"Training made the held-out error of {room.plan.blocks[index]} worse, so it stays as it was."
        room.reporter.notice(Notice("note", message))
        return False

    def _held_out_error(self, objective: nn.Module) -> float:
        total = torch.zeros((), device=self._room.device)
        with self._accelerator.autocast():
            for number in range(self._first_held_out, len(self._micro_batches)):
                total += objective(*self._arguments(number))
        self._room.world.all_reduce_(total)
        if not total.isfinite():
            raise Diverged
        return float(total)

    def _arguments(self, number: int) -> tuple[Callable[[], Batch], torch.Tensor, torch.Tensor]:
        piece, device = self._piece(number), self._room.device
        wanted = self._taught.batch(piece, ahead=True).hidden
        return lambda: self._own.batch(piece), wanted.to(device), self._micro_batches[number].weights.to(device)

    def _piece(self, number: int) -> BatchSlice:
        return BatchSlice(number, 0, len(self._micro_batches[number].ids))

    def _pass(self, stream: ActivationStream, index: int) -> None:
        for _ in stream.through(index, keep=True):
            self._room.reporter.tick()

    def _tell(self, index: int, step: int) -> None:
        blocks, steps = self._room.plan.blocks, self._lesson.steps
        self._room.reporter.progress("train", index * steps + step, len(blocks) * steps, blocks[index])

    def _restore(self) -> None:
        if self._resume_store.entries:
            self._own.at = self._taught.at = self._resume_store.done
            self._room.reporter.restore(self._resume_store, len(self._room.plan.blocks))


class _BlockObjective(nn.Module):
    def __init__(self, runner: SequentialRunner, index: int) -> None:
        super().__init__()
        self.block, self._runner, self._index = runner.model.get_submodule(runner.blocks[index]), runner, index

    def forward(self, batch: Callable[[], Batch], wanted: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """The batch comes as a function, since the wrapper for several ranks would rebuild and move a dataclass."""
        return output_loss("relative", self._runner.output(self._index, batch()), wanted, weights)
