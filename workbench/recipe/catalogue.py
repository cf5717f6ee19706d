"""Every step that a recipe can have, and the algorithm that runs it. docs/contributing.md shows how to add one."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from workbench.recipe import modifiers
from workbench.recipe.modifiers import Modifier

_ALGORITHMS = {
    "REAPPruningModifier": "cuts.experts:REAP",
    "DepthPruningModifier": "cuts.depth:Depth",
    "WidthPruningModifier": "cuts.width:Width",
    "SpinQuantModifier": "rotation:SpinQuant",
    "SmoothQuantModifier": "smoothing:SmoothQuant",
    "LogarithmicEqualizationModifier": "smoothing:LogarithmicEqualization",
    "AWQModifier": "smoothing:AWQ",
    "SparseGPTModifier": "sparsegpt:pruner_for",
    "WandaPruningModifier": "masks:Wanda",
    "MagnitudePruningModifier": "masks:Magnitude",
    "ConstantPruningModifier": None,
    "QuantizationModifier": None,
    "GPTQModifier": "gptq:GPTQ",
    "AutoRoundModifier": "autoround:AutoRound",
    "FineTuningModifier": None,
    "LogitDistillationModifier": None,
    "OutputDistillationModifier": None,
}
"""Each is "file:name" in `workbench.algorithms`. They are named rather than imported, since they load torch."""


def _modifier(name: str) -> type[Modifier]:
    """A method's settings are in `recipe.modifiers`, or else in the file of its algorithm."""
    file = str(_ALGORITHMS[name]).partition(":")[0]
    return getattr(modifiers, name, None) or resolve_name(f"workbench.algorithms.{file}:{name}")


MODIFIERS = {name: _modifier(name) for name in _ALGORITHMS}
"""By name, in the order in which the widget offers them."""


def algorithm_for(modifier: Modifier) -> Callable[..., Any]:
    """The class, or the function, that makes the algorithm of a step that has one."""
    name = next(kind.__name__ for kind in type(modifier).__mro__ if kind.__name__ in _ALGORITHMS)
    return resolve_name(f"workbench.algorithms.{_ALGORITHMS[name]}")
