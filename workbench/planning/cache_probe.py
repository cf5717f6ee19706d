"""Finding the shape of a model's cache, by passing a few tokens through a copy of it that has no weights.

Configs spell heads, windows, shared layers and recurrent states in dozens of ways, and the cache that comes back from
a forward pass spells them in one.
"""

import copy
import inspect
import logging
import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from workbench.errors import ModelError, first_line
from workbench.models.skeleton import empty_model
from workbench.planning.kv_cache import Attention, CacheShape, State

_TOKENS, _SOURCE_TOKENS = 3, 5
_LONGER = 128, 256
"""Two lengths that show how any other tensor grows. Compressed attention pools up to 128 tokens."""
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")
_STATE_NAMES = ("conv_states", "recurrent_states")
_IN_MODULES = ("conv1d_state", "recurrent_states")
_MOST_NUMBERS = 1 << 20

Tensors = dict[tuple[object, ...], torch.Tensor]
"""By the attributes and indices that lead to each."""


def cache_shape(model: Any, dtype: torch.dtype) -> CacheShape:
    """The cache of a model of this one's class and config that runs in `dtype`. Raises ModelError if it cannot tell."""
    return _observed(_Architecture(type(model), model.config.to_json_string(use_diff=False), dtype, model.config))


@dataclass(frozen=True)
class _Architecture:
    model_class: Any
    settings: str
    dtype: torch.dtype
    config: Any = field(compare=False)


@lru_cache(maxsize=16)
def _observed(architecture: _Architecture) -> CacheShape:
    """It is kept, since the widget plans many recipes for one model."""
    try:
        with _unlogged(), torch.no_grad():
            options = {"dtype": architecture.dtype, "attn_implementation": "eager"}
            model = empty_model(architecture.model_class, copy.deepcopy(architecture.config), "this model", **options)
            if model._can_set_experts_implementation():
                model.set_experts_implementation("batched_mm")  # The others loop over the experts that were chosen.
            with _ValuesAreZero():
                return _shape_of(model.eval())
    except Exception as error:  # A model's own code may raise anything.
        raise ModelError(
            f"The cache of a {architecture.model_class.__name__} is not known, since it does not run without its "
            f"weights ({first_line(error)})."
        ) from error


def _shape_of(model: Any) -> CacheShape:
    cache = _cache_after(model, _TOKENS)
    own, cross = getattr(cache, "self_attention_cache", cache), getattr(cache, "cross_attention_cache", None)
    config = model.config.get_text_config(decoder=True)
    layers = [_attention(layer, config) for layer in _attention_layers(own)]
    for layer in _attention_layers(cross):
        length = layer.keys.shape[2]
        layers.append(Attention(*_heads(layer), length=None if length == _SOURCE_TOKENS else length, kind="cross"))

    rest = _beside_attention(cache)
    growth = 0.0
    if not all(_is_state(path) for path in rest):
        rest, later = (_beside_attention(_cache_after(model, tokens)) for tokens in _LONGER)
        added = {path: later[path].nbytes - tensor.nbytes for path, tensor in rest.items()}
        growth = sum(added.values()) / (_LONGER[1] - _LONGER[0])
        rest = {path: tensor for path, tensor in rest.items() if not added[path]}
    states = [State(x.numel(), x.itemsize, x.shape[-1] if "conv_states" in path else None) for path, x in rest.items()]
    for layer in _attention_layers(own):  # CPM-Ant puts tokens of its own before every sequence.
        if (added_tokens := layer.keys.shape[2] - _TOKENS) > 0:
            states.append(State(math.prod(_heads(layer)) * added_tokens, layer.keys.itemsize))
    for module in model.modules():  # RecurrentGemma keeps its states there.
        kept = (x for name, x in vars(module).items() if name in _IN_MODULES and isinstance(x, torch.Tensor))
        states += [State(tensor.numel(), tensor.itemsize) for tensor in kept]
    recurrent = {path[: path.index("layers") + 2] for path in rest if "layers" in path and _is_state(path)}
    return CacheShape(tuple(layers), tuple(states), len(recurrent), growth)


def _cache_after(model: Any, tokens: int) -> Any:
    config, ids = model.config, torch.zeros(1, tokens, dtype=torch.long, device="meta")
    inputs: dict[str, Any] = {"input_ids": ids}
    if config.is_encoder_decoder and model.main_input_name == "input_ids":
        inputs = {"input_ids": ids.new_zeros(1, _SOURCE_TOKENS), "decoder_input_ids": ids}
    elif config.is_encoder_decoder:
        from transformers.modeling_outputs import BaseModelOutput

        shape = 1, getattr(config, "max_source_positions", _SOURCE_TOKENS), config.hidden_size
        heard: Any = ids.new_zeros(shape, dtype=model.dtype)
        inputs = {"encoder_outputs": BaseModelOutput(heard), "decoder_input_ids": ids}
    output = model(**inputs, use_cache=True, return_dict=True)
    if returned := next((name for name in _CACHE_NAMES if name in output), None):
        return output[returned]
    if taken := next((name for name in _CACHE_NAMES if name in inspect.signature(model.forward).parameters), None):
        from transformers import DynamicCache

        # Some models only fill the cache that `generate` gives them.
        inputs[taken] = DynamicCache(config=config)
        model(**inputs, use_cache=True)
        return inputs[taken]
    return None


def _attention_layers(cache: Any) -> list[Any]:
    """A layer that reads another's keys and values has none."""
    layers = getattr(cache, "layers", ())
    return [x for x in layers if isinstance(keys := getattr(x, "keys", None), torch.Tensor) and keys.dim() == 4]


def _heads(layer: Any) -> tuple[int, int]:
    """Their number, and the width of each. Where the keys serve as the values, they count once."""
    _, heads, tokens, _ = layer.keys.shape
    numbers = layer.keys.numel() + (0 if layer.values is layer.keys else layer.values.numel())
    return heads, numbers // (heads * tokens)


def _attention(layer: Any, config: Any) -> Attention:
    heads, width = _heads(layer)
    if heads == 1:
        kind = "latent" if getattr(config, "kv_lora_rank", None) else "multi-query"
    else:
        kind = "grouped" if heads < _query_heads(config) else "multi-head"
    return Attention(heads, width, getattr(layer, "sliding_window", None), kind=kind)


def _query_heads(config: Any) -> int:
    heads = getattr(config.per_layer_config[0], "num_attention_heads", None)
    return heads if isinstance(heads, int) else 0


def _beside_attention(cache: Any) -> Tensors:
    """The tensors of a cache but for its layers' keys and values, and for the counters that are single numbers."""
    parts = (cache, getattr(cache, "self_attention_cache", None), getattr(cache, "cross_attention_cache", None))
    seen = {id(x) for part in parts for layer in _attention_layers(part) for x in (layer.keys, layer.values)}
    return {path: tensor for path, tensor in _tensors_in(cache, (), seen) if tensor.numel() > 1}


def _tensors_in(thing: Any, path: tuple[object, ...], seen: set[int]) -> Iterator[tuple[Any, torch.Tensor]]:
    if id(thing) in seen:
        return
    seen.add(id(thing))
    if isinstance(thing, torch.Tensor):
        yield path, thing
        return
    if isinstance(thing, list | tuple):
        parts: Mapping[Any, Any] = dict(enumerate(thing))
    else:
        parts = thing if isinstance(thing, Mapping) else getattr(thing, "__dict__", {})
    for name, part in parts.items():
        if name != "config":
            yield from _tensors_in(part, (*path, name), seen)


def _is_state(path: tuple[object, ...]) -> bool:
    return any(name in path for name in _STATE_NAMES)


class _ValuesAreZero(TorchFunctionMode):
    """Lets code that reads a small tensor's values go on, such as a router's. No shape in a cache depends on them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except (NotImplementedError, RuntimeError):
            if any(isinstance(x, torch.Tensor) and x.numel() > _MOST_NUMBERS for x in tree_leaves((args, kwargs))):
                raise
        args, kwargs = tree_map_only(torch.Tensor, _with_values, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, lambda x: x.to("meta"), func(*args, **kwargs))


def _with_values(tensor: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor


@contextmanager
def _unlogged() -> Iterator[None]:
    """Drop this thread's messages from transformers, which would advise kernels for a pass that computes nothing."""
    thread, handlers = threading.get_ident(), list(logging.getLogger("transformers").handlers)

    def is_anothers(record: logging.LogRecord) -> bool:
        return record.thread != thread

    for handler in handlers:
        handler.addFilter(is_anothers)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_anothers)
