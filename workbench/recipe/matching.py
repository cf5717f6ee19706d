"""Which layers a recipe's `targets` and `ignore` name, and which patterns are refused."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, lru_cache
from itertools import chain
from typing import Annotated, Any

import regex
from pydantic import AfterValidator, BeforeValidator

from workbench.errors import RecipeError
from workbench.recipe.limits import MATCH_SECONDS, MAX_PATTERN_LENGTH, MAX_REGEX_SIZE, MAX_REGEXES
from workbench.recipe.messages import shown

_QUOTES = "\"'`\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"
_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]?|\{(?P<least>\d*)(?:,\d*)?\}|.")
_UNUSUAL = re.compile(r"\\[^.dw]|\(\?[^:!=]|\(\*|\{")
"""Flags, counts, verbs and most escapes, any of which may change what the plain text beside it means."""


def check_pattern(pattern: str) -> str:
    """`pattern` without the spaces around it."""
    pattern = pattern.strip()
    if not pattern:
        raise ValueError("a layer pattern is empty")
    if problem := _problem(pattern):
        raise ValueError(f"{shown(pattern)} {problem}")
    return pattern


def required_texts(expression: str) -> list[tuple[str, ...]]:
    """Sets of plain texts, of each of which every match of a regular expression holds one. It may find none."""
    return [] if _UNUSUAL.search(expression) else _required(iter(token[0] for token in _TOKEN.finditer(expression)))


def _required(tokens: Iterator[str]) -> list[tuple[str, ...]]:
    """It reads up to the bracket that closes the present group."""
    branches: list[list[tuple[str, ...]]] = [[]]
    text, last_group, is_lookaround = "", 0, False
    for position, token in enumerate(chain(tokens, ")")):
        found, is_optional = branches[-1], token in ("*", "?")
        if position == 0 and token == "?":
            is_lookaround = next(tokens) != ":"
        elif token.isalnum() or token in ("_", r"\."):
            text, last_group = text + token[-1], 0
        else:
            del found[len(found) - last_group * is_optional :]
            text = text[:-1] if is_optional else text
            found += [(text,)] if text else []
            inner = _required(tokens) if token == "(" else []
            found += inner
            text, last_group = "", len(inner)
            if token == "|":
                branches.append([])
            elif token == ")":
                break
    if is_lookaround or not all(branches):
        return []
    return branches[0] if len(branches) == 1 else [tuple(text for branch in branches for text in branch[-1])]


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
    """The engine compiles `x{n}` as n copies of x and `x+` as two, so nested repeats multiply, with no timeout."""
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
