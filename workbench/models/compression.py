"""What a model with dense weights must remember of its checkpoint, to run like it and to be saved like it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from workbench.checkpoint.config import is_wide_float
from workbench.checkpoint.dense import (
    activation_tensors,
    dense_tensors,
    model_dtype,
    quantization_config,
    quantized_layers,
)
from workbench.checkpoint.layers import WEIGHT_PARTS
from workbench.checkpoint.names import BASE_CARD, CARD, RUN_FILES, is_tokenizer_file
from workbench.checkpoint.side_files import content_of, side_files
from workbench.checkpoint.source import Checkpoint
from workbench.models.activations import Hook, install_hooks, make_hooks
from workbench.models.changes import remember_values
from workbench.models.conversion import Converted
from workbench.models.offload import is_pretrained

_ATTRIBUTE = "_workbench_compression"


@dataclass(frozen=True, repr=False)
class Compression:
    """Plain data on the CPU. It is copied and pickled with the model, but is no part of its state dict."""

    quantization: dict[str, Any] | None
    scales: dict[str, torch.Tensor]
    """Of weights and of activations, by key."""
    extras: dict[str, torch.Tensor]
    """The tensors that the model's class does not load, by key."""
    keys: dict[str, str]
    """What the files call each of the model's names."""
    conversions: list[Any]
    hooks: list[tuple[str, Hook]]
    side_files: dict[str, bytes]

    def has_scales(self, name: str) -> bool:
        """Whether the files stored this weight, with scales of its own."""
        return name in self.keys and f"{self.keys[name]}_scale" in self.scales


def compression_of(model: nn.Module) -> Compression | None:
    return vars(model).get(_ATTRIBUTE)


def read_compression(model: nn.Module, checkpoint: Checkpoint, stored: Converted) -> Compression:
    """The state that `model` will have once it holds `stored`. It does not depend on the files afterwards."""
    quantization = quantization_config(checkpoint.config)
    if quantization and (quantization["config_groups"] or quantization.get("kv_cache_scheme")):
        quantization.pop("sparsity_config", None)
        if quantization["config_groups"]:
            quantization["quantization_status"] = "compressed"  # The weights will lie on their grids.
    else:
        quantization = None
    weights = dense_tensors(checkpoint) if stored.unused else {}
    extras = {key: weights[key].read() for key in stored.unused}
    hooks = make_hooks(model, quantization, activation_tensors(checkpoint))
    files = _side_files(checkpoint, compression_of(model))
    return Compression(quantization, scales_of(checkpoint), extras, stored.keys, stored.conversions, hooks, files)


def attach(model: Any, state: Compression) -> None:
    """Put `state` in the place of any earlier one."""
    install_hooks(model, state.hooks)
    if is_pretrained(model):
        model._weight_conversions = state.conversions
    setattr(model, _ATTRIBUTE, state)
    remember_values(model)


def scales_of(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """The tensors that go beside dense weights to make a checkpoint's layers "unpacked" ones."""
    layers = quantized_layers(checkpoint)
    found = {key: tensor.read() for key, tensor in activation_tensors(checkpoint).items()}
    for key, layer in layers.items():
        stored = layer.parts["weight_scale"].dtype
        scales = layer.scales(stored if is_wide_float(stored) else model_dtype(checkpoint))
        found |= {f"{key}.{part}": scale for part, scale in scales.items()}
    for key, tensor in checkpoint.tensors.items():  # A tied head may have scales but no weight of its own.
        layer_key, _, part = key.rpartition(".")
        if layers and part in WEIGHT_PARTS[1:] and layer_key not in layers:
            found[key] = tensor.read()
    return found


def _side_files(checkpoint: Checkpoint, earlier: Compression | None) -> dict[str, bytes]:
    """A tokenizer outlasts a checkpoint that has none; the description of earlier weights does not."""
    own = {name: content_of(file) for name, file in side_files(checkpoint.folder).items()}
    has_tokenizer = any(map(is_tokenizer_file, own))

    def is_outdated(name: str) -> bool:
        return name in (*RUN_FILES, CARD, BASE_CARD) or (has_tokenizer and is_tokenizer_file(name))

    return {name: file for name, file in (earlier.side_files if earlier else {}).items() if not is_outdated(name)} | own
