"""How mlx-lm names a model's tensors and settings, and a folder of its own opened as a checkpoint."""

import re
from collections.abc import Mapping
from typing import Any

from workbench.errors import CheckpointError
from workbench.storage.families import FAMILIES, TITLES, Family, period_of, text_config
from workbench.storage.lazy import LazyTensor, Tensors, changed, rows_of

QUANT_METHOD, SECTION = "mlx", "quantization"
PARTS = ("weight", "scales", "biases")
_TOWER = "language_model."
_MIXTRAL = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_TEXT_TYPES = {"gemma3": "gemma3_text", "qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text"}


def mlx_name(name: str, family: Family) -> str:
    """mlx-lm's name for a tensor or a module. All the experts of a projection have the same."""
    name = re.sub(r"experts\.\d+\.(\w+)", lambda found: f"switch_mlp.{_MIXTRAL.get(found[1], found[1])}", name)
    return _TOWER * family.architecture.startswith("qwen35") + re.sub(r"^transformer\.", "model.", name)


def mlx_config(config: Any, family: Family) -> dict[str, Any]:
    """The config.json of a text model. mlx-lm has defaults of its own, and reads the older spelling of the rotation."""
    settings = text_config(config.model_type, config.to_dict())
    if family.architecture == "gpt2":
        return settings | {"n_ctx": config.n_positions}
    if family.architecture.startswith("qwen35"):
        return settings | {
            "model_type": config.model_type.removesuffix("_text"),
            "full_attention_interval": period_of(config),
        }
    rope = dict(settings.pop("rope_parameters"))
    if local := rope.get("sliding_attention"):
        settings |= {"rope_local_base_freq": local["rope_theta"], "sliding_window_pattern": period_of(config)}
        rope = dict(rope["full_attention"])
    settings |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    settings |= {"num_experts": config.num_experts} if hasattr(config, "num_experts") else {}
    scaling = None if rope["rope_type"] == "default" else rope | {"type": rope["rope_type"]}
    return {key: value for key, value in settings.items() if value is not None} | {"rope_scaling": scaling}


def is_mlx(config: Mapping[str, Any], tensors: Tensors) -> bool:
    """A model that is not quantized shows it only by names and settings that transformers would not write."""
    model_type, section = config.get("model_type"), config.get(SECTION)
    if isinstance(section, dict) and "group_size" in section and any(key.endswith(".scales") for key in tensors):
        return True
    if model_type in ("qwen3_5", "qwen3_5_moe"):
        return f"{_TOWER}model.embed_tokens.weight" in tensors
    return (model_type == "gpt2" and "model.wte.weight" in tensors) or any(".switch_mlp." in key for key in tensors)


def open_mlx(config: dict[str, Any], stored: Tensors, where: object) -> tuple[dict[str, Any], Tensors]:
    """The config and the tensors of the text model. `formats.mlx` decodes the quantized ones."""
    model_type = _TEXT_TYPES.get(kind := str(config.get("model_type")), kind)
    if model_type not in FAMILIES:
        raise CheckpointError(f"{where} holds a {kind} model for MLX. Workbench reads those of {TITLES}.")
    family = FAMILIES[model_type]
    tensors: Tensors = {}
    # mlx-lm's own converter turns the convolutions, and adds 1 to the norms of a model that has them.
    is_turned = any(key.endswith("conv1d.weight") and tensor.width == 1 for key, tensor in stored.items())
    for key, tensor in stored.items():
        if key.startswith(("vision_tower.", "multi_modal_projector.")):
            continue
        if is_turned and key.endswith("conv1d.weight"):
            tensor = changed(tensor, lambda values: values.mT)
        elif is_turned and key.endswith("norm.weight") and "linear_attn" not in key:
            tensor = changed(tensor, lambda values: values.float() - 1)
        tensors |= _own(key.removeprefix(_TOWER), tensor, family, model_type)
    section, types = config.get(SECTION) or {}, {}
    for layer in (key.removesuffix(".scales") for key in tensors if key.endswith(".scales")):
        name = mlx_name(layer, family)
        own = section.get(name) or section.get(_TOWER + name) or section
        types[f"{layer}.weight"] = _type_name(layer, own, tensors, where)
    text = config.get("text_config") if isinstance(config.get("text_config"), dict) else config
    settings = {key: value for key, value in text.items() if key != SECTION}  # type: ignore[union-attr]
    settings["tie_word_embeddings"] = "lm_head.weight" not in tensors
    settings["quantization_config"] = {"quant_method": QUANT_METHOD, "types": types}
    return text_config(model_type, settings), tensors


def _own(key: str, tensor: LazyTensor, family: Family, model_type: str) -> Tensors:
    if not (stack := re.fullmatch(r"(.*)switch_mlp\.(\w+)(\.\w+)", key)) or len(tensor.shape) != 3:
        return {re.sub(r"^model\.", "transformer.", key) if family.architecture == "gpt2" else key: tensor}
    names = {theirs: ours for ours, theirs in _MIXTRAL.items()} if model_type == "mixtral" else {}
    projection, (count, height, _) = names.get(stack[2], stack[2]), tensor.shape
    return {
        f"{stack[1]}experts.{index}.{projection}{stack[3]}": rows_of(
            tensor, range(index * height, (index + 1) * height)
        )
        for index in range(count)
    }


def type_name(bits: int, group: int) -> str:
    return f"MLX_{bits}BIT" + f"_G{group}" * (group != 64)


def _type_name(layer: str, settings: Any, tensors: Tensors, where: object) -> str:
    if not isinstance(settings, dict) or settings.get("mode", "affine") != "affine":
        raise CheckpointError(f"{layer} in {where} is not in MLX's affine mode, the only one that can be read.")
    bits, group = settings.get("bits"), settings.get("group_size")
    weight, scales, biases = (tensors.get(f"{layer}.{part}") for part in PARTS)
    if weight and scales and biases and bits in (2, 3, 4, 5, 6, 8) and group in (32, 64, 128):
        wanted = scales.height, scales.width * group * bits // 32
        if weight.shape == wanted and biases.shape == scales.shape and not weight.dtype.is_floating_point:
            return type_name(int(bits), int(group))
    raise CheckpointError(f"{layer} in {where} does not fit the {SECTION} in config.json. Restore the original files.")
