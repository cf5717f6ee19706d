"""Reading a loaded model that peft has put adapters into, without changing it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from workbench.errors import ModelError
from workbench.models.adapters.changes import Change, LowRank, NewRows, Shift
from workbench.models.adapters.merging import Adapter
from workbench.models.adapters.settings import MERGE_WITH_PEFT, require_mergeable
from workbench.models.offload import Slot

_NAME = "The model's adapter"
_LOW_RANK_LAYERS = ("Linear", "Linear4bit", "Linear8bitLt", "Embedding", "Conv1d", "Conv2d", "Conv3d", "ParamWrapper")


def has_adapter(model: nn.Module) -> bool:
    return any(map(_is_wrapper, model.modules()))


def require_known_adapters(model: Any) -> None:
    """Raise for a PeftModel of a kind that cannot be merged."""
    for config in getattr(model, "peft_config", {}).values():
        require_mergeable(vars(config), _NAME)


def _is_wrapper(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names")


@dataclass(frozen=True)
class Unwrapped:
    slots: dict[str, Slot]
    """The tensors of the model as it would be without its wrappers, by the names that they would have."""
    copies: set[str]
    """The names among them that are those of `modules_to_save`."""
    adapter: Adapter


def without_adapter(model: Any, slots: dict[str, Slot]) -> Unwrapped:
    """Take a model apart into its base and what its active adapters add. `slots` are all that it has."""
    result = Unwrapped({}, set(), Adapter(_NAME))
    configs = getattr(model, "peft_config", {})

    def visit(module: Any, held_as: str, plain: str, is_copy: bool) -> None:
        """`held_as` and `plain` are the prefixes of the module's tensors, with and without wrappers."""
        if not _is_wrapper(module):
            for attribute in (*module._parameters, *module._buffers):
                if held_as + attribute in slots:
                    result.slots[plain + attribute] = slots[held_as + attribute]
                    result.copies.update([plain + attribute] * is_copy)
            for child, inner in module._modules.items():
                if inner is not None:
                    visit(inner, f"{held_as}{child}.", f"{plain}{child}.", is_copy)
            return
        active = [] if module.disable_adapters else module.active_adapters
        for each in configs.keys() & active:
            require_mergeable(vars(configs[each]), _NAME)
        if "modules_to_save" in module._modules:
            chosen = [f"modules_to_save.{each}" for each in active if each in module.modules_to_save]
            path, is_copy = next(iter(chosen), "original_module"), is_copy or bool(chosen)
        else:
            path = "token_adapter" if "token_adapter" in module._modules else "base_layer"
        visit(module.get_submodule(path), f"{held_as}{path}.", plain, is_copy)
        if path == "base_layer":
            pending = [each for each in active if each not in module.merged_adapters]
            own = {key.removeprefix(held_as): slot for key, slot in _within(slots, module, held_as)}
            result.adapter.changes.extend(_changes(module, plain, own, pending))

    visit(model, "", "", False)
    return result


def _within(slots: dict[str, Slot], module: nn.Module, prefix: str) -> Iterator[tuple[str, Slot]]:
    names = (prefix + name for name, _ in module.named_parameters(remove_duplicate=False))
    return ((name, slots[name]) for name in names if name in slots)


def _changes(layer: Any, prefix: str, slots: dict[str, Slot], adapters: list[str]) -> Iterator[tuple[str, Change]]:
    kind = type(layer).__name__
    if kind == "TrainableTokensLayer":
        for each in adapters:
            if tokens := slots.get(f"trainable_tokens_delta.{each}"):
                yield f"{prefix}weight", NewRows(tuple(layer.token_indices[each]), tokens.read())
        return
    if kind not in _LOW_RANK_LAYERS or not hasattr(layer, "lora_A"):
        raise ModelError(f"{_NAME} puts a {kind} around {prefix[:-1]}, which cannot be read. {MERGE_WITH_PEFT}")

    adapters = [each for each in adapters if each in layer.lora_A or each in layer.lora_embedding_A]
    if len([*adapters, *layer.merged_adapters]) > 1 and any(layer.use_dora.get(each) for each in adapters):
        raise ModelError(f"{_NAME} has a DoRA and another adapter on {prefix[:-1]}. {MERGE_WITH_PEFT}")
    base, is_table, is_parameter = layer.get_base_layer(), kind == "Embedding", kind == "ParamWrapper"
    if is_parameter:
        is_transposed = layer.get_param().dim() == 3 and getattr(base, "is_transposed", False)
    else:
        is_transposed = is_table or type(base).__name__ == "Conv1D"
    for each in adapters:
        factors = (f"lora_embedding_{part}.{each}" if is_table else f"lora_{part}.{each}.weight" for part in "AB")
        a, b = (slots[factor].read() for factor in factors)
        magnitude, scale = slots.get(f"lora_magnitude_vector.{each}.weight"), float(layer.scaling[each])
        is_rounded = is_table or is_parameter or type(layer.lora_variant.get(each)).__name__.startswith("MiCA")
        low_rank = LowRank(a, b, scale, magnitude.read() if magnitude else None, is_transposed, is_rounded, b.dtype)
        yield prefix + (layer.parameter_name if is_parameter else "weight"), low_rank
        if bias := slots.get(f"lora_B.{each}.bias"):
            yield f"{prefix}bias", Shift(bias.read(), scale, b.dtype)
