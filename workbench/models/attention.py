"""Choosing the attention kernel, where torch's own choice is slow or holds every score."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from workbench.models.devices import is_before_ampere, prefers_onednn

_TILE = 64
_TILED_LENGTHS = range(2 * _TILE, 1025)
"""Shorter rows gain nothing, and for longer ones a backward pass would hold too many scores."""


def efficient_attention(device: torch.device, hidden: torch.Tensor) -> AbstractContextManager[object]:
    """A context for running a block on these hidden states."""
    if device.type == "cpu":
        is_tiled = prefers_onednn() and hidden.dim() == 3 and hidden.shape[1] in _TILED_LENGTHS
        return TiledAttention() if is_tiled else nullcontext()
    # On CUDA, only flash attention shares keys between heads, and it needs 16 bits and Ampere or later.
    lacks_flash = device.type == "cuda" and (hidden.dtype == torch.float32 or is_before_ampere(device))
    return RepeatedKeys() if lacks_flash else nullcontext()


def holds_scores(model: Any, device: torch.device) -> bool:
    """Whether attention materialises its matrix of scores, as the eager kind does, and SDPA on unusual devices."""
    return model.config.get_text_config()._attn_implementation == "eager" or device.type not in ("cpu", "cuda")


class RepeatedKeys(TorchFunctionMode):
    """Within this, each head of a grouped-query attention gets keys and values of its own."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is scaled_dot_product_attention and kwargs.get("enable_gqa") and len(args) > 2:
            query, *shared = args[:3]
            repeated = (states.repeat_interleave(query.shape[-3] // states.shape[-3], -3) for states in shared)
            args, kwargs = (query, *repeated, *args[3:]), kwargs | {"enable_gqa": False}
        return function(*args, **kwargs)


class TiledAttention(TorchFunctionMode):
    """Within this, plain causal attention is made of matrix products, which need not go through MKL as SDPA's do."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is scaled_dot_product_attention and len(args) == 3 and kwargs.get("is_causal"):
            is_plain = kwargs.get("attn_mask") is None and not kwargs.get("dropout_p")
            query, key, value = args
            if is_plain and query.dim() == 4 and query.shape[2] == key.shape[2] and key.shape[:3] == value.shape[:3]:
                with torch.autocast("cpu", enabled=False):  # Scores are too large for bf16.
                    return _causal_attention(query, key, value, kwargs.get("scale"))
        return function(*args, **kwargs)


def _causal_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None) -> torch.Tensor:
    """In fp32, for a tile of queries at a time. The heads that share their keys are one matrix."""
    (samples, heads, _, width), groups = query.shape, key.shape[1]
    queries = (query.float() * (width**-0.5 if scale is None else scale)).unflatten(1, (groups, -1))
    keys, values = (x.to(torch.float32, memory_format=torch.contiguous_format) for x in (key, value))
    future, tiles = queries.new_full((_TILE, _TILE), -torch.inf).triu_(1), []
    for number, tile in enumerate(queries.split(_TILE, 3)):
        start, height = number * _TILE, tile.shape[3]
        scores = tile.flatten(2, 3) @ keys[:, :, : start + height].mT
        with torch.no_grad():  # A constant changes no gradient, and autograd would copy the scores for it.
            scores.view(samples, heads, height, -1)[..., start:] += future[:height, :height]
        mixed = scores.softmax(-1) @ values[:, :, : start + height]
        tiles.append(mixed.view(samples, heads, height, -1).transpose(1, 2))
    return torch.cat(tiles, 1).to(query.dtype).transpose(1, 2)
