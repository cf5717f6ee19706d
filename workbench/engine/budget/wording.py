"""A scheme for each layer, written as a recipe that a person can read."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from workbench.engine.budget.candidates import Candidate, Eligible
from workbench.engine.planning.survey import general_kind
from workbench.models.layers import Layer
from workbench.recipe.modifiers import Modifier
from workbench.recipe.quantization import GPTQModifier, QuantizationModifier
from workbench.recipe.recipe import Recipe
from workbench.recipe.schemes import Effort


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
