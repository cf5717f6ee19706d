"""What a layer pattern may look like. One that could never match, or would take long to compile, is refused."""

import re
from collections.abc import Iterator
from itertools import chain

import regex

from workbench.recipe.explain import shown
from workbench.recipe.limits import MAX_PATTERN_LENGTH, MAX_REGEX_SIZE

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
