"""The keywords of `plan`, `oneshot` and `train`, checked once."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import torch
from torch import distributed

from workbench.data.options import DataOptions
from workbench.errors import SIGN_IN, TOKEN_KEYWORDS, WorkbenchError, suggest
from workbench.formats.writing import check_options
from workbench.models.devices import compute_dtype, named_devices, pick_device
from workbench.planning.runtimes import require_runtime
from workbench.recipe.modifiers import OPTIMIZER_SETTINGS
from workbench.units import SHARD_SIZE, parse_size

# llm-compressor's keywords for tracing, logging and memory. Streaming makes them needless; none changes a result.
_WITHOUT_EFFECT = frozenset(
    {"pipeline", "sequential_targets", "tracing_ignore", "sequential_offload_device", "sequential_prefetch"}
    | {"log_dir", "clear_sparse_session", "skip_compression_stats", "skip_sparsity_compression_stats"}
    | {"sequential_targets_per_subgraph", "log_sequential_error", "stage_weights_in_pinned_memory"}
    | {"layerwise_compression", "layerwise_decompression", "min_tokens_per_module"}
)
_IN_SEQUENCE = "To calibrate each block on the compressed ones before it, set sequential_update in the recipe."
# llm-compressor's keywords that would change a result: the one value that says what we do, and the remedy for others.
_FIXED = {
    "moe_calibrate_all_experts": (True, "Every expert always sees every token. Remove it."),
    "propagate_error": (False, _IN_SEQUENCE),
    "quantization_aware_calibration": (False, _IN_SEQUENCE),
    "use_loss_mask": (False, "Every token counts in calibration. Remove it."),
    "precision": ("auto", "The output has the source's dtype. To change that, pass wb.load(source, dtype=...)."),
    "recipe_args": (None, "Write the values into the recipe."),
}
_OLD_SPELLINGS = {
    "overwrite_output_dir": "overwrite",
    "oneshot_device": "device",
    "model_revision": "revision",
    "trust_remote_code_model": "trust_remote_code",
}


@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    """Where a run computes, on how many ranks, and with how much memory."""

    device: torch.device
    """The device of this process."""
    devices: tuple[torch.device, ...]
    """The devices that the call names. If there are several, it starts a rank for each."""
    asked_device: Any
    """The `device` keyword as it was given. With "auto", the result's model may spread over several devices."""
    limits: Mapping[str, int]
    """The bytes that `max_memory` allows, by device."""
    launched: int
    """The number of ranks that a launcher such as `torchrun` has started for this run, or 1."""
    threads: int = field(default_factory=torch.get_num_threads)
    """The number of threads that torch had when the call began."""

    @property
    def ranks(self) -> int:
        return self.launched * len(self.devices)

    @property
    def ranks_here(self) -> int:
        """The number of ranks on this machine."""
        return len(self.devices) if self.launched == 1 else int(os.environ.get("LOCAL_WORLD_SIZE", "1"))

    @property
    def max_ram(self) -> int | None:
        """This process's share of the limit on RAM."""
        return self.limits["cpu"] // self.ranks_here if "cpu" in self.limits else None

    @property
    def max_device_memory(self) -> int | None:
        if self.device.type == "cpu":
            return None
        return self.limits.get(str(self.device.index), self.limits.get(str(self.device)))


@dataclass(frozen=True, kw_only=True)
class SaveOptions:
    """How the output is stored."""

    max_shard_size: int
    save_compressed: bool = True
    sparse_format: str | None = None
    overwrite: bool = False

    @property
    def is_repacked(self) -> bool:
        """Whether the output is converted from the packed form, which is the one that the block loop writes."""
        return bool(self.sparse_format) or not self.save_compressed


@dataclass(frozen=True, kw_only=True)
class Options(DeviceOptions, SaveOptions):
    """The keywords of `oneshot`."""

    data: DataOptions
    resume: bool = True
    cache: bool = True
    evaluate: bool = True
    stage: str | None = None
    effort: str | None = None
    runtime: str | None = None
    tensor_parallel_size: int | None = None
    revision: str | None = None
    base_model: str | os.PathLike[str] | None = None
    trust_remote_code: bool = False
    tasks: Any = field(default=None, repr=False)
    """What the finished checkpoint and its original will answer."""
    is_cut: bool = False
    """Whether the model has had the recipe's cuts already. It is no keyword."""

    def for_other_ranks(self) -> dict[int, Self]:
        """The options of each rank that the call starts. They leave out the dataset, which may not pickle."""
        data = DataOptions(batch_size=self.data.batch_size)
        return {
            rank: replace(self, data=data, tasks=None, device=device)
            for rank, device in enumerate(self.devices)
            if rank
        }


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(Options):
    """The keywords of `train`."""

    teacher: Any
    """The `distill_teacher` argument as it was given."""
    overrides: Mapping[str, Any]
    """Optimizer settings that take precedence over those in the recipe."""
    mixed_precision: str
    """As accelerate names it: "no", "bf16" or "fp16"."""
    gradient_checkpointing: bool
    save_steps: int | None


_SWITCHES = ("evaluate", "overwrite", "save_compressed", "trust_remote_code", "resume", "cache")
_PLAIN = (
    *_SWITCHES,
    "sparse_format",
    "stage",
    "effort",
    "revision",
    "base_model",
    "runtime",
    "tensor_parallel_size",
    "tasks",
)
_TRAINING = ("distill_teacher", "mixed_precision", "gradient_checkpointing", "save_steps", *OPTIMIZER_SETTINGS)
# The keywords of transformers' Trainer for its logs and its files. None changes a result.
_TRAINER = frozenset(
    {"logging_steps", "logging_dir", "logging_strategy", "report_to", "run_name", "disable_tqdm", "save_total_limit"}
    | {"save_strategy", "eval_strategy", "evaluation_strategy", "per_device_eval_batch_size", "save_safetensors"}
    | {"do_train", "do_eval", "do_oneshot", "run_stages", "remove_unused_columns"}
)


def parse_options(keywords: Mapping[str, Any], also_known: tuple[str, ...] = ()) -> Options:
    """`also_known` are further keywords that an error message may suggest."""
    given = {key: value for key, value in keywords.items() if key not in _WITHOUT_EFFECT}
    given |= {new: given.pop(old) for old, new in _OLD_SPELLINGS.items() if old in given}
    for key, (only, remedy) in _FIXED.items():
        if (value := given.pop(key, None)) not in (None, only):
            raise WorkbenchError(f"{key}={value!r} is not available. {remedy}")

    data_keys = [each.name for each in fields(DataOptions)]
    known = [*data_keys, *_PLAIN, "device", "distributed", "max_memory", "max_shard_size"]
    for key in given:
        if key in _TRAINING:
            raise WorkbenchError(f"{key} is a keyword for training. Remove it, or use wb.train.")
        if key in TOKEN_KEYWORDS:
            raise WorkbenchError(f"A token in a call would be saved with the notebook. Remove it, and {SIGN_IN}.")
        if key not in known:
            raise WorkbenchError(f"There is no keyword {key!r}.{suggest(key, [*known, *also_known]) or ' Remove it.'}")
        if key in (*_SWITCHES, "distributed") and given[key] not in (True, False):
            raise WorkbenchError(f"{key}={given[key]!r} must be True or False.")
    check_options(given.get("save_compressed", True), given.get("sparse_format"))
    if given.get("tasks") is not None and not given.get("evaluate", True):
        raise WorkbenchError(
            "Tasks are a part of measuring quality. Leave out tasks, or evaluate=False (--no-evaluate)."
        )
    if given.get("runtime") is not None:
        require_runtime(given["runtime"])
    if (size := given.get("tensor_parallel_size")) is not None and (type(size) is not int or not 0 < size <= 1024):
        raise WorkbenchError(f"tensor_parallel_size={size!r} must be a whole number from 1 to 1,024.")

    launched = launched_ranks() if given.get("distributed", True) else 1
    devices = _devices(given.get("device", "auto"), launched)
    limits = given.get("max_memory")
    limits = limits if isinstance(limits, Mapping) else {"cpu": limits}
    return Options(
        device=devices[0],
        devices=devices,
        asked_device=given.get("device", "auto"),
        limits={str(place): parse_size(size, "max_memory") for place, size in limits.items() if size is not None},
        launched=launched,
        data=DataOptions(**{key: given[key] for key in data_keys if key in given}),
        max_shard_size=parse_size(given.get("max_shard_size", SHARD_SIZE), "max_shard_size"),
        **{key: given[key] for key in _PLAIN if key in given},
    )


def parse_training_options(keywords: Mapping[str, Any]) -> TrainingOptions:
    given = {key: value for key, value in keywords.items() if key not in _TRAINER}
    if (resume := given.pop("resume_from_checkpoint", None)) is not None:
        if not isinstance(resume, bool):
            raise WorkbenchError("resume_from_checkpoint takes no path: the same call finds its own. Leave it out.")
        given["resume"] = resume
    precisions = {name for name in ("bf16", "fp16") if given.pop(name, False)}
    training = {key: value for key in _TRAINING if (value := given.pop(key, None)) is not None}
    if training.get("max_steps") == -1:  # This is Trainer's way to leave it out.
        del training["max_steps"]
    if type(every := training.get("save_steps", 1)) is not int or every < 1:
        raise WorkbenchError(f"save_steps={every!r} must be a whole number, 1 or more.")
    if (checkpointing := training.get("gradient_checkpointing", False)) not in (True, False):
        raise WorkbenchError(f"gradient_checkpointing={checkpointing!r} must be True or False.")
    if "mixed_precision" in training:
        precisions.add(training["mixed_precision"])

    options = parse_options(given, also_known=_TRAINING)
    return TrainingOptions(
        **vars(options),
        teacher=training.get("distill_teacher"),
        overrides={name: training[name] for name in OPTIMIZER_SETTINGS if name in training},
        mixed_precision=_mixed_precision(precisions, options.device),
        gradient_checkpointing=checkpointing,
        save_steps=training.get("save_steps"),
    )


def _mixed_precision(asked: set[str], device: torch.device) -> str:
    """The one that the call asks for, or else the launcher's, or else bf16 if the hardware has it."""
    if not asked and (of_launcher := os.environ.get("ACCELERATE_MIXED_PRECISION")):
        asked = {of_launcher.lower()}
    if not asked:
        has_bf16 = compute_dtype(device, torch.bfloat16) == torch.bfloat16 and device.type != "mps"
        return "bf16" if has_bf16 else "no"
    precision, *others = asked
    if others or precision not in ("no", "bf16", "fp16"):
        raise WorkbenchError("mixed_precision must be one of 'no', 'bf16' and 'fp16', and agree with bf16 and fp16.")
    if precision == "fp16" and device.type == "cpu":
        raise WorkbenchError("Training in fp16 needs a GPU. Use mixed_precision='bf16' or 'no'.")
    return precision


def _devices(wanted: Any, launched: int) -> tuple[torch.device, ...]:
    devices = tuple(map(pick_device, named_devices(wanted)))
    if len({device.type for device in devices}) > 1:
        raise WorkbenchError(f"device={wanted!r} mixes kinds of device. Name GPUs alone, or 'cpu' once for each rank.")
    if launched > 1 and len(devices) > 1:
        raise WorkbenchError("A launcher has started the ranks already. Give each one device, or leave device out.")
    if launched > 1 and wanted in ("auto", "cuda") and devices[0].type == "cuda":
        return (torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()),)
    return devices


def launched_ranks() -> int:
    """How many processes `torchrun`, `accelerate launch` or the script itself has started."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_world_size()
    return int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ and "MASTER_ADDR" in os.environ else 1
