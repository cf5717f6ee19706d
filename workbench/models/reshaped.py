"""A model of the same class in another shape: its config, and a view of the tensors that it keeps."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from workbench.errors import CheckpointError, ModelError, some
from workbench.formats.config import dense_config
from workbench.formats.reshaping import as_held
from workbench.models.skeleton import Skeleton, as_transformers_reads, build_skeleton, config_from, empty_model
from workbench.storage.lazy import LazyTensor, Spec

_DRAFT_LAYERS = re.compile(r"(nextn|mtp).*layers|num_mtp")
_OF_A_DRAFT_LAYER = re.compile(r"mtp|nextn|(?<![^.])\d+\.")


def text_settings(skeleton: Skeleton) -> dict[str, Any]:
    """Those of its language model, with the ones that the config class derives."""
    config = skeleton.model.config.get_text_config()
    settings = config.to_dict()
    by_block = {name for each in (settings.get("per_layer_config") or {}).values() for name in each}
    by_block.add("per_layer_config")  # As an attribute it is a view, and what it varies cannot be read as one.
    return {name: value if name in by_block else getattr(config, name, value) for name, value in settings.items()}


def with_settings(skeleton: Skeleton, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns its config.json with these settings of the language model, under every name that the file has for each.

    Layers that predict further tokens are switched off, since no cut reaches them.
    """
    config, text = dense_config(skeleton.checkpoint.config), skeleton.model.config.get_text_config()
    parts = [config]
    for name in _path_to(skeleton.model.config, text) or ():
        parts += [parts[-1][name]] if isinstance(parts[-1].get(name), dict) else []
    aliases = dict(text.attribute_map)
    for name, value in settings.items():
        own = aliases.get(name, name)
        spellings = {own, *(alias for alias in aliases if aliases[alias] == own)}
        for part in parts:  # Some files repeat the language model's settings at their top.
            present = spellings & part.keys()
            part |= dict.fromkeys(present or [own] * (part is parts[-1]), value)
    for part in parts if draft_keys(skeleton) else ():
        part |= {name: 0 for name, value in part.items() if type(value) is int and _DRAFT_LAYERS.search(name)}
    return config


def _path_to(config: Any, wanted: Any) -> list[str] | None:
    if config is wanted:
        return []
    for name in getattr(config, "sub_configs", ()):
        if (rest := _path_to(getattr(config, name, None), wanted)) is not None:
            return [name, *rest]
    return None


def draft_keys(skeleton: Skeleton) -> list[str]:
    """The tensors that the class does not load, and that would no longer suit a model of another shape."""
    return [key for key in skeleton.extra_keys if _OF_A_DRAFT_LAYER.search(key)]


def empty_like(skeleton: Skeleton, settings: Mapping[str, Any]) -> Any:
    """The stock model with these settings, on the meta device. Raises ModelError if its class refuses them."""
    try:
        config = config_from(type(skeleton.model.config), as_transformers_reads(with_settings(skeleton, settings)))
    except Exception as error:  # Each config class validates in its own way.
        raise ModelError(f"its config refuses {some(settings)} as cut ({str(error).strip()[-200:]})") from None
    return empty_model(type(skeleton.model), config, skeleton.checkpoint.name, dtype=skeleton.dtype)


def changed_shapes(before: Any, after: Any) -> dict[str, tuple[torch.Size | None, torch.Size | None]]:
    """Both shapes of each tensor in which two models differ. One that a model lacks has None."""
    old, new = ({name: tensor.shape for name, tensor in model.state_dict().items()} for model in (before, after))
    return {name: (old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)}


def reshaped(
    skeleton: Skeleton,
    settings: Mapping[str, Any],
    tensors: Mapping[str, LazyTensor | None],
    new_key: Callable[[str], str] = lambda key: key,
    experts: int | None = None,
) -> Skeleton:
    """Returns the model with other `settings`, and other `tensors` by name. None removes one.

    `experts` is the number in each stack, if that changes. Raises ModelError unless the class loads exactly these.
    """
    by_key = {skeleton.keys[name]: tensor for name, tensor in tensors.items()} | dict.fromkeys(draft_keys(skeleton))
    kept = {key: tensor for key, own in skeleton.weights.items() if (tensor := by_key.get(key, own)) is not None}
    stacks = {key: shape for key, shape in skeleton.stacks.items() if shape.matrices(key)[0] in kept}
    held = as_held(kept, {key: replace(shape, experts=experts or shape.experts) for key, shape in stacks.items()})
    checkpoint = replace(
        skeleton.checkpoint,
        config=with_settings(skeleton, settings),
        tensors={new_key(key): tensor for key, tensor in held.items()},
        is_in_files=False,
    )
    try:
        cut = build_skeleton(checkpoint, like=skeleton.model)
    except CheckpointError as error:
        raise ModelError(f"its config cannot describe that shape ({str(error).partition('. ')[0]})") from None
    if unread := set(cut.extra_keys) - set(skeleton.extra_keys):
        raise ModelError(f"its config cannot describe that shape, and it would not load {some(sorted(unread))}")
    return cut


def fresh(skeleton: Skeleton) -> Skeleton:
    """A runner has its skeleton's modules to itself."""
    return build_skeleton(skeleton.checkpoint, like=skeleton.model)


def deferred(spec: Spec, find: Callable[[], LazyTensor]) -> LazyTensor:
    """Returns a tensor whose source is looked up whenever it is read."""
    return LazyTensor(spec.shape, spec.dtype, lambda start, stop: find().rows(start, stop).to(spec.dtype))


def selected(tensor: LazyTensor, axis: int, size: int, indices: Callable[[], torch.Tensor]) -> LazyTensor:
    """Returns the `size` entries at `indices()` along an axis. It stays in memory from its first slice to its last."""
    shape = list(tensor.shape)
    shape[axis] = size
    spec, kept = Spec(tuple(shape), tensor.dtype), list[torch.Tensor]()

    def rows(start: int, stop: int) -> torch.Tensor:
        whole = kept.pop() if kept and start else tensor.read().index_select(axis, indices()).view(-1, spec.width)
        kept[:] = [whole] if stop < spec.height else []
        return whole[start:stop]

    return LazyTensor(spec.shape, spec.dtype, rows)
