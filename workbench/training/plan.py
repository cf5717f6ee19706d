"""The plan of a recipe that trains: its stages in order, and the memory, disk and time that each will take."""

from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from workbench.data.general import with_general_text
from workbench.data.options import HELD_OUT_TOKENS, split_for
from workbench.data.prepare import DEFAULT_LENGTH, Data, first_samples
from workbench.display import Summary
from workbench.engine.resume import fingerprint
from workbench.errors import DataError, ModelError, RecipeError
from workbench.models.devices import capacity, compute_dtype
from workbench.planning.estimate import (
    FP32_BYTES,
    LIBRARY_BYTES,
    RUNNING_BYTES,
    Forecast,
    check_limits,
    flops,
    free_ram,
)
from workbench.planning.model_info import ModelInfo
from workbench.planning.options import TrainingOptions
from workbench.planning.plan import Plan, cutting_of, make_plan, selection_of
from workbench.planning.resolve import resolve
from workbench.planning.runtimes import PRESETS
from workbench.planning.selection import Selection
from workbench.quality.evaluate import data_needs
from workbench.recipe.modifiers import (
    GENERAL_SHARE,
    DistillingModifier,
    LogitDistillationModifier,
    OutputDistillationModifier,
    SpinQuantModifier,
)
from workbench.recipe.recipe import Recipe
from workbench.recipe.stages import RunStage, split_into_stages
from workbench.storage.cache import digest, weights_identity
from workbench.training.config import (
    DEFAULT_MAX_STEPS,
    Teacher,
    TrainingConfig,
    find_teacher,
    losses_of,
    make_config,
    require_same,
    samples_wanted,
)
from workbench.units import counted, format_size

_OPTIMIZER_BYTES = {"adamw": 8, "sgd": 4, "adafactor": 0}
_KEPT_WIDEST, _KEPT_WIDTHS = 4, 12
"""For each token, a block keeps so many of its widest activations, and of its hidden states, for the backward pass."""
_CPU_SECONDS_PER_UPDATED_WEIGHT = 4e-9
_ANY_SHAPE = "LogitDistillationModifier with blockwise=False learns from a teacher of any shape."


@dataclass(frozen=True, repr=False, eq=False)
class TrainingPlan(Plan):
    """Its layers and its output are those of all the one-shot steps together. `rows` are the samples to train on."""

    options: TrainingOptions
    stages: list[RunStage]
    configs: dict[RunStage, TrainingConfig]
    """The config of each stage that trains."""
    teacher: Teacher
    calibration: Data | None
    training_seconds: float

    @cached_property
    def seconds(self) -> float:
        return self.uncached_seconds + self.training_seconds

    @cached_property
    def reuse(self) -> None:
        """Each one-shot stage finds out for itself."""

    def summary(self) -> Summary:
        summary = super().summary()
        stages = [(f"{number}. {stage.name}", self.describe(stage)) for number, stage in enumerate(self.stages, 1)]
        facts = [("Training data" if label == "Calibration" else label, fact) for label, fact in summary.facts]
        return replace(summary, facts=[*stages, *facts])

    def describe(self, stage: RunStage) -> str:
        if not (config := self.configs.get(stage)):
            return "+".join(self.recipe.modifiers[step].method for step in stage.steps) + ", in one shot"
        text = f"{config.method}, {config.steps:,} steps of {counted(config.samples_per_step, 'row')}"
        if config.blockwise:
            text += " for each block"
        if config.distills:
            text += f", from {Path(self.teacher.name).name}"
        return text


def make_training_plan(
    info: ModelInfo, recipe: Recipe, options: TrainingOptions, read_data: bool = True
) -> TrainingPlan:
    """Every step is checked against the model now, so that no stage fails for its recipe after hours of work."""
    given, cutting = info, cutting_of(info, recipe, options)
    info = cutting.info if cutting else info
    selection = selection_of(info, recipe, options)
    if target := selection.target:
        raise RecipeError(
            f"A training cannot write {target.format.title}. Train first, and run a preset such as "
            f"{PRESETS[selection.runtime]} on the result."
        )
    stages = split_into_stages(recipe)
    trainings = [stage for stage in stages if stage.trains]
    losses = (modifier for stage in trainings for _, modifier in losses_of(selection, stage, options))
    distills = any(isinstance(modifier, DistillingModifier) for modifier in losses)
    teacher = find_teacher(given, recipe, options)
    if teacher.source and options.teacher is None:
        selection.note(None, f"The teacher is {teacher.name}, from which this model was compressed.")
    elif teacher.source and not distills:
        selection.note(None, f"No step distils, so {teacher.name} is only what quality is measured against.")

    data, calibration = _read_data(info, selection, trainings, options) if read_data else (None, None)
    if data:
        data = _with_general_text(data, info, teacher, selection)
    one_shot = make_plan(given, recipe, options, read_data, calibration)
    samples = len(data.calibration) if data else DEFAULT_MAX_STEPS
    length = max(data.report.lengths) if data else options.data.max_seq_length or DEFAULT_LENGTH
    cost_of = partial(_cost, one_shot, options, info, teacher, length)
    configs, costs = {}, []
    for stage in trainings:
        config = _for_task(make_config(selection, stage, info, teacher, options, samples), info, data)
        config = replace(config, blockwise=_is_blockwise(selection, config, cost_of(config), options))
        _check_teacher(selection, stages[: stages.index(stage)], config, info, teacher)
        configs[stage] = config
        costs.append(cost_of(config))

    forecast = _with_costs(one_shot, costs)
    check_limits(forecast, options)
    notices = tuple(dict.fromkeys([*one_shot.notices, *selection.notices, *(data.notices if data else ())]))
    inherited: dict[str, Any] = {field.name: getattr(one_shot, field.name) for field in fields(Plan)}
    inherited.update(notices=notices, samples=data, forecast=forecast)
    mean_length = data.report.tokens / samples if data else length
    return TrainingPlan(
        **inherited,
        stages=stages,
        configs=configs,
        teacher=teacher,
        calibration=calibration,
        training_seconds=sum(cost.seconds for cost in costs) * mean_length / length,
    )


def training_fingerprint(plan: TrainingPlan) -> str:
    """A hash of everything that decides the output's bytes, as `fingerprint` is for one shot."""
    options, teacher = plan.options, plan.teacher.source
    return digest(
        [
            fingerprint(plan),
            [replace(config, frozen=frozenset()) for config in plan.configs.values()],  # A set has no fixed order.
            plan.calibration and plan.calibration.report.fingerprint,
            plan.samples and [sample.content.hex() for sample in plan.samples.held_out],
            options.data.evaluation_tokens,
            options.mixed_precision,
            weights_identity(teacher.open().checkpoint, not teacher.is_loaded) if teacher else plan.source_identity,
        ]
    )


def _read_data(
    info: ModelInfo, selection: Selection, trainings: list[RunStage], options: TrainingOptions
) -> tuple[Data, Data]:
    """The samples to train on, and those to calibrate on."""
    asked = options.data
    needs = data_needs(info.skeleton, calibration=False, held_out=True)
    calibrates = resolve(replace(selection, notices=[]), info.skeleton).needs_data
    calibrates |= any(modifier.family == "cutting" for modifier in selection.recipe.modifiers)
    to_calibrate = (asked.num_calibration_samples or needs.default_samples) if calibrates else 0
    if asked.num_calibration_samples and not calibrates:
        selection.note(None, "No step calibrates, so num_calibration_samples is not used. max_steps sets the length.")
    to_train = sum(samples_wanted(selection, stage, options) for stage in trainings)
    data = info.samples(asked, replace(needs, training_samples=max(to_train, to_calibrate)))
    if not data.held_out:
        raise DataError(
            "Training needs text to hold out, and there is none to spare. Give it ten different rows or more, a "
            "'validation' key in splits, or a tokenizer for the built-in held-out set."
        )
    if calibrates and (split := split_for("calibration", asked.splits)):
        return data, info.samples(replace(asked, splits=split), replace(needs, calibration=True, held_out=False))
    calibration = first_samples(data, to_calibrate)
    if (count := len(calibration.calibration)) < to_calibrate:
        tell = selection.warn if asked.num_calibration_samples else selection.note
        tell(None, f"There are only {count:,} rows to calibrate on, of {to_calibrate:,} wanted.")
    held_out = min(asked.evaluation_tokens or HELD_OUT_TOKENS, data.report.held_out_tokens) if options.evaluate else 0
    return data, replace(calibration, report=replace(calibration.report, held_out_tokens=held_out))


def _with_general_text(data: Data, info: ModelInfo, teacher: Teacher, selection: Selection) -> Data:
    """What a cut has lost on other kinds of text, only such text brings back."""
    usual = GENERAL_SHARE * teacher.is_cut_to(info)
    steps = (x for x in selection.recipe.modifiers if isinstance(x, LogitDistillationModifier))
    share = max((usual if step.general_text is None else step.general_text for step in steps), default=0)
    mixed = with_general_text(data, data_needs(info.skeleton, calibration=True, held_out=False), share)
    if added := len(mixed) - len(data.calibration):
        selection.note(None, f"It also trains on {counted(added, 'row')} of built-in text, unless general_text is 0.")
    return replace(data, calibration=tuple(mixed))


def _for_task(config: TrainingConfig, info: ModelInfo, data: Data | None) -> TrainingConfig:
    """Only running text can be padded, and only its next tokens are labels."""
    task = info.skeleton.task
    if not task.predicts_next:
        windows = [term.steps for term in config.terms if isinstance(term.modifier, DistillingModifier)]
        if len(set().union(*windows)) < config.steps:
            raise RecipeError(
                f"A model for {task.title} learns only from a teacher, since no labels are read. "
                "Give every step of the training a LogitDistillationModifier or an OutputDistillationModifier."
            )
    is_padded = task.name == "generation" and not (data and any(sample.extras for sample in data.samples))
    return replace(config, learns_text=task.predicts_next, is_padded=is_padded)


def _check_teacher(
    selection: Selection, earlier: list[RunStage], config: TrainingConfig, info: ModelInfo, teacher: Teacher
) -> None:
    if config.distills and not teacher.source and not config.gradual and not earlier:
        message = "The model is its own teacher, since no stage compresses it first and no run record names an original"
        remedy = "Name the original with distill_teacher (--teacher), or add a step that prunes or quantizes."
        if config.blockwise or not config.text_weight(0):
            raise RecipeError(f"{message}, so there is nothing to learn. {remedy}")
        selection.warn(None, f"{message}, so the teacher only holds it near to where it began. {remedy}")
    if config.blockwise:
        require_same(info, teacher, "hidden_size", _ANY_SHAPE)
        if len(teacher.info.blocks) != len(info.blocks):
            raise ModelError(f"The teacher {teacher.name} has another number of blocks than the model. {_ANY_SHAPE}")
    if config.blockwise or any(isinstance(term.modifier, OutputDistillationModifier) for term in config.terms):
        for step in (step for stage in earlier for step in stage.steps):
            modifier = selection.recipe.modifiers[step]
            if isinstance(modifier, SpinQuantModifier) and "R1" in modifier.rotations:
                message = "R1 turns the hidden states, so they can no longer be compared with the teacher's"
                raise selection.error(step, f"{message}. {_ANY_SHAPE}")


@dataclass(frozen=True)
class _Cost:
    """What one training stage takes on one rank. `device_bytes` is 0 on the CPU."""

    ram_bytes: int
    device_bytes: int
    disk_bytes: int
    seconds: float


def _cost(
    plan: Plan, options: TrainingOptions, info: ModelInfo, teacher: Teacher, length: int, config: TrainingConfig
) -> _Cost:
    """`plan` is that of all the one-shot steps, and every sample is taken to be `length` tokens long."""
    work, device, weights = plan.work, options.device, info.parameters
    itemsize = FP32_BYTES if options.mixed_precision == "no" else 2
    tokens = length * config.micro_batch_size
    tokens_per_step = tokens * config.micro_batches
    block_activations = tokens * itemsize * (_KEPT_WIDEST * work.widest + _KEPT_WIDTHS * work.width)
    layers = [each for each in plan.steps.layers.values() if each.layer.block == 0 or not config.blockwise]
    quantized = sum(each.layer.rows * each.layer.columns for each in layers if each.grid)
    largest = max((each.layer.rows * each.layer.columns for each in layers), default=0)

    state_per_weight = FP32_BYTES + _OPTIMIZER_BYTES[config.optimizer]
    # With each weight go its gradient and its mask, and copies for 16-bit products and for the ranks' exchange.
    per_weight = state_per_weight + FP32_BYTES + 1 + 2 * (itemsize < FP32_BYTES) + FP32_BYTES * (options.ranks > 1)
    memory = FP32_BYTES * quantized + block_activations + 2 * FP32_BYTES * largest
    if config.blockwise:
        memory += work.block_weights * per_weight
        hidden_states = config.steps * tokens_per_step * work.width * FP32_BYTES
        disk = 4 * hidden_states * options.ranks_here
        flops_per_token = 10 * work.blocks * work.block_weights
    else:
        teacher_weights = teacher.info.parameters if config.distills else 0
        kept_per_block = tokens * work.width * FP32_BYTES if options.gradient_checkpointing else block_activations
        memory += weights * per_weight
        memory += teacher_weights * compute_dtype(device, teacher.info.skeleton.dtype).itemsize
        memory += work.blocks * kept_per_block
        memory += (2 + config.distills) * FP32_BYTES * tokens * work.vocabulary
        disk = 2 * weights * (state_per_weight + FP32_BYTES)
        flops_per_token = (6 + 2 * options.gradient_checkpointing) * weights + 2 * teacher_weights

    base = LIBRARY_BYTES + RUNNING_BYTES
    seconds_per_step = 1.2 * tokens_per_step * flops_per_token / flops(device, itemsize)
    if device.type == "cpu":
        seconds_per_step += weights * _CPU_SECONDS_PER_UPDATED_WEIGHT
        return _Cost(base + memory, 0, disk, config.steps * seconds_per_step)
    return _Cost(base + FP32_BYTES * largest, memory, disk, config.steps * seconds_per_step)


def _is_blockwise(selection: Selection, config: TrainingConfig, whole: _Cost, options: TrainingOptions) -> bool:
    """Whether the settings ask for it, or leave it open while distilling the `whole` model would not fit."""
    if options.device.type == "cpu":
        needed, free, limit = whole.ram_bytes, free_ram(options), options.max_ram
    else:
        needed, free, limit = whole.device_bytes, capacity(options.device).free_bytes, options.max_device_memory
    room = min(free, limit or free)
    if config.settings.blockwise is None and needed > room and config.distills:
        selection.warn(
            None,
            f"Training the whole model needs about {format_size(needed)}, and there is {format_size(room)}. "
            "It is trained block by block, which wins back less.",
        )
    elif not config.settings.blockwise:
        return False
    if not config.distills:
        raise RecipeError("A block cannot be fine-tuned by itself. Drop blockwise, or use LogitDistillationModifier.")
    selection.note(
        None,
        "Block by block, the loss is each block's error against the teacher's, in place of the recipe's. "
        "The table, the head and all else outside the blocks stay as they are.",
    )
    return True


def _with_costs(plan: Plan, costs: list[_Cost]) -> Forecast:
    """The forecast of the one-shot steps, raised to what the dearest training needs."""
    forecast = plan.forecast
    ram = max(cost.ram_bytes for cost in costs)
    on_device = max(cost.device_bytes for cost in costs)
    is_dearest = ram > forecast.least_ram if forecast.device_bytes is None else on_device > forecast.least_on_device
    # A stage reads the checkpoint of the one before it, which is at most the size of the source.
    checkpoints = 2 * max(plan.source_bytes, forecast.output_bytes)
    return replace(
        forecast,
        disk_bytes=max(forecast.disk_bytes, *(cost.disk_bytes for cost in costs)) + checkpoints,
        least_ram=max(forecast.least_ram, ram),
        least_on_device=max(forecast.least_on_device, on_device),
        dearest="training" if is_dearest else forecast.dearest,
        ram_bytes=max(forecast.ram_bytes, ram),
        device_bytes=None if forecast.device_bytes is None else max(forecast.device_bytes, on_device),
    )
