"""Loading a checkpoint's dense weights into a new transformers model, or into a module that exists."""

import inspect
import os
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import nn

from workbench.errors import CheckpointError, ModelError, WorkbenchError, WorkbenchWarning, some, suggest
from workbench.formats.config import dense_config, is_wide_float, model_dtype
from workbench.formats.reading import dense_tensors
from workbench.models.conversion import Converted, specs_of, to_modules
from workbench.models.offload import ScratchFolder, fill, require_tensors, slots_of, uncompiled, with_ties
from workbench.models.provenance import attach, compression_of, read_compression
from workbench.models.sharing import (
    actual_ties,
    agree,
    believed_ties,
    conflicting_views,
    covered_views,
    declared_ties,
    hidden_ties,
    merged_groups,
    set_tied,
    with_listed_ties,
)
from workbench.models.skeleton import config_from, empty_model, load_config, model_class
from workbench.models.tasks import saved_class
from workbench.storage.lazy import LazyTensor, Tensors
from workbench.storage.shards import read_shard, weight_files
from workbench.storage.side_files import ADAPTER_CONFIG, GENERATION_CONFIG
from workbench.storage.source import Checkpoint, as_path, open_checkpoint

Model = TypeVar("Model", bound=nn.Module)

_FROM_PRETRAINED_OPTIONS = (
    *("max_memory", "offload_buffers", "generation_config", "attn_implementation", "experts_implementation"),
    *("use_kernels", "kernel_config", "low_cpu_mem_usage", "offload_state_dict", "disable_mmap", "use_safetensors"),
)


def build_model(
    checkpoint: Checkpoint, device_map: Any, dtype: Any, trust_remote_code: bool, options: dict[str, Any]
) -> tuple[Any, Converted]:
    """A new model, and how the checkpoint's tensors went into it. Names and shapes are checked before any is read."""
    options = dict(options)
    torch_dtype = options.pop("torch_dtype", None)
    dtype = _chosen_dtype(checkpoint, torch_dtype if dtype in (None, "auto") else dtype)
    offload_folder = options.pop("offload_folder", None)
    config = load_config(checkpoint, trust_remote_code)
    _move_settings_to_config(options, config)

    weights = dense_tensors(checkpoint, dtype)
    empty, stored, ties = _first_that_fits(_classes_for(config, trust_remote_code), config, checkpoint, weights)
    tensors = with_ties(stored.tensors, ties)
    ties_hold = all(agree(names, tensors) for names in ties)
    loads_untied = not ties_hold or _splits_a_tie(device_map, ties)
    if loads_untied:
        set_tied(empty, False)

    scratch = ScratchFolder(offload_folder) if _may_use_disk(device_map) else None
    options |= {"config": config, "dtype": dtype, "device_map": device_map, "offload_folder": scratch and scratch.path}
    options.setdefault("generation_config", _generation_config(empty, checkpoint))
    try:
        if _is_plain_safetensors(checkpoint) and not loads_untied:
            model = type(empty).from_pretrained(checkpoint.folder, **options)
        else:
            state = {key: _Unread(tensor) for key, tensor in weights.items() if key not in stored.unused}
            # transformers finds a tied tensor on disk only if it is in the checkpoint's own files.
            if scratch or loads_untied:
                state |= {name: _Unread(tensor) for name, tensor in tensors.items() if name not in stored.tensors}
            model = type(empty).from_pretrained(None, state_dict=state, **options)
    except (ValueError, ImportError) as error:
        raise ModelError(f"transformers cannot load {checkpoint.name} with these settings: {error}") from error

    model.name_or_path = model.config.name_or_path = checkpoint.name
    model._workbench_scratch = scratch
    model._workbench_origin = checkpoint.folder
    model._workbench_merge = checkpoint.merge
    if ties and ties_hold:
        if loads_untied:
            set_tied(model, True)
        slots = slots_of(model)
        for first, *others in ties:
            for name in others:
                slots[name].tie_to(slots[first])
    return model, stored


@dataclass(frozen=True)
class _Unread:
    """An entry of a state dict that stays on disk until transformers takes it with `[...]`."""

    tensor: LazyTensor

    def __getitem__(self, everything: object) -> torch.Tensor:
        return self.tensor.copy_to(torch.empty(self.tensor.shape, dtype=self.tensor.dtype, device="cpu"))


def _chosen_dtype(checkpoint: Checkpoint, dtype: Any) -> torch.dtype:
    if dtype in (None, "auto"):
        return model_dtype(checkpoint)
    chosen = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if not isinstance(chosen, torch.dtype) or not is_wide_float(chosen):
        raise WorkbenchError(
            f"dtype={dtype!r} is no dtype for a model. Pass 'auto', 'bfloat16', 'float16' or 'float32'."
        )
    return chosen


def _move_settings_to_config(options: dict[str, Any], config: Any) -> None:
    """Afterwards `options` has only those that `from_pretrained` takes itself."""
    for name in [name for name in options if name not in _FROM_PRETRAINED_OPTIONS]:
        value = options.pop(name)
        if name in config.sub_configs and isinstance(value, dict) and (inner := getattr(config, name)):
            setattr(config, name, config_from(type(inner), inner.to_dict() | value))
        elif hasattr(config, name):
            setattr(config, name, value)
        else:
            known = [*_FROM_PRETRAINED_OPTIONS, "offload_folder", "device_map", "revision", *config.to_dict()]
            hint = suggest(name, known) or " Leave it out."
            raise WorkbenchError(f"{name!r} is not a setting of wb.load or of this model.{hint}")


def _classes_for(config: Any, trust_remote_code: bool) -> list[Any]:
    """The class that generates text, then the one that was saved. So a model that cannot be compressed still loads."""
    from transformers import PreTrainedModel

    _, saved = saved_class(config)
    is_known = inspect.isclass(saved) and issubclass(saved, PreTrainedModel)
    try:
        causal = model_class(config, trust_remote_code)
    except ModelError:
        if not is_known:
            raise
        return [saved]
    return [causal, saved] if is_known and saved is not causal and type(config) is saved.config_class else [causal]


def _first_that_fits(
    classes: list[Any], config: Any, checkpoint: Checkpoint, weights: Tensors
) -> tuple[Any, Converted, list[list[str]]]:
    """An empty model that shares `config` and finds all its weights, those weights by its names, and its ties."""
    cls, *others = classes
    empty = empty_model(cls, config, checkpoint.name)
    wanted = specs_of(empty)
    stored = to_modules(empty, weights, wanted)
    ties = merged_groups(believed_ties(empty, declared_ties(empty), stored.tensors).items(), wanted)
    try:
        require_tensors(empty, wanted, with_ties(stored.tensors, ties), checkpoint.name)
    except CheckpointError:
        if not others:
            raise
        return _first_that_fits(others, config, checkpoint, weights)
    return empty, stored, ties


def _generation_config(model: Any, checkpoint: Checkpoint) -> Any:
    from transformers import GenerationConfig

    cls = getattr(model, "generation_config_class", GenerationConfig)
    if checkpoint.folder and (checkpoint.folder / GENERATION_CONFIG).exists():
        try:
            return cls.from_pretrained(checkpoint.folder)
        except (OSError, ValueError) as error:
            raise ModelError(f"The {GENERATION_CONFIG} of {checkpoint.name} is not valid: {error}") from None
    # Only the usual class takes settings from config.json.
    return cls.from_model_config(dense_config(checkpoint.config)) if cls is GenerationConfig else cls()


def _is_plain_safetensors(checkpoint: Checkpoint) -> bool:
    """transformers maps such files into memory, and offloads to disk by pointing at them."""
    folder, is_dense = checkpoint.folder, dense_config(checkpoint.config) == checkpoint.config
    if not is_dense or folder is None or checkpoint.merge or (folder / ADAPTER_CONFIG).exists():
        return False
    return weight_files(folder)[-1].endswith(".safetensors")


def _may_use_disk(device_map: Any) -> bool:
    if isinstance(device_map, dict):
        return "disk" in device_map.values()
    return device_map in ("auto", "balanced", "balanced_low_0", "sequential")


def _splits_a_tie(device_map: Any, ties: list[list[str]]) -> bool:
    from transformers.integrations.accelerate import get_device

    if not isinstance(device_map, dict):
        return False
    return any(len({get_device(device_map, name) for name in names}) > 1 for names in ties)


def load_state(model: Model, folder: str | os.PathLike[str]) -> Model:
    """Fill `model` in place from a checkpoint's folder or from one weights file, and return it.

    A name may be absent if it is tied to, or a view of, tensors that are there. Any other gap or misfit is an error,
    raised before anything changes.
    """
    module = uncompiled(model)
    if getattr(module, "hf_quantizer", None) is not None:
        raise ModelError("transformers holds this model in packed form. Load it with wb.load instead.")
    path = as_path(folder)
    checkpoint = Checkpoint(str(path), None, {}, read_shard(path)) if path.is_file() else open_checkpoint(folder)
    slots = slots_of(module)
    wanted = {name: slot.spec for name, slot in slots.items()}
    stored = to_modules(module, with_listed_ties(checkpoint, dense_tensors(checkpoint)), wanted)

    # A model that was built on the meta device has no ties yet but those of its config.
    relied_on = [names for names in declared_ties(module).items() if not set(names) <= stored.tensors.keys()]
    ties = merged_groups([*actual_ties(slots), *relied_on], slots)
    tensors = with_ties(stored.tensors, ties)
    if not slots.keys() <= tensors.keys():
        tensors = with_ties(tensors, [names for names in hidden_ties(slots) if agree(names, tensors)])

    covered = covered_views(slots, tensors)
    require_tensors(module, {name: wanted[name] for name in wanted if name not in covered}, tensors, checkpoint.name)
    remedy = f"but differ in {checkpoint.name}. Separate them first, or let wb.decompress(folder, model=model) do it."
    for names in ties:
        if not agree(names, tensors):
            raise CheckpointError(f"{some(names)} are one tensor in the model, {remedy}")
    if names := conflicting_views(slots, tensors, ties):
        raise CheckpointError(f"{some(names)} share memory in the model, {remedy}")
    if stored.unused:
        message = f"The model has no place for {some(stored.unused)}, which {checkpoint.name} holds."
        warnings.warn(message, WorkbenchWarning, stacklevel=2)

    earlier = compression_of(module)
    compression = read_compression(module, checkpoint, stored) if earlier else None
    fill(slots, tensors, ties)
    if earlier and compression:  # The earlier scales belong to weights that are gone.
        attach(module, replace(compression, extras=compression.extras or earlier.extras))
    return model


def initialiser_reads_weights(model: Any, layers: Collection[str]) -> bool:
    """Whether `from_pretrained` fails once `layers` are packed, because the model's initialiser reads their weights."""
    packed = {module: module._parameters for module in map(model.get_submodule, layers)}
    try:
        for module, parameters in packed.items():
            module._parameters = {name: value for name, value in parameters.items() if name != "weight"}
        tried = set()
        for module, owner in _with_initialisers(model, model):
            are_packed = tuple(inner in packed for inner in module.modules())
            if any(are_packed) and (type(module), are_packed) not in tried:
                tried.add((type(module), are_packed))
                if _misses_a_weight(owner, module):
                    return True
        return False
    finally:
        for module, parameters in packed.items():
            module._parameters = parameters


def _with_initialisers(module: nn.Module, owner: Any) -> Iterator[tuple[nn.Module, Any]]:
    """Each module within `module`, with the nearest model around it, whose `_init_weights` applies to it."""
    owner = module if hasattr(module, "_init_weights") else owner
    yield module, owner
    for child in module.children():
        yield from _with_initialisers(child, owner)


def _misses_a_weight(owner: Any, module: nn.Module) -> bool:
    try:
        with torch.device("meta"), torch.no_grad():
            owner._init_weights(module)
    except Exception as error:  # Any other failure comes from the meta device, and says nothing.
        return isinstance(error, AttributeError) and "has no attribute 'weight'" in str(error)
    return False
