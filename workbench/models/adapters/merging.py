"""Applying an adapter's changes, which go by a model's names, to a checkpoint's tensors, which go by its keys."""

from dataclasses import dataclass, field, replace
from typing import Any

from workbench.errors import CheckpointError, ModelError, Notice, some
from workbench.formats.config import dense_config, model_dtype, ties_by_files
from workbench.formats.reading import dense_tensors, quantization_of
from workbench.models.adapters.changes import Change, LowRank, Misfit, cast, factor_reader
from workbench.models.adapters.settings import MERGE_WITH_PEFT
from workbench.models.conversion import Converted, specs_of, to_files, to_modules
from workbench.models.sharing import agree, believed_ties, declared_ties, merged_groups
from workbench.models.skeleton import untied
from workbench.storage.lazy import LazyTensor, Tensors
from workbench.storage.source import Checkpoint


@dataclass
class Adapter:
    """What an adapter does, by the names of the model. An expert that the files store apart may go by its key."""

    name: str
    saved: Tensors = field(default_factory=dict)
    """New values of the base's own tensors, such as trained biases and resized tables. Tied tensors share them."""
    copies: Tensors = field(default_factory=dict)
    """The tensors of `modules_to_save`, which are tied to nothing."""
    changes: list[tuple[str, Change]] = field(default_factory=list)
    """In the order in which they are applied, after the others."""


def merged(base: Checkpoint, model: Any, adapter: Adapter, as_new_class: bool = False) -> Checkpoint:
    """The dense checkpoint of the base with the adapter in it. `model` is an empty one, and gives the names.

    With `as_new_class`, it has only the tensors of that model, as that would save them.
    """
    weights, specs = dense_tensors(base), specs_of(model)
    stored = to_modules(model, weights, specs)
    read, notices = factor_reader(), _quantization_notices(base)

    def changed(name: str, tensor: LazyTensor | None, change: Change) -> LazyTensor:
        if tensor is None:
            raise CheckpointError(f"{adapter.name} changes {name}, which {base.name} lacks. {_wrong_base(base)}")
        try:
            return change(tensor, read)
        except Misfit as error:
            raise CheckpointError(
                f"{adapter.name} has {error} for {name}, which is {list(tensor.shape)} in {base.name}. "
                + _wrong_base(base)
            ) from None

    if by_key := [(key, change) for key, change in adapter.changes if key not in specs]:
        for key, change in by_key:
            weights[key] = changed(key, weights.get(key), change)
        stored = to_modules(model, weights, specs)

    tensors = dict(stored.tensors)
    ties = _ties(model, adapter, tensors)
    tied_to = {name: names for names in ties for name in names}
    for names in ties:
        if shared := next((tensors[name] for name in names if name in tensors), None):
            tensors |= dict.fromkeys(names, shared)

    def put(name: str, tensor: LazyTensor) -> None:
        dtype = tensors[name].dtype if name in tensors else model_dtype(base)
        tensors.update(dict.fromkeys(tied_to.get(name, [name]), cast(tensor, dtype)))

    for name, tensor in adapter.saved.items():
        put(name, tensor)
    is_untied = not tied_to.keys().isdisjoint(adapter.copies)
    for name, tensor in adapter.copies.items():
        if name in tied_to:
            tied_to.pop(name).remove(name)
        put(name, tensor)
    for name, change in adapter.changes:
        if name in specs:
            put(name, changed(name, tensors.get(name), change))
    notices += _tie_notices(adapter, tied_to)

    config = untied(dense_config(base.config)) if is_untied else dense_config(base.config)
    if not is_untied or ties_by_files(config.get("model_type")):
        heads = declared_ties(model).keys() & tied_to.keys()
        tensors = {name: tensor for name, tensor in tensors.items() if name in stored.tensors or name not in heads}
    model._weight_conversions = stored.conversions
    files = _in_file_order(to_files(model, tensors, {})) if as_new_class else _put_back(model, tensors, stored, weights)
    return replace(base, config=config, tensors=files, notices=(*base.notices, *notices))


def _wrong_base(base: Checkpoint) -> str:
    if base.model is not None:
        return MERGE_WITH_PEFT
    return "Name the model that it was trained on with base_model= (--base-model)."


def _ties(model: Any, adapter: Adapter, tensors: Tensors) -> list[list[str]]:
    """The tied groups that the adapter touches. Like transformers, it believes files that contradict the config."""
    touched = {*adapter.saved, *adapter.copies, *(name for name, _ in adapter.changes)}
    groups = merged_groups(believed_ties(model, declared_ties(model), tensors).items(), model.state_dict())
    return [names for names in groups if touched.intersection(names) and _may_agree(names, tensors)]


def _may_agree(names: list[str], tensors: Tensors) -> bool:
    try:
        return agree(names, tensors)
    except CheckpointError:  # A plan is made before the weights are downloaded.
        return True


def _put_back(model: Any, tensors: Tensors, stored: Converted, weights: Tensors) -> Tensors:
    """The base's tensors under their own keys, with the changed ones among them."""
    files = weights | {stored.keys[name]: tensor for name, tensor in tensors.items() if name in stored.keys}
    converted = {name: tensor for name, tensor in tensors.items() if name in stored.tensors and name not in stored.keys}
    if changed := [name for name, tensor in converted.items() if tensor is not stored.tensors[name]]:
        parts = to_files(model, converted, stored.keys)
        if not parts.keys() <= weights.keys():
            raise ModelError(f"The adapter changes {some(changed)}, which transformers rearranges. {MERGE_WITH_PEFT}")
        files |= parts
    added = {name: tensor for name, tensor in tensors.items() if name not in stored.tensors}
    return _in_file_order(files | to_files(model, added, {})) if added else files


def _in_file_order(tensors: Tensors) -> Tensors:
    """As safetensors lays them out."""
    return dict(sorted(tensors.items(), key=lambda item: (-item[1].dtype.itemsize, item[0])))


def _quantization_notices(base: Checkpoint) -> list[Notice]:
    message = f"The base is quantized ({quantization_of(base)}), so the adapter is merged into its decoded weights."
    return [Notice("note", message)] if quantization_of(base) else []


def _tie_notices(adapter: Adapter, tied_to: dict[str, list[str]]) -> list[Notice]:
    names = [name for name, change in adapter.changes if isinstance(change, LowRank) and len(tied_to.get(name, ())) > 1]
    if not names:
        return []
    message = (
        f"{' and '.join(tied_to[names[0]])} are one tensor, so the LoRA on {' and '.join(names)} changes both, as in "
        "peft's merge. The merged model therefore differs from the adapter as it was trained. To avoid that, untie "
        "the base, and name it with base_model= (--base-model)."
    )
    return [Notice("warning", message)]
