"""The schemes that a fit may give each layer for a runtime, and the bytes that each takes."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from workbench.algorithms.base import NEAREST
from workbench.algorithms.gptq import GPTQ
from workbench.errors import ModelError, WorkbenchError
from workbench.formats.reading import source_format_of
from workbench.models.layers import Layer, tied_layers
from workbench.planning import schemes
from workbench.planning.layer_plan import LayerPlan, Quantization, Steps, fused_siblings
from workbench.planning.model_info import ModelInfo
from workbench.planning.output import layer_specs
from workbench.planning.quantization import for_layer
from workbench.planning.readers import obstacles, output_model
from workbench.planning.runtimes import RUNTIMES, SERVERS, WIDTHS, require_runtime
from workbench.recipe.modifiers import GPTQModifier
from workbench.recipe.schemes import QuantizationArgs, Scheme
from workbench.storage.lazy import Spec
from workbench.storage.safetensors_file import EMPTY_BYTES, entry_bytes

_GROUP_SIZES = (128, 64, 32)
SMALLEST_SHARD = 100_000_000
"""Sizes leave room for the headers of shards of this many bytes."""

Estimates = dict[str, dict[str, float]]
"""The KL in nats per token, by layer name and candidate label. A layer that text never reaches has no entry."""


@dataclass(frozen=True)
class Candidate:
    """Symmetric integer weights, with a scale for each `group` of inputs or, if that is None, for each channel."""

    bits: int
    group: int | None

    @property
    def label(self) -> str:
        return self.quantization(True).label

    def quantization(self, has_inputs: bool) -> Quantization:
        """A layer without inputs to calibrate on is rounded to nearest."""
        return _quantization(self) if has_inputs else replace(_quantization(self), quantizer=NEAREST)

    def kl(self, estimates: Mapping[str, float]) -> float:
        """From a layer's estimates."""
        return estimates[self.label]

    @property
    def settings(self) -> dict[str, object]:
        """The `weights` entry of a config group."""
        if self.group:
            return {"num_bits": self.bits, "strategy": "group", "group_size": self.group}
        return {"num_bits": self.bits, "strategy": "channel"}


def candidates_for(columns: int) -> list[Candidate]:
    """Every candidate whose groups divide this many inputs, from the smallest to the largest."""
    groups = [None, *(size for size in _GROUP_SIZES if columns % size == 0)]
    return [Candidate(bits, group) for bits in WIDTHS for group in groups]


def layer_plan(layer: Layer, candidate: Candidate | None, tied_to: Layer | None = None) -> LayerPlan:
    """The plan that a fitted recipe resolves to for this layer. Without a candidate, the layer stays dense."""
    plan = LayerPlan(layer, tied_to=tied_to)
    if candidate:
        return replace(plan, quantization=for_layer(candidate.quantization(bool(plan.reader)), plan))
    return plan


@cache
def _quantization(candidate: Candidate) -> Quantization:
    scheme = Scheme(weights=QuantizationArgs.model_validate(candidate.settings))
    stored, label = schemes.stored_scheme(scheme), schemes.label(scheme)
    return Quantization(0, GPTQ(GPTQModifier()), scheme, stored, label, signed=candidate.bits < 8)


@dataclass(frozen=True)
class EligibleLayers:
    """The layers that a fit may quantize. Routers, towers and position embeddings are not among them."""

    in_blocks: list[Layer]
    embedding: Layer | None
    head: Layer | None
    is_tied: bool

    @classmethod
    def of(cls, info: ModelInfo) -> "EligibleLayers":
        skeleton, name = info.skeleton, info.skeleton.checkpoint.name
        if info.is_quantized and not source_format_of(skeleton.checkpoint):
            raise ModelError(f"{name} is quantized already, and would be rounded a second time. Fit its original.")
        tied = tied_layers(skeleton, info.layers) or ()
        shared_keys = {*skeleton.ties, *skeleton.ties.values()}
        layers = [layer for layer in info.layers if layer in tied or f"{layer.key}.weight" not in shared_keys]

        narrowest = min(_GROUP_SIZES)
        in_blocks = [
            layer
            for layer in layers
            if layer.block is not None and layer.role in ("linear", "expert") and layer.columns >= narrowest
        ]
        if not in_blocks:
            raise ModelError(f"The blocks of {name} have no Linear layers with {narrowest} or more inputs to quantize.")
        module = skeleton.model.get_input_embeddings()
        embedding = next((layer for layer in layers if skeleton.model.get_submodule(layer.name) is module), None)
        head = next((layer for layer in layers if layer.role == "head"), None)
        if skeleton.task.name != "generation":  # Other heads are tiny, or share a table with an encoder.
            is_alone = not tied and not skeleton.model.config.is_encoder_decoder
            return cls(in_blocks, embedding if is_alone else None, None, is_tied=False)
        return cls(in_blocks, embedding, head, is_tied=bool(tied))

    @property
    def outside_blocks(self) -> list[Layer]:
        """The embedding and the head. A tied head is left out, since the embedding stands for both."""
        return list(filter(None, [self.embedding, None if self.is_tied else self.head]))

    def tied_head(self, layer: Layer) -> Layer | None:
        """The head, if `layer` is the embedding that it is tied to."""
        return self.head if self.is_tied and layer == self.embedding else None


@dataclass(frozen=True)
class LayerGroup:
    """Layers that must share one scheme."""

    layers: Sequence[Layer]
    sizes: Mapping[Candidate | None, int]
    """The bytes that they take under each of their options. None leaves them dense."""


@dataclass(frozen=True)
class Configuration:
    """A division of the layers into groups, such that the runtime loads any choice of one option for each group."""

    groups: Sequence[LayerGroup]
    fixed_bytes: int
    """The size of everything else in the files."""

    @property
    def smallest(self) -> int:
        return self.fixed_bytes + sum(min(group.sizes.values()) for group in self.groups)

    def schemes(self, choices: Iterable[Candidate | None]) -> dict[Layer, Candidate]:
        """The candidate of each quantized layer, given a choice for each group."""
        chosen = zip(self.groups, choices, strict=True)
        return {layer: candidate for group, candidate in chosen if candidate for layer in group.layers}


class SearchSpace:
    """Every configuration that a runtime loads. It is built from shapes alone, and leaves out `excluded` layers."""

    def __init__(
        self,
        info: ModelInfo,
        runtime: str,
        widths: Collection[int] | None = None,
        quantize_embedding: bool = True,
        excluded: Collection[str] = (),
    ) -> None:
        self.info = info
        self.runtime = runtime
        self.eligible = EligibleLayers.of(info)
        self._widths = _checked_widths(runtime, widths)
        self._largest_offset = 2 * info.stored_bytes
        self.dense_bytes = self._unchanged_bytes()

        in_blocks = [layer for layer in self.eligible.in_blocks if layer.name not in excluded]
        outside = [
            layer
            for layer in self.eligible.outside_blocks
            if layer.name not in excluded and runtime not in SERVERS and (quantize_embedding or layer.role == "head")
        ]
        self.configurations = self._loadable(self._groupings(in_blocks, outside))
        self.smallest = min(configuration.smallest for configuration in self.configurations)

        groups = (group for configuration in self.configurations for group in configuration.groups)
        quantizable = {layer for group in groups for layer in group.layers}
        self._weight_count = sum(layer.rows * layer.columns for layer in quantizable)
        self._other_bytes = self._bytes_beside(quantizable)

    def bytes_at(self, bits: float) -> int:
        """The size of the files if the quantizable layers average this many bits per weight, scales included."""
        return self._other_bytes + int(bits / 8 * self._weight_count)

    def bits_at(self, size: int) -> float:
        """The inverse of `bytes_at`."""
        return 8 * (size - self._other_bytes) / self._weight_count

    def layer_plans(self, chosen: Mapping[Layer, Candidate]) -> dict[str, LayerPlan]:
        """The plans that the recipe for these candidates resolves to, by layer name."""
        plans = {layer.name: LayerPlan(layer) for layer in self.info.layers}
        for layer, candidate in chosen.items():
            head = self.eligible.tied_head(layer)
            plans[layer.name] = layer_plan(layer, candidate, head)
            if head:
                plans[head.name] = LayerPlan(head, tied_to=layer)
        return plans

    def _unchanged_bytes(self) -> int:
        skeleton = self.info.skeleton
        stored = {key: tensor for key, tensor in skeleton.weights.items() if key not in skeleton.ties}
        return self._file_bytes(stored) + EMPTY_BYTES * (1 + self._largest_offset // SMALLEST_SHARD)

    def _groupings(self, in_blocks: list[Layer], outside: list[Layer]) -> Iterator[list[LayerGroup]]:
        """The ways to group the layers that are worth trying for this runtime."""
        plain = [LayerPlan(layer) for layer in in_blocks if layer.role != "expert"]
        groups = [self._group([plan.layer for plan in siblings]) for siblings in fused_siblings(plain)]
        groups += self._expert_groups([layer for layer in in_blocks if layer.role == "expert"])
        if self.runtime != "transformers":
            yield groups + [self._group([layer]) for layer in outside]
            return
        # transformers reads a packed embedding, and some classes at all, only if the whole model has one scheme.
        heads = [layer for layer in outside if layer.role == "head"]
        groups += [self._group([head]) for head in heads]
        if not self.eligible.is_tied:
            groups += [self._group([layer], widths={8}) for layer in outside if layer.role != "head"]
        yield groups
        for included in dict.fromkeys([(), tuple(heads), tuple(outside)]):
            yield [self._group([*in_blocks, *included], may_stay_dense=False)]

    def _expert_groups(self, experts: list[Layer]) -> list[LayerGroup]:
        """Too few tokens reach an expert to judge it alone, and other runtimes than ours want one scheme for all."""
        if self.runtime != "workbench":
            return [self._group(experts, may_stay_dense=False)] if experts else []
        blocks = dict.fromkeys(layer.block for layer in experts)
        return [self._group([layer for layer in experts if layer.block == block]) for block in blocks]

    def _candidates(self, layers: list[Layer], widths: Collection[int]) -> list[Candidate]:
        columns = math.gcd(*(layer.columns for layer in layers))
        candidates = [each for each in candidates_for(columns) if each.bits in widths and each.bits in self._widths]
        if self.runtime in SERVERS and layers[0].role == "expert":
            return [each for each in candidates if each.group] or candidates
        return candidates

    def _group(self, layers: list[Layer], widths: Collection[int] = WIDTHS, may_stay_dense: bool = True) -> LayerGroup:
        # Layers of one shape differ only in the lengths of their keys, so the longest bounds the size of each.
        by_shape: dict[object, list[Layer]] = defaultdict(list)
        for layer in layers:
            by_shape[layer.rows, layer.columns, layer.dtype, layer.role].append(layer)
        counts = {max(alike, key=lambda layer: len(layer.key)): len(alike) for alike in by_shape.values()}
        sizes: dict[Candidate | None, int] = {
            candidate: sum(count * self._layer_bytes(layer, candidate) for layer, count in counts.items())
            for candidate in self._candidates(layers, widths)
        }
        if may_stay_dense:
            sizes[None] = sum(map(self._layer_bytes, layers))
        return LayerGroup(layers, sizes)

    def _loadable(self, groupings: Iterable[list[LayerGroup]]) -> list[Configuration]:
        """The configurations of those groupings that the runtime loads. Raises ModelError if there is none."""
        loadable, reasons = [], []
        for groups in groupings:
            fixed_bytes = self._bytes_beside(layer for group in groups for layer in group.layers)
            configuration = Configuration(groups, fixed_bytes)
            if obstacle := self._obstacle(configuration):
                reasons.append(obstacle)
            else:
                loadable.append(configuration)
        if not loadable:
            raise ModelError(f"{reasons[0]}, so no fit is for runtime={self.runtime!r}. Pass runtime='workbench'.")
        return loadable

    def _obstacle(self, configuration: Configuration) -> str | None:
        """Why the runtime would not load a configuration, judged by its smallest choice with one group set apart."""
        if self.runtime == "workbench":
            return None
        groups = configuration.groups
        choices = [min(group.sizes, key=group.sizes.__getitem__) for group in groups]
        if len(groups) > 1:
            choices[0] = [candidate for candidate in groups[0].sizes if candidate][-1]
        steps = Steps(self.layer_plans(configuration.schemes(choices)))
        model = output_model(steps, self.info.skeleton, self.runtime)
        return next((obstacle.what for obstacle in obstacles(model, self.runtime)), None)

    def _bytes_beside(self, layers: Iterable[Layer]) -> int:
        return self.dense_bytes - sum(map(self._layer_bytes, layers))

    def _layer_bytes(self, layer: Layer, candidate: Candidate | None = None) -> int:
        return self._file_bytes(layer_specs(layer_plan(layer, candidate, self.eligible.tied_head(layer))))

    def _file_bytes(self, specs: Mapping[str, Spec]) -> int:
        """The size of these tensors with their entries in a safetensors header."""
        return sum(spec.nbytes + entry_bytes(key, spec, self._largest_offset) for key, spec in specs.items())


def _checked_widths(runtime: str, widths: Collection[int] | None) -> Collection[int]:
    require_runtime(runtime)
    allowed = RUNTIMES[runtime]
    if widths is None:
        return allowed
    if not isinstance(widths, Collection) or not widths or any(bits not in allowed for bits in widths):
        raise WorkbenchError(f"widths={widths!r} must be a list of bits that {runtime} loads: {list(allowed)}.")
    return widths
