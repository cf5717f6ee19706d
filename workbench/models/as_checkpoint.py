"""Viewing a loaded model as the checkpoint that saving it would give, and undoing transformers' own quantization."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.errors import ModelError, WorkbenchError, some, warn
from workbench.formats.compressed_tensors.config import reshapings
from workbench.formats.config import TIES, dense_config, is_wide_float, ties_by_files
from workbench.formats.reading import dense_tensors
from workbench.formats.reshaping import as_matrices
from workbench.models.adapters.loaded import has_adapter, without_adapter
from workbench.models.adapters.merging import merged
from workbench.models.conversion import to_files
from workbench.models.offload import Slot, is_pretrained, offloaded_values, slots_of, unwrapped
from workbench.models.provenance import (
    Compression,
    compression_of,
    is_its_folder,
    is_unchanged,
    merge_of,
    origin_folder,
    origin_warnings,
    scales_of,
)
from workbench.models.sharing import actual_ties, declared_ties, hidden_ties, merged_groups, same_values
from workbench.models.skeleton import as_transformers_reads, build_skeleton, config_from, empty_model, untied
from workbench.storage.lazy import Spec, Tensors, in_memory
from workbench.storage.side_files import GENERATION_CONFIG, RECORD, Files, read_files, side_files, without_run
from workbench.storage.source import Checkpoint, open_weights

FILLED_FROM = "_workbench_filled_from"
"""The attribute of a model that holds the folders whose weights were decompressed into it."""

_Packing = dict[str, Tensors]
"""For each weight that bitsandbytes holds, the tensors that its layer saves for it."""

_NO_RECORD = b"{}"
_QUANTIZED_TENSORS = ("weight_", "input_", "output_", "q_", "k_", "v_")
_QUANTIZATION_PARTS = ("_scale", "_zero_point", "_packed", "_shape", "_g_idx")


def checkpoint_of(model: nn.Module, once: bool = False) -> Checkpoint:
    """A checkpoint whose tensors are read from the model on demand, so the model must not change meanwhile.

    A transformers model's active adapters are merged into them. With `once`, weights that are mapped from a file and
    have not been used yet do not stay in memory.
    """
    model = unwrapped(model)
    for name, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise ModelError(
                f"{name or type(model).__name__} has extra state, which a checkpoint of tensors cannot hold. "
                "Register it as a buffer, or use torch.save."
            )
    compression = compression_of(model)
    if not is_pretrained(model):
        return _with_compression(_plain_checkpoint(model, once), compression)
    packing = _bitsandbytes_state(model)
    slots = slots_of(model)
    if has_adapter(model):
        return _merged_checkpoint(model, slots, packing, compression, once)
    checkpoint = _with_compression(_pretrained_checkpoint(model, slots, packing, compression, once), compression)
    return replace(checkpoint, record=_record_of(model, checkpoint, compression))


def takes_dense_weights(model: nn.Module) -> bool:
    """Whether a checkpoint can be put into the model. An adapter or bitsandbytes' layers would be in the way."""
    model = unwrapped(model)
    return not (is_pretrained(model) and has_adapter(model)) and _quantization_method(model) != "bitsandbytes"


def _merged_checkpoint(
    model: Any, slots: dict[str, Slot], packing: _Packing, compression: Compression | None, once: bool
) -> Checkpoint:
    parts = without_adapter(model, slots)
    # The merged weights do not lie on the grids of the base.
    compression = replace(compression, quantization=None, scales={}) if compression else None
    base = _pretrained_checkpoint(model, parts.slots, packing, compression, once, parts.copies)
    base = replace(_with_compression(base, compression), record=_NO_RECORD)
    config = config_from(type(model.config), as_transformers_reads(dense_config(base.config)))
    return merged(base, empty_model(type(model), config, base.name), parts.adapter)


def _plain_checkpoint(model: nn.Module, once: bool) -> Checkpoint:
    """Its config lists the ties, since the module that later loads the checkpoint may not have them."""
    slots = slots_of(model)
    heads = {f"{prefix}.{name}" for prefix, module in model.named_modules() for name in declared_ties(module)}
    heads_last = sorted(slots, key=heads.__contains__)
    groups = merged_groups([*actual_ties(slots), *hidden_ties(slots, untraced=True)], heads_last)
    ties = {name: first for first, *others in groups for name in others}
    tensors = {name: slot.read(once) for name, slot in slots.items() if name not in ties}
    return Checkpoint(type(model).__name__, None, {TIES: ties}, tensors)


def _pretrained_checkpoint(
    model: Any,
    slots: dict[str, Slot],
    packing: _Packing,
    compression: Compression | None,
    once: bool,
    copies: Collection[str] = (),
) -> Checkpoint:
    """`copies` are the names that an adapter trains apart from their ties, so that equal values do not show a tie."""
    quantization = _stock_quantization_config(model)
    config = _config_of(model, slots)
    ties = declared_ties(model)
    holding = {a: b for a, b in ties.items() if _tie_holds(slots.get(a), slots.get(b), {a, b}.isdisjoint(copies))}
    if holding != ties:
        config, ties = untied(config), holding if ties_by_files(model.config.model_type) else {}

    left_out = {name for name in ties if not (compression and compression.has_scales(name))}
    left_out.update(getattr(model, "_keys_to_ignore_on_save", None) or ())
    if quantization:
        config["quantization_config"] = quantization
        # The first forward pass of a quantized model unpacks its weights, and leaves their shapes behind.
        left_out.update(f"{name}_shape" for name in slots)
    held: Tensors = {}
    for name, slot in slots.items():
        if parts := packing.get(slot.name):
            held |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
        elif name not in left_out:
            held[name] = slot.read(once)
    tensors = to_files(model, held, compression.keys if compression else {})
    folder = origin_folder(model)
    if folder and compression is None:
        tensors |= _left_behind(model, folder, tensors, is_quantized=quantization is not None)
    name = str(model.name_or_path or type(model).__name__)
    return Checkpoint(name, folder, config, tensors, model=model, merge=merge_of(model))


def _config_of(model: Any, slots: dict[str, Slot]) -> dict[str, Any]:
    """The contents of the config.json that `save_pretrained` would write for dense weights."""
    config = json.loads(model.config.to_json_string())
    for key in ("quantization_config", "compression_config", "transformers_weights", "_is_quantized"):
        config.pop(key, None)
    for custom in (model, model.config):
        if custom._auto_class is not None:
            reference = f"{type(custom).__module__.rpartition('.')[2]}.{type(custom).__name__}"
            config["auto_map"] = {**config.get("auto_map", {}), custom._auto_class: reference}
    dtypes = (slot.spec.dtype for slot in slots.values() if isinstance(slot.tensor, nn.Parameter))
    if dtype := next(filter(is_wide_float, dtypes), None):
        config["dtype"] = str(dtype).removeprefix("torch.")
    config["architectures"] = [type(model).__name__]
    return dict(sorted(config.items()))


def _tie_holds(copy: Slot | None, original: Slot | None, by_values: bool) -> bool:
    """Offloading and moves between devices separate tied tensors, so equal values count as a tie if `by_values`."""
    if copy is None or original is None:
        return copy is original
    if not copy.has_values or set(copy.identities()) & set(original.identities()):
        return True
    return by_values and same_values(copy.read(), original.read())


def _left_behind(model: Any, folder: Path, held: Tensors, is_quantized: bool) -> Tensors:
    """What `from_pretrained` dropped: tensors that the class has no place for, and the scales of fused experts."""
    try:
        source = open_weights(folder)
        is_same_class = as_transformers_reads(source.config).get("architectures") == [type(model).__name__]
        if not is_same_class or source.tensors.keys() <= held.keys():
            return {}
        weights = dense_tensors(source)
        extra_keys = build_skeleton(source, like=model).extra_keys
        scales = scales_of(source) if is_quantized else {}
    except WorkbenchError:  # The model is whole without its files, which may have changed or gone since.
        return {}
    dropped = {key: weights[key] for key in extra_keys if key not in held}
    for key, scale in scales.items():
        layer = key.rpartition(".")[0]
        if (f"{layer}.weight" in held or f"{layer}.weight" in dropped) and f"{layer}.weight_scale" not in held:
            dropped[key] = in_memory(scale)
    return dropped


def _with_compression(checkpoint: Checkpoint, compression: Compression | None) -> Checkpoint:
    """The checkpoint with the quantization config and the scales that were attached to its model."""
    if compression is None:
        return checkpoint
    scales: dict[str, Tensors] = defaultdict(dict)
    for key, scale in compression.scales.items():
        scales[key.rpartition(".")[0]][key] = in_memory(scale)
    held = as_matrices(checkpoint.tensors, reshapings(compression.quantization))
    held |= {key: in_memory(extra) for key, extra in compression.extras.items()}
    tensors: Tensors = {}
    for key, tensor in held.items():  # Each layer's scales follow its first tensor.
        tensors |= {key: tensor, **scales.pop(key.rpartition(".")[0], {})}

    stored = set(compression.keys.values())
    lost = [layer for layer in scales if f"{layer}.weight_scale" in scales[layer] and f"{layer}.weight" in stored]
    if lost:
        raise ModelError(
            f"The quantized layers {some(lost)} are no longer in the model under those names. "
            "If it has adapters, merge them first; to change its structure, start from wb.decompress."
        )
    for remaining in scales.values():
        tensors |= remaining
    config = dict(checkpoint.config)
    if compression.quantization:
        config["quantization_config"] = compression.quantization
    return replace(checkpoint, config=config, tensors=tensors, record=compression.side_files.get(RECORD))


def _record_of(model: nn.Module, checkpoint: Checkpoint, compression: Compression | None) -> bytes:
    """The record of the run that made the model, as far as it still holds."""
    if compression and RECORD in compression.side_files:
        record = compression.side_files[RECORD]
        return record if is_unchanged(model) else _marked_as_changed(record)
    if not compression and checkpoint.folder and (checkpoint.folder / RECORD).is_file():
        record = (checkpoint.folder / RECORD).read_bytes()
        return record if is_its_folder(model, checkpoint) else _marked_as_changed(record)
    return _NO_RECORD


def _marked_as_changed(record: bytes) -> bytes:
    """Weights that have changed since their run have no original, and their quality is not known."""
    try:
        entries = json.loads(record)
        entries["source"]["is_changed"] = True
    except (ValueError, RecursionError, KeyError, TypeError):
        return record
    return json.dumps(entries | {"original": None, "measured_against": None, "quality": None}).encode()


def side_files_of(model: nn.Module) -> Files:
    """A model's tokenizer, card, run record and the like, with its generation settings as they are now."""
    model, files = unwrapped(model), Files()
    if compression := compression_of(model):
        files |= compression.side_files
    elif is_pretrained(model):
        files |= side_files(origin_folder(model))
        warn(origin_warnings(model))
    if is_pretrained(model):
        files = (without_run(files) if has_adapter(model) else files) | _generated_files(model)
    return files


def _generated_files(model: Any) -> Files:
    """The generation config and the custom code that `save_pretrained` would write."""
    from transformers.dynamic_module_utils import custom_object_save

    with tempfile.TemporaryDirectory(prefix="workbench-model-") as name:
        folder = Path(name)
        if model.can_generate() and model.generation_config is not None:
            model.generation_config.to_json_file(folder / GENERATION_CONFIG, keys_to_pop=["compile_config"])
        for custom in (model, model.config):
            if custom._auto_class is not None:
                custom_object_save(custom, folder)
        return read_files(folder)


def origin_of(model: nn.Module) -> Path | None:
    """The folder that any module was loaded from, if that is known."""
    model = unwrapped(model)
    return origin_folder(model) if is_pretrained(model) else None


def source_folders(model: nn.Module) -> list[Path]:
    """The folders that the model came from or still reads, which an output must never replace."""
    model = unwrapped(model)
    offloaded = (slot.file.parent for slot in slots_of(model).values() if slot.file)
    merged_from = [merge.adapter_folder, merge.base_folder] if (merge := merge_of(model)) else []
    folders = [origin_of(model), *merged_from, *vars(model).get(FILLED_FROM, ()), *offloaded]
    return list(dict.fromkeys(filter(None, folders)))


# A quantized checkpoint that transformers has loaded has an `hf_quantizer`, and modules with packed weights and scales.


def _quantization_method(model: nn.Module) -> str | None:
    quantizer = getattr(model, "hf_quantizer", None)
    method = quantizer and quantizer.quantization_config.to_dict().get("quant_method")
    return getattr(method, "value", method)


def _bitsandbytes_state(model: nn.Module) -> _Packing:
    """A layer may have reordered its codes for its kernel, and only its state dict has them as they are stored."""
    packing = {}
    for name, layer in model.named_modules():
        if type(layer._parameters.get("weight")).__name__ in ("Params4bit", "Int8Params"):
            state = {part: tensor for part, tensor in layer.state_dict().items() if part != "bias"}
            if state["weight"].is_meta:
                raise ModelError(f"{name} is quantized and offloaded, so it cannot be read. Pass the model's folder.")
            packing[f"{name}.weight"] = {part: in_memory(x.as_subclass(torch.Tensor)) for part, x in state.items()}
    return packing


def _stock_quantization_config(model: nn.Module) -> dict[str, Any] | None:
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is None:
        return None
    method = _quantization_method(model)
    if method == "bitsandbytes":
        return dict(json.loads(quantizer.quantization_config.to_json_string(use_diff=False)))
    if method != "compressed-tensors":
        raise ModelError(
            f"transformers holds this model quantized with {method}, in a form that cannot be read. "
            "Pass its folder or its Hub id instead."
        )
    config = quantizer.compressor.quantization_config
    return None if config is None else {**config.model_dump(mode="json"), "quantization_status": "compressed"}


def dense_specs(model: Any, specs: Mapping[str, Spec]) -> dict[str, Spec]:
    """What the `specs` of a model's tensors will be after `remove_stock_quantization`."""
    if getattr(getattr(model, "hf_quantizer", None), "use_fp8_kernel", False):
        raise ModelError("This model runs on FP8 kernels. Load it with wb.load, or without use_optimized_inference.")
    dense = dict(specs)
    for name, module in _quantized_modules(model).items():
        for attribute in _quantization_parameters(module):
            del dense[f"{name}.{attribute}"]
        if weight := _dense_weight(model, module):
            dense[f"{name}.weight"] = weight
    return dense


def remove_stock_quantization(model: Any) -> list[str]:
    """Remove transformers' quantization. Returns the names of the weights that were packed, which are now empty."""
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is None:
        return []
    emptied = []
    for name, module in _quantized_modules(model).items():
        parameters = offloaded_values(module._parameters)
        stored = parameters.get("weight_packed", parameters.get("weight"))
        for attribute in _quantization_parameters(module):
            del parameters[attribute]
        weight = _dense_weight(model, module)
        if weight and stored.dtype != weight.dtype:
            emptied.append(f"{name}.weight")
            parameters["weight"] = nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype, device=stored.device))
        # Without a scheme, the forward and the cache that compressed-tensors put in pass everything through.
        del module.quantization_scheme, module.quantization_status
    quantizer.compressor.remove_decompression_hook(model)
    quantizer.remove_quantization_config(model)
    return emptied


def _quantized_modules(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "quantization_scheme")}


def _quantization_parameters(module: nn.Module) -> list[str]:
    names = offloaded_values(module._parameters)
    return [name for name in names if name.startswith(_QUANTIZED_TENSORS) and name.endswith(_QUANTIZATION_PARTS)]


def _dense_weight(model: Any, module: nn.Module) -> Spec | None:
    """The spec of a quantized layer's weight before it was packed. An attention module has none."""
    dtype = getattr(torch, model.config.dtype) if isinstance(model.config.dtype, str) else model.config.dtype
    if isinstance(module, nn.Embedding):
        return Spec((module.num_embeddings, module.embedding_dim), dtype)
    return Spec((module.out_features, module.in_features), dtype) if isinstance(module, nn.Linear) else None
