"""Which of a loaded model's tensors share memory.

A tie is a group of names for one tensor. Views are different tensors whose memory overlaps.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch

from workbench.errors import CheckpointError
from workbench.formats.config import TIES, ties_by_files
from workbench.models.offload import Slot, copy_into, is_pretrained
from workbench.storage.lazy import LazyTensor, Tensors
from workbench.storage.source import Checkpoint


def declared_ties(model: Any) -> dict[str, str]:
    """The names that a transformers model's config ties, each with the name that checkpoints store."""
    return model.get_expanded_tied_weights_keys(all_submodels=True) if is_pretrained(model) else {}


def believed_ties(model: Any, ties: Mapping[str, str], tensors: Mapping[str, LazyTensor]) -> dict[str, str]:
    """`ties`, but for those that `tensors` contradict in a class whose config cannot say so, as FLAN-T5's head does."""
    if not ties_by_files(model.config.model_type):
        return dict(ties)

    def holds(pair: tuple[str, str]) -> bool:
        try:
            return agree(pair, tensors)
        except CheckpointError:  # A plan is made before the weights are downloaded.
            return False

    return dict(filter(holds, ties.items()))


def with_listed_ties(checkpoint: Checkpoint, tensors: Tensors) -> Tensors:
    """`tensors`, together with the other names that the checkpoint's config lists for them."""
    listed = checkpoint.config.get(TIES, {})
    if not isinstance(listed, dict) or not all(isinstance(name, str) for name in listed.values()):
        raise CheckpointError(
            f"{TIES} in the config.json of {checkpoint.name} is malformed. Restore the original file."
        )
    return {name: tensors[first] for name, first in listed.items() if first in tensors} | tensors


def possible_ties(model: Any, names: Iterable[str]) -> list[list[str]]:
    """The groups that a transformers model ties, or would tie if its config said so."""
    return merged_groups([*declared_ties(model).items(), *(model._tied_weights_keys or {}).items()], names)


def set_tied(model: Any, tied: bool) -> None:
    """Change whether a transformers model's config ties its head. Its tensors stay as they are."""
    for config in (model.config, model.config.get_text_config()):
        if config is model.config or hasattr(config, "tie_word_embeddings"):
            config.tie_word_embeddings = tied
    for module in filter(is_pretrained, model.modules()):
        module.all_tied_weights_keys = declared_ties(module)


def actual_ties(slots: Mapping[str, Slot]) -> list[list[str]]:
    """The groups of names that are one tensor now, in the model's order."""
    by_identity: dict[Hashable, list[str]] = defaultdict(list)
    for name, slot in slots.items():
        for identity in slot.identities():
            by_identity[identity].append(name)
    return merged_groups(by_identity.values(), slots)


def hidden_ties(slots: Mapping[str, Slot], untraced: bool = False) -> list[list[str]]:
    """The groups that were probably tied before accelerate offloaded them.

    accelerate keeps a tied tensor once for each name. At best it remembers that it was tied, but not to what. So these
    are groups with equal values, among the slots that it remembers and, with `untraced`, those that it cannot.
    """
    by_first_row: dict[Hashable, list[tuple[LazyTensor, list[str]]]] = defaultdict(list)
    for name, slot in slots.items():
        if slot.spec.nbytes and (slot.was_tied or (untraced and slot.untraced)):
            values = slot.read()
            groups = by_first_row[slot.spec, hash(_as_bytes(values.rows(0, 1)).numpy().tobytes())]
            for other, names in groups:
                if same_values(other, values):
                    names.append(name)
                    break
            else:
                groups.append((values, [name]))

    def is_likely(values: LazyTensor, names: list[str]) -> bool:
        # Initial zeros and ones are equal without a tie, and four of them could be two ties.
        is_remembered = len(names) < 4 and all(slots[name].was_tied for name in names)
        return len(names) > 1 and (is_remembered or not _is_constant(values))

    return [names for groups in by_first_row.values() for values, names in groups if is_likely(values, names)]


def merged_groups(groups: Iterable[Iterable[str]], order: Iterable[str]) -> list[list[str]]:
    """Merge groups that have a name in common. Names follow `order`; those it lacks and groups of one are dropped."""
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
    """Whether two tensors are equal bit for bit. Reading stops at the first difference."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return all(torch.equal(_as_bytes(a), _as_bytes(b)) for a, b in zip(first.slices(), second.slices(), strict=True))


def agree(names: Iterable[str], tensors: Mapping[str, LazyTensor]) -> bool:
    """Whether those of `names` that are in `tensors` could be one tensor."""
    present = [tensors[name] for name in names if name in tensors]
    return all(other is present[0] or same_values(present[0], other) for other in present[1:])


def _as_bytes(rows: torch.Tensor) -> torch.Tensor:
    return rows.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)


def _is_constant(values: LazyTensor) -> bool:
    return all(bool((rows == rows.flatten()[:1]).all()) for rows in values.slices())


def keep_only(slots: Mapping[str, Slot], ties: list[list[str]]) -> None:
    """Give every tensor memory of its own, except that those which are tied as in `ties` stay so."""
    wanted = {name: set(names) for names in ties for name in names}
    actual = actual_ties(slots)
    kept = [names for names in actual if set(names) <= wanted.get(names[0], set())]
    to_separate = _overlapping(_without_repeats(slots, kept))
    to_separate |= {name for names in actual if names not in kept or names[0] in to_separate for name in names}
    for name in to_separate:
        slots[name].separate()


def covered_views(slots: Mapping[str, Slot], written: Iterable[str]) -> set[str]:
    """The other names that get all of their values when `written` do, because they are views of those."""
    written = set(written)
    covered = set()
    for tensors in _by_storage(slots).values():
        names = {name for name, _ in tensors}
        if names <= written or not names & written:
            continue
        filled = torch.zeros(tensors[0][1].untyped_storage().nbytes(), dtype=torch.bool, device="cpu")
        for name, tensor in tensors:
            if name in written:
                _bytes_of(tensor, filled).fill_(True)
        covered |= names - written - {name for name, tensor in tensors if not _bytes_of(tensor, filled).all()}
    return covered


def conflicting_views(slots: Mapping[str, Slot], tensors: Mapping[str, LazyTensor], ties: list[list[str]]) -> list[str]:
    """Views of one buffer that cannot all take their `tensors`, if there are any. A spare buffer is written to see."""
    overlapping = _overlapping({name: slot for name, slot in _without_repeats(slots, ties).items() if name in tensors})
    for views in _by_storage({name: slots[name] for name in slots if name in overlapping}).values():
        spare = torch.UntypedStorage(views[0][1].untyped_storage().nbytes(), device="cpu")
        trials = {}
        for name, view in views:
            trials[name] = torch.empty(0, dtype=view.dtype, device="cpu")
            trials[name].set_(spare, view.storage_offset(), view.shape, view.stride())
        for name, trial in trials.items():
            copy_into(trial, tensors[name])
        for name, trial in trials.items():
            if not torch.equal(_as_bytes(trial), _as_bytes(tensors[name].read().to(trial.dtype))):
                return list(trials)
    return []


def _without_repeats(slots: Mapping[str, Slot], ties: list[list[str]]) -> dict[str, Slot]:
    """The slots with only the first name of each tie."""
    repeats = {name for names in ties for name in names[1:]}
    return {name: slot for name, slot in slots.items() if name not in repeats}


def _overlapping(slots: Mapping[str, Slot]) -> set[str]:
    """The names whose memory a write to another name, or to another of their own elements, may change."""
    overlapping = set()
    for tensors in _by_storage(slots).values():
        furthest_stop, furthest_name = 0, ""
        for start, stop, size, name in sorted((*_extent(tensor), tensor.nbytes, name) for name, tensor in tensors):
            if start < furthest_stop:
                overlapping |= {name, furthest_name}
            if stop - start < size:  # An expanded view.
                overlapping.add(name)
            if stop > furthest_stop:
                furthest_stop, furthest_name = stop, name
    return overlapping


def _by_storage(slots: Mapping[str, Slot]) -> dict[Hashable, list[tuple[str, torch.Tensor]]]:
    by_storage: dict[Hashable, list[tuple[str, torch.Tensor]]] = defaultdict(list)
    for name, slot in slots.items():
        for tensor in slot.in_memory():
            if tensor.numel():
                by_storage[tensor.device, tensor.untyped_storage().data_ptr()].append((name, tensor))
    return by_storage


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    """The addresses at which a tensor's memory starts and stops."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def _bytes_of(tensor: torch.Tensor, marks: torch.Tensor) -> torch.Tensor:
    """The part of `marks`, which has an element for each byte of the storage, that `tensor` lies on."""
    size = tensor.itemsize
    strides = [stride * size for stride in tensor.stride()]
    return marks.as_strided((*tensor.shape, size), (*strides, 1), tensor.storage_offset() * size)
