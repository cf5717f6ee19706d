"""What GPTQ and AWQ have in common: groups of integers in int32 words, in matrices of inputs by outputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch

from workbench.errors import RecipeError
from workbench.formats.compressed_tensors.decoding import effective_weight
from workbench.formats.compressed_tensors.encoding import packed_zero_points
from workbench.formats.compressed_tensors.layers import QuantizedLayer, Storage
from workbench.formats.config import Config, is_embedding, is_wide_float, malformed
from workbench.formats.quantized.base import SourceWeight, damaged, part, translated
from workbench.formats.reshaping import transposed
from workbench.storage.lazy import LazyTensor, Spec, Tensors, computed

_BAND_BYTES = 16 << 20
_KEPT = 4
"""How many bands, and how many layers' scales, stay in memory. As many threads may each read a layer."""

Turn = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True, eq=False)
class IntegerLayer:
    key: str
    bits: int
    group: int
    """The number of inputs that share a scale."""
    words: LazyTensor
    """The codes of each output, one after the other from the lowest bit on, as compressed-tensors packs them."""
    columns: int
    scales: LazyTensor
    """Groups by outputs, as they are stored."""
    zeros: Callable[[], torch.Tensor]
    """Returns the zero points in that shape, less the middle code."""
    order: LazyTensor | None = None
    """The group of each input."""
    is_symmetric: bool = False
    is_reordered: bool = False
    """This and `is_symmetric` are what the config says. Decoding relies on neither."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.words.height, self.columns

    @property
    def args(self) -> Config:
        shared = {"strategy": "group", "group_size": self.group} if self.group < self.columns else {}
        return {"num_bits": self.bits, "type": "int", "strategy": "channel", "symmetric": self.is_symmetric, **shared}

    def groups_of_inputs(self) -> torch.Tensor | None:
        """Return `order`, or None if the groups are runs of inputs."""
        if self.order is None:
            return None
        order = self.order.read().long()
        if order.min() < 0 or order.max() >= self.scales.height:
            raise damaged(f"{self.key}.g_idx names groups that have no scale")
        return None if order.equal(torch.arange(self.columns, device="cpu") // self.group) else order


class Decoder:
    """Decodes the layers of one checkpoint, and keeps in memory only what the last few reads needed."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._band = lru_cache(_KEPT)(_band)
        self._scales = lru_cache(_KEPT)(_scales)

    def columns_as_rows(self, stored: LazyTensor, shape: tuple[int, int], turn: Turn) -> LazyTensor:
        """Return the matrix for which `turn` makes each of the stored columns into equally many rows.

        A column is spread over the whole tensor, so one pass through that gathers a band of them.
        """
        band_width, read_band = max(_BAND_BYTES // (stored.height * stored.dtype.itemsize), 1), self._band
        height = band_width * (shape[0] // stored.width)

        def rows(start: int, stop: int) -> torch.Tensor:
            pieces = []
            for index in range(start // height, math.ceil(stop / height)):
                band = read_band(stored, index * band_width, (index + 1) * band_width, turn)
                pieces.append(band[max(start - index * height, 0) : stop - index * height])
            return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

        return LazyTensor(shape, stored.dtype, rows)

    def weight(self, layer: IntegerLayer, method: str) -> SourceWeight:
        """As in the tools, the scales are converted to the model's dtype before they multiply."""
        key, dtype, read_scales = layer.key, self._dtype, self._scales
        packed = translated(key, Storage.WORDS, layer.shape, {"weight_packed": layer.words}, layer.args)
        dense = effective_weight(packed, dtype, lambda _: read_scales(layer, dtype), settled=True)

        parts = tuple(f"{key}.{last}" for last in ("qweight", "qzeros", "scales", "g_idx"))
        shared = f"g{layer.group}" if layer.group < layer.columns else "channel"
        label = f"{method} int{layer.bits} {shared}{'' if layer.is_symmetric else ' asym'}"
        if is_embedding(key):  # A table's inputs are its tokens.
            return SourceWeight(f"{key}.weight", transposed(dense), parts, layer.bits, label)
        if layer.is_reordered:
            return SourceWeight(f"{key}.weight", dense, parts, layer.bits, f"{label}, reordered")
        return SourceWeight(f"{key}.weight", dense, parts, layer.bits, label, lambda: {key: _translate(layer)})


def settings_of(section: Config, key: str) -> Config:
    """Return a layer's settings. The first pattern under `dynamic` that matches it overrides the section's."""
    dynamic = section.get("dynamic") or {}
    if not isinstance(dynamic, dict) or not all(isinstance(settings, dict) for settings in dynamic.values()):
        raise malformed("dynamic does not give settings for each pattern")
    return section | next((settings for pattern, settings in dynamic.items() if _matches(pattern, key)), {})


def _matches(pattern: str, key: str) -> bool:
    import regex  # Few configs have a pattern, and decompressing the others need not wait for this.

    from workbench.recipe.matching import matches_regex

    try:
        return matches_regex(f"re:{pattern.removeprefix('+:').removeprefix('-:')}", key)
    except (regex.error, RecipeError) as error:
        raise malformed(f"{pattern!r} under dynamic cannot be matched: {error}") from None


def group_size_of(setting: object, columns: int) -> int:
    if type(setting) is not int or (setting < 1 and setting != -1):
        raise malformed(f"group_size is {setting!r}, not a positive whole number or -1")
    return columns if setting == -1 else min(setting, columns)


def words_of(tensors: Tensors, name: str, shape: tuple[int, int] | None = None) -> LazyTensor:
    words = part(tensors, name, shape)
    if words.dtype != torch.int32 or len(words.shape) != 2 or not words.numel:
        raise damaged(f"{name} is {words.dtype} {list(words.shape)}, not a matrix of int32")
    return words


def scales_of(tensors: Tensors, key: str, shape: tuple[int, int]) -> LazyTensor:
    scales = part(tensors, f"{key}.scales", shape)
    if not is_wide_float(scales.dtype):
        raise damaged(f"{key}.scales holds {scales.dtype}, not floats of 16 bits or more")
    return scales


def _band(stored: LazyTensor, first: int, last: int, turn: Turn) -> torch.Tensor:
    band = torch.empty(stored.height, min(last, stored.width) - first, dtype=stored.dtype, device="cpu")
    for start, stop in stored.spans():
        band[start:stop] = stored.rows(start, stop)[:, first:last]
    return turn(band)


def _scales(layer: IntegerLayer, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    parts = {"weight_scale": layer.scales.read().T.to(dtype).contiguous()}
    if (zeros := layer.zeros()).any():
        parts["weight_zero_point"] = zeros.T.contiguous()
    if (order := layer.groups_of_inputs()) is not None:
        parts["weight_g_idx"] = order
    return parts


def _translate(layer: IntegerLayer) -> QuantizedLayer:
    """A plan cannot read values and takes the config's word. So reading the scales checks that."""
    key, rows, groups = layer.key, layer.shape[0], layer.scales.height

    def scales() -> torch.Tensor:
        if layer.groups_of_inputs() is not None:
            raise malformed(f"{key}.g_idx reorders the groups, so desc_act must be true and static_groups false")
        if layer.is_symmetric and layer.zeros().any():
            raise malformed(f"{key}.qzeros are not those of a symmetric grid, so sym or checkpoint_format is wrong")
        return layer.scales.read().T

    parts = {
        "weight_packed": layer.words,
        "weight_scale": computed(Spec((rows, groups), layer.scales.dtype), scales),
        "weight_shape": computed(Spec((2,), torch.int64), lambda: torch.tensor(layer.shape, device="cpu")),
    }
    if not layer.is_symmetric:
        spec = Spec((math.ceil(rows * layer.bits / 32), groups), torch.int32)
        parts["weight_zero_point"] = computed(spec, lambda: packed_zero_points(layer.zeros().T, layer.bits))
    return translated(key, Storage.WORDS, layer.shape, parts, layer.args)
