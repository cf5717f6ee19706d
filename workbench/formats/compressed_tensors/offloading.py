"""compressed-tensors' own offloading, which scripts that call its `dispatch_model` need in place of accelerate's."""

import weakref
from typing import Any

import torch
from torch import nn


def dispatch_for_generation(model: nn.Module, *arguments: Any, **options: Any) -> Any:
    """Spread a model over the devices with compressed-tensors' `dispatch_model`, whose arguments it takes."""
    from compressed_tensors.offload import dispatch_model

    take_over_offloading(model)
    return dispatch_model(model, *arguments, **options)


def take_over_offloading(model: nn.Module) -> None:
    """If accelerate has placed the model, have compressed-tensors hold it in the same places, for this rank alone."""
    from compressed_tensors.offload import from_accelerate
    from compressed_tensors.offload.cache import DiskCache
    from compressed_tensors.offload.utils import as_single_threaded

    if not any(hasattr(module, "_hf_hook") for module in model.modules()):
        return
    earlier = set(DiskCache.index)
    with as_single_threaded():
        from_accelerate(model)
    # The library has one index of files for the process, which would keep this model's on disk for as long.
    weakref.finalize(model, _forget, DiskCache.index, set(DiskCache.index) - earlier)


def _forget(index: dict[torch.Tensor, Any], placeholders: set[torch.Tensor]) -> None:
    for placeholder in placeholders:
        index.pop(placeholder, None)
