"""What a model's blocks give to later ones beside hidden states, learnt by watching them run."""

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

Arguments = dict[int | str, Any]
"""A block's arguments other than the hidden states, by position or by keyword."""
Passed = dict[str, Any]
"""What blocks get beside hidden states, such as shared keys and values. Its tensors are on the CPU."""


class SideChannels:
    """Tracks what blocks give to later ones beside hidden states. A block returns that, or puts it in a shared dict.

    Each such value is named for the block that gives it, and for the output or the argument that carries it.
    """

    def __init__(self) -> None:
        self._reads: dict[int, dict[int | str, str]] = {}
        """For each block, the arguments that come from earlier blocks, with the names of their values."""
        self._writes: dict[int, list[int | str]] = {}
        """For each block, the dicts among its arguments that it changes."""
        self._last_reader: dict[str, int] = {}
        self._watched: list[tuple[str, Any]] = []

    def learn(self, index: int, arguments: Arguments, call: Callable[[], Any]) -> Any:
        """Make the `call` of a block that the model's own forward asks for, and note what it reads and writes."""
        names = {id(value): name for name, value in self._watched}
        self._reads[index] = {place: names[id(value)] for place, value in arguments.items() if id(value) in names}
        self._last_reader |= dict.fromkeys(self._reads[index].values(), index)
        before = {place: _tensors_in(value) for place, value in arguments.items() if isinstance(value, MutableMapping)}
        output = call()
        self._writes[index] = [
            place for place, held in before.items() if [*map(id, held)] != [*map(id, _tensors_in(arguments[place]))]
        ]
        self._watched += [(name, value) for name, value in self._given(index, arguments, output) if _tensors_in(value)]
        return output

    def watch(self, name: str, value: torch.Tensor) -> None:
        """Note a value that the model makes between blocks, in case later ones read it."""
        self._watched.append((name, value))

    def keep_until(self, index: int, name: str) -> None:
        self._last_reader[name] = index

    def without_passed(self, index: int, arguments: Arguments) -> Arguments:
        """`arguments` without the tensors that `supply` will replace."""
        return arguments | {place: None for place in self._reads[index] if torch.is_tensor(arguments.get(place))}

    def finish_learning(self) -> None:
        self._watched = []

    def supply(self, index: int, arguments: Arguments, passed: Passed, device: torch.device) -> Arguments:
        """`arguments` with copies of what earlier blocks gave, so that the block changes neither original."""
        supplied = arguments | {place: type(arguments[place])(arguments[place]) for place in self._writes[index]}
        for place, name in self._reads[index].items():
            value = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), passed[name])
            supplied[place] = type(supplied[place])(value) if isinstance(supplied.get(place), MutableMapping) else value
        return supplied

    def collect(self, index: int, arguments: Arguments, output: Any) -> Passed:
        """What later blocks need of one that has just run."""
        return {
            name: tree_map_only(torch.Tensor, torch.Tensor.cpu, _as_plain(value))
            for name, value in self._given(index, arguments, output)
            if name in self._last_reader
        }

    def still_needed(self, index: int, passed: Passed) -> Passed:
        """What this block, which may run again, or a later one will read."""
        return {name: value for name, value in passed.items() if self._last_reader[name] >= index}

    def _given(self, index: int, arguments: Arguments, output: Any) -> Iterator[tuple[str, Any]]:
        for number, value in enumerate(() if isinstance(output, torch.Tensor) else output[1:], 1):
            yield f"{index}.output_{number}", value
        for place in self._writes[index]:
            yield f"{index}.{place}", arguments[place]


def _as_plain(value: Any) -> Any:
    return dict(value) if isinstance(value, MutableMapping) else value


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(_as_plain(value)) if isinstance(leaf, torch.Tensor)]
