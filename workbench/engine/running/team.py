"""The processes that share a run. The first one leads: it alone writes the output and reports."""

import io
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import distributed

from workbench.errors import RankError

PATIENCE = timedelta(hours=6)
"""For another rank's solve. A process that ends is noticed at once; only a machine that vanishes takes this long."""

_RUNS_JOINED = itertools.count()


class Team:
    """Without a `group` it is one process alone. Everything travels through RAM and gloo, between any devices."""

    def __init__(self, group: Any = None, store: Any = None) -> None:
        self._group, self._store, self._stores = group, store, itertools.count()
        self.rank: int = group.rank() if group else 0
        self.size: int = group.size() if group else 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum_(self, tensor: torch.Tensor) -> None:
        if self._group:
            held = tensor.cpu().contiguous()
            self._do("allreduce", [held])
            tensor.copy_(held)

    def share_(self, tensor: torch.Tensor, source: int = 0) -> None:
        """Give every rank the values that `source` has."""
        if self._group:
            held = tensor.cpu().contiguous()
            options = distributed.BroadcastOptions()
            options.rootRank = source
            self._do("broadcast", [held.view(-1).view(torch.uint8)], options)
            tensor.copy_(held)

    def from_all(self, value: Any) -> list[Any]:
        """Each rank's value, on every rank. None of them goes on until all have got here."""
        values = [value, *self.to_leader(value)]
        if not self.leads:
            return list(self._receive(0))
        for rank in range(1, self.size):
            self._send(values, rank)
        return values

    def to_leader(self, value: Any) -> Iterator[Any]:
        """On the leader, the others' values, one at a time."""
        if not self.leads:
            self._send(value, 0)
            return iter(())
        return map(self._receive, range(1, self.size))

    def new_store(self) -> Any:
        """Through which the same ranks can meet for another group."""
        return distributed.PrefixStore(f"group-{next(self._stores)}", self._store)

    def leave(self) -> None:
        """Closing the connections is what tells ranks that are still waiting."""
        self._group = self._store = None

    def _send(self, value: Any, rank: int) -> None:
        torch.save(value, buffer := io.BytesIO())  # pickle alone cannot read FP8 tensors back.
        data = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
        for message in (torch.tensor([len(data)]), data):
            self._do("send", [message], rank, 0)

    def _receive(self, rank: int) -> Any:
        self._do("recv", [size := torch.tensor([0])], rank, 0)
        self._do("recv", [data := torch.empty(int(size), dtype=torch.uint8)], rank, 0)
        return torch.load(io.BytesIO(data.numpy().data), weights_only=False)

    def _do(self, operation: str, *arguments: Any) -> None:
        try:
            getattr(self._group, operation)(*arguments).wait()
        except RuntimeError:
            raise RankError(
                f"Rank {self.rank} of {self.size} has lost another rank: that process failed or was killed, "
                "and its own output says why."
            ) from None


def launched_ranks() -> int:
    """How many processes `torchrun`, `accelerate launch` or the script itself has started."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_world_size()
    return int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ and "MASTER_ADDR" in os.environ else 1


@contextmanager
def launched_team() -> Iterator[Team]:
    """A group of our own, so that the script's process group, or its lack of one, stays as it is."""
    if distributed.is_initialized():
        store, rank, size = distributed.group.WORLD.get_group_store(), distributed.get_rank(), launched_ranks()  # type: ignore[union-attr]
    else:
        store, rank, size = _rendezvous()
    prefix = f"workbench/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_RUNS_JOINED)}"
    store = distributed.PrefixStore(prefix, store)
    team = Team(distributed.ProcessGroupGloo(store, rank, size, PATIENCE), store)
    try:
        yield team
    finally:
        team.leave()


def local_team(meeting_file: str, rank: int, size: int) -> Team:
    """Of processes on this machine, which talk over loopback."""
    gloo: Any = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], PATIENCE
    store = distributed.FileStore(meeting_file, size)
    return Team(gloo(store, rank, size, options), store)


@cache
def _rendezvous() -> tuple[Any, int, int]:
    """Once for the process: the first rank may be the one that serves the store."""
    store, rank, size = next(distributed.rendezvous("env://"))
    return store, rank, size
