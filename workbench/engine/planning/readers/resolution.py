"""Which config group each reader gives a layer, by the rules of that reader's own code."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from workbench.checkpoint.plain_experts import PLAIN_EXPERTS

UNRESOLVED = "no scheme that it can settle on"
"""In place of a group, where the reader would raise."""


class Resolver:
    """Each method returns the name of a config group, or None if the reader leaves the layer unquantized."""

    def __init__(self, quantization: dict[str, Any]) -> None:
        self._groups: dict[str, dict[str, Any]] = quantization["config_groups"]
        self._group_of = {target: name for name, group in self._groups.items() for target in group["targets"]}
        self._order = {target: number for number, target in enumerate(self._group_of)}
        self._patterns = _compiled(self._group_of)
        self._ignored, self._ignored_patterns = set(quantization["ignore"]), _compiled(quantization["ignore"])

    def transformers(self, name: str, kind: str) -> str | None:
        """compressed-tensors takes a name before a pattern, and a pattern before the class."""
        if self._ignores(name):
            return None
        found = [name] * (name in self._group_of) or sorted(self._matching(name)) or [kind]
        return self._group_of.get(found[0])

    def transformers_experts(self) -> str | None:
        """It decodes the experts of all blocks by one group, whatever that group's patterns match."""
        targets = {name: group["targets"] for name, group in self._groups.items()}
        naming = (name for name in targets if any(x.startswith("re:") and "experts" in x for x in targets[name]))
        by_class = (name for name in targets if not all(x.startswith("re:") for x in targets[name]))
        found = next(naming, None) or next(by_class, None) or next(iter(targets), UNRESOLVED)
        return None if found == PLAIN_EXPERTS else found

    def vllm(self, name: str, shards: Sequence[str], is_linear: bool) -> str | None:
        """`shards` are the layers that it fuses into this one, if any."""
        ignored = {True} if self._ignores(name) else set(map(self._ignores, shards))
        if True in ignored:
            return UNRESOLVED if False in ignored else None
        by_shard = [self._first(shard) for shard in shards]
        by_class = self._group_of.get("Linear") if is_linear else None
        return self._first(name) or (by_shard[0] if by_shard and all(by_shard) else by_class)

    def sglang(self, name: str, shards: Sequence[str], is_linear: bool) -> str | None:
        """It ignores by the ends of names too, tries the class before fused layers, and raises if nothing matches."""

        def ignores(layer: str) -> bool:
            ends = (layer[start + 1 :] for start, letter in enumerate(layer) if letter == ".")
            return self._ignores(layer) or not self._ignored.isdisjoint(ends)

        ignored = {True} if ignores(name) else set(map(ignores, shards))
        if True in ignored:
            return UNRESOLVED if False in ignored else None
        if (found := self._first(name)) or not is_linear or not self._group_of:
            return found
        by_shard = {self._first(shard) for shard in shards}
        return self._group_of.get("Linear") or (by_shard.pop() if len(by_shard) == 1 else None) or UNRESOLVED

    def _ignores(self, name: str) -> bool:
        return name in self._ignored or any(pattern.match(name) for pattern in self._ignored_patterns.values())

    def _matching(self, name: str) -> Iterator[str]:
        return (target for target, pattern in self._patterns.items() if pattern.match(name))

    def _first(self, name: str) -> str | None:
        """Servers take the targets in the config's order."""
        found = [*self._matching(name), *[name] * (name in self._group_of)]
        return self._group_of[min(found, key=self._order.__getitem__)] if found else None


def _compiled(targets: Iterable[str]) -> dict[str, re.Pattern[str]]:
    return {target: re.compile(target.removeprefix("re:")) for target in targets if target.startswith("re:")}
