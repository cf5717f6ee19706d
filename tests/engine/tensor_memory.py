"""Measuring the memory that tensors really take. Unlike a process's resident size, it does not vary from run to run."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class TensorMemory(TorchDispatchMode):
    """Within this, `peak` is the most bytes that the tensors made by this thread have held at one time."""

    def __init__(self):
        super().__init__()
        self.peak = 0
        self._allocated = 0
        self._freed = []  # Any thread may free a tensor, and appending needs no lock.
        self._storages = weakref.WeakSet()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage):
        if storage not in self._storages:
            self._storages.add(storage)
            self._allocated += storage.nbytes()
            weakref.finalize(storage, self._freed.append, storage.nbytes())
            while self._freed:
                self._allocated -= self._freed.pop()
            self.peak = max(self.peak, self._allocated)
