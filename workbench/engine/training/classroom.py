"""What one rank has for one training, whether of the whole model or block by block."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from workbench.engine.planning.lesson import Lesson
from workbench.engine.planning.plan import Plan
from workbench.engine.running.output import Shards
from workbench.engine.running.reporter import Reporter
from workbench.engine.running.team import Team
from workbench.engine.training.curriculum import Curriculum
from workbench.engine.training.student import Student
from workbench.models.opening import Opener
from workbench.models.skeleton import Skeleton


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
    teacher: Opener | None
    unrounded: Skeleton
    """The likeliest to have the weights that quantized layers had before they were rounded."""
    reporter: Reporter
    team: Team

    @property
    def lesson(self) -> Lesson:
        return self.material.lesson

    @property
    def device(self) -> torch.device:
        return self.plan.options.device

    def shards(self, folder: Path, written: set[str] | None = None) -> Shards:
        """The leader's. Unless some are `written`, they begin as a copy of the checkpoint."""
        shards = Shards(self.plan, folder if self.team.leads else None, written)
        if self.team.leads and written is None:
            shards.carry_over()
        return shards

    @cached_property
    def student(self) -> Student:
        return Student(self.plan, self.lesson, self.unrounded, self.reporter)

    @cached_property
    def curriculum(self) -> Curriculum:
        return Curriculum(self.material.rows, self.lesson, self.team)
