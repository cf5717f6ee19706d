"""One layout for an empty model and a checkpoint: a key for each parameter, a Linear for each expert."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from workbench.checkpoint.lazy import Spec, Tensors
from workbench.checkpoint.reshaped import Reshaping, as_matrices, split_rows
from workbench.errors import ModelError, some
from workbench.models.conversion import to_modules
from workbench.models.experts import Experts, Parts, expert_parts, holds_transposed, stacks_of
from workbench.models.keys import converted_keys, module_keys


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
