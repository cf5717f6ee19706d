"""What blocks hand to later ones beside their hidden states, such as shared keys and values, or a router's state."""

from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

Arguments = dict[int | str, Any]
"""A block's arguments but for the hidden states, by position or by keyword."""
Passed = dict[str, Any]
"""Tensors on the CPU, alone or in plain tuples and dicts, by "<the block that gave them>.<output or argument>"."""


class Routes:
    """Which block's output goes into which argument of another. A block returns it, or leaves it in a shared dict."""

    def __init__(self) -> None:
        self._reads: dict[int, dict[int | str, str]] = {}
        self._writes: dict[int, list[int | str]] = {}
        self._last_reader: dict[str, int] = {}
        self._given: list[tuple[Any, str]] = []

    def learn(self, index: int, arguments: Arguments, call: Callable[[], Any]) -> Any:
        """Watch a block being called by the model's own forward."""
        given = {id(value): name for value, name in self._given}
        self._reads[index] = {place: given[id(value)] for place, value in arguments.items() if id(value) in given}
        self._last_reader |= dict.fromkeys(self._reads[index].values(), index)
        before = {place: _tensors(value) for place, value in arguments.items() if isinstance(value, MutableMapping)}
        output = call()
        self._writes[index] = [
            place for place, held in before.items() if list(map(id, held)) != list(map(id, _tensors(arguments[place])))
        ]
        self._given += [(value, name) for name, value in self._products(index, arguments, output) if _tensors(value)]
        return output

    def settle(self) -> None:
        """Let go of the tensors that were watched."""
        self._given = []

    def supply(self, index: int, arguments: Arguments, passed: Passed, device: torch.device) -> Arguments:
        """`arguments` with what earlier blocks gave. The block may change these without changing either."""
        found = arguments | {place: type(arguments[place])(arguments[place]) for place in self._writes[index]}
        for place, name in self._reads[index].items():
            value = tree_map_only(torch.Tensor, partial(torch.Tensor.to, device=device, copy=True), passed[name])
            found[place] = type(found[place])(value) if isinstance(found[place], MutableMapping) else value
        return found

    def collect(self, index: int, arguments: Arguments, output: Any) -> Passed:
        """What later blocks need of one that has just run."""
        wanted = (
            (name, value) for name, value in self._products(index, arguments, output) if name in self._last_reader
        )
        return {name: tree_map_only(torch.Tensor, torch.Tensor.cpu, _plain(value)) for name, value in wanted}

    def still_needed(self, index: int, passed: Passed) -> Passed:
        """By this block, which may run again, or by a later one."""
        return {name: value for name, value in passed.items() if self._last_reader[name] >= index}

    def _products(self, index: int, arguments: Arguments, output: Any) -> list[tuple[str, Any]]:
        returned = () if isinstance(output, torch.Tensor) else output[1:]
        found = [(f"{index}.output_{number}", value) for number, value in enumerate(returned, 1)]
        return found + [(f"{index}.{place}", arguments[place]) for place in self._writes[index]]


def _plain(value: Any) -> Any:
    return dict(value) if isinstance(value, MutableMapping) else value


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(_plain(value)) if isinstance(leaf, torch.Tensor)]
