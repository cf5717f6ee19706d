"""The types that a fit may give each layer for llama.cpp or MLX."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from workbench.algorithms.base import NEAREST
from workbench.algorithms.gptq import GPTQ
from workbench.budget.search_space import SMALLEST_SHARD, Candidate, LayerGroup, SearchSpace
from workbench.formats.blocks import BlockType
from workbench.formats.reading import BLOCK_FORMATS
from workbench.models.layers import Layer
from workbench.planning.block_output import Target
from workbench.planning.block_schemes import block_quantization
from workbench.planning.layer_plan import Quantization
from workbench.planning.model_info import ModelInfo, general_kind
from workbench.planning.runtimes import require_runtime
from workbench.recipe.modifiers import GPTQModifier

_ERRORS = {
    "Q2_K": 0.55, "Q3_K": 0.72, "IQ4_XS": 0.74, "IQ4_NL": 0.71, "Q4_0": 0.92, "Q4_K": 0.67, "Q4_1": 0.66,
    "Q5_0": 0.9, "Q5_K": 0.65, "Q5_1": 0.62, "Q6_K": 0.62, "Q8_0": 0.72,
}  # fmt: skip
_ERRORS_OF_MLX = {128: 1.17, 64: 0.9, 32: 0.66}
"""What GPTQ loses on each type, or with each size of group, over what it loses on symmetric integers of the same bits
in groups of 32. Sensitivity is estimated for those. These are means over layers of SmolLM2, on held-out text."""
_BYTES_FOR_A_PART = {"llama.cpp": 32, "mlx": 200}
"""The most that aligning a tensor takes in GGUF, and its entry in a header of safetensors."""


@dataclass(frozen=True)
class BlockCandidate(Candidate):
    kind: BlockType

    def quantization(self, has_inputs: bool) -> Quantization:
        return block_quantization(self.kind, 0, GPTQ(GPTQModifier()) if has_inputs else NEAREST)

    def kl(self, estimates: Mapping[str, float]) -> float:
        share = _ERRORS.get(self.kind.name) or _ERRORS_OF_MLX[self.kind.width]
        return share * Candidate(self.bits, 32).kl(estimates)


class BlockSpace(SearchSpace):
    """Each matrix has a type of its own, and so has each stack of experts."""

    def _unchanged_bytes(self) -> int:
        skeleton = self.info.skeleton
        self._target = target = Target.of(self.info, BLOCK_FORMATS[self.runtime])
        stored = {key: tensor for key, tensor in skeleton.weights.items() if key not in skeleton.ties}
        return target.format.size(target.text_model(stored, {}), SMALLEST_SHARD)

    def _groupings(self, in_blocks: list[Layer], outside: list[Layer]) -> Iterator[list[LayerGroup]]:
        together: dict[object, list[Layer]] = {}
        for layer in filter(self._target.may_quantize, (*in_blocks, *outside)):
            together.setdefault((layer.block, general_kind(layer)), []).append(layer)
        yield [self._group(layers) for layers in together.values()]

    def _candidates(self, layers: list[Layer], widths: Collection[int]) -> list[Candidate]:
        wanted = (kind for kind in self._target.format.types.values() if kind.grid.bits in self._widths)
        kinds = dict.fromkeys(filter(None, (self._target.fitted(kind, layers[0]) for kind in wanted)))
        return [BlockCandidate(x.grid.bits, x.grid.width, x) for x in kinds if x.grid.bits in self._widths]

    def _obstacle(self, configuration: object) -> None:
        return None

    def _layer_bytes(self, layer: Layer, candidate: Candidate | None = None) -> int:
        if not isinstance(candidate, BlockCandidate):
            return layer.rows * layer.columns * (2 if self.runtime == "llama.cpp" else layer.dtype.itemsize)
        parts = candidate.kind.specs(layer.rows, layer.columns).values()
        return sum(spec.nbytes + _BYTES_FOR_A_PART[self.runtime] for spec in parts)


def space_for(
    info: ModelInfo,
    runtime: str,
    widths: Collection[int] | None = None,
    quantize_embedding: bool = True,
    excluded: Collection[str] = (),
) -> SearchSpace:
    require_runtime(runtime)
    return (BlockSpace if runtime in BLOCK_FORMATS else SearchSpace)(
        info, runtime, widths, quantize_embedding, excluded
    )
