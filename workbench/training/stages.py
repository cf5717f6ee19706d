"""Running a recipe that trains, stage by stage. Each stage writes a checkpoint from which the next one reads."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import torch

from workbench.data.options import DataOptions
from workbench.engine.distributed import ProcessGroup
from workbench.engine.events import Event, LayerResult, MemorySample, Progress, ResumePoint, StageStart, TrainingPoint
from workbench.engine.ranks import started_group
from workbench.engine.reporter import Reporter
from workbench.engine.run import compressed, follow, put_side_files, working
from workbench.errors import Notice, WorkbenchError, with_notes_of
from workbench.models.devices import release_cache
from workbench.models.runner import runner_for
from workbench.models.source import ModelSource
from workbench.planning.model_info import ModelInfo
from workbench.planning.options import Options
from workbench.planning.plan import make_plan
from workbench.quality.evaluate import HeldOut, Quality, measure_quality
from workbench.recipe.recipe import Recipe
from workbench.recipe.stages import Leg, is_gradual
from workbench.storage.side_files import is_shard_or_index, read_json, write_json
from workbench.storage.staging import staged
from workbench.training.blockwise import train_by_block
from workbench.training.plan import Course
from workbench.training.state import Classroom, Material
from workbench.training.trainer import WholeTraining, accelerating


@dataclass(frozen=True)
class TrainingLeg:
    material: Material
    student: ModelSource
    teacher: ModelSource | None
    unrounded: ModelSource
    recipe: Recipe
    """The steps that train, and those that hold zeros."""
    options: Options

    def run(self, output: Path, reporter: Reporter, world: ProcessGroup) -> int | None:
        """The leader writes weights and config.json into `output`. Returns the step at which it diverged, if it did."""
        options, lesson = self.options, self.material.lesson
        with ExitStack() as stack:
            if len(options.devices) > world.size:
                world = stack.enter_context(self._own_group(output))
            stack.enter_context(_training(options.device))
            plan = make_plan(ModelInfo(self.student.open()), self.recipe, options, read_data=False)
            room = Classroom(self.material, plan, self.teacher, self.unrounded.open(), reporter, world)
            accelerator = stack.enter_context(accelerating(options, world, lesson.settings.gradient_accumulation_steps))
            if lesson.blockwise:
                diverged = train_by_block(room, accelerator, self.student, output)
            else:
                diverged = WholeTraining(room, accelerator).run(output)
            world.all_gather(None)
            return diverged

    @contextmanager
    def _own_group(self, output: Path) -> Iterator[ProcessGroup]:
        """A process for each device but the first. What they are given must pickle, which the user's data may not."""
        portable = replace(self.options, data=DataOptions(), teacher=None)
        others = [replace(self, options=replace(portable, device=device)) for device in portable.devices[1:]]
        with started_group([partial(other._follow, output) for other in others]) as world:
            yield world

    def _follow(self, output: Path, join: Callable[[], ProcessGroup]) -> None:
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


_ACCOUNT = "leg.json"
_WATCHED_TOKENS = 1024
"""Of the held-out text, for the figures during a training, unless evaluation_tokens is given."""


@dataclass(frozen=True)
class StageResult:
    """One leg of a recipe that trains."""

    name: str
    description: str
    seconds: float
    quality: Quality | None


class CourseRun:
    """`reporter` hears of every leg as one run. After `run` it has all their layers, notices and points."""

    def __init__(
        self,
        course: Course,
        source: ModelSource,
        teacher: ModelSource,
        folder: Path,
        reporter: Reporter,
        world: ProcessGroup,
    ) -> None:
        self._course, self._teacher, self._folder, self._reporter, self._world = (
            course,
            teacher,
            folder,
            reporter,
            world,
        )
        self._options = replace(
            course.options, evaluate=False, save_compressed=True, sparse_format=None, runtime=course.readers.chosen_for
        )
        self._models = [source]
        """As each leg found it, and as the last one left it."""
        self.stages: list[StageResult] = []
        self.diverged: int | None = None
        """The step at which the last leg that ran met a loss that is not finite."""

    def run(self) -> Path:
        """Returns the folder of the last leg that ran."""
        course, reporter, layers = self._course, self._reporter, dict[str, LayerResult]()
        for number, leg in enumerate(course.legs):
            place = self._folder / f"leg-{number}"
            reporter.deliver([StageStart(leg.name, number, len(course.legs), leg.trains)])
            if self._world.all_gather(place.exists())[0]:
                reporter.notice(Notice("note", f"Resumed after {leg.name}, which was finished."))
                reporter.deliver([TrainingPoint(**point) for point in read_json(place / _ACCOUNT)["points"]])
            else:
                self._leg(leg, number, place)
                self._world.all_gather(None)
            self._models.append(self._models[0].of_folder(place))
            account = read_json(place / _ACCOUNT)
            self._hear(ResumePoint("", number + 1, len(course.legs), "stages"))
            for event in (Notice(**notice) for notice in account["notices"]):
                self._hear(event)
            layers |= {x["name"]: _after(layers.get(x["name"]), LayerResult(**x)) for x in account["layers"]}
            if self._world.is_main:
                self._tidy(number)
                quality = self._quality(place)
                self.stages.append(StageResult(leg.name, course.describe(leg), account["seconds"], quality))
            if (diverged := account["diverged"]) is not None:
                self.diverged = diverged
                break
        reporter.layers[:] = [layers[name] for name in course.steps.layers if name in layers]
        return place

    def _leg(self, leg: Leg, number: int, place: Path) -> None:
        work = partial(self._train, leg, number) if leg.trains else partial(self._one_shot, leg, place)
        if not self._world.is_main:
            with Reporter(None, self._options.device) as reporter:
                work(place, reporter)
            return
        with (
            Reporter(partial(self._hear_of, leg), self._options.device) as reporter,
            staged(place, overwrite=False) as draft,
        ):
            diverged = work(draft, reporter)
            put_side_files(self._models[-1].source, self._models[-1].open().checkpoint, draft)
            account = {
                "layers": [asdict(layer) for layer in reporter.layers],
                "notices": [asdict(notice) for notice in reporter.notices],
                "points": [asdict(replace(point, stage=leg.name)) for point in reporter.points],
            }
            write_json(draft / _ACCOUNT, {**account, "seconds": reporter.seconds, "diverged": diverged})
        shutil.rmtree(self._folder / f"state-{number}", ignore_errors=True)

    def _one_shot(self, leg: Leg, place: Path, draft: Path, reporter: Reporter) -> None:
        course, model, options = self._course, self._models[-1], self._options
        info = ModelInfo(model.open(), options.trust_remote_code)
        plan = make_plan(info, course.recipe.part(leg.steps), options, rows=course.calibration)
        if not self._world.is_main:
            return follow(plan, model.source, place, self._world)
        with (
            working(options.device),
            compressed(plan, model.source, place, reporter, self._world, draft) as (resume_store, _),
        ):
            resume_store.hand_over(draft)
        return None

    def _train(self, leg: Leg, number: int, draft: Path, reporter: Reporter) -> int | None:
        course, lesson, state = self._course, self._course.lessons[leg], self._folder / f"state-{number}"
        assert course.rows
        state.mkdir(exist_ok=True)
        watched = course.rows.held_out
        if course.options.data.evaluation_tokens is None:
            ends = torch.tensor([len(row) for row in watched]).cumsum(0)
            watched = watched[: 1 + int((ends < _WATCHED_TOKENS).sum())]
        holding = [x for step in leg.steps if not is_gradual(x := course.recipe.modifiers[step])]
        has_teacher = lesson.distills or course.teacher.source is not None
        unrounded = self._models[-2] if number and not course.legs[number - 1].trains else self._teacher
        return TrainingLeg(
            Material(lesson, course.rows.calibration, watched, state),
            self._models[-1],
            self._teacher if has_teacher else None,
            unrounded,
            Recipe([*holding, lesson.settings]),
            self._options,
        ).run(draft, reporter, self._world)

    def _quality(self, place: Path) -> Quality | None:
        """From the saved files."""
        course, file = self._course, place.with_suffix(".quality")
        if not course.options.evaluate or not course.rows:
            return None
        if not file.exists():
            with working(device := course.options.device):
                runners = (runner_for(model.open(), device) for model in (self._models[-1], self._teacher))
                progress = partial(self._reporter.progress, "evaluate")
                student, teacher = next(runners), HeldOut.of(next(runners), course.rows.held_out)
                found = measure_quality(student, teacher, course.rows.report.held_out_source, progress)
            write_json(draft := file.with_suffix(".partial"), asdict(found))
            draft.replace(file)
        return Quality(**read_json(file))

    def _tidy(self, number: int) -> None:
        """Drop the weights that no later leg reads."""
        legs = self._course.legs
        is_still_read = not legs[number].trains and number + 1 < len(legs)
        for earlier in range(number - is_still_read):
            for path in (self._folder / f"leg-{earlier}").iterdir():
                if is_shard_or_index(path.name):
                    path.unlink()

    def _hear_of(self, leg: Leg, event: Event) -> None:
        self._hear(replace(event, stage=leg.name) if isinstance(event, TrainingPoint) else event)

    def _hear(self, event: Event) -> None:
        """A leg has a clock of its own, and a folder inside the course's."""
        reporter = self._reporter
        match event:
            case Progress():
                reporter.progress(event.phase, event.done, event.total, event.detail)
            case MemorySample():
                reporter.tick()
            case ResumePoint():
                reporter.resume_point(self._folder, event.done, event.total, event.unit)
            case Notice():
                reporter.notice(replace(event, step=None, field=None))
            case _:
                reporter.deliver([event])


def _after(earlier: LayerResult | None, later: LayerResult) -> LayerResult:
    """The layer as the last leg left it, with the methods of all."""
    if earlier is None:
        return later
    methods = [method for method in later.method.split("+") if method not in ("kept", "constant")]
    note = " ".join(filter(None, [earlier.note, later.note]))
    return replace(later if methods else earlier, method="+".join([earlier.method, *methods]), note=note)
