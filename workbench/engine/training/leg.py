"""One training, from a checkpoint to the weights of the next, on every rank."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from workbench.data.options import DataOptions
from workbench.engine.options import Options
from workbench.engine.planning.plan import make_plan
from workbench.engine.planning.survey import Survey
from workbench.engine.running.ranks import started_team
from workbench.engine.running.reporter import Reporter
from workbench.engine.running.team import Team
from workbench.engine.training.accelerating import accelerating
from workbench.engine.training.blocks import train_by_block
from workbench.engine.training.classroom import Classroom, Material
from workbench.engine.training.whole import WholeTraining
from workbench.errors import WorkbenchError, with_notes_of
from workbench.models.devices import release_cache
from workbench.models.opening import Opener
from workbench.recipe.recipe import Recipe


@dataclass(frozen=True)
class TrainingLeg:
    material: Material
    student: Opener
    teacher: Opener | None
    unrounded: Opener
    recipe: Recipe
    """The steps that train, and those that hold zeros."""
    options: Options

    def run(self, output: Path, reporter: Reporter, team: Team) -> int | None:
        """The leader writes weights and config.json into `output`. Returns the step at which it diverged, if it did."""
        options, lesson = self.options, self.material.lesson
        with ExitStack() as stack:
            if len(options.devices) > team.size:
                team = stack.enter_context(self._own_team(output))
            stack.enter_context(_training(options.device))
            plan = make_plan(Survey(self.student.open()), self.recipe, options, read_data=False)
            room = Classroom(self.material, plan, self.teacher, self.unrounded.open(), reporter, team)
            accelerator = stack.enter_context(accelerating(options, team, lesson.settings.gradient_accumulation_steps))
            if lesson.blockwise:
                diverged = train_by_block(room, accelerator, self.student, output)
            else:
                diverged = WholeTraining(room, accelerator).run(output)
            team.from_all(None)
            return diverged

    @contextmanager
    def _own_team(self, output: Path) -> Iterator[Team]:
        """A process for each device but the first. What they are given must pickle, which the user's data may not."""
        portable = replace(self.options, data=DataOptions(), teacher=None)
        others = [replace(self, options=replace(portable, device=device)) for device in portable.devices[1:]]
        with started_team([partial(other._follow, output) for other in others]) as team:
            yield team

    def _follow(self, output: Path, join: Callable[[], Team]) -> None:
        with Reporter(None, self.options.device) as reporter:
            self.run(output, reporter, join())


@contextmanager
def _training(device: torch.device) -> Iterator[None]:
    """Gradients are taken only where a step asks for them, and the user's random state is put back."""
    indices = [] if device.type == "cpu" else [device.index or 0]
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.random.fork_rng(indices, device_type=device.type if indices else "cuda"),
        ):
            yield
    except torch.OutOfMemoryError as error:
        failure = WorkbenchError(
            f"{device} ran out of memory in training. Use shorter or fewer rows at once, gradient_checkpointing=True, "
            "optim='adafactor' or blockwise=True."
        )
        raise with_notes_of(error, failure) from error
    finally:
        release_cache(device)
