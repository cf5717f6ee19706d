"""Which way tensors travel between ranks. Two threads play the ranks, and gloo plays NCCL."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import distributed

from workbench.engine import distributed as groups


class OnAGpu(torch.Tensor):
    is_cpu = False


@pytest.mark.parametrize(
    ("identities", "is_direct"),
    [(["first", "second"], True), (["first", "first"], False), ([None, None], False)],
    ids=["a GPU each", "one GPU for both", "CPUs"],
)
def test_nccl_joins_only_ranks_with_gpus_of_their_own(tmp_path, monkeypatch, identities, is_direct):
    calls = []

    class Nccl:
        def __init__(self, store, rank, size, timeout):
            self._gloo = groups.local_group(str(tmp_path / "in place of NCCL"), rank, size)._group

        def __getattr__(self, name):
            calls.append(name)
            return getattr(self._gloo, name)

    def work(rank):
        world = groups.local_group(str(tmp_path / "ranks"), rank, 2)
        world.connect(torch.device("cpu", rank))
        summed, shared = (torch.full((2, 3), rank + 1.0).T.as_subclass(OnAGpu) for _ in "ab")
        world.all_reduce_(summed)
        world.broadcast_(shared, source=1)
        world.all_gather(None)
        world.leave()
        return summed.unique().tolist(), shared.unique().tolist()

    monkeypatch.setattr(distributed, "ProcessGroupNCCL", Nccl, raising=False)
    monkeypatch.setattr(groups, "_nccl_identity", lambda device: identities[device.index])
    monkeypatch.setattr(groups.os, "environ", dict(groups.os.environ))
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, range(2))) == [([3.0], [2.0])] * 2
    assert sorted(calls) == ["abort", "abort", "allreduce", "allreduce", "broadcast", "broadcast"] * is_direct
