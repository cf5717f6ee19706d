"""A checkpoint in the form that was asked for: packed, dense or with bitmasks. No weight is held, only described."""

from dataclasses import dataclass, field
from typing import Any

from workbench.errors import Notice, WorkbenchError, some
from workbench.formats.bitmask import LEAST_ZEROS, with_bitmasks, without_bitmasks
from workbench.formats.compressed_tensors.config import (
    Config,
    dense_config,
    is_table,
    is_tied,
    model_dtype,
    quantization_config,
    with_plain_experts,
)
from workbench.formats.compressed_tensors.decoding import (
    WEIGHT_PARTS,
    QuantizedLayer,
    Storage,
    quantized_layers,
    scale_reader,
)
from workbench.formats.compressed_tensors.encoding import packed_parts, packing_scheme
from workbench.formats.dense import activation_args, activation_only, activation_tensors, dense_tensors, matrix_tensors
from workbench.storage.lazy import Tensors
from workbench.storage.source import Checkpoint

_DENSE_ONLY_WITHOUT_CONFIG = {
    *("llama4", "llama4_text"),  # A quantization_config gives them other experts.
    *("hrm_text", "inkling_mm_model", "molmo2", "molmo3", "qianfan_ocr", "unlimited_ocr"),  # Split as they load.
    "ctrl",  # Its positions stay in float32.
}


@dataclass
class Form:
    tensors: Tensors
    config: Config
    notices: list[Notice] = field(default_factory=list)
    off_grid: set[str] = field(default_factory=set)
    """Layers that packing changed; it fills as the tensors are read."""


def check_options(save_compressed: bool, sparse_format: str | None) -> None:
    if sparse_format not in (None, "bitmask"):
        raise WorkbenchError(f"sparse_format={sparse_format!r} is unknown. Pass 'bitmask', or leave it out.")
    if sparse_format and not save_compressed:
        raise WorkbenchError(
            "save_compressed=False writes dense weights, which have no sparse_format. Drop one of them."
        )


def form_of(checkpoint: Checkpoint, save_compressed: bool = True, sparse_format: str | None = None) -> Form:
    check_options(save_compressed, sparse_format)
    form = _packed(checkpoint) if save_compressed else _dense(checkpoint)
    form.tensors = _without_tied_head(form.tensors, checkpoint.config)
    if quantization := form.config.get("quantization_config"):
        form.config["quantization_config"] = with_plain_experts(quantization, form.tensors)
    return _with_bitmasks(form) if sparse_format else form


def plain_tensors(checkpoint: Checkpoint) -> Tensors:
    """What a checkpoint with no trace of compression stores."""
    return _without_tied_head(dense_tensors(checkpoint), checkpoint.config)


def plain_bytes(checkpoint: Checkpoint) -> int:
    return sum(tensor.nbytes for tensor in plain_tensors(checkpoint).values())


def _dense(checkpoint: Checkpoint) -> Form:
    quantization = quantization_config(checkpoint.config)
    form = Form(dense_tensors(checkpoint), dense_config(checkpoint.config))
    if activation_args(quantization) and (kind := form.config.get("model_type")) in _DENSE_ONLY_WITHOUT_CONFIG:
        reason = f"transformers cannot load the dense weights of {kind} under a quantization_config"
        form.notices.append(Notice("warning", f"The dense form does not round activations, because {reason}."))
    elif quantization and activation_args(quantization):
        scales, section = activation_tensors(checkpoint), activation_only(quantization)
        # transformers has no place for the scales of experts, whose activations it does not round.
        form.tensors |= {key: tensor for key, tensor in scales.items() if ".experts." not in key}
        if any(".experts." in key for key in scales):
            section["ignore"] = [*(section.get("ignore") or ()), r"re:.*\.experts\..*"]
        form.config["quantization_config"] = section
    return form


def _packed(checkpoint: Checkpoint) -> Form:
    quantization, layers = quantization_config(checkpoint.config), quantized_layers(checkpoint)
    form = Form(without_bitmasks(checkpoint.tensors), dense_config(checkpoint.config))
    if quantization is None or not (quantization["config_groups"] or quantization.get("kv_cache_scheme")):
        return form
    quantization.pop("sparsity_config", None)
    form.config["quantization_config"] = quantization
    if unpackable := [key for key, layer in layers.items() if _cannot_be_packed(layer)]:
        reason = "use reordered groups (g_idx) or codebooks, which can be read but not packed"
        form = _dense(checkpoint)
        form.notices.append(Notice("warning", f"The weights are saved dense, because {some(unpackable)} {reason}."))
    elif unpacked := {key: layer for key, layer in layers.items() if layer.storage is Storage.UNPACKED}:
        schemes = {name: packing_scheme(quantization["config_groups"][name]) for name in _group_names(unpacked)}
        _pack(form, checkpoint, unpacked, schemes)
        _mark_packed(quantization, {name: scheme.format for name, scheme in schemes.items()})
    return form


def _group_names(layers: dict[str, QuantizedLayer]) -> set[str]:
    return {layer.group_name for layer in layers.values()}


def _cannot_be_packed(layer: QuantizedLayer) -> bool:
    if layer.storage is Storage.CODEBOOK:
        return "weight" in layer.parts
    order = layer.parts.get("weight_g_idx")
    return layer.storage is Storage.UNPACKED and order is not None and bool(order.read().min() >= 0)


def _pack(form: Form, checkpoint: Checkpoint, layers: dict[str, QuantizedLayer], schemes: dict[str, Any]) -> None:
    effective, read_scales = matrix_tensors(checkpoint), scale_reader(layers, model_dtype(checkpoint))
    idle = activation_tensors(checkpoint, idle=True).keys() - activation_tensors(checkpoint).keys()
    tensors: Tensors = {}
    for name, tensor in form.tensors.items():
        key, _, part = name.rpartition(".")
        if key in layers and part == "weight":
            layer = layers[key]
            parts = packed_parts(layer, schemes[layer.group_name], effective[name], read_scales, form.off_grid)
            tensors |= {f"{key}.{last}": value for last, value in parts.items()}
        elif name not in idle and not (key in layers and part in WEIGHT_PARTS):
            tensors[name] = tensor
    form.tensors = tensors


def _mark_packed(quantization: Config, layouts: dict[str, str]) -> None:
    from compressed_tensors import __version__

    groups = quantization["config_groups"]
    for name, layout in layouts.items():
        groups[name]["format"] = layout
    in_use = {group.get("format") for group in groups.values() if group.get("weights")} - {None, "dense"}
    overall = in_use.pop() if len(in_use) == 1 else "mixed-precision"
    quantization |= {"format": overall, "quantization_status": "compressed", "version": __version__}


def _without_tied_head(tensors: Tensors, config: Config) -> Tensors:
    """A pytorch_model.bin lists a tied table under both of its names."""
    if not is_tied(config):
        return tensors
    tables = [tensor for name, tensor in tensors.items() if is_table(name.removesuffix(".weight"))]
    return {
        name: tensor for name, tensor in tensors.items() if not (name.endswith("lm_head.weight") and tensor in tables)
    }


def _with_bitmasks(form: Form) -> Form:
    form.tensors, sparsity = with_bitmasks(form.tensors)
    if packed := [name.removesuffix(".weight_packed") for name in form.tensors if name.endswith(".weight_packed")]:
        advice = "They keep their zeros as they are. For bitmasks, quantize to FP8 or W8A8, or not at all"
        form.notices.append(Notice("warning", f"Bitmasks cannot hold packed weights ({some(packed)}). {advice}."))
    elif sparsity is None:
        form.notices.append(Notice("warning", f"No layer has {LEAST_ZEROS:.0%} of zeros, so none got a bitmask."))
    if sparsity is not None:
        section = form.config.get("quantization_config", {"quant_method": "compressed-tensors"})
        form.config = _for_early_readers(
            {**form.config, "quantization_config": {**section, "sparsity_config": sparsity}}
        )
    return form


def _for_early_readers(config: Config) -> Config:
    """Only compressed-tensors 0.14 and earlier read bitmasks, under transformers 4. Spell the config for those too."""
    for group in config["quantization_config"].get("config_groups", {}).values():
        for part in ("weights", "input_activations", "output_activations"):
            if group.get(part):
                group[part] = {key: value for key, value in group[part].items() if value is not None}
    # transformers 4 would take its default base frequency without a word.
    rope = config.get("rope_parameters")
    if isinstance(rope, dict) and "rope_theta" in rope:
        config.setdefault("rope_theta", rope["rope_theta"])
        if rope.get("rope_type", "default") != "default":
            config.setdefault("rope_scaling", rope)
    return config
