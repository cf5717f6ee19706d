"""The schemes that a fit may give each layer for a runtime, and the bytes that each takes."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from workbench.errors import ModelError, WorkbenchError
from workbench.models.layers import Layer, tied_layers
from workbench.planning import schemes
from workbench.planning.layer_plan import LayerPlan, Quantization, Steps, fused_siblings
from workbench.planning.model_info import ModelInfo
from workbench.planning.output import layer_specs
from workbench.planning.quantization import for_layer
from workbench.planning.readers import server_obstacles, stock_obstacles
from workbench.planning.runtimes import RUNTIMES, SERVERS, WIDTHS, require_runtime
from workbench.recipe.schemes import QuantizationArgs, Scheme
from workbench.storage.lazy import Spec
from workbench.storage.safetensors_file import EMPTY_BYTES, entry_bytes

_GROUPS = (32, 64, 128)


@dataclass(frozen=True)
class Candidate:
    """Symmetric integer weights, with a scale for each `group` of inputs or, for None, for each output."""

    bits: int
    group: int | None

    @property
    def label(self) -> str:
        return _quantization(self).label

    @property
    def settings(self) -> dict[str, object]:
        """As a recipe writes them."""
        shared = {"strategy": "group", "group_size": self.group} if self.group else {"strategy": "channel"}
        return {"num_bits": self.bits, **shared}


def candidates_for(layer: Layer) -> list[Candidate]:
    groups = [None, *(group for group in reversed(_GROUPS) if layer.columns % group == 0)]
    return [Candidate(bits, group) for bits in WIDTHS for group in groups]


def planned(layer: Layer, candidate: Candidate | None, tied_to: Layer | None = None) -> LayerPlan:
    """As a fitted recipe will resolve for it. None leaves it as it is."""
    plan = LayerPlan(layer, tied_to=tied_to)
    if candidate:
        plan.quantization = replace(for_layer(_quantization(candidate), plan), method="gptq" if plan.reader else "rtn")
    return plan


@dataclass(frozen=True)
class Eligible:
    """Routers, towers, tables of positions and whatever else lies outside the blocks are left as they are."""

    inside: list[Layer]
    table: Layer | None
    head: Layer | None
    is_tied: bool

    @classmethod
    def of(cls, info: ModelInfo) -> "Eligible":
        skeleton, name = info.skeleton, info.skeleton.checkpoint.name
        if "quantization_config" in skeleton.checkpoint.config:
            raise ModelError(f"{name} is quantized already, and would be rounded a second time. Fit its original.")
        tied = tied_layers(skeleton, info.layers)
        shared = {key for pair in skeleton.ties.items() for key in pair}
        free = [x for x in info.layers if x in (tied or ()) or f"{x.key}.weight" not in shared]
        inside = [x for x in free if x.block is not None and x.role in ("linear", "expert") and x.columns >= _GROUPS[0]]
        if not inside:
            raise ModelError(
                f"The blocks of {name} have no Linear layers with {_GROUPS[0]} or more inputs to quantize."
            )
        embeddings = skeleton.model.get_input_embeddings()
        table = next((x for x in free if skeleton.model.get_submodule(x.name) is embeddings), None)
        return cls(inside, table, next((x for x in free if x.role == "head"), None), tied is not None)

    @property
    def outside(self) -> list[Layer]:
        """A tied head goes with its table."""
        return list(filter(None, [self.table, None if self.is_tied else self.head]))

    def partner(self, layer: Layer) -> Layer | None:
        return self.head if self.is_tied and layer == self.table else None


@cache
def _quantization(candidate: Candidate) -> Quantization:
    scheme = Scheme(weights=QuantizationArgs.model_validate(candidate.settings))
    return Quantization(0, "gptq", scheme, schemes.stored_scheme(scheme), schemes.label(scheme), candidate.bits < 8)


_LEAST_SHARD = 100_000_000
"""The sizes here leave room for the headers of shards this small."""


@dataclass(frozen=True)
class Unit:
    """Layers that get one scheme, and the bytes that they take under each. None leaves them as they are."""

    layers: Sequence[Layer]
    sizes: Mapping[Candidate | None, int]


@dataclass(frozen=True)
class Arrangement:
    """Any choice among the units is loaded by the runtime. `fixed` is the size of all else in the files."""

    units: Sequence[Unit]
    fixed: int

    @property
    def smallest(self) -> int:
        return self.fixed + sum(min(unit.sizes.values()) for unit in self.units)

    def schemes(self, options: Iterable[Candidate | None]) -> dict[Layer, Candidate]:
        """By layer, from an option for each unit."""
        return {x: found for unit, found in zip(self.units, options, strict=True) if found for x in unit.layers}


class Menu:
    def __init__(
        self,
        info: ModelInfo,
        runtime: str,
        widths: Collection[int] | None,
        quantize_table: bool,
        unweighed: Collection[str] = (),
    ) -> None:
        """The layers that are named in `unweighed` stay as they are."""
        self.info, self.eligible, self.runtime = info, Eligible.of(info), runtime
        self._widths, self._most = _checked_widths(runtime, widths), 2 * info.stored_bytes
        stored = {key: x for key, x in info.skeleton.weights.items() if key not in info.skeleton.ties}
        self.dense_bytes = self._in_files(stored) + EMPTY_BYTES * (1 + self._most // _LEAST_SHARD)

        inside = [layer for layer in self.eligible.inside if layer.name not in unweighed]
        outside = [x for x in self.eligible.outside if x.name not in unweighed and runtime not in SERVERS]
        outside = [layer for layer in outside if quantize_table or layer.role == "head"]
        arrangements = [self._arrangement(units) for units in self._groupings(inside, outside)]
        obstacles = [self._obstacle(arrangement) for arrangement in arrangements]
        self.arrangements = [
            arrangement for arrangement, obstacle in zip(arrangements, obstacles, strict=True) if not obstacle
        ]
        if not self.arrangements:
            raise ModelError(f"{obstacles[0]}, so no fit is for runtime={runtime!r}. Pass runtime='workbench'.")

        layers = {layer for arrangement in self.arrangements for unit in arrangement.units for layer in unit.layers}
        self.weights = sum(layer.rows * layer.columns for layer in layers)
        """Of the layers that it may quantize."""
        self.other_bytes = self.dense_bytes - sum(self._size(layer, None) for layer in layers)
        self.smallest = min(arrangement.smallest for arrangement in self.arrangements)

    def bytes_at(self, bits: float) -> int:
        return self.other_bytes + int(bits / 8 * self.weights)

    def bits_at(self, size: int) -> float:
        return 8 * (size - self.other_bytes) / self.weights

    def steps(self, schemes: Mapping[Layer, Candidate]) -> Steps:
        """As the recipe for these schemes will resolve."""
        plans = {layer.name: LayerPlan(layer) for layer in self.info.layers}
        for layer, candidate in schemes.items():
            plans[layer.name] = planned(layer, candidate, head := self.eligible.partner(layer))
            plans |= {head.name: LayerPlan(head, tied_to=layer)} if head else {}
        return Steps(plans)

    def _groupings(self, inside: list[Layer], outside: list[Layer]) -> Iterator[list[Unit]]:
        plain = [LayerPlan(layer) for layer in inside if layer.role != "expert"]
        units = [self._unit([plan.layer for plan in siblings]) for siblings in fused_siblings(plain)]
        units += self._experts([layer for layer in inside if layer.role == "expert"])
        if self.runtime != "transformers":
            yield units + [self._unit([layer]) for layer in outside]
            return
        # transformers reads a packed table, and some classes at all, only if the whole model has one scheme.
        heads = [layer for layer in outside if layer.role == "head"]
        tables = [layer for layer in outside if layer.role != "head" and not self.eligible.is_tied]
        yield units + [self._unit([x]) for x in heads] + [self._unit([x], widths={8}) for x in tables]
        for more in dict.fromkeys([(), tuple(heads), tuple(outside)]):
            yield [self._unit([*inside, *more], may_stay=False)]

    def _experts(self, layers: list[Layer]) -> list[Unit]:
        """Each is reached by too few tokens to be judged alone. Other readers want one scheme for all of them."""
        if self.runtime != "workbench":
            return [self._unit(layers, may_stay=False)] if layers else []
        return [self._unit([x for x in layers if x.block == block]) for block in dict.fromkeys(x.block for x in layers)]

    def _unit(self, layers: list[Layer], widths: Collection[int] = WIDTHS, may_stay: bool = True) -> Unit:
        fitting = set.intersection(*({*candidates_for(x)} for x in {x.columns: x for x in layers}.values()))
        options: list[Candidate | None] = [
            x for x in candidates_for(layers[0]) if x in fitting and x.bits in widths and x.bits in self._widths
        ]
        if self.runtime in SERVERS and layers[0].role == "expert":
            options = [x for x in options if x and x.group] or options
        # Layers of one shape differ only in the lengths of their names, and the longest bounds them all.
        shapes: dict[object, list[Layer]] = {}
        for layer in layers:
            shapes.setdefault((layer.rows, layer.columns, layer.dtype, layer.role), []).append(layer)
        alike = [(max(found, key=lambda x: len(x.key)), len(found)) for found in shapes.values()]
        sizes = {option: sum(count * self._size(x, option) for x, count in alike) for option in options}
        return Unit(layers, sizes | ({None: sum(self._size(x, None) for x in layers)} if may_stay else {}))

    def _arrangement(self, units: list[Unit]) -> Arrangement:
        return Arrangement(units, self.dense_bytes - sum(self._size(x, None) for unit in units for x in unit.layers))

    def _obstacle(self, arrangement: Arrangement) -> str | None:
        """What a plan would warn of. The smallest choice shows it, with one unit apart if there are several."""
        chosen = [min(unit.sizes, key=unit.sizes.__getitem__) for unit in arrangement.units]
        if len(chosen) > 1:
            chosen[0] = [option for option in arrangement.units[0].sizes if option][-1]
        steps = self.steps(arrangement.schemes(chosen))
        if self.runtime in SERVERS:
            return next((found.what for found in server_obstacles(steps, self.runtime, True)), None)
        obstacles = stock_obstacles(steps, self.info.skeleton) if self.runtime == "transformers" else iter(())
        return next((found.what for found in obstacles), None)

    def _size(self, layer: Layer, candidate: Candidate | None) -> int:
        return self._in_files(layer_specs(planned(layer, candidate, self.eligible.partner(layer))))

    def _in_files(self, specs: Mapping[str, Spec]) -> int:
        return sum(spec.nbytes + entry_bytes(name, spec, self._most) for name, spec in specs.items())


def _checked_widths(runtime: str, widths: Collection[int] | None) -> Collection[int]:
    require_runtime(runtime)
    allowed = RUNTIMES[runtime]
    if widths is not None and not (isinstance(widths, Collection) and widths and all(x in allowed for x in widths)):
        raise WorkbenchError(f"widths={widths!r} must be a list of bits that {runtime} loads: {list(allowed)}.")
    return widths or allowed
