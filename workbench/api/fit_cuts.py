"""Whether removing experts, neurons or blocks meets a budget with less loss than fewer bits alone."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from workbench.api.lifecycle import plan_run, run
from workbench.api.result import Result
from workbench.budget.search import Fit
from workbench.engine.events import Listener
from workbench.errors import BudgetError, Notice, RecipeError
from workbench.planning.model_info import ModelInfo
from workbench.planning.options import parse_options
from workbench.recipe.modifiers import CuttingModifier, DepthPruningModifier, REAPPruningModifier, WidthPruningModifier
from workbench.recipe.recipe import Recipe
from workbench.storage.runs import remove_run, scratch_folder

_SHARES = (0.125, 0.25, 0.375, 0.5)
_GROUP_WIDTH, _GGUF_WIDTH = 128, 256


@dataclass(frozen=True)
class CutSearch:
    """Each cut is really made and measured. The predicted KL of quantizing what it leaves is added to that."""

    model: Any
    info: ModelInfo
    runtime: str
    keywords: dict[str, Any]
    """Those of `sensitivity`."""
    on_event: Listener | None
    require_room: Callable[[ModelInfo], object]
    """Raises BudgetError if no fit of a model of that shape meets the budget."""
    fit: Callable[[Path], Fit]

    def better_than(self, plain: Fit | None) -> Fit | None:
        """The best fit with a cut, if that is predicted and then measured to lose less than `plain`."""
        best = None
        with scratch_folder("fit") as scratch:
            folders = (scratch / str(number) for number in count())
            for steps in self._steps():
                for fit in self._fits(steps, lambda: min(x.kl if x else math.inf for x in (best, plain)), folders):  # noqa: B023
                    best = fit if best is None or fit.kl < best.kl else best
            if best is None or plain is None:
                return best
            if best.kl >= plain.kl:
                return None
            with_cut, without = (
                self._run(x.recipe.with_effort("default"), next(folders)).quality for x in (best, plain)
            )
        return best if with_cut and without and with_cut.against(without).verdict == "better" else None

    def _steps(self) -> Iterator[list[CuttingModifier]]:
        """Each kind of cut, from the mildest on. The widths suit every group size that suits the source."""
        widths = {layer.columns for layer in self.info.layers if layer.block is not None}
        multiple = math.gcd(_GGUF_WIDTH if self.runtime == "llama.cpp" else _GROUP_WIDTH, max(widths))
        multiple = math.gcd(multiple, 1 << max((max(widths) // 4).bit_length() - 1, 3))
        yield [REAPPruningModifier(sparsity=share) for share in _SHARES]
        yield [WidthPruningModifier(sparsity=share, multiple_of=multiple) for share in _SHARES]
        yield [DepthPruningModifier(sparsity=share) for share in _SHARES]

    def _fits(
        self, steps: list[CuttingModifier], to_beat: Callable[[], float], folders: Iterator[Path]
    ) -> Iterator[Fit]:
        """It stops once a cut alone loses too much, or a deeper one has made things worse."""
        seen, last = set(), math.inf
        for step in steps:
            if (shape := self._shape(Recipe([step]))) is None or shape in seen:
                continue
            seen.add(shape)
            result = self._run(Recipe([step]), next(folders))
            try:
                if result.quality is None or result.quality.damage >= to_beat():
                    return
                fit = self.fit(result.folder)
            finally:
                remove_run(result.folder)
            if isinstance(step, DepthPruningModifier):  # The schemes are for these very blocks.
                step = DepthPruningModifier(drop=tuple(map(self.info.blocks.index, result.cuts[0].removed)))
            fit = replace(fit, kl=fit.kl + result.quality.damage, cut=step, cut_description=result.cuts[0].description)
            if fit.kl >= last:
                return
            if self._shape(fit.recipe) == shape:
                last = fit.kl
                yield fit

    def _shape(self, recipe: Recipe) -> int | None:
        """The parameters that the recipe leaves, or None if it cannot run or the budget cannot be met."""
        with suppress(RecipeError, BudgetError):
            cutting = plan_run(self.info, recipe, parse_options(self.keywords), read_data=False).cutting
            assert cutting
            self.require_room(cutting.info)
            return cutting.info.parameters
        return None

    def _run(self, recipe: Recipe, folder: Path) -> Result:
        if self.on_event:
            self.on_event(Notice("note", f"Trying {', '.join(step.method for step in recipe.modifiers)}."))
        options = parse_options(self.keywords | {"distributed": False})
        result: Result = run(self.model, recipe, options, folder, self.on_event, changes_model=False)
        return result
