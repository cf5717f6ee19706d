"""Putting a checkpoint's tensors into a model that exists: first every check, then the writes."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from torch import nn

from workbench.checkpoint.lazy import Spec, Tensors
from workbench.errors import CheckpointError, some
from workbench.models.offload import Slot


def with_ties(tensors: Tensors, ties: Iterable[Sequence[str]]) -> Tensors:
    """`tensors`, and the names that a tie gives a value to."""
    found = dict(tensors)
    for names in ties:
        if stored := [name for name in names if name in tensors]:
            found |= {name: tensors[stored[0]] for name in names if name not in tensors}
    return found


def require_tensors(
    model: nn.Module, wanted: Mapping[str, Spec], tensors: Tensors, source: str, optional: Collection[str] = ()
) -> None:
    """Raise unless `tensors` has every name in `wanted`, in its shape."""
    patterns = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    missing = [
        name
        for name in wanted
        if name not in tensors and name not in optional and not any(re.search(p, name) for p in patterns)
    ]
    remedy = "Check that the checkpoint is complete and belongs to this model."
    if missing:
        raise CheckpointError(f"{source} lacks {some(missing)}, which {type(model).__name__} needs. {remedy}")
    misfits = [
        f"{name} is {list(tensors[name].shape)} instead of {list(spec.shape)}"
        for name, spec in wanted.items()
        if name in tensors and tensors[name].shape != spec.shape
    ]
    if misfits:
        raise CheckpointError(f"{source} does not fit {type(model).__name__}: {some(misfits)}. {remedy}")


def fill(
    slots: Mapping[str, Slot], tensors: Tensors, ties: Iterable[Sequence[str]], changed: Iterable[str] = ()
) -> None:
    """Write one tensor at a time. Each group in `ties` ends up as one tensor, where its members live together."""
    first_of = {name: names[0] for names in ties for name in names[1:]}
    changed = list(changed)
    try:
        for name, slot in slots.items():
            if name in tensors:
                changed.append(name)
                if name not in first_of or not slot.tie_to(slots[first_of[name]]):
                    slot.write(tensors[name])
    except BaseException as error:
        blocks = dict.fromkeys(map(_block, changed))
        error.add_note(
            f"The model is partly changed. These parts have new weights, or some of them: {', '.join(blocks)}. "
            "The rest is as it was. Load the model again before using it."
        )
        raise


def _block(name: str) -> str:
    numbered = re.match(r"(.*?\.)??\d+(?=\.)", name)
    return numbered[0] if numbered else name.rpartition(".")[0] or name
