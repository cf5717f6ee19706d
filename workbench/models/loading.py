"""Loading a checkpoint's effective weights into a new transformers model, or into one that exists."""

import inspect
import os
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import nn

from workbench.errors import CheckpointError, ModelError, WorkbenchError, WorkbenchWarning, some, suggest
from workbench.formats.compressed_tensors.config import is_wide_float
from workbench.formats.dense import dense_config, dense_tensors, model_dtype
from workbench.models.conversion import Converted, to_modules
from workbench.models.offload import ScratchFolder, Slot, fill, require_tensors, slots_of, unwrapped, with_ties
from workbench.models.provenance import attach, compression_of, read_compression
from workbench.models.sharing import (
    actual_ties,
    agree,
    conflicts,
    covered,
    declared_ties,
    hidden_ties,
    joined,
    set_tied,
    with_listed_ties,
)
from workbench.models.skeleton import config_from, load_config, model_class
from workbench.storage.lazy import LazyTensor, Spec, Tensors
from workbench.storage.shards import read_shard, weight_files
from workbench.storage.source import Checkpoint, as_path, open_checkpoint


def needs_weights(model: Any, layers: Collection[str]) -> bool:
    """Whether the initialiser of an empty model fails once `layers` have no `weight`."""
    tried = set()
    with _without_weights(model, layers) as packed, torch.device("meta"), torch.no_grad():
        for module, owner in _with_owners(model, model):
            build = (type(module), *(inner in packed for inner in module.modules()))
            if build in tried or not any(build[1:]):
                continue
            tried.add(build)
            try:
                owner._init_weights(module)
            except Exception as error:  # Any other failure comes from the meta device, and says nothing.
                if isinstance(error, AttributeError) and "has no attribute 'weight'" in str(error):
                    return True
    return False


def _with_owners(module: nn.Module, owner: Any) -> Iterator[tuple[nn.Module, Any]]:
    owner = module if hasattr(module, "_init_weights") else owner
    yield module, owner
    for child in module.children():
        yield from _with_owners(child, owner)


@contextmanager
def _without_weights(model: nn.Module, layers: Collection[str]) -> Iterator[Collection[nn.Module]]:
    before = {module: module._parameters for module in map(model.get_submodule, layers)}
    for module, parameters in before.items():
        module._parameters = {name: value for name, value in parameters.items() if name != "weight"}
    try:
        yield before
    finally:
        for module, parameters in before.items():
            module._parameters = parameters


_PASSED_ON = (
    *("max_memory", "offload_buffers", "generation_config", "attn_implementation", "experts_implementation"),
    *("use_kernels", "kernel_config", "low_cpu_mem_usage", "offload_state_dict", "disable_mmap", "use_safetensors"),
)


def build_model(
    checkpoint: Checkpoint, device_map: Any, dtype: Any, trust_remote_code: bool, options: dict[str, Any]
) -> tuple[Any, Converted]:
    """The model, and how the checkpoint's tensors went into it. Names and shapes are checked before any is read."""
    options = dict(options)
    older = options.pop("torch_dtype", None)
    dtype = _chosen_dtype(checkpoint, older if dtype in (None, "auto") else dtype)
    offload_folder = options.pop("offload_folder", None)
    config = load_config(checkpoint, trust_remote_code)
    _apply_settings(config, options)
    weights = dense_tensors(checkpoint, dtype)
    empty, stored = _first_that_fits(_classes_of(config, trust_remote_code), config, checkpoint, weights)
    ties = joined(declared_ties(empty).items(), empty.state_dict())
    tensors = with_ties(stored.tensors, ties)
    is_false, is_split = not all(agree(names, tensors) for names in ties), _splits_a_tie(device_map, ties)
    if is_false or is_split:
        set_tied(empty, False)

    scratch = ScratchFolder(offload_folder) if _may_use_disk(device_map) else None
    options |= {"config": config, "dtype": dtype, "device_map": device_map, "offload_folder": scratch and scratch.path}
    options.setdefault("generation_config", _generation_config(checkpoint))
    try:
        if _is_plain(checkpoint) and not (is_false or is_split):
            model = type(empty).from_pretrained(checkpoint.folder, **options)
        else:
            state = {key: _Unread(tensor) for key, tensor in weights.items() if key not in stored.unused}
            # transformers finds a tied tensor on disk only if it is in the checkpoint's own files.
            if scratch or is_false or is_split:
                state |= {name: _Unread(tensor) for name, tensor in tensors.items() if name not in stored.tensors}
            model = type(empty).from_pretrained(None, state_dict=state, **options)
    except (ValueError, ImportError) as error:
        raise ModelError(f"transformers cannot load {checkpoint.name} with these settings: {error}") from error
    for part in (model, model.config):
        part.name_or_path = checkpoint.name
    model._workbench_scratch, model._workbench_origin = scratch, checkpoint.folder
    if ties and not is_false:
        _tie(model, ties, was_split=is_split)
    return model, stored


def _tie(model: Any, ties: list[list[str]], was_split: bool) -> None:
    if was_split:
        set_tied(model, True)
    slots = slots_of(model)
    for first, *others in ties:
        for name in others:
            slots[name].tie_to(slots[first])


@dataclass(frozen=True)
class _Unread:
    """transformers reads each entry of a state dict with `[...]` when its turn comes."""

    tensor: LazyTensor

    def __getitem__(self, everything: object) -> torch.Tensor:
        return self.tensor.copy_to(torch.empty(self.tensor.shape, dtype=self.tensor.dtype, device="cpu"))


def _first_that_fits(
    classes: list[Any], config: Any, checkpoint: Checkpoint, weights: Tensors
) -> tuple[Any, Converted]:
    """An empty model that shares `config`, and the checkpoint's tensors by its names."""
    found, *others = classes
    try:
        with torch.device("meta"):
            empty = found._from_config(config)
    except Exception as error:  # A model's constructor may raise anything at a config that it dislikes.
        raise ModelError(f"{found.__name__} cannot be built from the config of {checkpoint.name}: {error}") from error
    wanted = {name: Spec(tuple(tensor.shape), tensor.dtype) for name, tensor in empty.state_dict().items()}
    stored = to_modules(empty, weights, wanted)
    ties = joined(declared_ties(empty).items(), wanted)
    try:
        require_tensors(empty, wanted, with_ties(stored.tensors, ties), checkpoint.name)
    except CheckpointError:
        if not others:
            raise
        return _first_that_fits(others, config, checkpoint, weights)
    return empty, stored


def _chosen_dtype(checkpoint: Checkpoint, dtype: Any) -> torch.dtype:
    if dtype in (None, "auto"):
        return model_dtype(checkpoint)
    found = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype) or not is_wide_float(found):
        raise WorkbenchError(
            f"dtype={dtype!r} is no dtype for a model. Pass 'auto', 'bfloat16', 'float16' or 'float32'."
        )
    return found


def _apply_settings(config: Any, options: dict[str, Any]) -> None:
    """Move the config's own settings out of `options`."""
    for name in [name for name in options if name not in _PASSED_ON]:
        value = options.pop(name)
        if name in config.sub_configs and isinstance(value, dict) and (inner := getattr(config, name)):
            setattr(config, name, config_from(type(inner), inner.to_dict() | value))
        elif hasattr(config, name):
            setattr(config, name, value)
        else:
            near = suggest(name, [*_PASSED_ON, "offload_folder", "device_map", "revision", *config.to_dict()])
            raise WorkbenchError(f"{name!r} is not a setting of wb.load or of this model.{near or ' Leave it out.'}")


def _classes_of(config: Any, trust_remote_code: bool) -> list[Any]:
    """The class that generates text, then the one that was saved: a model that we cannot compress still loads."""
    import transformers

    saved: Any = getattr(transformers, (config.architectures or [""])[0], None)
    is_known = inspect.isclass(saved) and issubclass(saved, transformers.PreTrainedModel)
    try:
        found = model_class(config, trust_remote_code)
    except ModelError:
        if not is_known:
            raise
        return [saved]
    return [found, saved] if is_known and saved is not found and type(config) is saved.config_class else [found]


def _generation_config(checkpoint: Checkpoint) -> Any:
    from transformers import GenerationConfig

    if checkpoint.folder and (checkpoint.folder / "generation_config.json").exists():
        try:
            return GenerationConfig.from_pretrained(checkpoint.folder)
        except (OSError, ValueError) as error:
            raise ModelError(f"The generation_config.json of {checkpoint.name} is not valid: {error}") from None
    return GenerationConfig.from_model_config(dense_config(checkpoint.config))


def _is_plain(checkpoint: Checkpoint) -> bool:
    """transformers maps such files into memory, and offloads to disk by pointing at them."""
    is_dense = dense_config(checkpoint.config) == checkpoint.config
    return is_dense and checkpoint.folder is not None and weight_files(checkpoint.folder)[-1].endswith(".safetensors")


def _may_use_disk(device_map: Any) -> bool:
    if isinstance(device_map, dict):
        return "disk" in device_map.values()
    return device_map in ("auto", "balanced", "balanced_low_0", "sequential")


def _splits_a_tie(device_map: Any, ties: list[list[str]]) -> bool:
    from transformers.integrations.accelerate import get_device

    return isinstance(device_map, dict) and any(len({get_device(device_map, n) for n in names}) > 1 for names in ties)


Model = TypeVar("Model", bound=nn.Module)


def load_state(model: Model, folder: str | os.PathLike[str]) -> Model:
    """Fill `model` in place from a checkpoint's folder or from one weights file, and return it.

    A name may be absent if it is tied to, or a view of, tensors that are there. Any other gap or misfit is an error,
    raised before anything changes.
    """
    module = unwrapped(model)
    if getattr(module, "hf_quantizer", None) is not None:
        raise ModelError("transformers holds this model in packed form. Load it with wb.load instead.")
    path = as_path(folder)
    checkpoint = Checkpoint(str(path), None, {}, read_shard(path)) if path.is_file() else open_checkpoint(folder)
    slots = slots_of(module)
    wanted = {name: slot.spec for name, slot in slots.items()}
    stored = to_modules(module, with_listed_ties(checkpoint, dense_tensors(checkpoint)), wanted)
    # A model that is built on the meta device has no ties yet but those of its config.
    absent = [pair for pair in declared_ties(module).items() if not set(pair) <= stored.tensors.keys()]
    ties = joined([*actual_ties(slots), *absent], slots)
    tensors = with_ties(stored.tensors, ties)
    if not slots.keys() <= tensors.keys():
        tensors = with_ties(tensors, [names for names in hidden_ties(slots) if agree(names, tensors)])
    require_tensors(module, wanted, tensors, checkpoint.name, optional=covered(slots, tensors))
    _check_sharing(slots, tensors, ties, checkpoint.name)
    if stored.unused:
        message = f"The model has no place for {some(stored.unused)}, which {checkpoint.name} holds."
        warnings.warn(message, WorkbenchWarning, stacklevel=2)
    earlier = compression_of(module)
    state = read_compression(module, checkpoint, stored) if earlier else None
    fill(slots, tensors, ties)
    if earlier and state:  # The earlier scales belong to weights that are gone.
        attach(module, replace(state, extras=state.extras or earlier.extras))
    return model


def _check_sharing(slots: dict[str, Slot], tensors: Tensors, ties: list[list[str]], source: str) -> None:
    remedy = f"but differ in {source}. Separate them first, or let wb.decompress(folder, model=model) do it."
    for names in ties:
        if not agree(names, tensors):
            raise CheckpointError(f"{some(names)} are one tensor in the model, {remedy}")
    if names := conflicts(slots, tensors, ties):
        raise CheckpointError(f"{some(names)} share memory in the model, {remedy}")
