"""Which layers a recipe's `targets` and `ignore` name, and which patterns are refused."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, lru_cache
from typing import Annotated, Any

import regex
from pydantic import AfterValidator, BeforeValidator

from workbench.errors import RecipeError
from workbench.recipe.limits import MATCH_SECONDS, MAX_PATTERN_LENGTH, MAX_REGEX_SIZE, MAX_REGEXES
from workbench.recipe.messages import shown

_EVERYTHING = ("__ALL__", "__ALL_PRUNABLE__")
_CHARACTER_CLASS = r"\[\^?\]?(?:\\.|[^\]\\])*\]?"


class Match(IntEnum):
    """How closely a pattern names a layer. Where two schemes claim one layer, the closer match wins."""

    NONE = 0
    CLASS = 1
    ANCESTOR = 2
    REGEX = 3
    NAME = 4


@dataclass(frozen=True)
class Address:
    """The names and classes by which a recipe can refer to a module."""

    names: tuple[str, ...]
    """Its name in the model, and in the files if that differs."""
    classes: frozenset[str]
    ancestor_classes: frozenset[str] = frozenset()

    @property
    def weight_names(self) -> list[str]:
        return [f"{name}.weight" for name in self.names]

    @cached_property
    def ancestor_names(self) -> list[str]:
        return [name[:end] for name in self.names for end, letter in enumerate(name) if letter == "."]

    def match(self, pattern: str) -> Match:
        """Return how closely a pattern names this module."""
        if pattern.startswith("re:"):
            names = [*self.names, *self.weight_names] if "weight" in pattern else self.names
            if any(matches_regex(pattern, name) for name in names):
                return Match.REGEX
            return Match.ANCESTOR if any(_ends_at(pattern, name) for name in self.ancestor_names) else Match.NONE
        if pattern in self.names or pattern in self.weight_names:
            return Match.NAME
        if pattern in self.ancestor_names or pattern in self.ancestor_classes:
            return Match.ANCESTOR
        return Match.CLASS if pattern in self.classes or pattern in _EVERYTHING else Match.NONE

    def best_match(self, patterns: Iterable[str]) -> Match:
        return max((self.match(pattern) for pattern in patterns), default=Match.NONE)


class AddressIndex:
    """Narrows down the modules that a pattern could name, so that `Address.match` is asked only about those.

    Without it, a recipe with a pattern for each layer takes minutes to plan for a large model.
    """

    def __init__(self, addresses: Iterable[Address]) -> None:
        self._by_name: dict[str, list[Address]] = defaultdict(list)
        self._by_weight_or_class: dict[str, list[Address]] = defaultdict(list)
        self._matches: dict[str, dict[Address, Match]] = {}
        for address in dict.fromkeys(addresses):
            for name in (*address.names, *address.ancestor_names):
                self._by_name[name].append(address)
            for name in (*address.weight_names, *address.classes, *address.ancestor_classes, *_EVERYTHING):
                self._by_weight_or_class[name].append(address)

    def matches(self, pattern: str) -> dict[Address, Match]:
        """Return the modules that a pattern names, each with how closely."""
        if pattern not in self._matches:
            candidates: set[Address] = set()
            for name in self._names_matching(pattern) if pattern.startswith("re:") else [pattern]:
                candidates.update(self._by_name.get(name, ()), self._by_weight_or_class.get(name, ()))
            self._matches[pattern] = {address: match for address in candidates if (match := address.match(pattern))}
        return self._matches[pattern]

    def best_matches(self, patterns: Iterable[str]) -> dict[Address, Match]:
        """Return the modules that any of the patterns names, each with its closest match."""
        best: dict[Address, Match] = {}
        for pattern in patterns:
            for address, match in self.matches(pattern).items():
                best[address] = max(match, best.get(address, match))
        return best

    def _names_matching(self, pattern: str) -> list[str]:
        names = [*self._by_name, *(self._by_weight_or_class if "weight" in pattern else ())]
        for texts in _required_texts(pattern.removeprefix("re:")):
            names = list({name for text in texts for name in names if text in name})
        return [name for name in names if matches_regex(pattern, name)]


_UNUSUAL = re.compile(r"\\[^.dw]|\(\?[^:!=]|\(\*|\{")
"""Flags, counts, verbs and most escapes, any of which may change what the plain text beside it means."""
_PART = regex.compile(
    rf"""
      (?P<required> (?: (?:\w|\\\.) (?![*?]) )+ )                # Plain text, such as: layers\.3
    | \( (?:\?:)? (?P<required> \w+ (?:\|\w+)* ) \) (?![*?])     # A choice of words, such as: (q_proj|k_proj)
    | (?P<group> \( (?: \\. | {_CHARACTER_CLASS} | [^()] | (?&group) )*+ \) )
    | {_CHARACTER_CLASS} | \\. | .
    """,
    regex.VERBOSE,
)


def _required_texts(expression: str) -> list[list[str]]:
    """Return lists of plain texts, such that every match of the expression contains one text from each list."""
    parts = [] if _UNUSUAL.search(expression) else list(_PART.finditer(expression))
    if any(part[0] == "|" for part in parts):
        return []
    return [part["required"].replace("\\.", ".").split("|") for part in parts if part["required"]]


def _ends_at(pattern: str, name: str) -> bool:
    """Return whether a `re:` pattern names this module as a whole, rather than what is inside it.

    `re:.*layers.3$` names a block. `re:(?!.*mlp)` matches that block's name too, but must not take in its mlp.
    """
    return matches_regex(pattern, name) and not matches_regex(pattern, f"{name}.child")


@lru_cache(MAX_REGEXES)  # The engine's own cache is smaller, and every pattern meets every layer.
def _compiled(pattern: str) -> Any:
    return regex.compile(pattern.removeprefix("re:"))


def matches_regex(pattern: str, name: str) -> bool:
    """Return whether a `re:` pattern matches from the start of `name`, as in compressed-tensors."""
    try:
        return _compiled(pattern).match(name, timeout=MATCH_SECONDS) is not None
    except (TimeoutError, MemoryError):
        raise RecipeError(
            f"{pattern!r} took over {MATCH_SECONDS} s to match {name!r}. Avoid repeats inside repeats."
        ) from None


# Checking a pattern

_QUOTES = "\"'`\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"
_TOKEN = re.compile(rf"\\.|{_CHARACTER_CLASS}|\{{(?P<least>\d*)(?:,\d*)?\}}|.")


def check_pattern(pattern: str) -> str:
    """Return `pattern` without the spaces around it, or raise ValueError if it is malformed."""
    pattern = pattern.strip()
    if not pattern:
        raise ValueError("a layer pattern is empty")
    if problem := _problem(pattern):
        raise ValueError(f"{shown(pattern)} {problem}")
    return pattern


def _as_list(value: Any) -> Any:
    return (value,) if isinstance(value, str) else value


Pattern = Annotated[str, AfterValidator(check_pattern)]
Patterns = Annotated[tuple[Pattern, ...], BeforeValidator(_as_list)]


def _problem(pattern: str) -> str | None:
    if len(pattern) > MAX_PATTERN_LENGTH:
        return f"is longer than the limit of {MAX_PATTERN_LENGTH:,} characters"
    if any(quote in pattern for quote in _QUOTES):
        return "has a quotation mark in it, which no layer's name has; use one pair of straight quotes around it"
    if not pattern.isprintable():
        return "has an invisible character in it; in YAML, put a pattern with backslashes in single quotes"
    if " " in pattern or "#" in pattern:
        return "has a space or '#' in it, which no layer's name has; write several patterns as a list, [first, second]"
    return _regex_problem(pattern.removeprefix("re:")) if pattern.startswith("re:") else None


def _regex_problem(expression: str) -> str | None:
    if not expression:
        return "is an empty regular expression; to match every layer, write 're:.*'"
    tokens = list(_TOKEN.finditer(expression))
    if any(token[0].startswith("[") and "[" in token[0][1:].replace("\\[", "") for token in tokens):
        return "has '[' inside brackets, which regular expression engines read in different ways"
    if _is_too_large(tokens):
        return f"is past the limit of {MAX_REGEX_SIZE:,} characters once its repeats are written out"
    try:
        regex.compile(expression)
    except RecursionError:
        return "has too many brackets inside each other"
    except Exception as error:  # Bad flags and counts raise KeyError, ValueError and others, not only regex.error.
        hint = "; for any text, write '.*'" if expression.startswith("*") else ""
        return f"is not a regular expression: {error}{hint}"
    return None


def _is_too_large(tokens: list[re.Match[str]]) -> bool:
    """Return whether an expression would take too much memory to compile.

    The engine compiles `x{n}` as n copies of x and `x+` as two, so nested repeats multiply. Its timeout does not stop
    that before the memory is taken.
    """
    size = last = 0
    opened_at = []
    for token in tokens:
        if token["least"] is not None or token[0] == "+":
            copies = 1 if token[0] == "+" else int(token["least"].lstrip("0")[:9] or 0)
            size, last = size + last * copies, last * (copies + 1)
        elif token[0] == "(":
            opened_at.append(size)
        elif token[0] == ")" and opened_at:
            group = size - opened_at.pop()
            # A group of flags, such as `(?i)`, passes a repeat on to what came before it.
            is_flags = re.search(r"\(\?[\w-]*$", token.string[max(token.start() - 64, 0) : token.start()])
            last = size if is_flags else group
        else:
            size, last = size + len(token[0]), len(token[0])
        if size > MAX_REGEX_SIZE:
            return True
    return False
