"""Loading a checkpoint into a module whose ties and views stay as they are."""

import os
import warnings
from dataclasses import replace
from typing import TypeVar

from torch import nn

from workbench.checkpoint.dense import dense_tensors
from workbench.checkpoint.lazy import Tensors
from workbench.checkpoint.shards import read_shard
from workbench.checkpoint.source import Checkpoint, as_path, open_checkpoint
from workbench.errors import CheckpointError, ModelError, WorkbenchWarning, some
from workbench.models.compression import attach, compression_of, read_compression
from workbench.models.conversion import to_modules
from workbench.models.filling import fill, require_tensors, with_ties
from workbench.models.offload import Slot, slots_of, unwrapped
from workbench.models.sharing import actual_ties, agree, declared_ties, hidden_ties, joined, with_listed_ties
from workbench.models.views import conflicts, covered

Model = TypeVar("Model", bound=nn.Module)


def load_state(model: Model, folder: str | os.PathLike[str]) -> Model:
    """Fill `model` in place from a checkpoint's folder or from one weights file, and return it.

    A name may be absent if it is tied to, or a view of, tensors that are there. Any other gap or misfit is an error,
    raised before anything changes.
    """
    module = unwrapped(model)
    if getattr(module, "hf_quantizer", None) is not None:
        raise ModelError("transformers holds this model in packed form. Load it with wb.load instead.")
    path = as_path(folder)
    checkpoint = Checkpoint(str(path), None, {}, read_shard(path)) if path.is_file() else open_checkpoint(folder)
    slots = slots_of(module)
    wanted = {name: slot.spec for name, slot in slots.items()}
    stored = to_modules(module, with_listed_ties(checkpoint, dense_tensors(checkpoint)), wanted)
    # A model that is built on the meta device has no ties yet but those of its config.
    absent = [pair for pair in declared_ties(module).items() if not set(pair) <= stored.tensors.keys()]
    ties = joined([*actual_ties(slots), *absent], slots)
    tensors = with_ties(stored.tensors, ties)
    if not slots.keys() <= tensors.keys():
        tensors = with_ties(tensors, [names for names in hidden_ties(slots) if agree(names, tensors)])
    require_tensors(module, wanted, tensors, checkpoint.name, optional=covered(slots, tensors))
    _check_sharing(slots, tensors, ties, checkpoint.name)
    if stored.unused:
        message = f"The model has no place for {some(stored.unused)}, which {checkpoint.name} holds."
        warnings.warn(message, WorkbenchWarning, stacklevel=2)
    earlier = compression_of(module)
    state = read_compression(module, checkpoint, stored) if earlier else None
    fill(slots, tensors, ties)
    if earlier and state:  # The earlier scales belong to weights that are gone.
        attach(module, replace(state, extras=state.extras or earlier.extras))
    return model


def _check_sharing(slots: dict[str, Slot], tensors: Tensors, ties: list[list[str]], source: str) -> None:
    remedy = f"but differ in {source}. Separate them first, or let wb.decompress(folder, model=model) do it."
    for names in ties:
        if not agree(names, tensors):
            raise CheckpointError(f"{some(names)} are one tensor in the model, {remedy}")
    if names := conflicts(slots, tensors, ties):
        raise CheckpointError(f"{some(names)} share memory in the model, {remedy}")
