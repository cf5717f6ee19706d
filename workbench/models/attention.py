"""Attention that does not hold a score for every pair of tokens, wherever the device has a kernel for that."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from workbench.models.devices import is_before_ampere


def efficient_attention(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    """On CUDA, only flash attention shares keys between heads, and it needs 16 bits and Ampere or later."""
    lacks_flash = device.type == "cuda" and (dtype == torch.float32 or is_before_ampere(device))
    return RepeatedKeys() if lacks_flash else nullcontext()


def holds_scores(model: Any, device: torch.device) -> bool:
    """Eager attention does, and so does torch's own on devices other than CPUs and CUDA's."""
    return model.config.get_text_config()._attn_implementation == "eager" or device.type not in ("cpu", "cuda")


class RepeatedKeys(TorchFunctionMode):
    """Within this, each head of a grouped-query attention gets keys and values of its own."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.scaled_dot_product_attention and kwargs.get("enable_gqa") and len(args) > 2:
            query, *shared = args[:3]
            repeated = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in shared)
            args, kwargs = (query, *repeated, *args[3:]), kwargs | {"enable_gqa": False}
        return function(*args, **kwargs)
