"""The job behind the map of blocks and experts: how much each matters, and dropping or sparing one."""

from functools import partial
from typing import Any, Literal

import traitlets

from workbench.engine.events import Event, Progress
from workbench.errors import RecipeError, WorkbenchError, suggest
from workbench.processes import Worker
from workbench.recipe.draft import Step
from workbench.ui import tasks
from workbench.ui.editor import RecipeEditor
from workbench.ui.fitting import call_on_model
from workbench.ui.jobs import Job, Scheduler
from workbench.ui.state import Settings, Status

Wish = Literal["drop", "ignore"] | None
_WISHES: tuple[Literal["drop", "ignore"], ...] = ("ignore", "drop")
_DEPTH, _REAP = "DepthPruningModifier", "REAPPruningModifier"


class Cutter(Job):
    """A wish is an entry in the `drop` or the `ignore` of the recipe's step for blocks, or of that for experts."""

    importance = traitlets.Any(None)

    def __init__(self, scheduler: Scheduler, editor: RecipeEditor) -> None:
        super().__init__(scheduler)
        self._editor = editor
        self.state.on_change(lambda: self.update(importance=None, status=Status()), "model", "dataset")

    @property
    def experts(self) -> dict[str, list[str]]:
        """The names of each block's experts, by the block's."""
        info, by_block = self.state.info, dict[str, dict[str, None]]()
        for layer in (layer for layer in info.layers if layer.role == "expert") if info else ():
            by_block.setdefault(info.blocks[layer.block], {})[layer.name.rpartition(".")[0]] = None
        return {block: list(names) for block, names in by_block.items()}

    def measure(self) -> None:
        if not self.state.has_model:
            raise WorkbenchError("There is no model to weigh. Type a Hub id or a folder, or set `.model`.")
        self._start("Opening the model…", partial(self._measure, self.state.settings()))

    def wishes(self) -> dict[str, Wish]:
        """What the recipe says of the blocks and experts that it gives by name or number."""
        wishes: dict[str, Wish] = {}
        for step in (step for step in self._editor if step.enabled and step.kind in (_DEPTH, _REAP)):
            for wish in _WISHES:
                wishes |= dict.fromkeys(self._names(step, wish), wish)
        return wishes

    def cycle(self, name: str) -> None:
        """From left to the data, to dropped, to spared, and back. Only a step with a sparsity has anything to spare."""
        now, (_, step) = self.wishes().get(name), self._step_for(name)
        may_spare = now == "drop" and step is not None and "sparsity" in step.settings
        self.wish(name, "drop" if now is None else "ignore" if may_spare else None)

    def wish(self, part: str | int, wish: Wish) -> None:
        name = self._name(part)
        index, step = self._step_for(name)
        is_block = name in self.state.info.blocks
        if step is None and wish == "ignore":
            raise RecipeError(
                f"Nothing would remove {name}. Add a {_DEPTH if is_block else _REAP} with a sparsity first."
            )
        lists = {x: [each for each in (self._names(step, x) if step else ()) if each != name] for x in _WISHES}
        settings: dict[str, Any] = {x: [*names, *[name] * (x == wish)] for x, names in lists.items()}
        blocks = self.state.info.blocks
        settings["drop"] = [blocks.index(each) if each in blocks else each for each in settings["drop"]]
        if step is None:
            if wish:
                self._editor.add(_DEPTH if is_block else _REAP, drop=settings["drop"])
            return
        for setting, names in settings.items():
            step = step.with_settings(**{setting: names}) if names else step.without(setting)
        steps = list(self._editor)
        steps[index : index + 1] = [step] if step.settings.keys() & {"sparsity", "drop"} else []
        self._editor.put(steps)

    def _name(self, part: str | int) -> str:
        if self.state.info is None:
            raise WorkbenchError("There is no model. Type a Hub id or a folder, or set `.model`.")
        blocks = self.state.info.blocks
        known = [*blocks, *(name for names in self.experts.values() for name in names)]
        name = blocks[part] if isinstance(part, int) and 0 <= part < len(blocks) else str(part)
        if name not in known:
            raise RecipeError(f"{part!r} is no block and no expert.{suggest(name, known)} One is {known[-1]}.")
        return name

    def _step_for(self, name: str) -> tuple[int, Step | None]:
        kind = _DEPTH if name in self.state.info.blocks else _REAP
        return next(((x, step) for x, step in enumerate(self._editor) if step.enabled and step.kind == kind), (0, None))

    def _names(self, step: Step, setting: str) -> list[str]:
        given, blocks = step.settings.get(setting), self.state.info.blocks if self.state.info else []
        entries = given if isinstance(given, list | tuple) else [] if given is None else [given]
        return [blocks[x] if type(x) is int and 0 <= x < len(blocks) else str(x) for x in entries]

    def _measure(self, settings: Settings, worker: Worker) -> None:
        def show(event: Event) -> None:
            if isinstance(event, Progress):
                self._show_progress(f"Weighing the {'experts' if event.detail else 'blocks'}…")

        measured = call_on_model(worker, tasks.importance, show, settings)
        with self.lock:
            now = self.state.settings()
            is_current = (now.model, now.dataset) == (settings.model, settings.dataset)
            self.update(importance=measured if is_current else None, status=Status("done"))
