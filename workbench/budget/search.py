"""The least predicted KL at every size, and the recipe that gives it."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.budget.search_space import Candidate, Eligible, Menu, Unit
from workbench.budget.sensitivity import Estimates
from workbench.display import Point, Summarised, Summary, size_against_kl
from workbench.errors import BudgetError, WorkbenchError
from workbench.models.layers import Layer
from workbench.planning.layer_plan import LayerPlan
from workbench.planning.model_info import general_kind
from workbench.recipe.modifiers import GPTQModifier, Modifier, QuantizationModifier
from workbench.recipe.recipe import Recipe
from workbench.recipe.schemes import Effort
from workbench.units import format_size, parse_size

# Taking one option for each item, so that the losses add up to the least for every total size.
#
# This is the multiple-choice knapsack, solved by dynamic programming over the choices that no other beats in both size
# and loss. Nemhauser and Ullmann, "Discrete Dynamic Programming and Capital Allocation" (1969).


_STATES = 8192
"""Beyond so many unbeaten choices, only the best in each such part of the range of sizes goes on."""

Options = Sequence[tuple[int, float]]
"""Sizes and losses."""


class Frontier:
    """`sizes` rise and `losses` fall from place to place."""

    def __init__(self, items: Sequence[Options]) -> None:
        self.sizes: NDArray[np.int64] = np.zeros(1, np.int64)
        self.losses: NDArray[np.float64] = np.zeros(1)
        self._steps: list[tuple[int, int, NDArray[np.intp]]] = []
        # Large items come last, so that the range stays narrow, and its parts fine, for as long as possible.
        for item in sorted(range(len(items)), key=lambda item: max(items[item])[0]):
            sizes, losses = (np.array(column) for column in zip(*items[item], strict=True))
            sizes, losses = (sizes[:, None] + self.sizes).ravel(), (losses[:, None] + self.losses).ravel()
            kept = _unbeaten(sizes, losses)
            if len(kept) > _STATES and len(self._steps) + 1 < len(items):
                kept = kept[_thinned(sizes[kept])]
            self._steps.append((item, len(self.sizes), kept))
            self.sizes, self.losses = sizes[kept], losses[kept]

    def place_for(self, size: int) -> int:
        """That of the least loss within `size`; -1 if nothing is so small."""
        return int(np.searchsorted(self.sizes, min(size, int(self.sizes[-1])), side="right")) - 1

    def choices(self, place: int) -> list[int]:
        """The option of each item."""
        chosen = [0] * len(self._steps)
        for item, earlier, kept in reversed(self._steps):
            chosen[item], place = divmod(int(kept[place]), earlier)
        return chosen


def _unbeaten(sizes: NDArray[np.int64], losses: NDArray[np.float64]) -> NDArray[np.intp]:
    order = sizes.argsort(kind="stable")
    least = np.minimum.accumulate(losses[order])
    order = order[np.append(True, least[1:] < least[:-1])]
    return order[np.append(np.diff(sizes[order]) > 0, True)]


def _thinned(sizes: NDArray[np.int64]) -> NDArray[np.bool_]:
    """The smallest stays too, so that no size that could be met is lost."""
    parts = np.ceil((sizes - sizes[0]) / (sizes[-1] - sizes[0]) * _STATES)
    return np.append(np.diff(parts) > 0, True)


def recipe_for(chosen: Mapping[Layer, Candidate], eligible: Eligible, blocks: Sequence[str], effort: Effort) -> Recipe:
    """GPTQ does all but a table of its own, to which calibration gives no inputs."""
    plain = {x: found for x, found in chosen.items() if x == eligible.table and not eligible.is_tied}
    solved = {layer: found for layer, found in chosen.items() if layer not in plain}
    steps: list[Modifier] = []
    if solved:
        tie: dict[str, Any] = {"keep_tied": True} if eligible.table in solved else {}
        steps.append(GPTQModifier(config_groups=_groups(solved, blocks), effort=effort, **tie))
    if plain:
        steps.append(QuantizationModifier(config_groups=_groups(plain, blocks)))
    return Recipe(steps)


def _groups(chosen: Mapping[Layer, Candidate], blocks: Sequence[str]) -> dict[str, Any]:
    return {
        candidate.label.replace(" ", "_"): {
            "targets": _targets([layer for layer, found in chosen.items() if found == candidate], blocks),
            "weights": candidate.settings,
        }
        for candidate in sorted(set(chosen.values()), key=lambda x: (x.bits, -(x.group or 1 << 30)))
    }


def _targets(layers: list[Layer], blocks: Sequence[str]) -> list[str]:
    """A pattern for each set of kinds that are chosen in the same blocks."""
    places: dict[str, dict[int, None]] = {}
    for layer in (layer for layer in layers if layer.block is not None):
        kind = general_kind(layer) if layer.role == "expert" else layer.kind
        places.setdefault(kind, {})[layer.block or 0] = None
    together: dict[tuple[tuple[int, ...], str], list[str]] = {}
    for kind, numbers in places.items():
        parent, dot, leaf = kind.rpartition(".")
        together.setdefault((tuple(sorted(numbers)), parent + dot), []).append(leaf)
    stem, targets = blocks[0].rpartition(".")[0], [layer.name for layer in layers if layer.block is None]
    for (indices, parent), leaves in together.items():
        if len(indices) == len(leaves) == 1 and "*" not in parent:
            targets.append(f"{stem}.{indices[0]}.{parent}{leaves[0]}")
        else:
            which = r"\d+" if len(indices) == len(blocks) else _any_of([*map(str, indices)])
            within = re.escape(parent).replace(r"\*", r"\d+")
            targets.append(rf"re:{re.escape(stem)}\.{which}\.{within}{_any_of(leaves)}$")
    return targets


def _any_of(words: Sequence[str]) -> str:
    return words[0] if len(words) == 1 else f"({'|'.join(words)})"


_DRAWN_POINTS, _DRAWN_BITS = 160, 8.5
_LOSS_AT: dict[Effort, float] = {"fast": 1.1, "default": 1.0, "best": 0.7}
"""Estimates are for the default effort. At another, the blocks lose about so many times as much."""


@dataclass(frozen=True, repr=False, eq=False)
class Fit(Summarised):
    """A point of a Curve."""

    bytes: int
    """The most that the weight files will take."""
    bits: float
    """For each weight that the runtime may have quantized, with the scales."""
    kl: float
    """Predicted, for text like the calibration's."""
    schemes: dict[Layer, Candidate]
    menu: Menu = field(repr=False)
    effort: Effort

    @cached_property
    def recipe(self) -> Recipe:
        recipe = recipe_for(self.schemes, self.menu.eligible, self.menu.info.blocks, self.effort)
        return recipe.for_reader(runtime=self.menu.runtime)

    def layer_plans(self) -> dict[str, LayerPlan]:
        return self.menu.steps(self.schemes).layers

    def summary(self) -> Summary:
        widths = sorted(Counter(candidate.bits for candidate in self.schemes.values()).items())
        facts = [
            ("Size", f"{format_size(self.bytes)}, at {self.bits:.2f} bits a weight"),
            ("Predicted KL", f"{self.kl:.3g}"),
            ("Effort", self.effort + " (effort='default' runs several times as fast)" * (self.effort == "best")),
            ("Layers", ", ".join(f"{count} at {bits} bits" for bits, count in widths)),
        ]
        return Summary(f"Fit of {self.menu.info.skeleton.checkpoint.name} for {self.menu.runtime}", facts)


class Curve(Summarised):
    def __init__(self, menu: Menu, estimates: Estimates, effort: Effort) -> None:
        self.menu, self.effort = menu, effort
        self._frontiers = [
            Frontier(
                [
                    [(size, _kl(unit, x, estimates, effort)) for x, size in unit.sizes.items()]
                    for unit in arrangement.units
                ]
            )
            for arrangement in menu.arrangements
        ]

    def at(self, size: int | str | None = None, *, bits: float | None = None) -> Fit:
        """The fit that loses least within `size`, or within so many `bits` a weight."""
        menu, budget, fits = self.menu, budget_of(self.menu, size, bits), []
        for arrangement, frontier in zip(menu.arrangements, self._frontiers, strict=True):
            # Leaving every layer as it is would be no recipe.
            place = frontier.place_for(min(budget, max(menu.dense_bytes - 1, menu.smallest)) - arrangement.fixed)
            if place >= 0:
                options = ([*unit.sizes][n] for unit, n in zip(arrangement.units, frontier.choices(place), strict=True))
                total = arrangement.fixed + int(frontier.sizes[place])
                per_weight = menu.bits_at(total)
                fits.append(
                    Fit(
                        total,
                        per_weight,
                        float(frontier.losses[place]),
                        arrangement.schemes(options),
                        menu,
                        self.effort,
                    )
                )
        return min(fits, key=lambda fit: (fit.kl, fit.bytes))

    @cached_property
    def points(self) -> list[tuple[int, float]]:
        """Sizes and their predicted KL, from the smallest to where all may have 8 bits."""
        menu = self.menu
        largest = max(menu.bytes_at(_DRAWN_BITS), menu.smallest)
        sizes = np.linspace(menu.smallest, largest, _DRAWN_POINTS).round().astype(int).tolist()
        return [(size, self._least_kl(size)) for size in sizes]

    def chart(self, points: list[Point]) -> str:
        return size_against_kl(points, predicted=self.points)

    def summary(self) -> Summary:
        shown = self.points[:: _DRAWN_POINTS // 8] + self.points[-1:]
        facts = [(format_size(size), f"KL {kl:.3g}") for size, kl in dict(shown).items()]
        return Summary(f"Predicted for {self.menu.runtime}", facts)

    def _repr_html_(self) -> str:
        return self.chart([])

    def _least_kl(self, size: int) -> float:
        pairs = zip(self.menu.arrangements, self._frontiers, strict=True)
        return min(
            float(x.losses[place]) for arrangement, x in pairs if (place := x.place_for(size - arrangement.fixed)) >= 0
        )


def budget_of(menu: Menu, size: int | str | None, bits: float | None) -> int:
    """In bytes. Raises BudgetError if nothing is so small."""
    if (size is None) == (bits is None):
        raise WorkbenchError("Give either a size, such as size='4GB', or the bits for each weight, such as bits=4.5.")
    if size is not None:
        budget, asked = parse_size(size), f"{parse_size(size):,} bytes"
    elif isinstance(bits, Real) and not isinstance(bits, bool) and 0 < float(bits) <= 64:
        budget, asked = menu.bytes_at(float(bits)), f"{bits:g} bits a weight"
    else:
        raise WorkbenchError(f"bits={bits!r} must be a number above 0 and up to 64, such as 4.5.")
    if budget >= menu.smallest:
        return budget
    least_bits = math.ceil(100 * menu.bits_at(menu.smallest)) / 100
    message = (
        f"{menu.info.skeleton.checkpoint.name} cannot fit in {asked} for {menu.runtime}. The smallest possible size "
        f"is {menu.smallest:,} bytes ({format_size(menu.smallest)}, {least_bits:g} bits a weight)."
    )
    if (anywhere := Menu(menu.info, "workbench", None, True).smallest) < menu.smallest:
        message += f" With runtime='workbench' and no other limits it is {format_size(anywhere)}."
    raise BudgetError(message, menu.smallest)


def require_effort(effort: object) -> None:
    if not isinstance(effort, str) or effort not in _LOSS_AT:
        raise WorkbenchError(f"effort={effort!r} is unknown. Use one of {', '.join(map(repr, _LOSS_AT))}.")


def _kl(unit: Unit, candidate: Candidate | None, estimates: Estimates, effort: Effort) -> float:
    """An expert that no token reached counts as harmless."""
    if candidate is None:
        return 0.0
    weighed = (layer for layer in unit.layers if layer.name in estimates)
    return sum(estimates[x.name][candidate.label] * (1 if x.block is None else _LOSS_AT[effort]) for x in weighed)
