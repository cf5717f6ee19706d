"""A loaded model seen as the checkpoint that saving it would give."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.errors import ModelError, some, warn
from workbench.formats.compressed_tensors.config import TIES, as_matrices, reshapings
from workbench.models.conversion import to_files
from workbench.models.offload import Slot, is_pretrained, slots_of, unwrapped
from workbench.models.provenance import (
    Compression,
    compression_of,
    doubts_of_origin,
    has_remembered_values,
    is_its_folder,
    left_behind,
    origin_folder,
    without_original,
)
from workbench.models.sharing import actual_ties, declared_ties, hidden_ties, joined, same_values
from workbench.models.skeleton import untied
from workbench.storage.lazy import Spec, Tensors, in_memory
from workbench.storage.side_files import GENERATION_CONFIG, RECORD, Files, read_files, side_files
from workbench.storage.source import Checkpoint

_PREFIXES = ("weight_", "input_", "output_", "q_", "k_", "v_")


def stock_quantization(model: nn.Module) -> dict[str, Any] | None:
    """The `quantization_config` of the files that such a model came from."""
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is None:
        return None
    settings = quantizer.quantization_config.to_dict()
    if (method := settings.get("quant_method")) != "compressed-tensors":
        raise ModelError(
            f"This model is quantized with {getattr(method, 'value', method)}, whose weights cannot be read. "
            "Load its 16-bit release instead."
        )
    config = quantizer.compressor.quantization_config
    return None if config is None else {**config.model_dump(mode="json"), "quantization_status": "compressed"}


def dense_specs(model: Any, specs: Mapping[str, Spec]) -> dict[str, Spec]:
    """The tensors that the model has after `strip`."""
    if getattr(getattr(model, "hf_quantizer", None), "use_fp8_kernel", False):
        raise ModelError("This model runs on FP8 kernels. Load it with wb.load, or without use_optimized_inference.")
    dense = dict(specs)
    for name, module in _quantized_modules(model).items():
        for attribute in _added_parameters(module):
            del dense[f"{name}.{attribute}"]
        if shape := _weight_shape(module):
            dense[f"{name}.weight"] = Spec(shape, _dtype(model))
    return dense


def strip(model: Any) -> list[str]:
    """Make it an ordinary model. Returns the names of the weights that were packed, which now hold no values."""
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is None:
        return []
    emptied = []
    for name, module in _quantized_modules(model).items():
        parameters = _parameters(module)
        stored = parameters.get("weight_packed", parameters.get("weight"))
        for attribute in _added_parameters(module):
            del parameters[attribute]
        if (shape := _weight_shape(module)) and stored.dtype != _dtype(model):
            emptied.append(f"{name}.weight")
            parameters["weight"] = nn.Parameter(torch.empty(shape, dtype=_dtype(model), device=stored.device))
        # Without a scheme, the forward and the cache that compressed-tensors put in pass everything through.
        del module.quantization_scheme, module.quantization_status
    quantizer.compressor.remove_decompression_hook(model)
    quantizer.remove_quantization_config(model)
    return emptied


def _quantized_modules(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "quantization_scheme")}


def _parameters(module: nn.Module) -> Any:
    return getattr(module._parameters, "offloaded_values", module._parameters)


def _added_parameters(module: nn.Module) -> list[str]:
    endings = ("_scale", "_zero_point", "_packed", "_shape", "_g_idx")
    return [name for name in _parameters(module) if name.startswith(_PREFIXES) and name.endswith(endings)]


def _weight_shape(module: nn.Module) -> tuple[int, int] | None:
    if isinstance(module, nn.Embedding):
        return module.num_embeddings, module.embedding_dim
    return (module.out_features, module.in_features) if isinstance(module, nn.Linear) else None


def _dtype(model: Any) -> torch.dtype:
    dtype = model.config.dtype
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype


FILLED_FROM = "_workbench_filled_from"
"""The attribute of a model that has the folder whose weights were decompressed into it."""
_NO_RECORD = b"{}"


def checkpoint_of(model: nn.Module, once: bool = False) -> Checkpoint:
    """Nothing is copied: tensors are read from the model when they are asked for, so it must not change meanwhile.

    With `once`, weights that are mapped from a file and have not been used yet do not stay in memory.
    """
    model = unwrapped(model)
    _require_plain_state(model)
    slots, state = slots_of(model), compression_of(model)
    if not is_pretrained(model):
        return _with_state(_plain_checkpoint(model, slots, once), state)

    quantization, config, ties = stock_quantization(model), _config_of(model), declared_ties(model)
    if not _all_hold(ties, slots):
        config, ties = untied(config), {}
    left_out = {name for name in ties if not (state and state.has_scales(name))}
    left_out |= set(getattr(model, "_keys_to_ignore_on_save", None) or ())
    # The first forward pass of a quantized model unpacks its weights, and leaves their shapes behind.
    left_out |= {name for name in slots if quantization and name.endswith("_shape") and name[:-6] in slots}
    held = {name: slot.read(once) for name, slot in slots.items() if name not in left_out}
    tensors, folder = to_files(model, held, state.keys if state else {}), origin_folder(model)
    if quantization:
        config["quantization_config"] = quantization
    if state is None:
        tensors |= left_behind(model, folder, tensors, is_quantized=quantization is not None)
    found = _with_state(Checkpoint(str(model.name_or_path or type(model).__name__), folder, config, tensors), state)
    return replace(found, record=_record_of(model, found, state), model=model)


def _record_of(model: nn.Module, checkpoint: Checkpoint, state: Compression | None) -> bytes:
    """That of the run that made it, as far as that still holds."""
    if state:
        record = state.side_files.get(RECORD)
        return _NO_RECORD if record is None else record if has_remembered_values(model) else without_original(record)
    if not (checkpoint.folder and (checkpoint.folder / RECORD).is_file()):
        return _NO_RECORD
    record = (checkpoint.folder / RECORD).read_bytes()
    return record if is_its_folder(model, checkpoint) else without_original(record)


def side_files_of(model: nn.Module) -> Files:
    """Its tokenizer, card, run record and the like, and its generation settings as they are now."""
    model, files = unwrapped(model), Files()
    if state := compression_of(model):
        files |= state.side_files
    elif is_pretrained(model):
        files |= side_files(origin_folder(model))
        warn(doubts_of_origin(model))
    if is_pretrained(model):
        with tempfile.TemporaryDirectory(prefix="workbench-model-") as folder:
            _write_own_files(model, Path(folder))
            files |= read_files(Path(folder))
    return files


def origin_of(model: nn.Module) -> Path | None:
    """The folder that any module was loaded from, if that is known."""
    return origin_folder(unwrapped(model)) if is_pretrained(unwrapped(model)) else None


def source_folders(model: nn.Module) -> list[Path]:
    """The folders that the model came from or still reads, which an output must never replace."""
    model = unwrapped(model)
    offloaded = (slot.file.parent for slot in slots_of(model).values() if slot.file)
    origins = [origin_of(model), vars(model).get(FILLED_FROM), *offloaded]
    return list(dict.fromkeys(filter(None, origins)))


def _write_own_files(model: Any, folder: Path) -> None:
    from transformers.dynamic_module_utils import custom_object_save

    if model.can_generate() and model.generation_config is not None:
        model.generation_config.to_json_file(folder / GENERATION_CONFIG, keys_to_pop=["compile_config"])
    for custom in (model, model.config):
        if custom._auto_class is not None:
            custom_object_save(custom, folder)


def _config_of(model: Any) -> dict[str, Any]:
    config = json.loads(model.config.to_json_string())
    for key in ("quantization_config", "compression_config", "transformers_weights", "_is_quantized"):
        config.pop(key, None)
    for custom in (model, model.config):
        if custom._auto_class is not None:
            reference = f"{type(custom).__module__.rpartition('.')[2]}.{type(custom).__name__}"
            config["auto_map"] = {**config.get("auto_map", {}), custom._auto_class: reference}
    dtypes = (slot.spec.dtype for slot in slots_of(model).values() if isinstance(slot.tensor, nn.Parameter))
    if dtype := next((dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1), None):
        config["dtype"] = str(dtype).removeprefix("torch.")
    return dict(sorted({**config, "architectures": [type(model).__name__]}.items()))


def _all_hold(ties: dict[str, str], slots: dict[str, Slot]) -> bool:
    """Offloading and moves between devices part tied tensors, so equal values count as a tie."""

    def holds(copy: Slot | None, original: Slot | None) -> bool:
        if copy is None or original is None:
            return copy is original
        if not copy.has_values or set(copy.identities()) & set(original.identities()):
            return True
        return same_values(copy.read(), original.read())

    return all(holds(slots.get(copy), slots.get(original)) for copy, original in ties.items())


def _plain_checkpoint(model: nn.Module, slots: dict[str, Slot], once: bool) -> Checkpoint:
    """A module that has no config gets one that lists its ties, as the module that loads them may not show them."""
    heads = {
        f"{prefix}.{name}"
        for prefix, module in model.named_modules()
        if is_pretrained(module)
        for name in declared_ties(module)
    }
    groups = joined([*actual_ties(slots), *hidden_ties(slots, untraced=True)], sorted(slots, key=heads.__contains__))
    ties = {name: first for first, *others in groups for name in others}
    tensors = {name: slot.read(once) for name, slot in slots.items() if name not in ties}
    return Checkpoint(type(model).__name__, None, {TIES: ties}, tensors)


def _with_state(checkpoint: Checkpoint, state: Compression | None) -> Checkpoint:
    if state is None:
        return checkpoint
    tensors: Tensors = {}
    scales: dict[str, Tensors] = {}
    for key, scale in state.scales.items():
        scales.setdefault(key.rpartition(".")[0], {})[key] = in_memory(scale)
    held = as_matrices(checkpoint.tensors, reshapings(state.quantization))
    for key, tensor in (held | {key: in_memory(extra) for key, extra in state.extras.items()}).items():
        tensors |= {key: tensor, **scales.pop(key.rpartition(".")[0], {})}
    stored = set(state.keys.values())
    if lost := [
        layer for layer, found in scales.items() if f"{layer}.weight_scale" in found and f"{layer}.weight" in stored
    ]:
        raise ModelError(
            f"The quantized layers {some(lost)} are no longer in the model under those names. "
            "If it has adapters, merge them first; to change its structure, start from wb.decompress."
        )
    tensors |= {key: scale for found in scales.values() for key, scale in found.items()}
    quantization = {"quantization_config": state.quantization} if state.quantization else {}
    config, record = {**checkpoint.config, **quantization}, state.side_files.get(RECORD)
    return Checkpoint(checkpoint.name, checkpoint.folder, config, tensors, record=record)


def _require_plain_state(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise ModelError(
                f"{name or type(model).__name__} has extra state, which a checkpoint of tensors cannot hold. "
                "Register it as a buffer, or use torch.save."
            )
