"""Reads the texts and the lists in a row's cells, however a table or a library has stored them."""

import ast
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ARRAY = re.compile(rf"\[(?:\s*(?:{_QUOTED}))+\s*\]")
"""How a NumPy array of texts is written into a CSV file. Python would read its texts as one."""


def plain(value: Any) -> Any:
    """Returns a cell in Python's own types, and None if it is blank."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str):
        return value if value.strip() else None
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value] or None
    return None if isinstance(value, float) and math.isnan(value) else value


def as_text(value: Any) -> str:
    """A column of whole numbers becomes one of floats on its way through pandas, so 2.0 is written as 2."""
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def unpacked(value: Any) -> Any:
    """Returns the list or the dict that a text spells, or else the value as it is."""
    if not isinstance(value, str) or not (text := value.strip()).startswith(("[", "{")):
        return value
    source = f"[{','.join(re.findall(_QUOTED, text))}]" if _ARRAY.fullmatch(text) else text
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(parsed := parse(source), list | dict):
                return plain(parsed)
    return value
