"""Which layers a recipe's `targets` and `ignore` name."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, lru_cache
from typing import Annotated, Any

import regex
from pydantic import AfterValidator, BeforeValidator

from workbench.errors import RecipeError
from workbench.recipe.limits import MATCH_SECONDS, MAX_REGEXES
from workbench.recipe.patterns import check_pattern, required_texts

_EVERYTHING = ("__ALL__", "__ALL_PRUNABLE__")


def _as_list(value: Any) -> Any:
    return (value,) if isinstance(value, str) else value


Pattern = Annotated[str, AfterValidator(check_pattern)]
Patterns = Annotated[tuple[Pattern, ...], BeforeValidator(_as_list)]


class Match(IntEnum):
    """How closely a pattern names a layer. Where two schemes claim one layer, the closer match wins."""

    NONE = 0
    CLASS = 1
    ANCESTOR = 2
    REGEX = 3
    NAME = 4


@dataclass(frozen=True)
class Address:
    """Everything by which a recipe can name a module."""

    names: tuple[str, ...]
    """Its name in the model, and in the files if that differs."""
    classes: frozenset[str]
    ancestor_classes: frozenset[str] = frozenset()

    def match(self, pattern: str) -> Match:
        spellings = [spelling for name in self.names for spelling in (name, f"{name}.weight")]
        if pattern.startswith("re:"):
            if any(matches_regex(pattern, name) for name in (spellings if "weight" in pattern else self.names)):
                return Match.REGEX
            return Match.ANCESTOR if any(_ends_at(pattern, name) for name in self._ancestors) else Match.NONE
        if pattern in spellings:
            return Match.NAME
        if pattern in self._ancestors or pattern in self.ancestor_classes:
            return Match.ANCESTOR
        return Match.CLASS if pattern in self.classes or pattern in _EVERYTHING else Match.NONE

    def best_match(self, patterns: Iterable[str]) -> Match:
        return max((self.match(pattern) for pattern in patterns), default=Match.NONE)

    @cached_property
    def _ancestors(self) -> list[str]:
        return [name[:end] for name in self.names for end, letter in enumerate(name) if letter == "."]


class AddressIndex:
    """Finds the modules that a pattern names without holding it against each of them, and remembers the answer."""

    def __init__(self, addresses: Iterable[Address]) -> None:
        self._by_name: dict[str, list[Address]] = defaultdict(list)
        self._by_other_word: dict[str, list[Address]] = defaultdict(list)
        self._found: dict[str, dict[Address, Match]] = {}
        for address in dict.fromkeys(addresses):
            for name in (*address.names, *address._ancestors):
                self._by_name[name].append(address)
            weights = (f"{name}.weight" for name in address.names)
            for word in (*weights, *address.classes, *address.ancestor_classes, *_EVERYTHING):
                self._by_other_word[word].append(address)

    def matches(self, pattern: str) -> dict[Address, Match]:
        if pattern not in self._found:
            words = self._words_matching(pattern) if pattern.startswith("re:") else [pattern]
            tables = self._by_name, self._by_other_word
            near = {address for word in words for table in tables for address in table.get(word, ())}
            self._found[pattern] = {address: match for address in near if (match := address.match(pattern))}
        return self._found[pattern]

    def best_matches(self, patterns: Iterable[str]) -> dict[Address, Match]:
        best: dict[Address, Match] = {}
        for pattern in patterns:
            for address, match in self.matches(pattern).items():
                best[address] = max(match, best.get(address, match))
        return best

    def _words_matching(self, pattern: str) -> list[str]:
        words = [*self._by_name, *(self._by_other_word if "weight" in pattern else ())]
        for texts in required_texts(pattern.removeprefix("re:")):
            words = list({word for text in texts for word in words if text in word})
        return [word for word in words if matches_regex(pattern, word)]


def _ends_at(pattern: str, name: str) -> bool:
    """`re:.*layers.3$` names a block. `re:(?!.*mlp)` matches that block's name too, but must not take in its mlp."""
    return matches_regex(pattern, name) and not matches_regex(pattern, f"{name}.child")


@lru_cache(MAX_REGEXES)  # The engine's own cache is smaller, and every pattern meets every layer.
def _compiled(pattern: str) -> Any:
    return regex.compile(pattern.removeprefix("re:"))


def matches_regex(pattern: str, name: str) -> bool:
    """Whether a `re:` pattern matches from the start of `name`, as in compressed-tensors."""
    try:
        return _compiled(pattern).match(name, timeout=MATCH_SECONDS) is not None
    except (TimeoutError, MemoryError):
        raise RecipeError(
            f"{pattern!r} took over {MATCH_SECONDS} s to match {name!r}. Avoid repeats inside repeats."
        ) from None
