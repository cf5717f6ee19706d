"""Checking that a readable checkpoint agrees with its `quantization_config`, and that with its model's class."""

from collections.abc import Iterator, Mapping

from workbench.errors import Notice, some
from workbench.formats.compressed_tensors.config import Distance, closest, is_named, is_settled, reshapings
from workbench.formats.compressed_tensors.layers import QuantizedLayer, Storage
from workbench.formats.config import Config
from workbench.formats.interface import Audit, ModelLayout
from workbench.storage.lazy import Tensors

Layers = Mapping[str, QuantizedLayer]


def audit(tensors: Tensors, quantization: Config, layers: Layers, model: ModelLayout) -> Audit:
    return Audit(
        problems=[
            *_tensor_problems(tensors, quantization, layers),
            *_target_problems(tensors, quantization, layers, model),
        ],
        notices=list(_loading_notices(quantization, layers, model)) if model.modules else [],
        to_decode=[key for key, layer in layers.items() if "weight_g_idx" in layer.parts],
    )


def _tensor_problems(tensors: Tensors, quantization: Config, layers: Layers) -> Iterator[str]:
    if not layers and any(group.get("weights") for group in quantization["config_groups"].values()):
        yield "config.json says that weights are quantized, but no layer has a weight_scale."
    if ignored := [key for key in layers if is_named(key, quantization.get("ignore"))]:
        yield f"config.json ignores {some(ignored)}, which are stored quantized."
    if unlike := [key for key, layer in layers.items() if not _has_its_format(layer, quantization)]:
        yield f"{some(unlike)} are not stored in the format that config.json names for them."
    calibrated = (f"{key}.{part}" for key, layer in layers.items() for part in _calibrated_parts(layer.group))
    if missing := [name for name in calibrated if name not in tensors]:
        yield f"config.json quantizes activations with calibrated scales, but {some(missing)} are missing."
    cache = quantization.get("kv_cache_scheme")
    if cache and not cache.get("dynamic") and not any(name.endswith((".k_scale", ".output_scale")) for name in tensors):
        yield "config.json quantizes the KV cache with calibrated scales, but there is no k_scale."


def _has_its_format(layer: QuantizedLayer, quantization: Config) -> bool:
    layout = str(layer.group.get("format") or quantization.get("format") or "mixed-precision")
    if layout == "mixed-precision" or layer.storage is Storage.CODEBOOK:
        return True
    if layer.storage is Storage.UNPACKED:
        return layout == "dense" or not is_settled(quantization)
    return layout != "dense" and layout.endswith("pack-quantized") == ("weight_packed" in layer.parts)


def _calibrated_parts(group: Config) -> Iterator[str]:
    for kind in ("input", "output"):
        args = group.get(f"{kind}_activations")
        if args and args.get("dynamic") is not True:
            yield f"{kind}_global_scale" if args.get("dynamic") == "local" else f"{kind}_scale"


def _target_problems(tensors: Tensors, quantization: Config, layers: Layers, model: ModelLayout) -> Iterator[str]:
    """Runtimes decide by the config which layers to expect quantized, and fill those they do not find with noise."""
    plain, untargeted = [], []
    for key, (name, kind) in model.modules.items():
        # Runtimes fuse experts and convert some other layers, and match them by rules of their own.
        is_stored = f"{key}.weight" in tensors or f"{key}.weight_packed" in tensors
        if ".experts." in name or not is_stored:
            continue
        is_expected = _is_expected_quantized({key, name}, kind, quantization)
        if is_expected and key not in layers and not quantization.get("dequantize"):
            plain.append(key)
        elif key in layers and not is_expected:
            untargeted.append(key)
    if plain and layers:
        yield f"config.json quantizes {some(plain)}, which have no weight_scale."
    if untargeted:
        yield f"{some(untargeted)} are stored quantized, but config.json does not quantize them."


def _is_expected_quantized(names: set[str], kind: str, quantization: Config) -> bool:
    def rank(targets: list[str] | None) -> tuple[Distance, str]:
        return min(closest(name, targets, kind) for name in names)

    groups = [group for group in quantization["config_groups"].values() if rank(group["targets"])[0] < Distance.NONE]
    if not groups or rank(quantization.get("ignore"))[0] < Distance.NONE:
        return False
    return bool(min(reversed(groups), key=lambda group: rank(group["targets"])).get("weights"))


def _loading_notices(quantization: Config, layers: Layers, model: ModelLayout) -> Iterator[Notice]:
    remedy = "Use wb.load or wb.decompress."
    if reshaped := reshapings(quantization):
        yield Notice("warning", f"transformers cannot load {some(reshaped)} packed. {remedy}")
    if not quantization.get("dequantize") and any(key in layers for key in model.shared):
        yield Notice("warning", f"transformers misreads a tied, quantized embedding table in this form. {remedy}")
