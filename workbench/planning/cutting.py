"""The cuts of a recipe, and the shape that they leave for its other steps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from workbench.algorithms.cuts.base import Cut, CutResult
from workbench.algorithms.cuts.width import MLP
from workbench.errors import ModelError, Notice, RecipeError
from workbench.models.layers import find_addresses
from workbench.models.skeleton import Skeleton
from workbench.planning.model_info import ModelInfo
from workbench.planning.quantization import tell
from workbench.planning.resolve import resolve
from workbench.planning.runtimes import SERVERS
from workbench.planning.selection import Selection
from workbench.recipe.catalogue import algorithm_for
from workbench.recipe.matching import AddressIndex
from workbench.recipe.modifiers import (
    DepthPruningModifier,
    Modifier,
    REAPPruningModifier,
    RefittingModifier,
    WidthPruningModifier,
)
from workbench.recipe.recipe import Recipe

_ORDER = (REAPPruningModifier, DepthPruningModifier, WidthPruningModifier)
"""In this order, the experts and the blocks that a recipe names are those of the source."""
_KERNEL_WIDTH = 128
"""The servers' kernels for packed weights take multiples of it."""
_MOST_KEPT = 8
WEIGHING_TOKENS = 16384
"""A cut's backward pass takes so many."""

MakeCut = Callable[[Skeleton], Cut]


@dataclass(frozen=True, eq=False)
class Cutting:
    source: ModelInfo
    """The model before any cut."""
    info: ModelInfo
    """The model after all, in its final shape. Which parts it has is not decided yet."""
    makers: Sequence[MakeCut]
    """Each makes a cut for the model that the ones before it leave."""
    results: Sequence[CutResult]
    notices: Sequence[Notice]
    planned: Sequence[Cut]
    """The cuts of the shapes alone, which know what they will cost."""

    @property
    def general_share(self) -> float:
        """The most that any of them mixes in of built-in text."""
        return max(general_share(cut.modifier) for cut in self.planned)


def general_share(modifier: Modifier) -> float:
    return modifier.general_text if isinstance(modifier, RefittingModifier) else 0


def plan_cutting(info: ModelInfo, selection: Selection) -> Cutting:
    """`selection` holds the recipe against the model as it is. The result is kept in `info`, for the next plan."""
    modifiers = selection.recipe.modifiers
    steps = [step for kind in _ORDER for step, modifier in enumerate(modifiers) if isinstance(modifier, kind)]
    known = info.derived.setdefault("cuttings", {})
    key = selection.recipe.to_yaml(), selection.runtime, selection.tensor_parallel_size
    if key not in known:
        if len(known) >= _MOST_KEPT:
            known.clear()
        _check_order(selection, steps)
        known[key] = _cutting(info, selection, steps)
    cutting: Cutting = known[key]
    return cutting


def _check_order(selection: Selection, steps: list[int]) -> None:
    recipe: Recipe = selection.recipe
    modifiers = recipe.modifiers
    for step in steps:
        earlier = modifiers[:step]
        if any(type(other) is type(modifiers[step]) for other in earlier):
            raise selection.error(step, "a recipe takes each kind of cut once. To cut again, run on this one's output.")
        stage_of = [stage for stage in recipe.stages for _ in stage.modifiers]
        trained = (
            x.family == "training" or (s.trains and s is not stage_of[step])
            for x, s in zip(earlier, stage_of, strict=False)
        )
        if any(trained):
            raise selection.error(step, "cuts come before any training. Move it up, or run it on the trained model.")
        if any(other.family != "cutting" for other in earlier):
            selection.note(step, f"{selection.name_of(step)} runs first, since the other steps need the final shape.")


def _cutting(info: ModelInfo, selection: Selection, steps: list[int]) -> Cutting:
    skeleton, makers, results, planned = info.skeleton, [], [], []
    for step in steps:
        modifier, more = selection.recipe.modifiers[step], dict[str, Any]()
        if isinstance(modifier, DepthPruningModifier):
            more["keeps_pattern"] = selection.target is not None
        if isinstance(modifier, WidthPruningModifier):
            more["multiple_for"] = _multiples(info, selection)
        makers.append(make := partial(_make, modifier, step, more))
        selection.check_ignore(step)
        try:
            cut = make(skeleton)
            tell(selection, step, cut.check(selection.recipe.modifiers, skeleton, info.layers))
            skeleton = cut.view({})
            results.append(cut.result({}))
        except ModelError as error:
            raise selection.error(step, str(error)) from None
        planned.append(cut)
    if info.is_quantized and not any(getattr(x, "has_scheme", False) for x in selection.recipe.modifiers):
        message = (
            "The source is quantized, but a cut leaves its weights decoded, at full size. Add a step that quantizes."
        )
        selection.warn(steps[0], message)
    return Cutting(info, info.reshaped(skeleton), makers, results, tuple(selection.notices), planned)


def _make(modifier: Any, step: int, more: dict[str, Any], skeleton: Skeleton) -> Cut:
    addresses = find_addresses(skeleton)
    index, names = AddressIndex(list(addresses.values())), {address: name for name, address in addresses.items()}

    def named(patterns: Sequence[str]) -> list[str]:
        return [names[address] for address in index.best_matches(patterns)]

    cut: Cut = algorithm_for(modifier)(modifier, step, skeleton, named, **more)
    return cut


def _multiples(info: ModelInfo, selection: Selection) -> Callable[[MLP], int]:
    """Each kind of MLP keeps the groups and the patterns that the recipe would give it uncut."""
    try:
        plans = resolve(replace(selection, notices=[]), info.skeleton).layers.values()
    except RecipeError:  # Its groups may suit only the cut model. Any other mistake is found again there.
        groups = (
            x for step in selection.recipe.modifiers for x in (getattr(step, "config_groups", None) or {}).values()
        )
        written = math.lcm(*(max(x.weights.group_size or 1, 1) for x in groups if x.weights))
        return lambda mlp: written * selection.tensor_parallel_size
    needs: dict[tuple[str, bool], int] = {}
    for plan in plans:
        tile, span = plan.grid.tile if plan.grid else (None, None), plan.pattern[1] if plan.pattern else 1
        stored = plan.block_type.width if plan.block_type else 1
        kernel = math.gcd(plan.layer.columns, _KERNEL_WIDTH) if plan.quantizer and selection.runtime in SERVERS else 1
        for is_output, need in ((True, math.lcm(tile[1] or 1, span, stored, kernel)), (False, tile[0] or 1)):
            key = _kind(plan.layer.name), is_output
            needs[key] = math.lcm(needs.get(key, 1), need)

    def multiple_for(mlp: MLP) -> int:
        own = [needs.get((_kind(mlp.output), True), 1), *(needs.get((_kind(name), False), 1) for name in mlp.inputs)]
        return math.lcm(*own) * selection.tensor_parallel_size

    return multiple_for


def _kind(layer: str) -> str:
    """Its name without the numbers, which other cuts change."""
    return ".".join(part for part in layer.split(".") if not part.isdigit())
