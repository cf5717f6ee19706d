"""Which layers of one model a modifier's `targets` and `ignore` select.

`recipe.matching` says what a pattern matches. This adds the defaults that depend on a layer's role, and the notices.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from workbench.errors import Notice, RecipeError, some, suggest
from workbench.models.layers import Layer
from workbench.planning.block_output import Target
from workbench.recipe.matching import Address, AddressIndex, Match
from workbench.recipe.modifiers import Modifier
from workbench.recipe.recipe import Recipe

_MOST_HINTS = 20


@dataclass
class Selection:
    """Matches a recipe against a model, and collects the notices of doing so. A `step` indexes its modifiers."""

    recipe: Recipe
    blocks: list[str]
    layers: list[Layer]
    modules: dict[str, Address]
    runtime: str = "transformers"
    """The program that must load the output."""
    tensor_parallel_size: int = 1
    target: Target | None = None
    """For a runtime that has a format of its own."""
    has_media: bool = False
    """Whether the calibration rows have images or sound, which reach the towers."""
    notices: list[Notice] = field(default_factory=list)

    @cached_property
    def _index(self) -> AddressIndex:
        return AddressIndex([*self.modules.values(), *self._positions])

    @cached_property
    def _positions(self) -> dict[Address, int]:
        return {layer.address: position for position, layer in enumerate(self.layers)}

    def named(self, patterns: Iterable[str]) -> dict[Layer, Match]:
        """The layers that any of the patterns names, in the model's order, each with its closest match."""
        best = self._index.best_matches(patterns)
        positions = sorted(self._positions[address] for address in best if address in self._positions)
        return {self.layers[position]: best[self.layers[position].address] for position in positions}

    def matches(self, step: int, targets: Sequence[str] | None, quantizing: bool = False) -> dict[Layer, Match]:
        """The layers that `targets` select and the step does not ignore, each with its closest match.

        None stands for every Linear. Heads, routers, towers and embeddings must be named more closely than by that.
        """
        modifier = self.recipe.modifiers[step]
        # A recipe that writes out its targets or what it ignores has had its say about the head.
        includes_head = quantizing and (targets is not None or modifier.ignore is not None)
        reaches_outside_blocks = quantizing or targets is not None
        selected, spared = {}, []
        for layer, match in self.named(("Linear",) if targets is None else targets).items():
            if self.ignores(modifier, layer.address):
                continue
            if layer.role == "embedding":
                by_class = not layer.address.classes.isdisjoint(targets or ())
                wanted = by_class or match >= (Match.REGEX if quantizing else Match.NAME)
            elif layer.role in ("head", "router", "tower"):
                wanted = match >= Match.REGEX or (layer.role == "head" and includes_head)
                if reaches_outside_blocks and not wanted:
                    spared.append(layer.name)
            else:
                wanted = reaches_outside_blocks or layer.block is not None
            if wanted:
                selected[layer] = match
        if spared:
            self.note(step, f"{self.name_of(step)} leaves {some(spared)} alone. Name a layer to include it.", "targets")
        return selected

    def is_reached(self, layer: Layer) -> bool:
        """Whether calibration gives it inputs, as far as that depends on the rows."""
        return layer.role != "tower" or (self.has_media and not layer.is_embedding)

    def ignores(self, modifier: Modifier, address: Address) -> bool:
        return any(address in self._index.matches(pattern) for pattern in modifier.ignore or ())

    def require(self, step: int, selected: Iterable[Layer], targets: Sequence[str]) -> None:
        """Raise if a step has selected no layer, and warn of each single pattern that matches nothing."""
        modifier = self.recipe.modifiers[step]
        if not list(selected):
            written = f"targets {list(targets)}" + (f" and ignore {list(modifier.ignore)}" if modifier.ignore else "")
            near = "".join(self.near(pattern) for pattern in targets[:3] if self.names_nothing(pattern))
            examples = some(layer.name for layer in self.layers if layer.block == 0)
            raise self.error(step, f"{written} match no layer.{near} Layers have names such as {examples}.")
        for pattern in targets:
            if not self.named([pattern]):
                self.warn(step, f"The target {pattern!r} matches no layer.{self._hint(pattern)}", "targets")
        self.check_ignore(step)

    def check_ignore(self, step: int) -> None:
        for pattern in self.recipe.modifiers[step].ignore or ():
            if self.names_nothing(pattern) and pattern != "lm_head":  # An embedding model has no head.
                self.warn(step, f"{pattern!r} under ignore matches nothing.{self._hint(pattern)}", "ignore")

    def names_nothing(self, pattern: str) -> bool:
        return not self._index.matches(pattern)

    def near(self, pattern: str) -> str:
        """A sentence that offers the names nearest to a pattern, with a leading space. It may be empty."""
        if not pattern.startswith("re:"):
            classes = {name for address in self.modules.values() for name in address.classes}
            endings = [name for name in self.modules if name.endswith(f".{pattern}")]
            if endings:
                return f" Did you mean 're:.*{pattern}$', which matches {endings[0]}?"
            return suggest(pattern, [*self.modules, *classes], count=2)
        words = "".join(letter if letter.isalnum() or letter == "_" else " " for letter in pattern[3:]).split()
        leaves = {name.rpartition(".")[2] for name in self.modules}
        unknown = [word for word in words if word not in leaves and word != "weight"]
        return suggest(max(unknown, key=len, default=""), leaves, count=2)

    def _hint(self, pattern: str) -> str:
        """Finding near names is slow, and after the first warnings they add nothing."""
        return self.near(pattern) if len(self.notices) < _MOST_HINTS else ""

    def note(self, step: int | None, message: str, setting: str | None = None) -> None:
        self._add(Notice("note", message, step, setting))

    def warn(self, step: int | None, message: str, setting: str | None = None) -> None:
        self._add(Notice("warning", message, step, setting))

    def error(self, step: int, message: str) -> RecipeError:
        return RecipeError(f"{self.name_of(step)}: {message}", self.recipe.line_of(step))

    def name_of(self, step: int) -> str:
        return type(self.recipe.modifiers[step]).__name__

    def _add(self, notice: Notice) -> None:
        if notice not in self.notices:
            self.notices.append(notice)
