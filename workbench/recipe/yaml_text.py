"""YAML text, as people type and paste it, to plain data that remembers its lines; and plain data back to text.

libyaml parses the text, and the data is built from its events. PyYAML's own loader keeps the last of two equal keys,
reads `2:4` as 124 and `1e-2` as text, and sets no limit on nesting. ruamel.yaml's moves the steps that `<<` merges
behind the others, reads `None` as text, and is 25 times slower.
"""

import re
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import yaml

from workbench.errors import RecipeError
from workbench.recipe.limits import MAX_BYTES, MAX_DEPTH, MAX_DIGITS, MAX_VALUES, TOO_DEEP, TOO_LARGE, TOO_MANY

T = TypeVar("T")

_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_STANDARD = "tag:yaml.org,2002:"
_TAGS = {None, "!"} | {_STANDARD + tag for tag in ("str", "int", "float", "bool", "null", "seq", "map", "python/tuple")}
_WRAPPER = re.compile(
    rf"{_STANDARD}python/object/apply:"
    r"(compressed_tensors\.quantization\.quant_args\.\w+|torch\.device|llmcompressor\.sentinel\.Sentinel)"
)
"""llm-compressor saves some plain values as a call around them. The value is read, and nothing is called."""
_WORDS = (
    dict.fromkeys(["", "~", "null", "none"])
    | dict.fromkeys(["true", "yes", "on"], True)
    | dict.fromkeys(["false", "no", "off"], False)
)
_INTEGER = re.compile(rf"[-+]?[0-9]{{1,{MAX_DIGITS}}}")
_FLOAT = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


class YamlMapping(dict[str, Any]):
    """A YAML mapping, with the line of each key."""

    def __init__(self) -> None:
        self.lines: dict[str, int] = {}


class YamlSequence(list[Any]):
    """A YAML sequence, with the line of each item."""

    def __init__(self) -> None:
        self.lines: dict[int, int] = {}


def line_at(data: Any, *path: Any) -> int | None:
    """Return the line of the last part of `path` that `data` has, or None for data that was not read from text."""
    line = None
    for part in path:
        if not isinstance(data, YamlMapping | YamlSequence) or part not in data.lines:
            break
        line, data = data.lines[part], data[part]
    return line


def parse(text: str) -> Any:
    """Return the one YAML document in `text`. An alias is its anchor's own object, so expansion costs nothing here."""
    # The parser reports a character that it cannot take by byte offset, not by line.
    if bad := yaml.reader.Reader.NON_PRINTABLE.search(text):
        message = f"The character U+{ord(bad[0]):04X} cannot stand in YAML. Remove it, or save the file as UTF-8 text."
        raise RecipeError(message, text.count("\n", 0, bad.start()) + 1)
    try:
        return _Builder(text).document()
    except yaml.MarkedYAMLError as error:
        if comment := re.search(r"^ *(//|/\*)", text, re.MULTILINE):
            line = text.count("\n", 0, comment.start()) + 1
            raise RecipeError(f"Comments start with '#', not {comment[1]!r}.", line) from None
        raise _syntax_error(error) from None


class Comment(NamedTuple):
    line: int
    text: str
    """The comment with its `#`."""
    has_own_line: bool


def comments(text: str) -> Iterator[Comment]:
    """Yield the comments of a text that parses."""
    # A `#` inside a value starts no comment, so those are masked.
    masked = list(text)
    for token in yaml.scan(text, Loader=_PARSER):
        if isinstance(token, yaml.ScalarToken):
            span = slice(token.start_mark.index, token.end_mark.index)
            masked[span] = text[span].replace("#", "_")
    for number, line in enumerate("".join(masked).split("\n"), start=1):
        if comment := re.search(r"(?<!\S)#.*", line):
            yield Comment(number, comment[0].rstrip(), has_own_line=not line[: comment.start()].strip())


def _scalar(text: str) -> Any:
    """Return what an unquoted value means."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


class _Builder:
    """Builds data from the parser's events, and stops as soon as it is too deep or too large."""

    def __init__(self, text: str) -> None:
        self._events = yaml.parse(text, Loader=_PARSER)
        self._anchors: dict[str, Any] = {}
        self._values = 0

    def document(self) -> Any:
        document = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and (value := self._value(event, 0)) is not None:
                if document is not None:
                    raise RecipeError("A second YAML document starts here; remove the '---' above it.", _line(event))
                document = value
        return document

    def _value(self, event: Any, depth: int) -> Any:
        self._count(1, event)
        if depth > MAX_DEPTH:
            raise RecipeError(TOO_DEEP, _line(event))
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise RecipeError(
                    f"The alias *{event.anchor} has no complete &{event.anchor} before it. For a wildcard, write a "
                    "pattern such as 're:.*q_proj'.",
                    _line(event),
                )
            return self._anchors[event.anchor]
        if isinstance(event, yaml.SequenceStartEvent) and _WRAPPER.fullmatch(event.tag or ""):
            value = next(iter(self._sequence(depth)), None)
        elif event.tag not in _TAGS:
            raise _tag_error(event)
        elif isinstance(event, yaml.ScalarEvent):
            is_text = event.tag == f"{_STANDARD}str" or (event.style and event.tag is None)
            value = event.value if is_text else _scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._sequence(depth)
        else:
            value = self._mapping(depth)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _sequence(self, depth: int) -> YamlSequence:
        items = YamlSequence()
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.lines[len(items)] = _line(event)
            items.append(self._value(event, depth + 1))
        return items

    def _mapping(self, depth: int) -> YamlMapping:
        entries = YamlMapping()
        written: dict[str, int] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise RecipeError("A key must be a plain name, not a list, a mapping or an alias.", _line(event))
            if event.tag not in _TAGS:
                raise _tag_error(event)
            key, value = event.value, self._value(next(self._events), depth + 1)
            if key == "<<" and not event.style:
                self._merge(entries, value, event)
                continue
            if key in written:
                is_step = key.endswith("Modifier")
                remedy = "put the second in a '*_modifiers' group of its own" if is_step else "keep one"
                raise RecipeError(f"{key!r} is a duplicate of the key on line {written[key]}; {remedy}.", _line(event))
            entries[key] = value
            entries.lines[key] = written[key] = _line(event)
        return entries

    def _merge(self, entries: YamlMapping, value: Any, event: Any) -> None:
        for source in value if isinstance(value, list) else [value]:
            if not isinstance(source, YamlMapping):
                raise RecipeError("'<<' takes the alias of a mapping, as in '<<: *defaults'.", _line(event))
            self._count(len(source) + 1, event)
            for key in source:
                entries.setdefault(key, source[key])
                entries.lines.setdefault(key, source.lines[key])

    def _count(self, values: int, event: Any) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise RecipeError(TOO_MANY, _line(event))


def _line(event: Any) -> int:
    return event.start_mark.line + 1


def _tag_error(event: Any) -> RecipeError:
    tag = event.tag.replace(_STANDARD, "!!")
    if tag.endswith("Modifier"):
        message = f"{tag} is SparseML's way to write a step, which is not available. Write steps as 'GPTQModifier:'."
    else:
        message = f"The YAML tag {tag} is not available: a recipe holds only plain values."
    return RecipeError(message, _line(event))


def _syntax_error(error: yaml.MarkedYAMLError) -> RecipeError:
    context, problem = error.context or "", error.problem or ""
    mark = error.problem_mark
    if "nesting depth" in problem:  # The parser looks ahead, and may reach a limit of its own before we reach ours.
        return RecipeError(TOO_DEEP, mark.line + 1 if mark else None)
    if "escape" in problem:
        advice = "Backslashes are special inside double quotes; put the pattern in single quotes."
    elif "quoted scalar" in context:
        mark, advice = error.context_mark, "A quote opened on this line is never closed."
    elif "flow" in context and error.context_mark:
        advice = f"Check the commas, quotes and closing bracket of what opens on line {error.context_mark.line + 1}."
    elif "simple key" in context:
        mark, advice = error.context_mark, "Write 'key: value', with a space after the colon."
    elif "alias" in context:
        advice = "'*' starts an alias in YAML. For a wildcard, write a pattern such as 're:.*q_proj'."
    else:
        advice = "Check the indentation, and that this line and the one above have a colon and a space after the key."
    return RecipeError(f"This is not valid YAML ({problem}). {advice}", mark.line + 1 if mark else None)


# Writing


def dump(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, width=120)


def dump_line(data: Any) -> str:
    """Write `data` in flow style, on one line."""
    return yaml.dump([data], Dumper=_Dumper, sort_keys=False, width=1 << 30, default_flow_style=True).strip()[1:-1]


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def text(self, value: str) -> yaml.Node:
        # Quoted wherever this reader or another might take it for something else.
        plain = _scalar(value) == value and re.fullmatch(r"[\w.-]+", value)
        quote = "'" if value.isprintable() else '"'
        return self.represent_scalar(f"{_STANDARD}str", value, style=None if plain else quote)

    def items(self, value: list[Any]) -> yaml.Node:
        flat = not any(isinstance(item, dict | list) for item in value)
        return self.represent_sequence(f"{_STANDARD}seq", value, flow_style=flat or self.default_flow_style)


_Dumper.add_representer(str, _Dumper.text)
_Dumper.add_representer(list, _Dumper.items)
_Dumper.add_representer(YamlSequence, _Dumper.items)
_Dumper.add_representer(YamlMapping, _Dumper.represent_dict)


# Pasted text

_TAB_WIDTHS = (4, 2, 8, 6, 3)
_SPACES = dict.fromkeys([0xA0, *range(0x2000, 0x200B), 0x202F, 0x205F, 0x3000], " ")
_INVISIBLE = dict.fromkeys([0xAD, *range(0x200B, 0x2010), 0x2060, 0xFEFF], "")
_FENCE = re.compile(r"^[ \t]*```\w*[ \t]*$", re.MULTILINE)

_DOUBLE, _SINGLE = "\u201c\u201d\u201e", "\u2018\u2019\u201a"
# Straight-quoted text is matched too, so that curly quotes inside it are passed over.
_QUOTED = re.compile(
    rf"""(?<![^\s\[{{,])(?:
        "(?:[^"\\\n]|\\.)*" | '[^'\n]*'
        | [{_DOUBLE}](?P<double>[^{_DOUBLE}"\n]*)[{_DOUBLE}"]
        | [{_SINGLE}](?P<single>[^{_SINGLE}'\n]*)[{_SINGLE}']
    )""",
    re.VERBOSE,
)


def read_pasted(text: str, build: Callable[[Any], T]) -> T:
    """Return what `build` makes of the data in `text`.

    The width of a tab is not known, so the text is accepted if every width that gives a result gives the same one.
    """
    if len(text) > MAX_BYTES:
        raise RecipeError(TOO_LARGE)
    results, errors = [], []
    for reading in readings(text):
        try:
            results.append(build(parse(reading)))
        except RecipeError as error:
            errors.append(error)
    if not results:
        # The reading that got furthest had the right width.
        furthest = max(errors, key=lambda error: error.line or 0)
        if line := _first_stray_tab(text):
            furthest.args = (f"{furthest} Line {line} is indented with a tab, and others with spaces: use spaces.",)
        raise furthest
    if any(result != results[0] for result in results[1:]):
        message = "Tabs and spaces are mixed so that the meaning depends on a tab's width. Use spaces."
        raise RecipeError(message, _first_stray_tab(text))
    return results[0]


def readings(text: str) -> list[str]:
    """Return `text` as clean YAML: one version, or one for each common tab width if it has tabs."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").translate(_SPACES | _INVISIBLE)
    text = _QUOTED.sub(_straighten, _FENCE.sub("", text))
    return list(dict.fromkeys(textwrap.dedent(text.expandtabs(width)) for width in _TAB_WIDTHS))


def _first_stray_tab(text: str) -> int | None:
    """Return the first line that is indented with a tab, if spaces indent too."""
    indents = [line[: len(line) - len(line.lstrip())] if line.strip() else "" for line in text.splitlines()]
    if not any(" " in indent for indent in indents):
        return None
    return next((number for number, indent in enumerate(indents, start=1) if "\t" in indent), None)


def _straighten(match: re.Match[str]) -> str:
    if match["double"] is not None:
        return f'"{match["double"]}"'
    return match[0] if match["single"] is None else f"'{match['single']}'"
