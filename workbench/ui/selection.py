"""The layers that are selected in the map and the plots, and what can be done to them."""

from typing import Any

from workbench.errors import WorkbenchError
from workbench.recipe.quantization import AutoRoundModifier, GPTQModifier, QuantizationModifier
from workbench.ui.editor import RecipeEditor
from workbench.ui.overrides import Overrides, layers_named
from workbench.ui.state import State


class Selected:
    def __init__(self, state: State, editor: RecipeEditor) -> None:
        self._state, self._editor = state, editor

    def layers(self) -> list[Any]:
        """In the model's order. Raises RecipeError if the selection names none."""
        state = self._state
        if state.survey is None or not state.selected.strip():
            return []
        named = layers_named(state.survey.layers, state.selected.strip())
        return [layer for layer in state.survey.layers if layer in named]

    def exclude(self) -> None:
        self._editor.put(self._overrides().exclude())

    def reset(self) -> None:
        self._editor.put(self._overrides().reset())

    def give(self, scheme: str) -> None:
        """They are rounded by GPTQ or AutoRound if the recipe has such a step, and if text gives them inputs."""
        overrides = self._overrides()
        kinds = {step.kind for step in self._editor if step.enabled}
        solvers = [solver for solver in (GPTQModifier, AutoRoundModifier) if solver.__name__ in kinds]
        blind = all(layer.role in ("embedding", "tower") for layer in self.layers())
        solver = solvers[0] if solvers and not blind else QuantizationModifier
        self._editor.put(overrides.give(scheme, solver.__name__))

    def _overrides(self) -> Overrides:
        if not self.layers():
            raise WorkbenchError("No layer is selected. Name a model, then a layer, a block or a pattern.")
        return Overrides(list(self._editor), self._state.survey.layers, self._state.selected.strip())
