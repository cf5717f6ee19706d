"""Which of a model's tensors are one tensor, and which are views of the same memory."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch

from workbench.errors import CheckpointError
from workbench.formats.compressed_tensors.config import TIES
from workbench.models.offload import Slot, copy_into, is_pretrained
from workbench.storage.lazy import LazyTensor, Tensors
from workbench.storage.source import Checkpoint


def declared_ties(model: Any) -> dict[str, str]:
    """What a transformers model's config ties: each name to the one that checkpoints store."""
    return model.get_expanded_tied_weights_keys(all_submodels=True) if is_pretrained(model) else {}


def with_listed_ties(checkpoint: Checkpoint, tensors: Tensors) -> Tensors:
    """`tensors`, and the other names that the checkpoint's config gives to them."""
    listed = checkpoint.config.get(TIES, {})
    if not isinstance(listed, dict) or not all(isinstance(name, str) for name in listed.values()):
        raise CheckpointError(
            f"{TIES} in the config.json of {checkpoint.name} is malformed. Restore the original file."
        )
    return {name: tensors[first] for name, first in listed.items() if first in tensors} | tensors


def possible_ties(model: Any, names: Iterable[str]) -> list[list[str]]:
    """The groups that a transformers model ties, or would tie if its config said so."""
    return joined([*declared_ties(model).items(), *(model._tied_weights_keys or {}).items()], names)


def set_tied(model: Any, tied: bool) -> None:
    """Change what a transformers model's config says, and not its tensors."""
    for config in (model.config, model.config.get_text_config()):
        if config is model.config or hasattr(config, "tie_word_embeddings"):
            config.tie_word_embeddings = tied
    for module in filter(is_pretrained, model.modules()):
        module.all_tied_weights_keys = declared_ties(module)


def actual_ties(slots: Mapping[str, Slot]) -> list[list[str]]:
    """Groups of names for one tensor, in the model's order."""
    by_identity: dict[Hashable, list[str]] = defaultdict(list)
    for name, slot in slots.items():
        for identity in slot.identities():
            by_identity[identity].append(name)
    return joined(by_identity.values(), slots)


def hidden_ties(slots: Mapping[str, Slot], untraced: bool = False) -> list[list[str]]:
    """accelerate keeps a tied tensor once for each name. At best it remembers that it was tied, but not to what.

    So these are groups with equal values: among those that it remembers and, with `untraced`, those that it cannot.
    """
    alike: dict[Hashable, list[tuple[LazyTensor, list[str]]]] = defaultdict(list)
    for name, slot in slots.items():
        if slot.spec.nbytes and (slot.was_tied or (untraced and slot.untraced)):
            values = slot.read()
            near = alike[slot.spec, hash(as_bytes(values.rows(0, 1)).numpy().tobytes())]
            names = next((names for other, names in near if same_values(other, values)), None)
            if names is None:
                near.append((values, names := []))
            names.append(name)

    def is_likely(values: LazyTensor, names: list[str]) -> bool:
        # Initial zeros and ones are equal without a tie, and four of them could be two ties.
        return (len(names) < 4 and all(slots[name].was_tied for name in names)) or not _is_constant(values)

    return [names for near in alike.values() for values, names in near if len(names) > 1 and is_likely(values, names)]


def joined(groups: Iterable[Iterable[str]], order: Iterable[str]) -> list[list[str]]:
    """Groups with a name in common made one, without names that `order` lacks and without groups of one."""
    group_of: dict[str, frozenset[str]] = {}
    for group in groups:
        merged = frozenset().union(*(group_of.get(name, {name}) for name in group))
        group_of.update(dict.fromkeys(merged, merged))
    ordered = defaultdict(list)
    for name in order:
        if name in group_of:
            ordered[group_of[name]].append(name)
    return [names for names in ordered.values() if len(names) > 1]


def same_values(first: LazyTensor, second: LazyTensor) -> bool:
    """Bit for bit; reading stops at the first difference."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return all(torch.equal(as_bytes(a), as_bytes(b)) for a, b in zip(first.slices(), second.slices(), strict=True))


def agree(names: Iterable[str], tensors: Mapping[str, LazyTensor]) -> bool:
    """Whether those of `names` that are in `tensors` could be one tensor."""
    found = [tensors[name] for name in names if name in tensors]
    return all(other is found[0] or same_values(found[0], other) for other in found[1:])


def as_bytes(rows: torch.Tensor) -> torch.Tensor:
    return rows.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)


def _is_constant(values: LazyTensor) -> bool:
    return all(bool((rows == rows.flatten()[:1]).all()) for rows in values.slices())


def keep_only(slots: Mapping[str, Slot], ties: list[list[str]]) -> None:
    """Give every tensor memory of its own, except that those which are tied as in `ties` stay so."""
    wanted = {name: set(names) for names in ties for name in names}
    actual = actual_ties(slots)
    kept = [names for names in actual if set(names) <= wanted.get(names[0], set())]
    parting = _overlapping(_without_repeats(slots, kept))
    parting |= {name for names in actual if names not in kept or names[0] in parting for name in names}
    for name in parting:
        slots[name].separate()


def covered(slots: Mapping[str, Slot], written: Iterable[str]) -> set[str]:
    """The other names that get all of their values when `written` do, because they are views of those."""
    written, found = set(written), set()
    for tensors in _by_storage(slots).values():
        names = {name for name, _ in tensors}
        if names <= written or not names & written:
            continue
        filled = torch.zeros(tensors[0][1].untyped_storage().nbytes(), dtype=torch.bool, device="cpu")
        for name, tensor in tensors:
            if name in written:
                _bytes_of(tensor, filled).fill_(True)
        found |= names - written - {name for name, tensor in tensors if not _bytes_of(tensor, filled).all()}
    return found


def conflicts(slots: Mapping[str, Slot], tensors: Mapping[str, LazyTensor], ties: list[list[str]]) -> list[str]:
    """The names over one buffer that cannot all take their `tensors`, found by writing to a spare buffer."""
    overlapping = _overlapping({name: slot for name, slot in _without_repeats(slots, ties).items() if name in tensors})
    for held in _by_storage({name: slots[name] for name in slots if name in overlapping}).values():
        spare = torch.UntypedStorage(held[0][1].untyped_storage().nbytes(), device="cpu")
        views = {
            name: torch.empty(0, dtype=view.dtype, device="cpu").set_(
                spare, view.storage_offset(), view.shape, view.stride()
            )
            for name, view in held
        }
        for name, view in views.items():
            copy_into(view, tensors[name])
        if not all(
            torch.equal(as_bytes(view), as_bytes(tensors[n].read().to(view.dtype))) for n, view in views.items()
        ):
            return list(views)
    return []


def _without_repeats(slots: Mapping[str, Slot], ties: list[list[str]]) -> dict[str, Slot]:
    """Only the first name of each tie."""
    repeats = {name for names in ties for name in names[1:]}
    return {name: slot for name, slot in slots.items() if name not in repeats}


def _overlapping(slots: Mapping[str, Slot]) -> set[str]:
    """The names whose memory a write to another name, or to another of their own elements, may change."""
    found = set()
    for tensors in _by_storage(slots).values():
        reach, holder = 0, ""
        for start, stop, name in sorted((*_extent(tensor), name) for name, tensor in tensors):
            if start < reach:
                found |= {name, holder}
            if stop > reach:
                reach, holder = stop, name
        found |= {name for name, tensor in tensors if _repeats_itself(tensor)}
    return found


def _by_storage(slots: Mapping[str, Slot]) -> dict[Hashable, list[tuple[str, torch.Tensor]]]:
    found: dict[Hashable, list[tuple[str, torch.Tensor]]] = defaultdict(list)
    for name, slot in slots.items():
        for tensor in slot.in_memory():
            if tensor.numel():
                found[tensor.device, tensor.untyped_storage().data_ptr()].append((name, tensor))
    return found


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def _repeats_itself(tensor: torch.Tensor) -> bool:
    start, stop = _extent(tensor)
    return stop - start < tensor.nbytes


def _bytes_of(tensor: torch.Tensor, marks: torch.Tensor) -> torch.Tensor:
    """The part of `marks`, which has an element for each byte of the storage, that `tensor` lies on."""
    size = tensor.itemsize
    strides = [stride * size for stride in tensor.stride()]
    return marks.as_strided((*tensor.shape, size), (*strides, 1), tensor.storage_offset() * size)
