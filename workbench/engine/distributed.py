"""The processes that share a run. Rank 0 alone writes the output and reports."""

import io
import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch import distributed

from workbench.errors import RankError

PATIENCE = timedelta(hours=6)
"""How long to wait for another rank. This matters only for a lost machine: a process that ends is noticed at once."""

_RUNS_JOINED = itertools.count()


class ProcessGroup:
    """The ranks of a run, or without a `group` a single process. What NCCL does not carry goes through gloo."""

    def __init__(self, group: Any = None, store: Any = None, is_local: bool = False) -> None:
        self._group, self._store, self._stores = group, store, itertools.count()
        self._nccl: Any = None
        self._is_local = is_local
        self.rank: int = group.rank() if group else 0
        self.size: int = group.size() if group else 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def connect(self, device: torch.device) -> None:
        """Let tensors go straight between the ranks' GPUs, if each has one of its own."""
        if not self._group or self._nccl or not _are_distinct(self.all_gather(_nccl_identity(device))):
            return
        with patch.dict(os.environ, {"NCCL_SOCKET_IFNAME": "lo"} if self._is_local else {}):
            self._nccl = distributed.ProcessGroupNCCL(self.new_store(), self.rank, self.size, PATIENCE)  # type: ignore[arg-type]
            self.all_reduce_(torch.zeros(1, device=device))  # It opens its connections at the first exchange.

    def all_reduce_(self, tensor: torch.Tensor) -> None:
        self._exchange_(tensor, lambda group, held: group.allreduce([held]))

    def broadcast_(self, tensor: torch.Tensor, source: int = 0) -> None:
        """Give every rank the values that `source` has."""

        def broadcast(group: Any, held: torch.Tensor) -> Any:
            options = distributed.BroadcastOptions()
            options.rootRank = source
            return group.broadcast([held.view(-1).view(torch.uint8)], options)

        self._exchange_(tensor, broadcast)

    def all_gather(self, value: Any) -> list[Any]:
        """Each rank's value, on every rank. None of them goes on until all have got here."""
        values = [value, *self.gather(value)]
        if not self.is_main:
            return list(self._receive(0))
        for rank in range(1, self.size):
            self._send(values, rank)
        return values

    def gather(self, value: Any) -> Iterator[Any]:
        """On rank 0, the other ranks' values, one at a time. They get nothing."""
        if not self.is_main:
            self._send(value, 0)
            return iter(())
        return map(self._receive, range(1, self.size))

    def new_store(self) -> Any:
        """A key-value store through which the same ranks can form another group."""
        return distributed.PrefixStore(f"group-{next(self._stores)}", self._store)

    def leave(self) -> None:
        """Close the connections, which raises RankError on the ranks that are still waiting."""
        if self._nccl:
            self._nccl.abort()
        self._group = self._store = self._nccl = None

    def _exchange_(self, tensor: torch.Tensor, start: Callable[[Any, torch.Tensor], Any]) -> None:
        if not self._group:
            return
        if is_direct := bool(self._nccl) and not tensor.is_cpu:
            self._do("barrier")  # NCCL would wait for hours for a rank that has ended, which gloo notices at once.
        held = (tensor if is_direct else tensor.cpu()).contiguous()
        with self._noticing_losses():
            start(self._nccl if is_direct else self._group, held).wait()
        tensor.copy_(held)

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
        with self._noticing_losses():
            getattr(self._group, operation)(*arguments).wait()

    @contextmanager
    def _noticing_losses(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            raise RankError(
                f"Rank {self.rank} of {self.size} has lost another rank: that process failed or was killed, "
                "and its own output says why."
            ) from None


def _nccl_identity(device: torch.device) -> str | None:
    """The GPU's UUID. Its index would not do, since different ranks may give different GPUs the same one."""
    has_nccl = device.type == "cuda" and distributed.is_nccl_available()
    return str(torch.cuda.get_device_properties(device).uuid) if has_nccl else None


def _are_distinct(identities: list[str | None]) -> bool:
    """NCCL refuses two ranks on one GPU."""
    return None not in identities and len(set(identities)) == len(identities)


@contextmanager
def launched_group() -> Iterator[ProcessGroup]:
    """The ranks that a launcher has started, in a new group, so that the script's own stays as it is."""
    if distributed.is_initialized():
        store = distributed.group.WORLD.get_group_store()  # type: ignore[union-attr]
        rank, size = distributed.get_rank(), distributed.get_world_size()
    else:
        store, rank, size = _rendezvous()
    prefix = f"workbench/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_RUNS_JOINED)}"
    store = distributed.PrefixStore(prefix, store)
    world = ProcessGroup(distributed.ProcessGroupGloo(store, rank, size, PATIENCE), store)
    try:
        yield world
    finally:
        world.leave()


def local_group(meeting_file: str, rank: int, size: int) -> ProcessGroup:
    """A group of processes on this machine, which talk over loopback."""
    gloo: Any = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], PATIENCE
    store = distributed.FileStore(meeting_file, size)
    return ProcessGroup(gloo(store, rank, size, options), store, is_local=True)


@cache
def _rendezvous() -> tuple[Any, int, int]:
    """Joins the launcher's store only once for each process, since rank 0 may be the one that serves it."""
    store, rank, size = next(distributed.rendezvous("env://"))
    return store, rank, size
