"""A Linear for each matrix of each expert, in place of the 3-D parameters into which transformers fuses them."""

import inspect
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from workbench.errors import ModelError, some
from workbench.formats.compressed_tensors.config import Reshaping, as_matrices, split_rows
from workbench.models.conversion import converted_keys, module_keys, to_modules
from workbench.storage.lazy import Spec, Tensors

Parts = dict[str, tuple[str, ...]]
"""For each fused parameter, the per-expert layers that are stacked along its rows: {"gate_up_proj": ("w1", "w3")}."""

_STACKS = ({"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"})


def expert_parts(model: Any) -> dict[str, Parts]:
    """The modules whose parameters transformers fuses from per-expert weights as it loads, by name."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    stacked = [name for name, parameter in model.named_parameters() if parameter.dim() == 3]
    found: dict[str, Parts] = {}
    for conversion in get_model_conversion_mapping(model) if stacked else []:
        operations = [type(operation).__name__ for operation in getattr(conversion, "operations", [])]
        parts = [re.search(r"\*\.(\w+)\.weight", pattern) for pattern in conversion.source_patterns]
        if operations not in (["MergeModulelist"], ["MergeModulelist", "Concatenate"]) or not all(parts):
            continue
        reverse = conversion.reverse_transform()
        for name in stacked:
            if reverse.rename_source_key(name)[1] is not None:
                module, _, parameter = name.rpartition(".")
                found.setdefault(module, {})[parameter] = tuple(part[1] for part in parts if part)
    return found


def stacks_of(module: nn.Module) -> list[str]:
    """The fused parameters of a module that `Experts` can stand in for; empty for any other."""
    stacks = [name for name, parameter in module.named_parameters(recurse=False) if parameter.dim() == 3]
    # transformers' interface for experts fixes what they compute. Its own few classes outside it compute the same.
    is_known = hasattr(module, "_apply_gate") or (
        type(module).__module__.startswith("transformers.") and hasattr(module, "act_fn")
    )
    return stacks if is_known and set(stacks) in _STACKS else []


def holds_transposed(fused: Any) -> bool:
    """Whether each expert's matrices are inputs by outputs. Those that are called without a routing use `bmm`."""
    return bool(getattr(fused, "is_transposed", len(inspect.signature(fused.forward).parameters) == 1))


class Experts(nn.Module):
    """Stands in for a fused module of experts, with the same forward. Its children "0", "1", ... are the experts."""

    def __init__(self, fused: Any, parts: Parts) -> None:
        super().__init__()
        self.count, self.replaces = len(fused.down_proj), type(fused).__name__
        self.show_everyone = False
        """Run every expert on every token, so that one which is seldom chosen is calibrated too."""
        self._up = "gate_up_proj" if "gate_up_proj" in parts else "up_proj"
        self._parts = parts
        self._activate = fused.act_fn.forward if self._up == "up_proj" else getattr(fused, "_apply_gate", self._gate)
        self._norm = fused._apply_post_expert_norm if getattr(fused, "has_post_expert_norm", False) else None
        transposed = holds_transposed(fused)
        for index in range(self.count):
            self.add_module(str(index), expert := nn.Module())
            for parameter, names in parts.items():
                stack = getattr(fused, parameter)
                _, rows, columns = stack.mT.shape if transposed else stack.shape
                for name in names:
                    expert.add_module(name, nn.Linear(columns, rows // len(names), False, "meta", stack.dtype))
        # Biases, norms and activations keep their names, and are shared with the methods that were borrowed.
        self._modules.update(fused._modules)
        for parameter in parts:
            del fused._parameters[parameter]
        self._parameters, self._buffers = fused._parameters, fused._buffers
        self._non_persistent_buffers_set = fused._non_persistent_buffers_set

    def forward(
        self,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor | None = None,
        top_k_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if top_k_index is None or top_k_weights is None:
            return self._forward_sorted(hidden_states)
        mixed = torch.zeros_like(hidden_states)
        for index in range(self.count):
            tokens, ranks = torch.where(top_k_index == index)
            if self.show_everyone:
                outputs = self._run(index, hidden_states)[tokens]
            else:
                outputs = self._run(index, hidden_states[tokens])
            if self._norm:
                outputs = self._norm(outputs, torch.full_like(tokens, index))
            mixed.index_add_(0, tokens, (outputs * top_k_weights[tokens, ranks, None]).to(mixed.dtype))
        return mixed

    def routed(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor | None = None, *_: Any, **__: Any) -> Any:
        """How many tokens a call with these arguments sends to each expert."""
        if top_k_index is None:
            return self._by_expert(hidden_states).any(-1).sum(1)
        return top_k_index.flatten().bincount(minlength=self.count)[: self.count]

    def _forward_sorted(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """The caller has a copy of the tokens for each expert, weighted already, and zero where it is not chosen."""
        copies = self._by_expert(hidden_states)
        others, outputs = copies.sum(0) if self.show_everyone else 0, []
        for index, inputs in enumerate(copies):
            chosen = inputs.any(-1, keepdim=True)
            outputs.append(self._run(index, torch.where(chosen, inputs, others)) * chosen)
        return torch.cat(outputs)

    def _by_expert(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return hidden_states.view(self.count, -1, hidden_states.shape[-1])

    def _run(self, index: int, inputs: torch.Tensor) -> torch.Tensor:
        return self._project(index, "down_proj", self._activate(self._project(index, self._up, inputs)))

    def _project(self, index: int, stack: str, inputs: torch.Tensor) -> torch.Tensor:
        outputs = torch.cat([self.get_submodule(f"{index}.{name}")(inputs) for name in self._parts[stack]], dim=-1)
        bias = self._parameters.get(f"{stack}_bias")
        return outputs if bias is None else outputs + bias[index]

    def _gate(self, both: torch.Tensor) -> torch.Tensor:
        gate, up = both.chunk(2, dim=-1)
        return self.get_submodule("act_fn")(gate) * up


@contextmanager
def counting_routes(block: nn.Module, name: str) -> Iterator[dict[str, int]]:
    """Afterwards, the tokens that routers sent to each expert of the block called `name`, by the expert's name."""
    totals: dict[str, Any] = {}

    def count(group: str, experts: Experts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        totals[group] = totals.get(group, 0) + experts.routed(*args, **kwargs)

    found: dict[str, int] = {}
    with ExitStack() as hooks:
        for group, module in block.named_modules(prefix=name):
            if isinstance(module, Experts):
                hooks.enter_context(module.register_forward_pre_hook(partial(count, group), with_kwargs=True))
        yield found
    found |= {f"{group}.{index}": n for group, counts in totals.items() for index, n in enumerate(counts.tolist())}


@dataclass
class Layout:
    weights: Tensors
    """By keys under which transformers loads them too, but for the matrices of `stacks`."""
    names: dict[str, str] = field(default_factory=dict)
    """What the model calls each key."""
    stacks: dict[str, Reshaping] = field(default_factory=dict)
    """The tensors of fused experts that transformers loads in no other form, by key."""


def unfuse(model: Any, weights: Tensors) -> Layout:
    """Replaces the model's fused experts."""
    fused = {name: module for name, module in model.named_modules() if stacks_of(module)}
    parts = {name: found for name, found in expert_parts(model).items() if _covers(found, fused.get(name))}
    layout = Layout(_converted(model, weights, parts))
    keys = {name: key for key, name in module_keys(model, layout.weights).items()}
    for name, module in fused.items():
        stored = {stack: keys[f"{name}.{stack}"] for stack in stacks_of(module) if f"{name}.{stack}" in keys}
        if not stored and name in parts:
            model.set_submodule(name, Experts(module, parts[name]))
        elif stored and all(_fits(layout.weights, stored.get(stack), module, stack) for stack in stacks_of(module)):
            separate = name in parts and _separate(model, layout, name, stored, parts[name])
            layers = parts[name] if separate else _unstack(layout, name, module, stored)
            model.set_submodule(name, Experts(module, layers))
    layout.names = module_keys(model, layout.weights) | layout.names
    _name_weights_as_such(model, layout)
    return layout


def _name_weights_as_such(model: Any, layout: Layout) -> None:
    """A packed layer's keys are made from one that ends in `.weight`. Where the file's does not, the model's serves."""
    linear = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    odd = {key: name for key, name in layout.names.items() if name in linear and not key.endswith(".weight")}
    layout.weights = {odd.get(key, key): tensor for key, tensor in layout.weights.items()}
    layout.names = {odd.get(key, key): name for key, name in layout.names.items()}


def _covers(parts: Parts, fused: Any) -> bool:
    return fused is not None and set(parts) == set(stacks_of(fused)) and not holds_transposed(fused)


def _fits(weights: Tensors, key: str | None, fused: Any, stack: str) -> bool:
    return key is not None and weights[key].shape == getattr(fused, stack).shape


def _converted(model: Any, weights: Tensors, parts: dict[str, Parts]) -> Tensors:
    """What transformers splits, joins or transposes as it loads, under the model's names. Experts stay apart."""
    state = model.state_dict()
    stacks = {f"{name}.{stack}" for name, found in parts.items() for stack in found}
    sources = {
        key: weights[key]
        for key, name in converted_keys(model, weights).items()
        if name in state and not (name in stacks and len(weights[key].shape) == 2)
    }
    if not sources:
        return weights
    wanted = {name: Spec(tuple(tensor.shape), tensor.dtype) for name, tensor in state.items()}
    found = to_modules(model, sources, wanted).tensors
    # The output will hold these as they are now, so loading it must not convert them a second time.
    again = to_modules(model, found, wanted).tensors
    if twice := [name for name, tensor in found.items() if again.get(name) is not tensor]:
        raise ModelError(
            f"{type(model).__name__} reshapes {some(twice)} as it loads them, which Workbench cannot follow."
        )
    return {key: tensor for key, tensor in weights.items() if key not in sources} | found


def _separate(model: Any, layout: Layout, name: str, stored: dict[str, str], parts: Parts) -> bool:
    """Give each expert's matrices keys of their own, if transformers will fuse those again."""
    found: Tensors = {}
    for stack, key in stored.items():
        tensor, prefix = layout.weights[key], key.rpartition(".")[0]
        keys = [f"{prefix}.{index}.{part}.weight" for index in range(tensor.shape[0]) for part in parts[stack]]
        if converted_keys(model, keys[:1]) != {keys[0]: f"{name}.{stack}"}:
            return False
        found |= dict(zip(keys, split_rows(tensor, len(keys)), strict=True))
    layout.weights = {key: tensor for key, tensor in layout.weights.items() if key not in stored.values()} | found
    return True


def _unstack(layout: Layout, name: str, fused: Any, stored: dict[str, str]) -> Parts:
    shape = Reshaping(holds_transposed(fused), len(fused.down_proj))
    stacks = dict.fromkeys(stored.values(), shape)
    layout.weights, layout.stacks = as_matrices(layout.weights, stacks), layout.stacks | stacks
    for stack, key in stored.items():
        layout.names |= {matrix: f"{name}.{index}.{stack}.weight" for index, matrix in enumerate(shape.matrices(key))}
    return {stack: (stack,) for stack in stored}
