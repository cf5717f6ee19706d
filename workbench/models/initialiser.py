"""transformers runs a model's initialiser after loading it, and some of those ask a packed layer for its `weight`."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


def needs_weights(model: Any, layers: Collection[str]) -> bool:
    """Whether the initialiser of an empty model fails once `layers` have no `weight`."""
    tried = set()
    with _without_weights(model, layers) as packed, torch.device("meta"), torch.no_grad():
        for module, owner in _with_owners(model, model):
            build = (type(module), *(inner in packed for inner in module.modules()))
            if build in tried or not any(build[1:]):
                continue
            tried.add(build)
            try:
                owner._init_weights(module)
            except Exception as error:  # Any other failure comes from the meta device, and says nothing.
                if isinstance(error, AttributeError) and "has no attribute 'weight'" in str(error):
                    return True
    return False


def _with_owners(module: nn.Module, owner: Any) -> Iterator[tuple[nn.Module, Any]]:
    owner = module if hasattr(module, "_init_weights") else owner
    yield module, owner
    for child in module.children():
        yield from _with_owners(child, owner)


@contextmanager
def _without_weights(model: nn.Module, layers: Collection[str]) -> Iterator[Collection[nn.Module]]:
    before = {module: module._parameters for module in map(model.get_submodule, layers)}
    for module, parameters in before.items():
        module._parameters = {name: value for name, value in parameters.items() if name != "weight"}
    try:
        yield before
    finally:
        for module, parameters in before.items():
            module._parameters = parameters
