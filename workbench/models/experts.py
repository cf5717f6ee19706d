"""Unfusing mixtures of experts: a Linear for each matrix of each expert, in place of transformers' 3-D parameters.

A stack is such a parameter, like `gate_up_proj`, whose first dimension counts the experts.
"""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from workbench.errors import ModelError, some
from workbench.formats.reshaping import Reshaping, as_matrices, split_rows
from workbench.models.conversion import (
    conversions_of,
    converted_keys,
    module_keys,
    renamings_and_converters,
    specs_of,
    to_modules,
)
from workbench.storage.lazy import LazyTensor, Shapeless, Tensors

Parts = dict[str, tuple[str, ...]]
"""For each stack, the layers of one expert that are joined along its rows, as in {"gate_up_proj": ("w1", "w3")}."""

Watcher = Callable[[int, torch.Tensor, torch.Tensor], None]
"""Is called with an expert's number, its outputs for the tokens that it gets, and the router's weights for those."""

_KNOWN_STACKS = ({"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"})
_FUSING_OPERATIONS = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


class Experts(nn.Module):
    """Replaces a fused module of experts, and computes the same. Its children "0", "1", ... are the experts."""

    def __init__(self, fused: Any, parts: Parts) -> None:
        super().__init__()
        self.count = len(fused.down_proj)
        self.replaces = type(fused).__name__
        self.calibrates_all = False
        """Whether every expert runs on every token, so that one which is seldom chosen is calibrated too."""
        self.watcher: Watcher | None = None
        self._parts = parts
        self._up = "gate_up_proj" if "gate_up_proj" in parts else "up_proj"
        self._activate = fused.act_fn.forward if self._up == "up_proj" else getattr(fused, "_apply_gate", self._gate)
        self._norm = fused._apply_post_expert_norm if getattr(fused, "has_post_expert_norm", False) else None
        transposed = _is_transposed(fused)
        for index in range(self.count):
            expert = nn.Module()
            for stack, names in parts.items():
                weight = getattr(fused, stack)
                _, rows, columns = weight.mT.shape if transposed else weight.shape
                for name in names:
                    expert.add_module(name, nn.Linear(columns, rows // len(names), False, "meta", weight.dtype))
            self.add_module(str(index), expert)
        # Biases, norms and activations keep their names, and stay shared with the methods taken from `fused`.
        self._modules.update(fused._modules)
        for stack in parts:
            del fused._parameters[stack]
        self._parameters = fused._parameters
        self._buffers = fused._buffers
        self._non_persistent_buffers_set = fused._non_persistent_buffers_set

    def forward(
        self,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor | None = None,
        top_k_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if top_k_index is None or top_k_weights is None:
            return self._forward_without_routing(hidden_states)
        mixed = torch.zeros_like(hidden_states)
        for index in range(self.count):
            tokens, ranks = torch.where(top_k_index == index)
            if self.calibrates_all:
                outputs = self.run_one(index, hidden_states)[tokens]
            else:
                outputs = self.run_one(index, hidden_states[tokens])
            if self._norm:
                outputs = self._norm(outputs, torch.full_like(tokens, index))
            if self.watcher:
                self.watcher(index, outputs, top_k_weights[tokens, ranks])
            mixed.index_add_(0, tokens, (outputs * top_k_weights[tokens, ranks, None]).to(mixed.dtype))
        return mixed

    @property
    def layer_names(self) -> tuple[str, ...]:
        """Those of one expert. Its output projection is the last."""
        return (*self._parts[self._up], *self._parts["down_proj"])

    @property
    def is_linear(self) -> bool:
        """Whether its output is a weighted sum of its experts' output projections."""
        return self._norm is None

    def routed(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor | None = None, *_: Any, **__: Any) -> Any:
        """How many tokens a call with these arguments sends to each expert."""
        if top_k_index is None:
            return self._by_expert(hidden_states).any(-1).sum(1)
        return top_k_index.flatten().bincount(minlength=self.count)[: self.count]

    def _forward_without_routing(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """Llama 4 passes a weighted copy of the tokens for each expert, which is zero where that is not chosen."""
        copies = self._by_expert(hidden_states)
        unchosen_inputs = copies.sum(0) if self.calibrates_all else 0
        outputs = []
        for index, inputs in enumerate(copies):
            chosen = inputs.any(-1, keepdim=True)
            outputs.append(self.run_one(index, torch.where(chosen, inputs, unchosen_inputs)) * chosen)
            if self.watcher:
                self.watcher(index, outputs[-1], chosen[:, 0])
        return torch.cat(outputs)

    def _by_expert(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return hidden_states.view(self.count, -1, hidden_states.shape[-1])

    def run_one(self, index: int, inputs: torch.Tensor) -> torch.Tensor:
        return self._project(index, "down_proj", self._activate(self._project(index, self._up, inputs)))

    def _project(self, index: int, stack: str, inputs: torch.Tensor) -> torch.Tensor:
        outputs = torch.cat([self.get_submodule(f"{index}.{name}")(inputs) for name in self._parts[stack]], dim=-1)
        bias = self._parameters.get(f"{stack}_bias")
        return outputs if bias is None else outputs + bias[index]

    def _gate(self, gate_up: torch.Tensor) -> torch.Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return self.get_submodule("act_fn")(gate) * up


@contextmanager
def watching(experts: Experts, watcher: Watcher) -> Iterator[None]:
    experts.watcher = watcher
    try:
        yield
    finally:
        experts.watcher = None


@contextmanager
def counting_routes(block: nn.Module, name: str) -> Iterator[dict[str, int]]:
    """Yields a dict that afterwards has the tokens routed to each expert of the block called `name`."""
    totals: dict[str, Any] = {}

    def count(prefix: str, experts: Experts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        totals[prefix] = totals.get(prefix, 0) + experts.routed(*args, **kwargs)

    by_expert: dict[str, int] = {}
    with ExitStack() as hooks:
        for prefix, module in block.named_modules(prefix=name):
            if isinstance(module, Experts):
                hooks.enter_context(module.register_forward_pre_hook(partial(count, prefix), with_kwargs=True))
        yield by_expert
    for prefix, counts in totals.items():
        by_expert |= {f"{prefix}.{index}": tokens for index, tokens in enumerate(counts.tolist())}


@dataclass
class Unfused:
    """A checkpoint's weights, with a matrix for each layer of each expert."""

    weights: Tensors
    """By keys under which transformers loads them too, except for the matrices of `stacks`."""
    names: dict[str, str] = field(default_factory=dict)
    """The model's name for each key."""
    stacks: dict[str, Reshaping] = field(default_factory=dict)
    """The stacks that transformers loads in no other form, by key."""


def unfuse(model: Any, weights: Tensors) -> Unfused:
    """Replace the model's fused experts by `Experts`, and return the weights that go with them."""
    fused = {name: module for name, module in model.named_modules() if _stacks_of(module)}
    fusable = {
        name: parts
        for name, parts in _parts_fused_on_loading(model).items()
        if name in fused and set(parts) == set(_stacks_of(fused[name])) and not _is_transposed(fused[name])
    }
    result = Unfused(_converted_except_experts(model, weights, fusable))
    keys = {name: key for key, name in module_keys(model, result.weights).items()}
    for name, module in fused.items():
        stored = {stack: keys[f"{name}.{stack}"] for stack in _stacks_of(module) if f"{name}.{stack}" in keys}
        fitting = [stack for stack, key in stored.items() if result.weights[key].shape == getattr(module, stack).shape]
        if not stored and name in fusable:  # The files have the experts apart already.
            model.set_submodule(name, Experts(module, fusable[name]))
        elif fitting == _stacks_of(module):
            is_separate = name in fusable and _store_apart(model, result, name, stored, fusable[name])
            parts = fusable[name] if is_separate else _keep_stacked(result, name, module, stored)
            model.set_submodule(name, Experts(module, parts))
    result.names = module_keys(model, result.weights) | result.names

    # A packed layer's keys derive from one that ends in `.weight`. Where the file's does not, the model's name serves.
    linear = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    renamed = {key: name for key, name in result.names.items() if name in linear and not key.endswith(".weight")}
    result.weights = {renamed.get(key, key): tensor for key, tensor in result.weights.items()}
    result.names = {renamed.get(key, key): name for key, name in result.names.items()}
    _give_shapes(model, result)
    return result


def _give_shapes(model: Any, result: Unfused) -> None:
    """Give each weight of which only the size is known the shape of its parameter."""
    shapeless = {key: tensor for key, tensor in result.weights.items() if isinstance(tensor, Shapeless)}
    specs = specs_of(model) if shapeless else {}
    for key, tensor in shapeless.items():
        if (spec := specs.get(result.names[key])) and tensor.numel - spec.numel in (0, 1):  # A byte holds two.
            result.weights[key] = LazyTensor(spec.shape, tensor.dtype, tensor.rows)


def _stacks_of(module: nn.Module) -> list[str]:
    """The stacks of a module that `Experts` can replace. It is empty for any other module."""
    stacks = [name for name, parameter in module.named_parameters(recurse=False) if parameter.dim() == 3]
    # transformers' interface for experts fixes what they compute. Its own few classes outside it compute the same.
    is_stock = type(module).__module__.startswith("transformers.")
    is_known = hasattr(module, "_apply_gate") or (is_stock and hasattr(module, "act_fn"))
    return stacks if is_known and set(stacks) in _KNOWN_STACKS else []


def _is_transposed(fused: Any) -> bool:
    """Whether each expert's matrices are inputs by outputs, as in those that take no routing and use `bmm`."""
    return bool(getattr(fused, "is_transposed", len(inspect.signature(fused.forward).parameters) == 1))


def _parts_fused_on_loading(model: Any) -> dict[str, Parts]:
    """The modules whose stacks transformers builds from separate weights of each expert, by name."""
    stacks = [name for name, parameter in model.named_parameters() if parameter.dim() == 3]
    _, converters = renamings_and_converters(conversions_of(model) if stacks else [])
    parts: dict[str, Parts] = defaultdict(dict)
    for converter in converters:
        operations = [type(operation).__name__ for operation in converter.operations]
        matches = [re.search(r"\*\.(\w+)\.weight", pattern) for pattern in converter.source_patterns]
        if operations not in _FUSING_OPERATIONS or not all(matches):
            continue
        reverse = converter.reverse_transform()
        for name in stacks:
            if reverse.rename_source_key(name)[1] is not None:
                module, _, stack = name.rpartition(".")
                parts[module][stack] = tuple(match[1] for match in matches if match)
    return parts


def _converted_except_experts(model: Any, weights: Tensors, fusable: dict[str, Parts]) -> Tensors:
    """`weights` after transformers' converters, under the model's names. Experts that are stored apart stay so."""
    specs = specs_of(model)
    stacks = {f"{name}.{stack}" for name, parts in fusable.items() for stack in parts}
    sources = {
        key: weights[key]
        for key, name in converted_keys(model, weights).items()
        if name in specs and not (name in stacks and len(weights[key].shape) == 2)
    }
    if not sources:
        return weights
    for tensor in sources.values():
        if isinstance(tensor, Shapeless):
            tensor.read()  # A converter needs its shape. This raises the reason why that is not known.
    converted = to_modules(model, sources, specs).tensors
    # The output will hold these as they are now, so loading it must not convert them a second time.
    again = to_modules(model, converted, specs).tensors
    if twice := [name for name, tensor in converted.items() if again.get(name) is not tensor]:
        raise ModelError(
            f"{type(model).__name__} reshapes {some(twice)} as it loads them, which Workbench cannot follow."
        )
    return {key: tensor for key, tensor in weights.items() if key not in sources} | converted


def _store_apart(model: Any, result: Unfused, name: str, stored: dict[str, str], parts: Parts) -> bool:
    """Give each expert's matrices keys of their own. Returns False, with no change, if they would not load again."""
    matrices: Tensors = {}
    for stack, key in stored.items():
        tensor, prefix = result.weights[key], key.rpartition(".")[0]
        keys = [f"{prefix}.{index}.{part}.weight" for index in range(tensor.shape[0]) for part in parts[stack]]
        if converted_keys(model, keys[:1]) != {keys[0]: f"{name}.{stack}"}:
            return False
        matrices |= dict(zip(keys, split_rows(tensor, len(keys)), strict=True))
    result.weights = {key: tensor for key, tensor in result.weights.items() if key not in stored.values()} | matrices
    return True


def _keep_stacked(result: Unfused, name: str, fused: Any, stored: dict[str, str]) -> Parts:
    """View each stack as one matrix for each expert, and note that the output must stack them again."""
    shape = Reshaping(_is_transposed(fused), len(fused.down_proj))
    stacks = dict.fromkeys(stored.values(), shape)
    result.weights = as_matrices(result.weights, stacks)
    result.stacks |= stacks
    for stack, key in stored.items():
        result.names |= {matrix: f"{name}.{index}.{stack}.weight" for index, matrix in enumerate(shape.matrices(key))}
    return {stack: (stack,) for stack in stored}
