"""The memory that a runtime needs beside a model's weights: its cache, and an estimate of the rest."""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from workbench.errors import WorkbenchError, suggest
from workbench.models.skeleton import Skeleton
from workbench.planning.cache_probe import cache_shape
from workbench.planning.kv_cache import Attention, CacheRules, CacheShape, KVCache
from workbench.planning.runtimes import CACHE_TYPES, PRESETS, SERVERS, TITLES
from workbench.planning.served_model import runtime_dtype
from workbench.storage.families import FAMILIES
from workbench.units import parse_size

_USUAL_CONTEXT = 4096
"""For a model that names no limit."""
_LONGEST_CONTEXT = 1 << 31
_DRIVER_BYTES = 500_000_000
"""What a process takes of a GPU before it holds any tensor."""


@dataclass(frozen=True)
class _Habits:
    """How a runtime uses memory at its default settings."""

    cache: CacheRules
    batch: int | None = None
    """The tokens of a prompt that it computes at once. None is all of them."""
    logit_rows: int = 1
    """How many float32 rows, each as long as the vocabulary, it holds at once."""
    itemsize: int | None = None
    """That of its activations, if it is not the model's."""
    fixed_bytes: int = _DRIVER_BYTES
    usable: float = 1.0
    """The share of the memory that it takes."""


# A server samples for 256 sequences at once, with several copies of their logits, and has two batches in flight.
_SERVER = _Habits(CacheRules({}, 16, shared_beyond_window=4096, keeps_last_input=False), 2048, 8 * 256, usable=0.92)
_TRANSFORMERS = _Habits(CacheRules({}, beyond_window=-1))
_HABITS = {
    **dict.fromkeys(SERVERS, _SERVER),
    **dict.fromkeys(("transformers", "workbench"), _TRANSFORMERS),
    "llama.cpp": _Habits(CacheRules({}, 256, 512, state_itemsize=4, keeps_last_input=False), 512, 512, itemsize=4),
    "mlx": _Habits(CacheRules({}, 256, keeps_last_input=False), 2048, fixed_bytes=0),
}
_WINDOWS_OF = {"llama.cpp": ("gemma2", "gemma3"), "mlx": ("gemma3",)}
"""The architectures whose cache these runtimes limit to a sliding window."""
_BLOCK_WIDTHS = {"llama.cpp": 32, "mlx": 64}


@dataclass(frozen=True)
class ServingMemory:
    """All sizes are for one rank."""

    cache: KVCache
    most_tokens: int | None
    """The model's own limit on a sequence."""
    activation_bytes: int
    """For each token of a batch."""
    logit_bytes: int
    habits: _Habits

    @classmethod
    def of(cls, skeleton: Skeleton, runtime: str, kv_cache_dtype: str | None = None, ranks: int = 1) -> "ServingMemory":
        """Raises ModelError if the model's cache cannot be found."""
        habits, dtype, task = _HABITS[runtime], runtime_dtype(skeleton, runtime), skeleton.task
        config = skeleton.model.config.get_text_config()
        shape = cache_shape(skeleton.model, dtype) if task.predicts_next else CacheShape()
        if runtime in PRESETS and FAMILIES[config.model_type].architecture not in _WINDOWS_OF[runtime]:
            shape = replace(shape, layers=tuple(replace(layer, window=None) for layer in shape.layers))
        if runtime in SERVERS:
            shape = replace(shape, layers=tuple(_in_a_server(layer, config) for layer in shape.layers))
        own = "f16" if runtime == "llama.cpp" else str(dtype).removeprefix("torch.")
        types = {own: dtype.itemsize} | {name: bits / 8 for name, bits in CACHE_TYPES[runtime].items()}
        cache = KVCache(shape, replace(habits.cache, types=types), kv_cache_dtype or own, ranks)
        if cache.dtype != own:
            _require_type(cache, runtime)
        activations = _activation_width(skeleton) * (habits.itemsize or dtype.itemsize)
        logits = 4 * habits.logit_rows * config.vocab_size * task.predicts_next
        return cls(cache, task.max_positions, activations, logits, habits)

    def needed_bytes(self, weight_bytes: int, context: int) -> int:
        """An estimate of the least memory in which one sequence can be served."""
        return math.ceil((weight_bytes + self.cache.bytes_at(context) + self._working(context)) / self.habits.usable)

    def room(self, memory: int, context: int) -> int:
        """An estimate of what the weights and the sequences' caches may take together."""
        return int(memory * self.habits.usable) - self._working(context)

    def longest_context(self, weight_bytes: int, memory: int) -> int | None:
        """That of one sequence, which is 0 if none fits. None means that there is no limit."""
        contexts = range(1, (self.most_tokens or _LONGEST_CONTEXT) + 1)
        longest = bisect_right(contexts, memory, key=lambda context: self.needed_bytes(weight_bytes, context))
        return None if longest == _LONGEST_CONTEXT else longest

    def _working(self, context: int) -> int:
        activations = (self.habits.batch or context) * self.activation_bytes
        return self.habits.fixed_bytes + activations + self.logit_bytes + self.cache.shared_bytes_at(context)


def _in_a_server(layer: Attention, config: Any) -> Attention:
    """The code that comes with a model may cache a latent expanded for every head, which a server never does."""
    settings = vars(config)
    if (rank := settings.get("kv_lora_rank")) and layer.heads > 1:
        return replace(layer, heads=1, width=rank + settings.get("qk_rope_head_dim", 0), kind="latent")
    return layer


def _activation_width(skeleton: Skeleton) -> int:
    """The numbers that one token has at the peak of a block, which is in its MLP."""
    config = skeleton.model.config.get_text_config()
    inner = getattr(config.per_layer_config[0], "intermediate_size", None)
    return int(4 * config.hidden_size + 3 * (inner if type(inner) is int else 4 * config.hidden_size))


def _require_type(cache: KVCache, runtime: str) -> None:
    """Raise unless the runtime can keep this model's cache in that type."""
    title, layers = TITLES[runtime], cache.shape.layers
    if cache.rules.types[cache.dtype] >= 2:
        return
    refusal = f"{title} cannot keep this model's cache in {cache.dtype}"
    block = _BLOCK_WIDTHS.get(runtime, 1)
    if odd := next((layer.width // 2 for layer in layers if block > 1 and layer.width // 2 % block), None):
        raise WorkbenchError(f"{refusal}, since {block} does not divide its heads of {odd}. Leave out kv_cache_dtype.")
    if runtime not in (*SERVERS, "llama.cpp") and any(layer.window for layer in layers):
        raise WorkbenchError(f"{refusal}, since it has sliding windows. Leave out kv_cache_dtype.")
    if runtime in ("transformers", "workbench") and cache.shape.states:
        raise WorkbenchError(f"{refusal}, since it has recurrent layers. Leave out kv_cache_dtype.")


def checked_cache_type(kv_cache_dtype: Any, runtime: str) -> str | None:
    """The name as the runtime spells it, or None for the runtime's own choice."""
    name = str(kv_cache_dtype).strip().lower().removeprefix("torch.")
    if kv_cache_dtype is None or name == "auto":
        return None
    if name not in (known := CACHE_TYPES[runtime]):
        raise WorkbenchError(
            f"kv_cache_dtype={kv_cache_dtype!r} is not a type of {TITLES[runtime]}'s cache.{suggest(name, known)} "
            f"Use {' or '.join(map(repr, known))}, or leave it out."
        )
    return name


def checked_count(value: Any, keyword: str, example: int) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 < int(value) < _LONGEST_CONTEXT:
        raise WorkbenchError(f"{keyword}={value!r} must be a whole number above 0, such as {example}.")
    return int(value)


def usual_context(skeleton: Skeleton) -> int:
    """The model's longest, for which vLLM and llama.cpp make room unless they are told otherwise."""
    return skeleton.task.max_positions or _USUAL_CONTEXT


def parse_memory(memory: Any) -> int:
    """Like `parse_size`, but nobody who writes `memory=24` means bytes."""
    return parse_size(str(memory), "memory")
