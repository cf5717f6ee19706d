"""Matching a config's `targets` and `ignore`, which name modules and classes, against the keys of a file."""

import re
from collections.abc import Iterable
from enum import IntEnum

from workbench.checkpoint.config import Config, malformed

_TABLE = re.compile(r"(^|\.)(\w*embed_(tokens|in|positions)\w*|\w*embeddings?|wte|wpe|shared)$")


class Distance(IntEnum):
    """compressed-tensors gives a layer to the closest target, and among equals to the first in the alphabet."""

    NAME = 0
    REGEX = 1
    CLASS = 2
    NONE = 3


def is_table(key: str) -> bool:
    """Whether a layer's name is that of an embedding table. Files do not record classes."""
    return bool(_TABLE.search(key))


def closest(key: str, targets: Iterable[str] | None, kind: str | None = None) -> tuple[Distance, str]:
    """`kind` is the layer's class, where that is known."""
    kind = kind or ("Embedding" if is_table(key) else "Linear")
    return min(((_closeness(key, kind, target), target) for target in targets or ()), default=(Distance.NONE, ""))


def is_named(key: str, targets: Iterable[str] | None) -> bool:
    return closest(key, targets)[0] < Distance.CLASS


def groups_for(key: str, quantization: Config) -> list[str]:
    """All config groups that quantize weights, the likeliest for this layer first.

    Those that do not match come last, because transformers renames some layers as it loads them.
    """
    groups = {name: group for name, group in quantization["config_groups"].items() if group.get("weights")}
    # Of two groups with the same target, the later one wins.
    latest_first = list(groups)[::-1]
    return sorted(latest_first, key=lambda name: closest(key, groups[name]["targets"]))


def _closeness(key: str, kind: str, target: str) -> Distance:
    if not target.startswith("re:"):
        return Distance.NAME if target == key else Distance.CLASS if target == kind else Distance.NONE
    import regex

    from workbench.recipe.matching import matches_regex

    try:
        return Distance.REGEX if matches_regex(target, key) else Distance.NONE
    except regex.error as error:
        raise malformed(f"{target!r} is not a regular expression: {error}") from None
