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

from workbench.engine.activations import ActivationCache, Piece, Stream
from workbench.engine.events import TrainingPoint
from workbench.engine.resume import Commit, Journal
from workbench.engine.run import rewind
from workbench.engine.shards import Shards
from workbench.errors import Notice
from workbench.models.devices import release_cache, release_heap
from workbench.models.runner import Batch, Walk, walk_of
from workbench.models.source import Opener
from workbench.quality.evaluate import HeldOut, measure_quality, round_activations
from workbench.training.losses import output_loss
from workbench.training.state import Classroom, Descent, Diverged, MicroBatch, Standing


def train_by_block(room: Classroom, accelerator: Any, student: Opener, output: Path) -> int | None:
    """Write the trained weights into `output`. Returns the step at which it diverged, if it did."""
    lesson, reporter, team = room.lesson, room.reporter, room.team
    journal = Journal(room.material.folder / f"rank-{team.rank}")
    journal.folder.mkdir(exist_ok=True)
    rewind(journal, True, reporter, team)
    if team.leads and not journal.done:
        reporter.point(_measured(room, student, 0))
    shards = room.shards(journal.weights, {key for x in journal.entries for key in x.written} if journal.done else None)
    diverged = _Blocks(room, accelerator, journal).run(shards)
    if not team.leads:
        return diverged
    shards.close()
    reporter.point(_measured(room, student.of_folder(journal.weights), len(room.plan.blocks) * lesson.steps))
    standing = Standing.of(reporter.points, lesson)
    if standing.has_worsened:
        reporter.notice(standing.warning(lesson.settings.keep_best))
    if standing.has_worsened and lesson.settings.keep_best:
        reporter.layers.clear()
        room.shards(output).close()
    else:
        journal.hand_over(output)
    return diverged


def _measured(room: Classroom, student: Opener, step: int) -> TrainingPoint:
    assert room.teacher
    own, taught = (walk_of(model.open(), room.device) for model in (student, room.teacher))
    found = measure_quality(own, HeldOut.of(taught, room.material.held_out), "", lambda *_: room.reporter.tick())
    return TrainingPoint(step, None, math.log(found.perplexity), found.kl)


class _Blocks:
    def __init__(self, room: Classroom, accelerator: Any, journal: Journal) -> None:
        assert room.teacher
        teacher = room.teacher.open()
        self._room, self._accelerator, self._journal, self._lesson = room, accelerator, journal, room.lesson
        self._walk, self._teachers = Walk(room.plan.skeleton, room.device, torch.float32), walk_of(teacher, room.device)
        for skeleton in (room.plan.skeleton, teacher):
            round_activations(skeleton)
        rows, team = room.material.held_out, room.team
        self._micro_batches = [
            x for group in range(room.curriculum.groups) for x in room.curriculum.micro_batches(group)
        ]
        self._first_held_out = len(self._micro_batches)
        self._micro_batches += [MicroBatch.of([row], rows) for row in rows[team.rank :: team.size]]
        ids = [x.ids for x in self._micro_batches]
        self._own = Stream(self._walk, ids, ActivationCache(journal.rows, 0, 0))
        self._taught = Stream(self._teachers, ids, ActivationCache(journal.rows, 0, 0, "teacher-"))

    def run(self, shards: Shards) -> int | None:
        """Returns the step at which it diverged, if it did. That block and the later ones then stay as they were."""
        room, journal, blocks = self._room, self._journal, self._room.plan.blocks
        self._restore()
        while (index := journal.done) < len(blocks):
            layers, points = len(room.reporter.layers), len(room.reporter.points) * bool(index)
            try:
                self._block(index, shards)
            except Diverged:
                return 1 + max([index * self._lesson.steps, *(point.step for point in room.reporter.points)])
            found = (
                [asdict(x) for x in new]
                for new in (room.reporter.layers[layers:], room.reporter.notices, room.reporter.points[points:])
            )
            journal.commit(Commit(index, index + 1, index + 1, 1, shards.take_written(), *found))
            room.team.from_all(None)
            journal.drop_rows_but(index + 1)
            room.reporter.resume_point(journal.folder, index + 1, len(blocks))
            release_heap()
        room.reporter.progress("train", len(blocks) * self._lesson.steps, len(blocks) * self._lesson.steps)
        return None

    def _block(self, index: int, shards: Shards) -> None:
        room, name = self._room, self._room.plan.blocks[index]
        self._tell(index, 0)
        with self._teachers.residency.loaded(self._teachers.blocks[index]):
            self._pass(self._taught, index)
        with self._walk.residency.loaded(name):
            trainables = room.student.trainables(f"{name}.")
            is_better = bool(trainables) and self._train(index, trainables)
            if is_better and room.team.leads:
                room.student.write(trainables, shards)
            del trainables
            if is_better:
                self._pass(self._own, index)
        if not is_better:
            with self._walk.residency.loaded(name):
                self._pass(self._own, index)
        self._own.move_on()
        self._taught.move_on()

    def _train(self, index: int, trainables: dict[str, Any]) -> bool:
        """Whether the trained block is the one to keep."""
        room, lesson, objective = self._room, self._lesson, _BlockObjective(self._walk, index)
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
        self._room.team.sum_(total)
        if not total.isfinite():
            raise Diverged
        return float(total)

    def _arguments(self, number: int) -> tuple[Callable[[], Batch], torch.Tensor, torch.Tensor]:
        piece, device = self._piece(number), self._room.device
        wanted = self._taught.batch(piece, ahead=True).hidden
        return lambda: self._own.batch(piece), wanted.to(device), self._micro_batches[number].weights.to(device)

    def _piece(self, number: int) -> Piece:
        return Piece(number, 0, len(self._micro_batches[number].ids))

    def _pass(self, stream: Stream, index: int) -> None:
        for _ in stream.through(index, keep=True):
            self._room.reporter.tick()

    def _tell(self, index: int, step: int) -> None:
        blocks, steps = self._room.plan.blocks, self._lesson.steps
        self._room.reporter.progress("train", index * steps + step, len(blocks) * steps, blocks[index])

    def _restore(self) -> None:
        if self._journal.entries:
            self._own.at = self._taught.at = self._journal.done
            self._room.reporter.restore(self._journal, len(self._room.plan.blocks))


class _BlockObjective(nn.Module):
    def __init__(self, walk: Walk, index: int) -> None:
        super().__init__()
        self.block, self._walk, self._index = walk.model.get_submodule(walk.blocks[index]), walk, index

    def forward(self, batch: Callable[[], Batch], wanted: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """The batch comes as a function, since the wrapper for several ranks would rebuild and move a dataclass."""
        return output_loss("relative", self._walk.output(self._index, batch()), wanted, weights)
