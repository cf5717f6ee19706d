"""The config of one training stage: how long it takes, which teacher it learns from, and which weights may change."""

import math
from dataclasses import dataclass
from typing import Any, TypeVar

from workbench.engine.outputs import original_of
from workbench.errors import ModelError, RecipeError, WorkbenchError, some
from workbench.methods.pruning import Amount, Schedule
from workbench.models.layers import tower_modules
from workbench.models.source import ModelSource
from workbench.planning.layer_plan import LayerPlan, StepsBuilder
from workbench.planning.model_info import ModelInfo, inspect
from workbench.planning.options import TrainingOptions
from workbench.planning.resolve import assign_sparsity
from workbench.planning.selection import Selection
from workbench.recipe.matching import Address, Match
from workbench.recipe.modifiers import (
    OPTIMIZER_SETTINGS,
    ConstantPruningModifier,
    DepthPruningModifier,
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
from workbench.recipe.recipe import Recipe
from workbench.recipe.stages import RunStage, split_into_stages

DEFAULT_MAX_STEPS = 1000
_ALL_SAMPLES = 1 << 40

Kind = TypeVar("Kind", bound=Modifier)


@dataclass(frozen=True)
class Teacher:
    info: ModelInfo
    source: ModelSource | None = None
    """None for the model that is being trained, as it was given."""

    @property
    def name(self) -> str:
        return self.info.skeleton.checkpoint.name

    def is_cut_to(self, student: ModelInfo) -> bool:
        own, other = (x.skeleton.model.config.get_text_config() for x in (self.info, student))
        is_alike = (type(own), own.hidden_size) == (type(other), other.hidden_size)
        return is_alike and student.parameters < self.info.parameters


def find_teacher(student: ModelInfo, recipe: Recipe, options: TrainingOptions) -> Teacher:
    """The one that the call names, or else, if the recipe distils, the model that the student was compressed from."""
    source, revision = options.teacher, None
    distills = any(isinstance(modifier, DistillingModifier) for modifier in recipe.modifiers)
    if source is None and distills and (original := original_of(student.skeleton.checkpoint)):
        source, revision = original.source, original.revision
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
    teacher = Teacher(info, ModelSource(source, revision, options.trust_remote_code))
    require_same(student, teacher, "vocab_size", "Choose one with the same tokenizer.")
    return teacher


def require_same(student: ModelInfo, teacher: Teacher, size: str, remedy: str) -> None:
    own, other = (getattr(x.skeleton.model.config.get_text_config(), size) for x in (student, teacher.info))
    if own != other:
        raise ModelError(f"The teacher {teacher.name} has a {size} of {other:,}, and the model {own:,}. {remedy}")


@dataclass(frozen=True)
class LossTerm:
    """A part of the loss, and the optimizer steps at which it counts."""

    modifier: TrainingModifier
    steps: range
    modules: tuple[str, ...] = ()
    """The modules whose outputs it compares with the teacher's."""


@dataclass(frozen=True)
class GradualPruning:
    """Gradual magnitude pruning, as in Zhu and Gupta (2017), arXiv:1710.01878."""

    schedule: Schedule
    amounts: dict[str, Amount]
    """How much of each layer is pruned at the end."""


@dataclass(frozen=True)
class TrainingConfig:
    settings: TrainingModifier
    """The optimizer's settings, merged from the stage's modifiers and the call."""
    steps: int
    """The number of optimizer steps, for each block if it is `blockwise`."""
    samples_per_step: int
    """The batch size over all ranks and micro-batches."""
    terms: tuple[LossTerm, ...]
    gradual: tuple[GradualPruning, ...]
    frozen: frozenset[str]
    """Modules whose own parameters stay as they are."""
    seed: int
    blockwise: bool = False
    learns_text: bool = True
    """False for a task that does not predict the next token."""
    is_padded: bool = True
    """Whether several samples can go through the model at once."""
    is_cut: bool = False
    """Whether the model is its teacher with fewer parts."""

    @property
    def micro_batch_size(self) -> int:
        return self.settings.per_device_train_batch_size if self.is_padded else 1

    @property
    def micro_batches(self) -> int:
        """Those of one optimizer step, on one rank."""
        settings = self.settings
        return settings.gradient_accumulation_steps * settings.per_device_train_batch_size // self.micro_batch_size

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
    def masks_final_at(self) -> int:
        """How many steps are done once the masks have stopped changing."""
        return max((gradual.schedule.end + 1 for gradual in self.gradual), default=0)

    def terms_at(self, step: int) -> list[LossTerm]:
        return [term for term in self.terms if step in term.steps]

    def text_weight(self, step: int) -> float:
        """The weight of the cross-entropy. While no term counts, the model learns the text."""
        scales = (getattr(term.modifier, "orig_scale", 1.0) for term in self.terms_at(step))
        return max(scales, default=1.0) if self.learns_text else 0.0


def _optimizer_settings(selection: Selection, stage: RunStage, options: TrainingOptions) -> TrainingModifier:
    """The settings of the stage's modifiers, overridden by those of the call."""
    written: dict[str, Any] = {}
    for index, modifier in _modifiers(selection, stage, TrainingModifier):
        for name, value in modifier.written().items():
            if name not in OPTIMIZER_SETTINGS or name in options.overrides:
                continue
            if written.setdefault(name, value) != value:
                raise selection.error(index, f"{name} differs from that of the step it trains with. Set it once.")
    if "num_train_epochs" in options.overrides:
        written.pop("max_steps", None)
    try:
        return FineTuningModifier(**written | dict(options.overrides))
    except SettingError as error:
        raise WorkbenchError(str(error).removeprefix("FineTuningModifier: ")) from None


def _samples_per_step(settings: TrainingModifier, options: TrainingOptions) -> int:
    return settings.per_device_train_batch_size * settings.gradient_accumulation_steps * options.ranks


def samples_wanted(selection: Selection, stage: RunStage, options: TrainingOptions) -> int:
    """How many samples to read for this stage. Whatever counts in epochs needs them all."""
    settings = _optimizer_settings(selection, stage, options)
    if any(_counts_epochs(modifier) for _, modifier in _modifiers(selection, stage, TimedModifier)):
        return _ALL_SAMPLES
    if settings.num_train_epochs and not settings.max_steps:
        return _ALL_SAMPLES
    return (settings.max_steps or DEFAULT_MAX_STEPS) * _samples_per_step(settings, options)


def _counts_epochs(modifier: TimedModifier) -> bool:
    has_times = any((getattr(modifier, name, None) or 0) > 0 for name in ("start", "end", "update"))
    return modifier.time_unit == "epoch" and (has_times or getattr(modifier, "update_scheduler", None) == "multi_step")


def losses_of(
    selection: Selection, stage: RunStage, options: TrainingOptions
) -> list[tuple[int | None, TrainingModifier]]:
    """The stage's modifiers that train, with their indices. Without any, it distils if the call names a teacher."""
    refused = isinstance(options.teacher, str) and options.teacher == "disable"
    for index, _ in _modifiers(selection, stage, DistillingModifier) if refused else ():
        raise selection.error(index, "it needs a teacher, and distill_teacher is 'disable'. Remove one of them.")
    if written := _modifiers(selection, stage, TrainingModifier):
        return [*written]
    if options.teacher is None or refused:
        selection.note(None, f"No step of {stage.name} distils, so it fine-tunes on the text itself.")
        return [(None, FineTuningModifier())]
    selection.note(None, f"No step of {stage.name} says how to use distill_teacher, so it distils the logits.")
    return [(None, LogitDistillationModifier())]


def make_config(
    selection: Selection, stage: RunStage, info: ModelInfo, teacher: Teacher, options: TrainingOptions, samples: int
) -> TrainingConfig:
    settings = _optimizer_settings(selection, stage, options)
    per_step = _samples_per_step(settings, options)
    epoch = math.ceil(samples / per_step)
    steps = settings.max_steps or math.ceil(epoch * (settings.num_train_epochs or 1))
    if not settings.max_steps and not settings.num_train_epochs and steps >= DEFAULT_MAX_STEPS:
        steps = DEFAULT_MAX_STEPS
        selection.note(None, f"Training stops after {steps:,} steps. For more, set max_steps or num_train_epochs.")
    clock = _Clock(selection, epoch, steps)
    terms = [_term(clock, index, x, info, teacher) for index, x in losses_of(selection, stage, options)]
    for index, modifier in _modifiers(selection, stage, ConstantPruningModifier):
        if clock.window(modifier) != range(steps):
            selection.warn(index, "Zeros are held from the first step to the last, whatever start and end say.")
    gradual = [_gradual(clock, index, x, info) for index, x in _modifiers(selection, stage, MagnitudePruningModifier)]
    frozen = _frozen(selection, stage, info)
    seed = options.data.seed + split_into_stages(selection.recipe).index(stage)
    return TrainingConfig(
        settings, steps, per_step, tuple(terms), tuple(gradual), frozen, seed, is_cut=teacher.is_cut_to(info)
    )


@dataclass(frozen=True)
class _Clock:
    """Turns a modifier's times into optimizer steps, of which `epoch` make one epoch."""

    selection: Selection
    epoch: int
    steps: int

    def step_at(self, modifier: TimedModifier, time: float | None) -> int:
        return math.ceil(round(max(time or 0, 0) * (self.epoch if modifier.time_unit == "epoch" else 1), 6))

    def window(self, modifier: TimedModifier) -> range:
        end = self.steps if modifier.end is None or modifier.end < 0 else self.step_at(modifier, modifier.end)
        return range(self.step_at(modifier, modifier.start), min(end, self.steps))


def _term(clock: _Clock, index: int | None, modifier: TrainingModifier, info: ModelInfo, teacher: Teacher) -> LossTerm:
    selection = clock.selection
    if index is None or not isinstance(modifier, DistillingModifier):
        return LossTerm(modifier, range(clock.steps))
    if not (window := clock.window(modifier)):
        remedy = "Change start and end, which count epochs unless time_unit is 'step', or train for longer."
        raise selection.error(index, f"it would act at none of the {clock.steps:,} steps. {remedy}")
    if not isinstance(modifier, OutputDistillationModifier):
        return LossTerm(modifier, window)
    targets = modifier.targets or tuple(info.blocks)
    modules = [name for name, x in selection.modules.items() if any(_is_target(x, pattern) for pattern in targets)]
    for pattern in targets:
        if not any(_is_target(selection.modules[name], pattern) for name in modules):
            message = f"the target {pattern!r} matches no module.{selection.near(pattern)}"
            raise selection.error(index, f"{message} Blocks have names such as {info.blocks[0]}.")
    remedy = "LogitDistillationModifier learns from a teacher of any shape."
    require_same(info, teacher, "hidden_size", remedy)
    if len(info.blocks) != len(teacher.info.blocks) and any(name.startswith(tuple(info.blocks)) for name in modules):
        counts = f"{len(teacher.info.blocks)} blocks and the model {len(info.blocks)}"
        if any(isinstance(other, DepthPruningModifier) for other in selection.recipe.modifiers):
            raise selection.error(index, f"the teacher has {counts}, so their blocks do not correspond. {remedy}")
        selection.warn(index, f"The teacher has {counts}, and blocks of the same name are compared. {remedy}")
    if absent := [name for name in modules if name not in teacher.info.modules]:
        raise selection.error(index, f"the teacher {teacher.name} has no {some(absent)}. {remedy}")
    return LossTerm(modifier, window, tuple(modules))


def _is_target(address: Address, pattern: str) -> bool:
    """Whether the pattern names the module itself, and not one that it lies in."""
    return address.match(pattern) not in (Match.NONE, Match.ANCESTOR)


def _gradual(clock: _Clock, index: int, modifier: MagnitudePruningModifier, info: ModelInfo) -> GradualPruning:
    selection, args = clock.selection, modifier.scheduler_args or SchedulerArgs()
    if modifier.effort in ("best", "max"):
        message = f"effort: {modifier.effort} refits in one shot, and cannot follow a schedule. Remove one."
        raise selection.error(index, message)
    stairs = [(clock.step_at(modifier, time), share) for time, share in args.steps]
    start, end = clock.step_at(modifier, modifier.start), clock.step_at(modifier, modifier.end)
    end = max([end, *(since for since, _ in stairs)]) if (modifier.end or 0) > 0 or stairs else clock.steps - 1
    end, squeeze = max(start, end), 1.0
    if end > clock.steps:
        selection.warn(
            index,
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
    alone = StepsBuilder({layer.name: LayerPlan(layer) for layer in selection.layers})
    layers = assign_sparsity(selection, alone, index, modifier)
    if tied := [x.name for x in layers if any(f"{x.key}.weight" in pair for pair in info.skeleton.ties.items())]:
        raise selection.error(index, f"{some(tied)} is tied to another layer, so it cannot be pruned alone. Ignore it.")
    return GradualPruning(schedule, {layer.name: alone.layers[layer.name].pruners[0].amount for layer in layers})


def _frozen(selection: Selection, stage: RunStage, info: ModelInfo) -> frozenset[str]:
    model, steps = info.skeleton.model, _modifiers(selection, stage, TrainingModifier)
    for index, _ in steps:
        selection.check_ignore(index)
    towers = tower_modules(model)
    frozen = {name for name, module in model.named_modules() if module in towers}
    frozen |= {name for name, address in selection.modules.items() for _, x in steps if selection.ignores(x, address)}
    if all(name.rpartition(".")[0] in frozen for name, _ in model.named_parameters()):
        raise RecipeError(f"ignore leaves {stage.name} no weights to train. Shorten it.")
    return frozenset(frozen)


def _modifiers(selection: Selection, stage: RunStage, kind: type[Kind]) -> list[tuple[int, Kind]]:
    modifiers = selection.recipe.modifiers
    return [(index, modifier) for index in stage.steps if isinstance(modifier := modifiers[index], kind)]
