"""What a model keeps of a sequence while it generates, and the bytes that this takes in a runtime."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from workbench.units import counted


@dataclass(frozen=True)
class Attention:
    """The keys and values that one layer keeps."""

    heads: int
    width: int
    """The numbers in one head's key and value together."""
    window: int | None = None
    """The most tokens that it attends to, in a sliding window or a chunk."""
    length: int | None = None
    """For cross-attention to an encoder's output that is always as long, as Whisper's is."""
    kind: str = "multi-head"


@dataclass(frozen=True)
class State:
    """A tensor of constant size, such as the state of a linear attention or of the convolution before it."""

    numbers: int
    itemsize: int
    """In transformers."""
    kernel: int | None = None
    """For a convolution, the tokens that it holds."""


@dataclass(frozen=True)
class CacheShape:
    """A model's cache for one sequence, as transformers holds it."""

    layers: tuple[Attention, ...] = ()
    states: tuple[State, ...] = ()
    recurrent_layers: int = 0
    other_bytes_per_token: float = 0
    """Whatever else grows with the sequence, such as the keys by which a sparse attention picks its tokens."""

    def description(self) -> str:
        """Such as "5 layers of grouped attention; 25 layers of grouped attention over 1,024 tokens"."""
        kinds = Counter(f"{x.kind} attention" + (f" over {x.window:,} tokens" if x.window else "") for x in self.layers)
        parts = [f"{counted(count, 'layer')} of {kind}" for kind, count in kinds.items()]
        if self.states:
            layers = f"{counted(self.recurrent_layers, 'layer')} with " if self.recurrent_layers else ""
            parts.append(f"{layers}a state of constant size")
        return "; ".join(parts) or ("tensors of its own" if self.other_bytes_per_token else "none")


@dataclass(frozen=True)
class CacheRules:
    """How a runtime lays a cache out."""

    types: Mapping[str, float]
    """The bytes for each number, scales included, by the name of each `kv_cache_dtype`."""
    step: int = 1
    """It allocates for so many tokens at a time."""
    beyond_window: int = 0
    """The tokens that each sequence's sliding layers hold beside their window, as room for a batch of its prompt."""
    shared_beyond_window: int = 0
    """The same, where all the sequences share that room."""
    state_itemsize: int | None = None
    """The bytes for each number of a constant state, if those are not as in transformers."""
    keeps_last_input: bool = True
    """Whether a convolution's state has the token that the next step drops."""


@dataclass(frozen=True)
class KVCache:
    """A cache in one runtime, on each of its `ranks`."""

    shape: CacheShape
    rules: CacheRules
    dtype: str
    ranks: int = 1

    @property
    def bytes_per_token(self) -> int:
        """What a further token adds, until the sliding windows are full."""
        growing = sum(self._token_bytes(layer) for layer in self.shape.layers if layer.length is None)
        return math.ceil(growing + self.shape.other_bytes_per_token)

    def bytes_at(self, context: int) -> int:
        """The size for one sequence of so many tokens."""
        attention = sum(self._token_bytes(layer) * self._tokens(layer, context) for layer in self.shape.layers)
        states = sum(map(self._state_bytes, self.shape.states)) / self.ranks
        return math.ceil(attention + states + self.shape.other_bytes_per_token * context)

    def shared_bytes_at(self, context: int) -> int:
        """What is needed once, however many sequences there are."""
        roomy = replace(self.rules, beyond_window=self.rules.beyond_window + self.rules.shared_beyond_window)
        return replace(self, rules=roomy).bytes_at(context) - self.bytes_at(context)

    def _token_bytes(self, layer: Attention) -> float:
        """Ranks that outnumber the heads each hold a copy of one."""
        return math.ceil(layer.heads / self.ranks) * layer.width * self.rules.types[self.dtype]

    def _tokens(self, layer: Attention, context: int) -> int:
        tokens = layer.length or (min(context, layer.window + self.rules.beyond_window) if layer.window else context)
        return tokens + -tokens % self.rules.step

    def _state_bytes(self, state: State) -> int:
        dropped = state.numbers // state.kernel if state.kernel and not self.rules.keeps_last_input else 0
        return (state.numbers - dropped) * (self.rules.state_itemsize or state.itemsize)
