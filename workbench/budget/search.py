"""The least predicted KL at every size, and the recipe that gives it.

Choosing one scheme for each group of layers within a size is a multiple-choice knapsack problem. `Frontier` solves it
for all sizes at once, `Curve` holds the solutions for a model, and a `Fit` is one of them.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.budget.block_space import BlockSpace
from workbench.budget.card import size_within
from workbench.budget.search_space import Candidate, Configuration, Estimates, LayerGroup, SearchSpace
from workbench.display import CHART_SIZE, Point, Summarised, Summary, size_against_kl
from workbench.errors import BudgetError, WorkbenchError
from workbench.models.layers import Layer
from workbench.planning.layer_plan import LayerPlan
from workbench.planning.model_info import general_kind
from workbench.recipe.modifiers import GPTQModifier, Modifier, QuantizationModifier
from workbench.recipe.recipe import Recipe
from workbench.recipe.schemes import Effort
from workbench.units import format_size, parse_size

_MAX_STATES = 8192
"""A frontier with more points than this is thinned to the best point in each of this many ranges of size."""
_KL_FACTORS: dict[Effort, float] = {"fast": 1.1, "default": 1.0, "best": 0.7, "max": 0.5}
"""Sensitivity is estimated for the default effort. At another, the blocks lose about this many times as much."""
_CHART_POINTS = 160
_CHART_BITS = 8.5


class Frontier:
    """The Pareto frontier of taking one (size, loss) option for each item. `sizes` rise and `losses` fall along it.

    It is computed as in Nemhauser and Ullmann, "Discrete Dynamic Programming and Capital Allocation" (1969).
    """

    def __init__(self, items: Sequence[Sequence[tuple[int, float]]]) -> None:
        self.sizes: NDArray[np.int64] = np.zeros(1, np.int64)
        self.losses: NDArray[np.float64] = np.zeros(1)
        self._history: list[tuple[int, int, NDArray[np.intp]]] = []
        # Large items come last, so that thinning works on a narrow range of sizes for as long as possible.
        order = sorted(range(len(items)), key=lambda item: max(items[item])[0])
        for item in order:
            option_sizes, option_losses = zip(*items[item], strict=True)
            sizes = np.add.outer(option_sizes, self.sizes).ravel()
            losses = np.add.outer(option_losses, self.losses).ravel()
            kept = _pareto_optimal(sizes, losses)
            if len(kept) > _MAX_STATES and item != order[-1]:
                kept = kept[_thinned(sizes[kept])]
            self._history.append((item, len(self.sizes), kept))
            self.sizes, self.losses = sizes[kept], losses[kept]

    def best_within(self, size: int) -> int:
        """The index of the point with the least loss within `size`, or -1 if no point is so small."""
        return int(np.searchsorted(self.sizes, min(size, int(self.sizes[-1])), side="right")) - 1

    def choices(self, point: int) -> list[int]:
        """The index of the option that each item takes at this point."""
        chosen = [0] * len(self._history)
        for item, points_before, kept in reversed(self._history):
            chosen[item], point = divmod(int(kept[point]), points_before)
        return chosen


def _pareto_optimal(sizes: NDArray[np.int64], losses: NDArray[np.float64]) -> NDArray[np.intp]:
    order = sizes.argsort(kind="stable")
    least = np.minimum.accumulate(losses[order])
    order = order[np.append(True, least[1:] < least[:-1])]
    return order[np.append(np.diff(sizes[order]) > 0, True)]


def _thinned(sizes: NDArray[np.int64]) -> NDArray[np.bool_]:
    """A mask of the points to keep. The smallest is among them, so that every budget that could be met still is."""
    ranges = np.ceil((sizes - sizes[0]) / (sizes[-1] - sizes[0]) * _MAX_STATES)
    return np.append(np.diff(ranges) > 0, True)


class Curve(Summarised):
    """The least predicted KL of a model at every size."""

    def __init__(self, space: SearchSpace, estimates: Estimates, effort: Effort) -> None:
        self.space = space
        self.effort = effort
        self._frontiers = [
            Frontier([_options(group, estimates, effort) for group in configuration.groups])
            for configuration in space.configurations
        ]

    def at(
        self,
        size: int | str | None = None,
        *,
        bits: float | None = None,
        memory: int | str | None = None,
        context: int | None = None,
        kv_cache_dtype: str | None = None,
    ) -> "Fit":
        """The fit that loses least within `size`, so many `bits` per weight, or a card's `memory` at a `context`."""
        space = self.space
        budget = budget_of(space, size, bits, memory, context, kv_cache_dtype)
        largest = max(space.dense_bytes - 1, space.smallest)  # Leaving every layer dense would be no recipe.
        fits = []
        for configuration, frontier, point in self._best_within(min(budget, largest)):
            indices = zip(configuration.groups, frontier.choices(point), strict=True)
            schemes = configuration.schemes(list(group.sizes)[index] for group, index in indices)
            total = configuration.fixed_bytes + int(frontier.sizes[point])
            fits.append(Fit(total, space.bits_at(total), float(frontier.losses[point]), schemes, space, self.effort))
        return min(fits, key=lambda fit: (fit.kl, fit.bytes))

    @cached_property
    def points(self) -> list[tuple[int, float]]:
        """Sizes and their predicted KL, from the smallest size to one at which every layer may have 8 bits."""
        smallest = self.space.smallest
        largest = max(self.space.bytes_at(_CHART_BITS), smallest)
        return [
            (size, min(float(frontier.losses[point]) for _, frontier, point in self._best_within(size)))
            for size in np.linspace(smallest, largest, _CHART_POINTS).round().astype(int).tolist()
        ]

    def chart(self, points: list[Point], size: tuple[int, int] = CHART_SIZE) -> str:
        """The curve as HTML, with measured `points` on it."""
        return size_against_kl(points, self.points, size, self.space.info.skeleton.task.damage)

    def summary(self) -> Summary:
        shown = self.points[:: _CHART_POINTS // 8] + self.points[-1:]
        facts = [
            (format_size(size), f"{self.space.info.skeleton.task.damage} {kl:.3g}") for size, kl in dict(shown).items()
        ]
        return Summary(f"Predicted for {self.space.runtime}", facts)

    def _repr_html_(self) -> str:
        return self.chart([])

    def _best_within(self, size: int) -> Iterator[tuple[Configuration, Frontier, int]]:
        """The best point of each configuration that can be this small."""
        for configuration, frontier in zip(self.space.configurations, self._frontiers, strict=True):
            point = frontier.best_within(size - configuration.fixed_bytes)
            if point >= 0:
                yield configuration, frontier, point


def _options(group: LayerGroup, estimates: Estimates, effort: Effort) -> list[tuple[int, float]]:
    """The size and the predicted KL of each of a group's options. An expert that no token reached adds no KL."""
    factors = {
        layer.name: 1 if layer.block is None else _KL_FACTORS[effort]
        for layer in group.layers
        if layer.name in estimates
    }

    def kl(candidate: Candidate) -> float:
        return sum(candidate.kl(estimates[name]) * factor for name, factor in factors.items())

    return [(size, kl(candidate) if candidate else 0.0) for candidate, size in group.sizes.items()]


def require_effort(effort: object) -> None:
    if not isinstance(effort, str) or effort not in _KL_FACTORS:
        raise WorkbenchError(f"effort={effort!r} is unknown. Use one of {', '.join(map(repr, _KL_FACTORS))}.")


def budget_of(
    space: SearchSpace,
    size: int | str | None = None,
    bits: float | None = None,
    memory: int | str | None = None,
    context: int | None = None,
    kv_cache_dtype: str | None = None,
) -> int:
    """The bytes that `size`, `bits` or `memory` stands for. Raises BudgetError if no fit is so small."""
    if sum(budget is not None for budget in (size, bits, memory)) != 1:
        raise WorkbenchError(
            "Give either a size, such as size='4GB', or the bits for each weight, such as bits=4.5, or a card's "
            "memory, such as memory='24GB'."
        )
    if memory is not None:
        return size_within(space, memory, context, kv_cache_dtype)
    if context is not None or kv_cache_dtype is not None:
        raise WorkbenchError("context and kv_cache_dtype go with memory, such as memory='24GB'. Give that, or neither.")
    if size is not None:
        budget = parse_size(size)
        asked = f"{budget:,} bytes"
    elif isinstance(bits, Real) and not isinstance(bits, bool) and 0 < float(bits) <= 64:
        budget = space.bytes_at(float(bits))
        asked = f"{bits:g} bits a weight"
    else:
        raise WorkbenchError(f"bits={bits!r} must be a number above 0 and up to 64, such as 4.5.")
    if budget >= space.smallest:
        return budget

    least_bits = math.ceil(100 * space.bits_at(space.smallest)) / 100
    message = (
        f"{space.info.skeleton.checkpoint.name} cannot fit in {asked} for {space.runtime}. The smallest possible size "
        f"is {space.smallest:,} bytes ({format_size(space.smallest)}, {least_bits:g} bits a weight)."
    )
    unrestricted = SearchSpace(space.info, "workbench").smallest
    if unrestricted < space.smallest:
        message += f" With runtime='workbench' and no other limits it is {format_size(unrestricted)}."
    raise BudgetError(message, space.smallest)


@dataclass(frozen=True, repr=False, eq=False)
class Fit(Summarised):
    """One point of a `Curve`: a scheme for each layer, with the size and the KL that they are predicted to give."""

    bytes: int
    """The most that the weight files will take."""
    bits: float
    """The average over the weights that the runtime could load quantized, scales included."""
    kl: float
    """The predicted KL on text like the calibration data. For an embedding model it is one minus the cosine."""
    schemes: dict[Layer, Candidate]
    space: SearchSpace
    effort: Effort
    cut: Modifier | None = None
    """The step that gives the model the shape that `schemes` are for. `kl` includes what it was measured to lose."""
    cut_description: str = ""

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe([self.cut, *self._quantizing().modifiers]) if self.cut else self._quantizing()

    def _quantizing(self) -> Recipe:
        """GPTQ quantizes every layer but an untied embedding, which has no inputs to calibrate on."""
        eligible, blocks = self.space.eligible, self.space.info.blocks
        if isinstance(self.space, BlockSpace):
            by_type = {name: tuple(_targets(layers, blocks)) for name, layers in _by_label(self.schemes).items()}
            return Recipe([GPTQModifier(scheme=by_type, effort=self.effort)])
        solved, rounded = dict(self.schemes), {}
        if eligible.embedding in solved and not eligible.is_tied:
            rounded[eligible.embedding] = solved.pop(eligible.embedding)
        modifiers: list[Modifier] = []
        if solved:
            tie: dict[str, Any] = {"keep_tied": True} if eligible.embedding in solved else {}
            modifiers.append(GPTQModifier(config_groups=_config_groups(solved, blocks), effort=self.effort, **tie))
        if rounded:
            modifiers.append(QuantizationModifier(config_groups=_config_groups(rounded, blocks)))
        return Recipe(modifiers).for_runtime(runtime=self.space.runtime)

    def layer_plans(self) -> dict[str, LayerPlan]:
        return self.space.layer_plans(self.schemes)

    def summary(self) -> Summary:
        widths = sorted(Counter(candidate.bits for candidate in self.schemes.values()).items())
        name = "the cut model" if self.cut else self.space.info.skeleton.checkpoint.name
        hint = " (effort='default' runs several times as fast)" if self.effort == "best" else ""
        facts = [
            *([(f"Cut by {self.cut.method}", self.cut_description)] if self.cut else []),
            ("Size", f"{format_size(self.bytes)}, at {self.bits:.2f} bits a weight"),
            (f"Predicted {self.space.info.skeleton.task.damage}", f"{self.kl:.3g}"),
            ("Effort", self.effort + hint),
            ("Layers", ", ".join(f"{count} at {bits} bits" for bits, count in widths)),
        ]
        return Summary(f"Fit of {name} for {self.space.runtime}", facts)


def _by_label(schemes: Mapping[Layer, Candidate]) -> dict[str, list[Layer]]:
    """The layers of each candidate in use, from the smallest to the largest."""
    layers: dict[str, list[Layer]] = {}
    for layer in sorted(schemes, key=lambda layer: (schemes[layer].bits, -(schemes[layer].group or math.inf))):
        layers.setdefault(schemes[layer].label, []).append(layer)
    return layers


def _config_groups(schemes: Mapping[Layer, Candidate], blocks: Sequence[str]) -> dict[str, Any]:
    return {
        label.replace(" ", "_"): {"targets": _targets(layers, blocks), "weights": schemes[layers[0]].settings}
        for label, layers in _by_label(schemes).items()
    }


def _targets(layers: list[Layer], blocks: Sequence[str]) -> list[str]:
    """A short list of targets that names exactly `layers`. Siblings that occur in the same blocks share a pattern."""
    blocks_by_kind: dict[str, set[int]] = defaultdict(set)
    for layer in layers:
        if layer.block is not None:
            blocks_by_kind[general_kind(layer) if layer.role == "expert" else layer.kind].add(layer.block)
    siblings: dict[tuple[tuple[int, ...], str], list[str]] = defaultdict(list)
    for kind, indices in blocks_by_kind.items():
        parent, dot, leaf = kind.rpartition(".")
        siblings[tuple(sorted(indices)), parent + dot].append(leaf)

    block_list = blocks[0].rpartition(".")[0]
    targets = [layer.name for layer in layers if layer.block is None]
    for (numbers, parent), leaves in siblings.items():
        if len(numbers) == len(leaves) == 1 and "*" not in parent:
            targets.append(f"{block_list}.{numbers[0]}.{parent}{leaves[0]}")
        else:
            block = r"\d+" if len(numbers) == len(blocks) else _any_of([*map(str, numbers)])
            within = re.escape(parent).replace(r"\*", r"\d+")
            targets.append(rf"re:{re.escape(block_list)}\.{block}\.{within}{_any_of(leaves)}$")
    return targets


def _any_of(words: Sequence[str]) -> str:
    return words[0] if len(words) == 1 else f"({'|'.join(words)})"
