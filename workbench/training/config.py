"""One training, resolved: how long it takes, which teacher it learns from, and which weights may change."""

import math
from dataclasses import dataclass
from typing import Any, TypeVar

from workbench.engine.outputs import original_of
from workbench.errors import ModelError, RecipeError, WorkbenchError, some
from workbench.methods.pruning import Amount, Schedule
from workbench.models.layers import tower_modules
from workbench.planning.layer_plan import LayerPlan, Steps
from workbench.planning.model_info import ModelInfo, inspect
from workbench.planning.options import Options
from workbench.planning.resolve import assign_sparsity
from workbench.planning.selection import Selection
from workbench.recipe.matching import Address, Match
from workbench.recipe.modifiers import (
    OPTIMIZER_SETTINGS,
    ConstantPruningModifier,
    DistillingModifier,
    FineTuningModifier,
    LogitDistillationModifier,
    MagnitudePruningModifier,
    Modifier,
    OutputDistillationModifier,
    SchedulerArgs,
    SettingError,
    TimedModifier,
    TrainingModifier,
)
from workbench.recipe.stages import Leg, legs_of


@dataclass(frozen=True)
class Teacher:
    info: ModelInfo
    source: Any = None
    """A Hub id, a folder or a loaded model; None for the model that is being trained, as it was given."""
    revision: str | None = None

    @property
    def name(self) -> str:
        return self.info.skeleton.checkpoint.name


def find_teacher(student: ModelInfo, options: Options, distills: bool) -> Teacher:
    """The one that is named; or else, to distil from, the model that the student was compressed from."""
    source, revision = options.teacher, None
    if source is None and distills and (original := original_of(student.skeleton.checkpoint)):
        source, revision = original.name, original.revision
    if source is None or (isinstance(source, str) and source in ("self", "disable")):
        return Teacher(student)
    try:
        info = inspect(source, revision=revision, trust_remote_code=options.trust_remote_code)
    except WorkbenchError as error:
        if options.teacher is not None:
            raise ModelError(f"distill_teacher: {error}") from error
        raise ModelError(
            f"This model was compressed from {source}, which would be its teacher, but cannot be opened: {error} "
            "Name the original with distill_teacher (--teacher)."
        ) from error
    teacher = Teacher(info, source, revision)
    require_same(student, teacher, "vocab_size", "Choose one with the same tokenizer.")
    return teacher


def require_same(student: ModelInfo, teacher: Teacher, size: str, remedy: str) -> None:
    own, other = (getattr(x.skeleton.model.config.get_text_config(), size) for x in (student, teacher.info))
    if own != other:
        raise ModelError(f"The teacher {teacher.name} has a {size} of {other:,}, and the model {own:,}. {remedy}")


USUAL_STEPS = 1000
EVERY_ROW = 1 << 40

Kind = TypeVar("Kind", bound=Modifier)


@dataclass(frozen=True)
class Term:
    """A part of the loss, and the steps at which it counts."""

    modifier: TrainingModifier
    steps: range
    modules: tuple[str, ...] = ()
    """Those whose outputs it compares."""


@dataclass(frozen=True)
class Gradual:
    schedule: Schedule
    amounts: dict[str, Amount]
    """At the end, by layer."""


@dataclass(frozen=True)
class Lesson:
    settings: TrainingModifier
    steps: int
    rows_per_step: int
    """Over all ranks."""
    terms: tuple[Term, ...]
    gradual: tuple[Gradual, ...]
    frozen: frozenset[str]
    """Modules whose own parameters stay as they are."""
    seed: int
    blockwise: bool = False

    @property
    def distills(self) -> bool:
        return any(isinstance(term.modifier, DistillingModifier) for term in self.terms)

    @property
    def method(self) -> str:
        return "distill-blocks" if self.blockwise else "+".join(dict.fromkeys(x.modifier.method for x in self.terms))

    @property
    def optimizer(self) -> str:
        return self.settings.optim or ("adafactor" if self.blockwise else "adamw")

    @property
    def settled_at(self) -> int:
        """How many steps are done once the masks have stopped changing."""
        return max((gradual.schedule.end + 1 for gradual in self.gradual), default=0)

    def terms_at(self, step: int) -> list[Term]:
        return [term for term in self.terms if step in term.steps]

    def text_weight(self, step: int) -> float:
        """Where no step asks for anything else, the model learns the text."""
        return max((getattr(term.modifier, "orig_scale", 1.0) for term in self.terms_at(step)), default=1.0)


def descent_settings(selection: Selection, leg: Leg, options: Options) -> TrainingModifier:
    """Those of the leg's steps, and over them those of the call."""
    written: dict[str, Any] = {}
    for step, modifier in _steps(selection, leg, TrainingModifier):
        for name, value in modifier.written().items():
            if name in OPTIMIZER_SETTINGS and written.setdefault(name, value) != value and name not in options.descent:
                raise selection.error(step, f"{name} differs from that of the step it trains with. Set it once.")
    if "num_train_epochs" in options.descent:
        written.pop("max_steps", None)
    try:
        return FineTuningModifier(**written | dict(options.descent))
    except SettingError as error:
        raise WorkbenchError(str(error).removeprefix("FineTuningModifier: ")) from None


def rows_per_step(settings: TrainingModifier, options: Options) -> int:
    return settings.per_device_train_batch_size * settings.gradient_accumulation_steps * options.ranks


def rows_wanted(selection: Selection, leg: Leg, settings: TrainingModifier, options: Options) -> int:
    """To count in epochs is to read all the data."""
    timed = [x for _, x in _steps(selection, leg, TimedModifier) if x.time_unit == "epoch"]
    if any((getattr(x, name, None) or 0) > 0 for x in timed for name in ("start", "end", "update")) or any(
        getattr(x, "update_scheduler", None) == "multi_step" for x in timed
    ):
        return EVERY_ROW
    if settings.num_train_epochs and not settings.max_steps:
        return EVERY_ROW
    return (settings.max_steps or USUAL_STEPS) * rows_per_step(settings, options)


def losses_of(selection: Selection, leg: Leg, options: Options) -> list[tuple[int | None, TrainingModifier]]:
    """The leg's steps that train. One that has none learns from the teacher of the call, or else from the text."""
    refused = isinstance(options.teacher, str) and options.teacher == "disable"
    for step, _ in _steps(selection, leg, DistillingModifier) if refused else ():
        raise selection.error(step, "it needs a teacher, and distill_teacher is 'disable'. Remove one of them.")
    if found := _steps(selection, leg, TrainingModifier):
        return [*found]
    if options.teacher is None or refused:
        selection.note(None, f"No step of {leg.name} distils, so it fine-tunes on the text itself.")
        return [(None, FineTuningModifier())]
    selection.note(None, f"No step of {leg.name} says how to use distill_teacher, so it distils the logits.")
    return [(None, LogitDistillationModifier())]


def make_lesson(
    selection: Selection, leg: Leg, info: ModelInfo, teacher: Teacher, options: Options, rows: int
) -> Lesson:
    settings = descent_settings(selection, leg, options)
    per_step = rows_per_step(settings, options)
    epoch = math.ceil(rows / per_step)
    steps = settings.max_steps or math.ceil(epoch * (settings.num_train_epochs or 1))
    if not settings.max_steps and not settings.num_train_epochs and steps >= USUAL_STEPS:
        steps = USUAL_STEPS
        selection.note(None, f"Training stops after {steps:,} steps. For more, set max_steps or num_train_epochs.")
    clock = _Clock(selection, epoch, steps)
    terms = [_term(clock, step, x, info, teacher) for step, x in losses_of(selection, leg, options)]
    for step, modifier in _steps(selection, leg, ConstantPruningModifier):
        if clock.window(modifier) != range(steps):
            selection.warn(step, "Zeros are held from the first step to the last, whatever start and end say.")
    gradual = [_gradual(clock, step, x, info) for step, x in _steps(selection, leg, MagnitudePruningModifier)]
    frozen = _frozen(selection, leg, info)
    seed = options.data.seed + legs_of(selection.recipe).index(leg)
    return Lesson(settings, steps, per_step, tuple(terms), tuple(gradual), frozen, seed)


@dataclass(frozen=True)
class _Clock:
    selection: Selection
    epoch: int
    steps: int

    def step_at(self, modifier: TimedModifier, time: float | None) -> int:
        return math.ceil(round(max(time or 0, 0) * (self.epoch if modifier.time_unit == "epoch" else 1), 6))

    def window(self, modifier: TimedModifier) -> range:
        end = self.steps if modifier.end is None or modifier.end < 0 else self.step_at(modifier, modifier.end)
        return range(self.step_at(modifier, modifier.start), min(end, self.steps))


def _term(clock: _Clock, step: int | None, modifier: TrainingModifier, info: ModelInfo, teacher: Teacher) -> Term:
    selection = clock.selection
    if step is None or not isinstance(modifier, DistillingModifier):
        return Term(modifier, range(clock.steps))
    if not (window := clock.window(modifier)):
        remedy = "Change start and end, which count epochs unless time_unit is 'step', or train for longer."
        raise selection.error(step, f"it would act at none of the {clock.steps:,} steps. {remedy}")
    if not isinstance(modifier, OutputDistillationModifier):
        return Term(modifier, window)
    targets = modifier.targets or tuple(info.blocks)
    modules = [name for name, x in selection.modules.items() if any(_names(x, pattern) for pattern in targets)]
    for pattern in targets:
        if not any(_names(selection.modules[name], pattern) for name in modules):
            message = f"the target {pattern!r} matches no module.{selection.near(pattern)}"
            raise selection.error(step, f"{message} Blocks have names such as {info.blocks[0]}.")
    remedy = "LogitDistillationModifier learns from a teacher of any shape."
    require_same(info, teacher, "hidden_size", remedy)
    if absent := [name for name in modules if name not in teacher.info.modules]:
        raise selection.error(step, f"the teacher {teacher.name} has no {some(absent)}. {remedy}")
    return Term(modifier, window, tuple(modules))


def _names(address: Address, pattern: str) -> bool:
    """The module itself, and not one that it lies in."""
    return address.match(pattern) not in (Match.NONE, Match.ANCESTOR)


def _gradual(clock: _Clock, step: int, modifier: MagnitudePruningModifier, info: ModelInfo) -> Gradual:
    selection, args = clock.selection, modifier.scheduler_args or SchedulerArgs()
    if modifier.effort == "best":
        raise selection.error(step, "effort: best refits in one shot, and cannot follow a schedule. Remove one.")
    stairs = [(clock.step_at(modifier, time), share) for time, share in args.steps]
    start, end = clock.step_at(modifier, modifier.start), clock.step_at(modifier, modifier.end)
    end = max([end, *(since for since, _ in stairs)]) if (modifier.end or 0) > 0 or stairs else clock.steps - 1
    end, squeeze = max(start, end), 1.0
    if end > clock.steps:
        selection.warn(
            step,
            f"The schedule would end at step {end:,}, so it is squeezed into the training's {clock.steps:,}. "
            "Its times count epochs, unless time_unit is 'step'.",
            "end",
        )
        squeeze = clock.steps / end

    def fitted(at: int) -> int:
        return min(round(at * squeeze), clock.steps - 1)

    curve = modifier.update_scheduler
    schedule = Schedule(
        start=fitted(start),
        end=fitted(end),
        every=max(round(clock.step_at(modifier, modifier.update) * squeeze), 1),
        first=modifier.init_sparsity or 0.0,
        exponent={"linear": 1.0, "cubic": 3.0}.get(curve, args.exponent),
        eases_out=curve != "polynomial",
        stairs=tuple((fitted(since), share) for since, share in stairs),
    )
    alone = Steps({layer.name: LayerPlan(layer) for layer in selection.layers})
    layers = assign_sparsity(selection, alone, step, modifier)
    if tied := [x.name for x in layers if any(f"{x.key}.weight" in pair for pair in info.skeleton.ties.items())]:
        raise selection.error(step, f"{some(tied)} is tied to another layer, so it cannot be pruned alone. Ignore it.")
    return Gradual(schedule, {layer.name: alone.layers[layer.name].prunings[0].amount for layer in layers})


def _frozen(selection: Selection, leg: Leg, info: ModelInfo) -> frozenset[str]:
    model, steps = info.skeleton.model, _steps(selection, leg, TrainingModifier)
    for step, _ in steps:
        selection.check_ignore(step)
    towers = tower_modules(model)
    frozen = {name for name, module in model.named_modules() if module in towers}
    frozen |= {name for name, address in selection.modules.items() for _, x in steps if selection.ignores(x, address)}
    if all(name.rpartition(".")[0] in frozen for name, _ in model.named_parameters()):
        raise RecipeError(f"ignore leaves {leg.name} no weights to train. Shorten it.")
    return frozenset(frozen)


def _steps(selection: Selection, leg: Leg, kind: type[Kind]) -> list[tuple[int, Kind]]:
    modifiers = selection.recipe.modifiers
    return [(step, modifier) for step in leg.steps if isinstance(modifier := modifiers[step], kind)]
