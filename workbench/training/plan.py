"""The plan of a recipe that trains: its stages in order, and the memory, disk and time that each will take."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from workbench.data.options import HELD_OUT_TOKENS, split_for
from workbench.data.prepare import DEFAULT_LENGTH, Data, default_samples, first_rows
from workbench.display import Summary
from workbench.errors import DataError, ModelError, RecipeError, WorkbenchError
from workbench.models.devices import capacity, compute_dtype
from workbench.planning.estimate import (
    FP32_BYTES,
    LIBRARY_BYTES,
    RUNNING_BYTES,
    Forecast,
    check_limits,
    duration,
    flops,
    free_ram,
)
from workbench.planning.model_info import ModelInfo
from workbench.planning.options import Options
from workbench.planning.plan import Plan, make_plan, selection_of
from workbench.planning.resolve import resolve
from workbench.planning.selection import Selection
from workbench.quality.evaluate import data_needs
from workbench.recipe.modifiers import DistillingModifier, OutputDistillationModifier, SpinQuantModifier
from workbench.recipe.recipe import Recipe
from workbench.recipe.stages import Leg, legs_of
from workbench.training.config import (
    USUAL_STEPS,
    Lesson,
    Teacher,
    descent_settings,
    find_teacher,
    losses_of,
    make_lesson,
    require_same,
    rows_wanted,
)
from workbench.units import counted, format_size

_OPTIMIZER_BYTES = {"adamw": 8, "sgd": 4, "adafactor": 0}
_KEPT_WIDEST, _KEPT_WIDTHS = 4, 12
"""For each token, a block keeps so many of its widest activations, and of its hidden states, for the backward pass."""
_SECONDS_PER_WEIGHT = 4e-9
"""Of one update on a CPU."""


@dataclass(frozen=True)
class Cost:
    """For one rank."""

    ram_bytes: int
    device_bytes: int
    """0 on the CPU."""
    disk_bytes: int
    seconds: float


def cost_of(lesson: Lesson, plan: Plan, weights: int, teacher: Teacher, row_tokens: int) -> Cost:
    """`plan` is that of all the one-shot steps, and `weights` counts the model's."""
    options, work, device = plan.options, plan.work, plan.options.device
    itemsize = FP32_BYTES if precision_of(options) == "no" else 2
    tokens = row_tokens * lesson.settings.per_device_train_batch_size
    each_step = tokens * lesson.settings.gradient_accumulation_steps
    kept = tokens * itemsize * (_KEPT_WIDEST * work.widest + _KEPT_WIDTHS * work.width)
    layers = [x for x in plan.steps.layers.values() if x.layer.block == 0 or not lesson.blockwise]
    rounded = sum(x.layer.rows * x.layer.columns for x in layers if x.grid)
    largest = max((x.layer.rows * x.layer.columns for x in layers), default=0)

    in_hand = work.block_weights if lesson.blockwise else weights
    state = FP32_BYTES + _OPTIMIZER_BYTES[lesson.optimizer]
    # With each weight go its gradient and its mask, and copies for 16-bit products and for the ranks' exchange.
    each = state + FP32_BYTES + 1 + 2 * (itemsize < FP32_BYTES) + FP32_BYTES * (options.ranks > 1)
    held = in_hand * each + FP32_BYTES * rounded + kept + 2 * FP32_BYTES * largest
    if lesson.blockwise:
        rows = lesson.steps * each_step * work.width * FP32_BYTES
        disk, calibrator = 4 * rows * options.ranks_here, 10 * work.blocks * work.block_weights
    else:
        taught = teacher.info.parameters * lesson.distills
        held += taught * compute_dtype(device, teacher.info.skeleton.dtype).itemsize
        held += work.blocks * (tokens * work.width * FP32_BYTES if options.gradient_checkpointing else kept)
        held += (2 + lesson.distills) * FP32_BYTES * tokens * work.vocabulary
        disk, calibrator = (
            2 * weights * (state + FP32_BYTES),
            (6 + 2 * options.gradient_checkpointing) * weights + 2 * taught,
        )
    on_cpu, base = device.type == "cpu", LIBRARY_BYTES + RUNNING_BYTES
    seconds = lesson.steps * (
        1.2 * each_step * calibrator / flops(device, itemsize) + on_cpu * weights * _SECONDS_PER_WEIGHT
    )
    return Cost(base + (held if on_cpu else FP32_BYTES * largest), held * (not on_cpu), disk, seconds)


def precision_of(options: Options) -> str:
    """As accelerate names it. Left to choose, bf16 where the hardware multiplies it natively."""
    is_native = compute_dtype(options.device, torch.bfloat16) == torch.bfloat16 and options.device.type != "mps"
    return options.mixed_precision or ("bf16" if is_native else "no")


_NO_SHAPE = "LogitDistillationModifier with blockwise=False learns from a teacher of any shape."


@dataclass(frozen=True, repr=False, eq=False)
class Course(Plan):
    """Its layers and its output are those of all the one-shot steps together. `rows` are those to train on."""

    legs: list[Leg]
    lessons: dict[Leg, Lesson]
    teacher: Teacher
    calibration: Data | None
    training_seconds: float

    @cached_property
    def seconds(self) -> float:
        return duration(self.work, self.steps, self.options, self.forecast) + self.training_seconds

    def summary(self) -> Summary:
        found = super().summary()
        legs = [(f"{number}. {leg.name}", self.describe(leg)) for number, leg in enumerate(self.legs, 1)]
        facts = [("Training data" if label == "Calibration" else label, fact) for label, fact in found.facts]
        return replace(found, facts=[*legs, *facts])

    def describe(self, leg: Leg) -> str:
        if not (lesson := self.lessons.get(leg)):
            return "+".join(self.recipe.modifiers[step].method for step in leg.steps) + ", in one shot"
        rows = counted(lesson.rows_per_step, "row")
        taught = f", from {Path(self.teacher.name).name}" * lesson.distills
        return f"{lesson.method}, {lesson.steps:,} steps of {rows}{' for each block' * lesson.blockwise}{taught}"


def make_course(info: ModelInfo, recipe: Recipe, options: Options, read_data: bool = True) -> Course:
    """Every step is held against the model now, so that no leg fails for its recipe after hours of work."""
    if precision_of(options) == "fp16" and options.device.type == "cpu":
        raise WorkbenchError("Training in fp16 needs a GPU. Use mixed_precision='bf16' or 'no'.")
    selection = selection_of(info, recipe, options)
    legs = legs_of(recipe)
    trainings = [leg for leg in legs if leg.trains]
    distills = any(
        isinstance(x, DistillingModifier) for leg in trainings for _, x in losses_of(selection, leg, options)
    )
    teacher = find_teacher(info, options, distills)
    if teacher.source is not None and options.teacher is None:
        selection.note(None, f"The teacher is {teacher.name}, from which this model was compressed.")
    elif teacher.source is not None and not distills:
        selection.note(None, f"No step distils, so {teacher.name} is only what quality is measured against.")

    rows, calibration = _read(info, selection, trainings, options) if read_data else (None, None)
    plan = make_plan(info, recipe, options, read_data, calibration)
    count = len(rows.calibration) if rows else USUAL_STEPS
    row_tokens = max(rows.report.lengths) if rows else options.data.max_seq_length or DEFAULT_LENGTH
    lessons, costs = {}, []
    for leg in trainings:
        lesson = make_lesson(selection, leg, info, teacher, options, count)
        whole = cost_of(lesson, plan, info.parameters, teacher, row_tokens)
        lessons[leg] = lesson = _whole_or_by_block(selection, lesson, whole, options)
        _check_teacher(selection, legs[: legs.index(leg)], lesson, info, teacher)
        cost = cost_of(lesson, plan, info.parameters, teacher, row_tokens)
        share = rows.report.tokens / count / row_tokens if rows else 1.0
        costs.append(replace(cost, seconds=cost.seconds * share))

    forecast = _with_costs(plan, costs)
    check_limits(forecast, options)
    notices = tuple(dict.fromkeys([*plan.notices, *selection.notices, *(rows.notices if rows else ())]))
    known: dict[str, Any] = {field.name: getattr(plan, field.name) for field in fields(Plan)}
    known.update(notices=notices, rows=rows, forecast=forecast)
    return Course(
        **known,
        legs=legs,
        lessons=lessons,
        teacher=teacher,
        calibration=calibration,
        training_seconds=sum(cost.seconds for cost in costs),
    )


def _read(info: ModelInfo, selection: Selection, trainings: list[Leg], options: Options) -> tuple[Data, Data]:
    """The rows to train on, and those to calibrate on."""
    data, needs = options.data, data_needs(info.skeleton, calibration=False, held_out=True)
    calibrates = resolve(replace(selection, notices=[]), info.skeleton).needs_data
    samples = (data.num_calibration_samples or default_samples(needs.width)) * calibrates
    if data.num_calibration_samples and not calibrates:
        selection.note(None, "No step calibrates, so num_calibration_samples is not used. max_steps sets the length.")
    wanted = sum(rows_wanted(selection, x, descent_settings(selection, x, options), options) for x in trainings)
    rows = info.rows(data, replace(needs, training_rows=max(wanted, samples)))
    if not rows.held_out:
        raise DataError(
            "Training needs text to hold out, and there is none to spare. Give it ten different rows or more, a "
            "'validation' key in splits, or a tokenizer for the built-in held-out set."
        )
    if calibrates and (split := split_for("calibration", data.splits)):
        return rows, info.rows(replace(data, splits=split), replace(needs, calibration=True, held_out=False))
    held_out = min(data.evaluation_tokens or HELD_OUT_TOKENS, rows.report.held_out_tokens) * options.evaluate
    calibration = first_rows(rows, samples)
    if len(calibration.calibration) < samples:
        tell = selection.warn if data.num_calibration_samples else selection.note
        tell(None, f"There are only {len(calibration.calibration):,} rows to calibrate on, of {samples:,} wanted.")
    return rows, replace(calibration, report=replace(calibration.report, held_out_tokens=held_out))


def _whole_or_by_block(selection: Selection, lesson: Lesson, whole: Cost, options: Options) -> Lesson:
    on_cpu = options.device.type == "cpu"
    free = free_ram(options) if on_cpu else capacity(options.device).free_bytes
    room = min(free, (options.max_ram if on_cpu else options.max_device_memory) or free)
    needed = whole.ram_bytes if on_cpu else whole.device_bytes
    if lesson.settings.blockwise is None and needed > room and lesson.distills:
        selection.warn(
            None,
            f"Training the whole model needs about {format_size(needed)}, and there is {format_size(room)}. "
            "It is trained block by block, which wins back less.",
        )
    elif not lesson.settings.blockwise:
        return lesson
    if not lesson.distills:
        raise RecipeError("A block cannot be fine-tuned by itself. Drop blockwise, or use LogitDistillationModifier.")
    selection.note(
        None,
        "Block by block, the loss is each block's error against the teacher's, in place of the recipe's. "
        "The table, the head and all else outside the blocks stay as they are.",
    )
    return replace(lesson, blockwise=True)


def _check_teacher(selection: Selection, earlier: list[Leg], lesson: Lesson, info: ModelInfo, teacher: Teacher) -> None:
    if lesson.distills and teacher.source is None and not lesson.gradual and not earlier:
        message = "The model is its own teacher, since no stage compresses it first and no run record names an original"
        remedy = "Name the original with distill_teacher (--teacher), or add a step that prunes or quantizes."
        if lesson.blockwise or not lesson.text_weight(0):
            raise RecipeError(f"{message}, so there is nothing to learn. {remedy}")
        selection.warn(None, f"{message}, so the teacher only holds it near to where it began. {remedy}")
    if lesson.blockwise:
        require_same(info, teacher, "hidden_size", _NO_SHAPE)
        if len(teacher.info.blocks) != len(info.blocks):
            raise ModelError(f"The teacher {teacher.name} has another number of blocks than the model. {_NO_SHAPE}")
    if lesson.blockwise or any(isinstance(term.modifier, OutputDistillationModifier) for term in lesson.terms):
        for step in (step for other in earlier for step in other.steps):
            modifier = selection.recipe.modifiers[step]
            if isinstance(modifier, SpinQuantModifier) and "R1" in modifier.rotations:
                message = "R1 turns the hidden states, so they can no longer be compared with the teacher's"
                raise selection.error(step, f"{message}. {_NO_SHAPE}")


def _with_costs(plan: Plan, costs: list[Cost]) -> Forecast:
    found = plan.forecast
    ram, on_device = max(cost.ram_bytes for cost in costs), max(cost.device_bytes for cost in costs)
    is_dearest = ram > found.least_ram if found.device_bytes is None else on_device > found.least_on_device
    # A leg reads the checkpoint of the one before it, which is at most the size of the source.
    between = 2 * max(plan.source_bytes, found.output_bytes)
    return replace(
        found,
        disk_bytes=max(found.disk_bytes, *(cost.disk_bytes for cost in costs)) + between,
        least_ram=max(found.least_ram, ram),
        least_on_device=max(found.least_on_device, on_device),
        dearest="training" if is_dearest else found.dearest,
        ram_bytes=max(found.ram_bytes, ram),
        device_bytes=None if found.device_bytes is None else max(found.device_bytes, on_device),
    )
