"""A model without some of its blocks: the settings that follow, and whether its class then builds the same blocks."""

import inspect
import re
from collections.abc import Collection, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from workbench.errors import ModelError
from workbench.models.layers import find_blocks
from workbench.models.reshaped import changed_shapes, empty_like, reshaped, text_settings
from workbench.models.skeleton import Skeleton
from workbench.storage.lazy import LazyTensor

_NUMBERS = re.compile(r"layer|idx|indices|blocks")
_NOT_BY_BLOCK = re.compile(r"token|architectures|vision|visual|image|mrope|head_layers")
_FIRST_FEW = re.compile(r"first_k_\w+|num_dense_layers|max_window_layers|moe_layer_start_index|n_dense_first_layers")
_PASSED = re.compile(r"prev_\w+|index_pool")
_FIRST_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")
_STOCK: "WeakKeyDictionary[nn.Module, nn.Module]" = WeakKeyDictionary()


def passes_values(skeleton: Skeleton) -> bool:
    """Whether its blocks take more of the earlier ones than their hidden states, as far as their classes tell."""
    blocks = [skeleton.model.get_submodule(name) for name in find_blocks(skeleton.model)]
    names = {name for block in blocks for name in inspect.signature(block.forward).parameters}
    shares = any(getattr(module, "store_full_length_kv", False) for block in blocks for module in block.modules())
    return shares or bool(text_settings(skeleton).get("num_kv_shared_layers")) or any(map(_PASSED.fullmatch, names))


def fixed_blocks(skeleton: Skeleton) -> set[int]:
    """The blocks that a tower's outputs enter at."""
    config, settings = skeleton.model.config, text_settings(skeleton)
    towers = (getattr(config, name, None) for name in config.sub_configs)
    deep = max((len(getattr(tower, "deepstack_visual_indexes", None) or ()) for tower in towers), default=0)
    return {*range(deep + 1 if deep else 0), *(settings.get("cross_attention_layers") or ())}


def settings_without(skeleton: Skeleton, dropped: Collection[int]) -> dict[str, Any]:
    """The number of blocks, and every setting that has an entry for each block or names some."""
    total = len(find_blocks(skeleton.model))
    kept = [index for index in range(total) if index not in dropped]
    settings: dict[str, Any] = {"num_hidden_layers": len(kept)}
    for name, value in text_settings(skeleton).items():
        if _NOT_BY_BLOCK.search(name):
            continue
        if name == "per_layer_config" and value:
            settings[name] = {str(kept.index(int(x))): own for x, own in value.items() if int(x) in kept}
        elif isinstance(value, list | tuple) and _NUMBERS.search(name) and _are_numbers(value, total):
            settings[name] = [kept.index(index) for index in value if index in kept]
        elif isinstance(value, list | tuple) and (len(value) == total or (len(value) > total and "layer" in name)):
            settings[name] = [value[index] for index in kept]
        elif isinstance(value, str) and len(value) == total and name.endswith("pattern"):
            settings[name] = "".join(value[index] for index in kept)
        elif type(value) is int and _FIRST_FEW.fullmatch(name):
            settings[name] = sum(index < value for index in kept)
        elif type(value) is int and name == "moe_layer_end_index" and value >= 0:
            settings[name] = sum(index <= value for index in kept) - 1
        elif name in ("num_layers", "decoder_layers") and value == total:
            settings[name] = len(kept)
    return settings


def _are_numbers(values: Any, total: int) -> bool:
    """Whether a list names some blocks, and is no list of a flag or a size for each."""
    return all(type(x) is int and 0 <= x < total for x in values) and list(values) == sorted(set(values))


def require_same_blocks(skeleton: Skeleton, dropped: Collection[int], keeps_pattern: bool = False) -> None:
    """Raises ModelError unless the class builds each kept block as it was, and all else too."""
    settings = settings_without(skeleton, dropped)
    lists = {name: x for name, x in settings.items() if isinstance(x, list) and keeps_pattern}
    if any(x != list(text_settings(skeleton)[name][: len(x)]) for name, x in lists.items()):
        raise ModelError("this runtime needs its kinds of block to recur as they do")
    if skeleton.model not in _STOCK:
        _STOCK[skeleton.model] = empty_like(skeleton, {})
    before, after = _STOCK[skeleton.model], empty_like(skeleton, settings)
    old, new = find_blocks(before), find_blocks(after)
    kept = [index for index in range(len(old)) if index not in dropped]
    if len(new) != len(kept):
        raise ModelError("no setting of its config is the number of its blocks")
    if _attends(before) and not _attends(after):
        raise ModelError("transformers cannot generate with it unless one block of attention stays")
    inside = tuple(f"{name}." for name in old)
    if outside := [name for name in changed_shapes(before, after) if not name.startswith(inside)]:
        raise ModelError(f"{outside[0]} lies outside the blocks, but depends on their number")
    for index, was in enumerate(kept):
        first, second = _description(before.get_submodule(old[was])), _description(after.get_submodule(new[index]))
        allowed = {(was, index), (was + 1, index + 1), (len(old), len(new))}
        for name in first | second:
            pair = first.get(name), second.get(name)
            is_number = re.search("layer|idx|index|block|_id$", name.rpartition(".")[2]) and type(pair[0]) is int
            if pair[0] != pair[1] and not (is_number and pair in allowed):
                raise ModelError(f"its config cannot make block {was} the block {index}, since {name} would change")


def _attends(model: Any) -> bool:
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ["attention"]
    return any(("attention" in kind and "linear" not in kind) or "hybrid" in kind for kind in kinds)


def _description(block: nn.Module) -> dict[str, Any]:
    """Its modules' classes and plain attributes, and its tensors' shapes."""
    description: dict[str, Any] = {name: tuple(tensor.shape) for name, tensor in block.state_dict().items()}
    for prefix, module in block.named_modules():
        plain = {name: x for name, x in vars(module).items() if isinstance(x, int | float | str | None)}
        description |= {f"{prefix}.{name}".lstrip("."): x for name, x in (plain | {"class": type(module)}).items()}
    return description


def without_blocks(skeleton: Skeleton, dropped: Collection[int], tensors: Mapping[str, LazyTensor]) -> Skeleton:
    """Returns the shorter model. `tensors` replace some of the source's, by their names there."""
    blocks = find_blocks(skeleton.model)
    numbers = {old: new for new, old in enumerate(index for index in range(len(blocks)) if index not in dropped)}
    changes: dict[str, LazyTensor | None] = dict(tensors)
    stem, keys = blocks[0].rpartition(".")[0], set()
    for name, key in skeleton.keys.items():
        if name.startswith(f"{stem}."):
            keys.add(_FIRST_NUMBER.split(key, 1)[0])
            if int(name.removeprefix(f"{stem}.").partition(".")[0]) in dropped:
                changes[name] = None

    def new_key(key: str) -> str:
        found = _FIRST_NUMBER.search(key)
        if not found or key[: found.start()] not in keys or int(found[0]) not in numbers:
            return key
        return f"{key[: found.start()]}{numbers[int(found[0])]}{key[found.end() :]}"

    return reshaped(skeleton, settings_without(skeleton, dropped), changes, new_key)
