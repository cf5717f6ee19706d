"""A checkpoint held against the model class that its config names."""

from collections.abc import Iterator, Mapping

from torch import nn

from workbench.checkpoint.config import Config
from workbench.checkpoint.layers import QuantizedLayer
from workbench.checkpoint.reshaped import reshapings
from workbench.checkpoint.targets import Distance, closest
from workbench.errors import Notice, some
from workbench.models.skeleton import Skeleton

_STORED_AS = ("weight", "weight_packed", "compressed")


def matrix_modules(skeleton: Skeleton) -> dict[str, tuple[str, str]]:
    """The name and kind of each Linear and Embedding, by its key in the files."""
    return {
        skeleton.key_of(name): (name, "Linear" if isinstance(module, nn.Linear) else "Embedding")
        for name, module in skeleton.model.named_modules()
        if isinstance(module, nn.Linear | nn.Embedding)
    }


def target_problems(skeleton: Skeleton, quantization: Config, layers: Mapping[str, QuantizedLayer]) -> Iterator[str]:
    """Readers decide by the config which layers to expect quantized, and fill those they do not find with noise."""
    plain, untargeted = [], []
    for key, (name, kind) in matrix_modules(skeleton).items():
        # Readers fuse experts and convert some other layers, and match them by rules of their own.
        if ".experts." in name or not any(f"{key}.{part}" in skeleton.checkpoint.tensors for part in _STORED_AS):
            continue
        expected = _is_expected_quantized({key, name}, kind, quantization)
        if expected and key not in layers and not quantization.get("dequantize"):
            plain.append(key)
        elif key in layers and not expected:
            untargeted.append(key)
    if plain and layers:
        yield f"config.json quantizes {some(plain)}, which have no weight_scale."
    if untargeted:
        yield f"{some(untargeted)} are stored quantized, but config.json does not quantize them."


def class_notices(skeleton: Skeleton, quantization: Config, layers: Mapping[str, QuantizedLayer]) -> Iterator[Notice]:
    if skeleton.extra_keys:
        yield Notice("note", f"{type(skeleton.model).__name__} does not load {some(skeleton.extra_keys)}.")
    if reshaped := reshapings(quantization):
        yield Notice("warning", f"transformers cannot load {some(reshaped)} packed. Use wb.load or wb.decompress.")
    omitted = (origin for key, origin in skeleton.ties.items() if key not in skeleton.weights)
    if not quantization.get("dequantize") and any(key.removesuffix(".weight") in layers for key in omitted):
        message = "transformers misreads a tied, quantized embedding table in this form. Use wb.load or wb.decompress."
        yield Notice("warning", message)


def _is_expected_quantized(names: set[str], kind: str, quantization: Config) -> bool:
    def rank(targets: list[str] | None) -> tuple[Distance, str]:
        return min(closest(name, targets, kind) for name in names)

    groups = [group for group in quantization["config_groups"].values() if rank(group["targets"])[0] < Distance.NONE]
    if not groups or rank(quantization.get("ignore"))[0] < Distance.NONE:
        return False
    return bool(min(groups[::-1], key=lambda group: rank(group["targets"])).get("weights"))
