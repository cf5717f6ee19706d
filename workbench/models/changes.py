"""Whether a loaded model still has the weights that it was loaded with. A merged fine-tune does not."""

import hashlib
import json
from typing import Any

import torch
from torch import nn

from workbench.checkpoint.lazy import LazyTensor
from workbench.checkpoint.source import Checkpoint, open_checkpoint
from workbench.errors import WorkbenchError
from workbench.models.offload import slots_of
from workbench.models.skeleton import build_skeleton

_ATTRIBUTE = "_workbench_sample"


def is_its_folder(model: Any, checkpoint: Checkpoint) -> bool:
    """Whether every tensor of `checkpoint`, which is that of `model`, is its folder's, in whichever dtype."""
    if checkpoint.folder is None:
        return False
    try:
        own, stored = (build_skeleton(x, like=model) for x in (checkpoint, open_checkpoint(checkpoint.folder)))
        return own.keys.keys() <= stored.keys.keys() and all(_same(own.tensor(x), stored.tensor(x)) for x in own.keys)
    except WorkbenchError:  # The files have changed or gone.
        return False


def remember_values(model: nn.Module) -> None:
    """For a model that we have filled, from files that may not last."""
    setattr(model, _ATTRIBUTE, _sample(model))


def has_remembered_values(model: nn.Module) -> bool:
    return bool(vars(model).get(_ATTRIBUTE) == _sample(model))


def without_original(record: bytes) -> bytes:
    """A run record for weights that have changed since: they have no original, and their quality is not known."""
    try:
        found = json.loads(record)
        found["source"]["is_changed"] = True
    except (ValueError, RecursionError, KeyError, TypeError):
        return record
    return json.dumps(found | {"original": None, "measured_against": None, "quality": None}).encode()


def first_rows(tensor: LazyTensor) -> torch.Tensor:
    return tensor.read() if len(tensor.shape) < 2 else tensor.rows(0, min(tensor.height, 2))


def _same(own: LazyTensor, stored: LazyTensor) -> bool:
    return own.shape == stored.shape and all(own.rows(*x).equal(stored.rows(*x).to(own.dtype)) for x in own.spans())


def _sample(model: nn.Module) -> str:
    """Of each tensor's shape and a few of its rows, which any training moves. A wider dtype gives the same."""
    found = hashlib.sha256()
    for name, slot in sorted(slots_of(model).items()):
        found.update(repr((name, slot.spec.shape)).encode())
        if slot.has_values and slot.spec.nbytes:
            rows = first_rows(slot.read())
            found.update(rows.bfloat16().contiguous().view(-1).view(torch.int16).numpy().tobytes())
    return found.hexdigest()
