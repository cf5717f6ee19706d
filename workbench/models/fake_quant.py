"""Hooks that fake-quantize a dense model's activations and KV cache, as the readers of its checkpoint do.

The logits must equal those of transformers bit for bit, so compressed-tensors' own matching and rounding are used.
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from workbench.backends import with_float8
from workbench.errors import CheckpointError, WorkbenchWarning
from workbench.formats.compressed_tensors.activations import activation_args
from workbench.formats.compressed_tensors.config import scheme_of
from workbench.formats.config import Config
from workbench.models.conversion import to_modules
from workbench.storage.lazy import Spec, Tensors

_UNQUANTIZED_QUERIES = (
    "This checkpoint quantizes attention. Its keys and values are rounded here but its queries are not, so the logits "
    "differ a little from those of transformers. The scales of the queries are kept for saving."
)


@dataclass(frozen=True)
class _FakeQuantizer:
    """Rounds one activation of one module. Gradients pass straight through."""

    kind: str
    """One of "input", "output", "k" and "v"."""
    args: Any
    scales: dict[str, torch.Tensor]

    @classmethod
    def of(cls, module: str, kind: str, args: Any, stored: Mapping[str, torch.Tensor]) -> "_FakeQuantizer":
        scales = {
            f"{kind}_{part}": stored[f"{prefix}_{part}"]
            # Early versions of compressed-tensors put the cache's scales on the outputs of the projections.
            for prefix in (f"{module}.{kind}_proj.output", f"{module}.{kind}")
            for part in ("scale", "zero_point", "global_scale")
            if f"{prefix}_{part}" in stored
        }
        if not args.dynamic and f"{kind}_scale" not in scales:
            raise CheckpointError(
                f"The config quantizes activations of {module}, but {module}.{kind}_scale is not in the checkpoint. "
                "Compress the model again, with calibration data."
            )
        return cls(kind, args, scales)

    def __call__(self, value: torch.Tensor) -> torch.Tensor:
        from compressed_tensors.quantization import QuantizationStatus, forward_quantize

        device = with_float8(value.device) if self.args.type == "float" else value.device
        # transformers holds ordinary scales in the model's dtype, and global ones as they are stored.
        scales = {
            name: scale.to(device, value.dtype if name == f"{self.kind}_scale" else None)
            for name, scale in self.scales.items()
        }
        module = SimpleNamespace(quantization_status=QuantizationStatus.COMPRESSED, **scales)
        rounded = forward_quantize(module, value.detach().to(device), self.kind, self.args).to(value.device)
        return rounded + (value - value.detach()) if value.requires_grad else rounded


@dataclass(frozen=True)
class _InputHook:
    quantize: _FakeQuantizer

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if args:
            return (self.quantize(args[0]), *args[1:]), kwargs
        return args, {**kwargs, "input": self.quantize(kwargs["input"])}


@dataclass(frozen=True)
class _OutputHook:
    quantize: _FakeQuantizer

    def __call__(self, module: nn.Module, args: tuple[Any, ...], output: torch.Tensor) -> torch.Tensor:
        return self.quantize(output)


@dataclass(frozen=True)
class _CacheHook:
    keyword: str
    """The argument in which the attention module takes its cache."""
    quantize_keys: _FakeQuantizer
    quantize_values: _FakeQuantizer

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        return args, {**kwargs, self.keyword: _QuantizingCache(kwargs.get(self.keyword), self)}


class _QuantizingCache:
    """Wraps the KV cache during one call of an attention module, also where the caller passes none."""

    def __init__(self, cache: Any, hook: _CacheHook) -> None:
        self._cache = cache
        self._hook = hook

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        rounded = self._hook.quantize_keys(key_states), self._hook.quantize_values(value_states)
        return rounded if self._cache is None else self._cache.update(*rounded, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)


Hook = _InputHook | _OutputHook | _CacheHook


def make_hooks(model: nn.Module, quantization: Config | None, stored: Tensors) -> list[tuple[str, Hook]]:
    """The hooks that a `quantization_config` asks for, with their modules' names. `stored` has the scales, by key."""
    # With `dequantize`, transformers builds a plain model.
    if not quantization or quantization.get("dequantize") or not activation_args(quantization):
        return []
    from compressed_tensors.modeling.cache_kwargs import get_kv_cache_kwarg_name
    from compressed_tensors.quantization.lifecycle.initialize import is_cached_attention_module
    from compressed_tensors.utils.match import is_narrow_match, match_named_modules, match_targets

    groups = map(scheme_of, quantization["config_groups"].values())
    by_target = {target: scheme for scheme in groups for target in scheme.targets}
    schemes = {
        name: by_target[match_targets(name, module, by_target)[0]]
        for name, module in match_named_modules(model, by_target, quantization.get("ignore"))
    }
    cache_args = scheme_of({"targets": [], "input_activations": quantization.get("kv_cache_scheme")}).input_activations
    scales = _scales_by_name(model, stored)

    hooks: list[tuple[str, Hook]] = []
    for name, module in model.named_modules():
        scheme = schemes.get(name)
        if isinstance(module, nn.Linear | nn.Embedding) and scheme:
            if scheme.input_activations:
                hooks.append((name, _InputHook(_FakeQuantizer.of(name, "input", scheme.input_activations, scales))))
            if scheme.output_activations:
                hooks.append((name, _OutputHook(_FakeQuantizer.of(name, "output", scheme.output_activations, scales))))
        elif is_cached_attention_module(module):
            args = cache_args
            if scheme and scheme.input_activations and is_narrow_match(model, scheme.targets, name):
                args = scheme.input_activations
                warnings.warn(_UNQUANTIZED_QUERIES, WorkbenchWarning, stacklevel=2)
            if args:
                keys, values = (_FakeQuantizer.of(name, kind, args, scales) for kind in "kv")
                hooks.append((name, _CacheHook(get_kv_cache_kwarg_name(module), keys, values)))
    return hooks


def _scales_by_name(model: nn.Module, stored: Tensors) -> dict[str, torch.Tensor]:
    """Rename the scales as transformers would if every module had a place for each kind of them."""
    parts = {key.rpartition(".")[2] for key in stored}
    places = {f"{name}.{part}": Spec((), torch.float32) for name, _ in model.named_modules() for part in parts}
    return {name: tensor.read() for name, tensor in to_modules(model, stored, places).tensors.items()}


def install_hooks(model: nn.Module, hooks: list[tuple[str, Hook]]) -> None:
    """Register `hooks`, in place of any that were installed before."""
    for module in model.modules():
        for registered in (module._forward_pre_hooks, module._forward_hooks):
            for number in [number for number, hook in registered.items() if isinstance(hook, Hook)]:
                del registered[number]
                module._forward_pre_hooks_with_kwargs.pop(number, None)
    for name, hook in hooks:
        if isinstance(hook, _OutputHook):
            model.get_submodule(name).register_forward_hook(hook, prepend=True)
        else:
            model.get_submodule(name).register_forward_pre_hook(hook, with_kwargs=True)
