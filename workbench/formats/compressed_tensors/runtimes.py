"""Which compressed-tensors checkpoints vLLM 0.36, SGLang 1.0 and stock transformers load, and why not the others."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from workbench.errors import some
from workbench.formats.interface import Obstacle
from workbench.formats.output_model import Architecture, OutputLayer, OutputModel, Runtime

_SERVED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("mxfp8-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)


class _NoKernel(NamedTuple):
    reason: str
    is_certain: bool = True


def kv_cache_obstacles(model: OutputModel, server: Runtime) -> Iterator[Obstacle]:
    if model.kv_cache is not None and not _is_fp8(model.kv_cache):
        what = f"{server.title} has no KV cache of integers, or of fewer than 8 bits"
        yield Obstacle(what, remedy="Use FP8 in kv_cache_scheme")


def server_obstacles(model: OutputModel, server: Runtime) -> Iterator[Obstacle]:
    """Yield the reasons why vLLM or SGLang would not load the model packed."""
    title, quantized = server.title, model.quantized
    yield from kv_cache_obstacles(model, server)
    if fused := _fused_with_different_schemes(model):
        what = f"{title} fuses {_names(fused)}, and cannot load them under different schemes"
        first = next(layer for layer in fused if layer.scheme is not None)
        yield Obstacle(what, remedy="Give them one", layer=first.name, setting="targets")
    yield from _kernel_obstacles(model, server)
    for layer in quantized:
        if layer.is_tied:
            what = f"{title} cannot load {layer.name} quantized while it is the head too"
            yield Obstacle(what, layer=layer.name, setting="keep_tied")
    if server.name == "sglang" and (embeddings := [layer for layer in quantized if layer.role == "embedding"]):
        what = f"{title} cannot load the quantized table {_names(embeddings)}"
        yield Obstacle(what, layer=embeddings[0].name, setting="targets")
    if reshaped := next((layer for layer in quantized if layer.reshaped), None):
        what = "cannot load this model's experts" if reshaped.stacked else "is not known to load Conv1D layers"
        yield Obstacle(f"{title} {what} packed", layer=reshaped.name, setting="scheme", is_certain=reshaped.stacked)


def _fused_with_different_schemes(model: OutputModel) -> Sequence[OutputLayer]:
    """Return the first such layers, or none. Servers also fuse all the experts of a block."""
    experts: dict[int | None, list[OutputLayer]] = {}
    for layer in model.layers:
        if layer.role == "expert":
            experts.setdefault(layer.block, []).append(layer)
    return next((fused for fused in (*model.siblings, *experts.values()) if _differ_in_scheme(fused)), ())


def _kernel_obstacles(model: OutputModel, server: Runtime) -> Iterator[Obstacle]:
    unserved: dict[_NoKernel, list[OutputLayer]] = {}
    for group in model.groups:
        # Experts have kernels of their own, so a group's first expert and its first other layer stand for it.
        for layer in {layer.role == "expert": layer for layer in reversed(group)}.values():
            if no_kernel := _missing_kernel(layer, server):
                unserved.setdefault(no_kernel, []).append(layer)
    for (reason, is_certain), layers in unserved.items():
        labels = some(dict.fromkeys(str(layer.label) for layer in layers))
        what = f"{server.title} {'cannot' if is_certain else 'may not'} load {labels}: {reason}"
        yield Obstacle(what, layer=layers[0].name, setting="scheme", is_certain=is_certain)


def _missing_kernel(layer: OutputLayer, server: Runtime) -> _NoKernel | None:
    """vLLM has more kernels on some GPUs than on others, so many reasons are certain only for SGLang."""
    scheme, is_sglang = layer.scheme, server.name == "sglang"
    weights, inputs = scheme.weights, scheme.input_activations
    if weights is None or scheme.output_activations:
        return _NoKernel("its kernels quantize weights, or weights and inputs", weights is None or is_sglang)
    if scheme.format not in _SERVED_FORMATS:
        return _NoKernel(f"it has no kernels for {scheme.format} on most GPUs", is_sglang)
    if weights.scale_dtype:
        return None
    if weights.type == "float":
        return _missing_fp8_kernel(weights)
    if weights.strategy == "block":
        return _NoKernel("its block kernels are for FP8")
    if inputs is None or scheme.format == "pack-quantized":
        if weights.num_bits not in server.widths:
            return _NoKernel("its usual integer kernels are for 4 and 8 bits", is_sglang)
        if weights.strategy == "tensor" or (weights.group_size or 32) < 32:
            return _NoKernel(
                "its kernels for packed integers take a scale for each channel, or for groups of 32, 64 or 128"
            )
        if inputs:
            return _NoKernel("only some of its kernels quantize the inputs of packed integers", is_sglang)
        return None
    if inputs.num_bits < 8 or inputs.type != "int" or weights.num_bits < 8:
        return _NoKernel("its usual kernels for integer activations take 8 bits on both sides", is_sglang)
    if not weights.symmetric or weights.group_size:
        return _NoKernel("its W8A8 kernels take symmetric weights, with a scale for each channel or one for all")
    if layer.role == "expert" and is_sglang:
        return _NoKernel("it has no GPU kernel for W8A8 experts")
    return None


def _missing_fp8_kernel(weights: Any) -> _NoKernel | None:
    if weights.strategy == "group":
        return _NoKernel("its FP8 kernels take a scale for each channel, each block or the whole matrix")
    if weights.strategy == "block" and list(weights.block_structure) != [128, 128]:
        return _NoKernel("its block kernels are for 128x128", is_certain=False)
    return None


def transformers_obstacles(model: OutputModel) -> Iterator[Obstacle]:
    """Yield the reasons why stock transformers would not load the model packed."""
    if not model.is_quantized:
        return
    if not expands_on_load(model):
        if embeddings := list(filter(_is_packed_embedding, model.quantized)):
            hint = "" if embeddings[0].is_tied else ", as it does an 8-bit table"
            yield _cannot_load(f"the packed table {_names(embeddings)} beside other schemes{hint}", embeddings[0])
        if _initialiser_reads_packed(model):
            yield _cannot_load("this model packed in this way, since its initialiser reads weights")
        if (loader := model.architecture.bypassing_loader) and model.quantized:
            what = f"{loader} runs packed weights only under a single scheme that leaves activations alone"
            yield Obstacle(what, layer=model.quantized[0].name, setting="scheme")
    if reshaped := [layer for layer in model.quantized if layer.reshaped]:
        kind = "Conv1D layers" if reshaped[0].transposed else "this model's experts"
        yield _cannot_load(f"{kind} packed ({_names(reshaped)})", reshaped[0])
    yield from _class_obstacles(model.architecture, model.quantized)
    yield from _expert_obstacles(model)


def refuses_config(architecture: Architecture) -> bool:
    """Return whether transformers fails on this class under any `quantization_config`, even with dense weights."""
    # Experts that it fuses and then splits do load, through the group `config.PLAIN_EXPERTS`.
    split_linears = [part for part in architecture.split_weights if "experts." not in part]
    return any(_class_obstacles(replace(architecture, split_weights=split_linears), quantized=()))


def expands_on_load(model: OutputModel) -> bool:
    """Return whether the config must set `dequantize`, which has transformers expand every weight as it loads.

    That is its only way to read some checkpoints, and it works only under a single scheme for weights alone.
    """
    if len(model.groups) != 1 or model.kv_cache is not None or model.quantized[0].rounds_activations:
        return False
    # It cannot both split and expand, and it takes a module whose name ends in "weight" for the parameter.
    if model.architecture.split_weights or any("weight." in f"{layer.name}." for layer in model.quantized):
        return False
    return (
        any(map(_is_packed_embedding, model.quantized))
        or _decodes_to_other_dtype(model)
        or model.architecture.bypassing_loader is not None
        or _initialiser_reads_packed(model)
    )


def needs_bfloat16(model: OutputModel) -> bool:
    """Return whether transformers runs the checkpoint only if its config asks for that dtype."""
    return _decodes_to_other_dtype(model) and not expands_on_load(model)


def loads_experts(scheme: Any) -> bool:
    if any(args and args.dynamic is not True for args in (scheme.input_activations, scheme.output_activations)):
        return False
    if _is_fp8(scheme.weights):
        return scheme.weights.strategy in ("tensor", "channel")
    return bool(scheme.format == "pack-quantized" and scheme.weights.symmetric)


def _class_obstacles(architecture: Architecture, quantized: Sequence[OutputLayer]) -> Iterator[Obstacle]:
    if architecture.replaces_experts:
        yield _cannot_load("this model's experts beside quantized layers")
    if architecture.model_type == "ctrl" and architecture.dtype != torch.float32:
        yield _cannot_load("CTRL packed in 16 bits, since its positions then stay in float32")
    for part in architecture.split_weights:
        if not any(re.search(f"{part}$", f"{layer.name}.weight") for layer in quantized):
            yield _cannot_load(f"this model packed while {part} is not, since it splits that from a larger weight")


def _expert_obstacles(model: OutputModel) -> Iterator[Obstacle]:
    """These concern the experts that the files hold apart, and that transformers fuses as it loads them."""
    experts = [layer for layer in model.layers if layer.is_in_experts and not layer.stacked]
    first = next((layer for layer in experts if layer.scheme is not None), None)
    if first is None:
        return
    if _differ_in_scheme(experts):
        yield _cannot_load("experts that differ in their schemes", first)
    elif not loads_experts(first.scheme):
        loaded = "symmetric packed integers (W4A16, W8A16) and FP8 by tensor or channel, without calibrated scales"
        yield _cannot_load(f"experts stored as {first.label}; it reads {loaded}", first)


def _cannot_load(what: str, layer: OutputLayer | None = None) -> Obstacle:
    return Obstacle(f"transformers cannot load {what}", layer=layer.name if layer else None, setting="scheme")


def _decodes_to_other_dtype(model: OutputModel) -> bool:
    """The library decodes the FP4 and MX formats to bfloat16, whatever dtype the model runs in."""
    grids = (group[0].scheme.weights for group in model.groups)
    return model.architecture.dtype != torch.bfloat16 and any(grid and grid.scale_dtype for grid in grids)


def _initialiser_reads_packed(model: OutputModel) -> bool:
    """Experts and Conv1D layers do not count, because they keep an attribute `weight`."""
    linears = (layer for layer in model.quantized if layer.role != "expert" and not layer.reshaped)
    return model.architecture.initialiser_reads(tuple(layer.name for layer in linears if "pack" in layer.scheme.format))


def _is_packed_embedding(layer: OutputLayer) -> bool:
    return layer.role == "embedding" and "pack" in layer.scheme.format


def _is_fp8(args: Any) -> bool:
    return bool(args and args.type == "float" and args.num_bits == 8)


def _differ_in_scheme(layers: Sequence[OutputLayer]) -> bool:
    return len({layer.label for layer in layers}) > 1


def _names(layers: Sequence[OutputLayer]) -> str:
    return some(layer.name for layer in layers)
