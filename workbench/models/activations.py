"""Hooks that round a dense model's activations and KV cache as the readers of its checkpoint do."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from workbench.backends import with_float8
from workbench.errors import CheckpointError, WorkbenchWarning
from workbench.formats.compressed_tensors.config import Config
from workbench.formats.compressed_tensors.decoding import scheme_of
from workbench.formats.dense import activation_args
from workbench.models.conversion import to_modules
from workbench.storage.lazy import Spec, Tensors

_PARAMETERS = ("scale", "zero_point", "global_scale")
_QUERIES = (
    "This checkpoint quantizes attention. Its keys and values are rounded here but its queries are not, so the logits "
    "differ a little from those of transformers. The scales of the queries are kept for saving."
)


def make_hooks(model: nn.Module, quantization: Config | None, stored: Tensors) -> list[tuple[str, "Hook"]]:
    """The hooks that a `quantization_config` asks for, by module. `stored` has the calibrated tensors, by key."""
    # With `dequantize`, transformers builds a plain model.
    if not quantization or quantization.get("dequantize") or not activation_args(quantization):
        return []
    from compressed_tensors.modeling.cache_kwargs import get_kv_cache_kwarg_name
    from compressed_tensors.quantization.lifecycle.initialize import is_cached_attention_module
    from compressed_tensors.utils.match import is_narrow_match, match_named_modules, match_targets

    schemes = map(scheme_of, quantization["config_groups"].values())
    by_target = {target: scheme for scheme in schemes for target in scheme.targets}
    matched = {
        name: by_target[match_targets(name, module, by_target)[0]]
        for name, module in match_named_modules(model, by_target, quantization.get("ignore"))
    }
    cache = scheme_of({"targets": [], "input_activations": quantization.get("kv_cache_scheme")}).input_activations
    parts = {key.rpartition(".")[2] for key in stored}
    names = {f"{name}.{part}": Spec((), torch.float32) for name, _ in model.named_modules() for part in parts}
    scales = {name: tensor.read() for name, tensor in to_modules(model, stored, names).tensors.items()}

    hooks: list[tuple[str, Hook]] = []
    for name, module in model.named_modules():
        scheme = matched.get(name)
        if isinstance(module, nn.Linear | nn.Embedding) and scheme:
            if scheme.input_activations:
                hooks.append((name, _Inputs(_rounding(name, "input", scheme.input_activations, scales))))
            if scheme.output_activations:
                hooks.append((name, _Outputs(_rounding(name, "output", scheme.output_activations, scales))))
        elif is_cached_attention_module(module):
            args = cache
            if scheme and scheme.input_activations and is_narrow_match(model, scheme.targets, name):
                args = scheme.input_activations
                warnings.warn(_QUERIES, WorkbenchWarning, stacklevel=2)
            if args:
                keys, values = (_rounding(name, kind, args, scales) for kind in "kv")
                hooks.append((name, _Cached(get_kv_cache_kwarg_name(module), keys, values)))
    return hooks


def install_hooks(model: nn.Module, hooks: list[tuple[str, "Hook"]]) -> None:
    """Put `hooks` in the place of any that were installed before."""
    for module in model.modules():
        for table in (module._forward_pre_hooks, module._forward_hooks):
            for number in [number for number, hook in table.items() if isinstance(hook, Hook)]:
                del table[number]
                module._forward_pre_hooks_with_kwargs.pop(number, None)
    for name, hook in hooks:
        if isinstance(hook, _Outputs):
            model.get_submodule(name).register_forward_hook(hook, prepend=True)
        else:
            model.get_submodule(name).register_forward_pre_hook(hook, with_kwargs=True)


@dataclass(frozen=True)
class _Rounding:
    kind: str
    args: Any
    scales: dict[str, torch.Tensor]

    def __call__(self, value: torch.Tensor) -> torch.Tensor:
        from compressed_tensors.quantization import QuantizationStatus, forward_quantize

        # transformers holds ordinary scales in the model's dtype, and global ones as they are stored.
        device = with_float8(value.device) if self.args.type == "float" else value.device
        scales = {
            name: scale.to(device, value.dtype if name == f"{self.kind}_scale" else None)
            for name, scale in self.scales.items()
        }
        layer = SimpleNamespace(quantization_status=QuantizationStatus.COMPRESSED, **scales)
        rounded = forward_quantize(layer, value.detach().to(device), self.kind, self.args).to(value.device)
        return (
            rounded + (value - value.detach()) if value.requires_grad else rounded
        )  # Gradients pass straight through.


def _rounding(layer: str, kind: str, args: Any, scales: Mapping[str, torch.Tensor]) -> _Rounding:
    # Early versions of compressed-tensors put the cache's scales on the outputs of the projections.
    places = (f"{layer}.{kind}_proj.output", f"{layer}.{kind}")
    names = ((part, f"{place}_{part}") for place in places for part in _PARAMETERS)
    found = {f"{kind}_{part}": scales[name] for part, name in names if name in scales}
    if not args.dynamic and f"{kind}_scale" not in found:
        raise CheckpointError(
            f"The config quantizes activations of {layer}, but {layer}.{kind}_scale is not in the checkpoint. "
            "Compress the model again, with calibration data."
        )
    return _Rounding(kind, args, found)


@dataclass(frozen=True)
class _Inputs:
    rounding: _Rounding

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if args:
            return (self.rounding(args[0]), *args[1:]), kwargs
        return args, {**kwargs, "input": self.rounding(kwargs["input"])}


@dataclass(frozen=True)
class _Outputs:
    rounding: _Rounding

    def __call__(self, module: nn.Module, args: tuple[Any, ...], output: torch.Tensor) -> torch.Tensor:
        return self.rounding(output)


@dataclass(frozen=True)
class _Cached:
    keyword: str
    keys: _Rounding
    values: _Rounding

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        return args, {**kwargs, self.keyword: _RoundingCache(kwargs.get(self.keyword), self)}


class _RoundingCache:
    """Stands in for the cache during one call of an attention module, also where the caller keeps none."""

    def __init__(self, cache: Any, hook: _Cached) -> None:
        self._cache, self._hook = cache, hook

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        rounded = self._hook.keys(key_states), self._hook.values(value_states)
        return rounded if self._cache is None else self._cache.update(*rounded, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)


Hook = _Inputs | _Outputs | _Cached
