"""A stand-in accelerator that computes on the CPU, and counts what would cross to and from a real one.

Like any GPU, it refuses operations that mix devices. Like MPS, it refuses float64, FP8, a second thread, and the
operations for which torch's own table of kernels lists none for MPS. torch cannot forget a backend, so only a process
of its own may import this.
"""

import threading
import weakref
from collections import Counter
from importlib.resources import files

import pytest
import torch
import yaml
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_TRANSFERS = (aten._to_copy.default, aten.copy_.default)
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)
_SIZED_BY_VALUES = (aten.nonzero.default, aten.masked_select.default, aten._unique2.default, aten.bincount.default)
_storages = weakref.WeakSet()
traffic = Counter()
"""The bytes that went "up" and "down", and the "syncs" at which the host would have waited for the device."""


def _missing_on_mps():
    table = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    entries = {entry["func"].partition("(")[0]: entry for entry in yaml.load(table, yaml.CSafeLoader)}

    def backends(entry):
        return ", ".join(
            [*entry.get("dispatch", ()), *entries.get(entry.get("structured_delegate"), {}).get("dispatch", ())]
        )

    found = {name: backends(entry).split(", ") for name, entry in entries.items()}
    return {
        f"aten::{name}"
        for name, keys in found.items()
        if "CPU" in keys and not any(key == "MPS" or key.startswith("Composite") for key in keys)
    }


_MISSING = _missing_on_mps()


class Backend(backend_registration._DummyBackendModule):
    def memory_allocated(self, device=None):
        storages = [reference() for reference in list(_storages.data)]  # One step, since the run adds to them.
        return sum(storage.nbytes() for storage in storages if storage is not None)

    def mem_get_info(self, device=None):
        return 2**30 - self.memory_allocated(), 2**30

    def empty_cache(self):
        pass

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


backend_registration._setup_privateuseone_for_python_backend("standin", Backend())
DEVICE = torch.device("standin", 0)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64 or (values.is_floating_point() and values.itemsize == 1):
            raise TypeError(f"The device does not have support for {values.dtype}.")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.values_on_cpu = values
        _storages.add(values.untyped_storage())
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


class SecondDevice(TorchDispatchMode):
    """Within this, tensors can be made on DEVICE."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})

    def __enter__(self):
        # These go around the dispatcher, or need more of a backend than Python can give.
        construct, generator, self._patches = torch.tensor, torch.Generator, pytest.MonkeyPatch()
        self._patches.setattr(torch, "tensor", lambda data, device=None, **more: construct(data, **more).to(device))
        self._patches.setattr("workbench.training.state.torch", _WithHostGenerators(generator))
        self._patches.setattr(torch.accelerator, "empty_cache", lambda: None)
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.undo()
        return super().__exit__(*error)


class _WithHostGenerators:
    def __init__(self, generator):
        self.Generator = lambda device=None: generator()

    def __getattr__(self, name):
        return getattr(torch, name)


def _run(operation, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    here = [tensor for tensor in tensors if isinstance(tensor, OnDevice)]
    target = kwargs.get("device")
    if not here and (target is None or target.type != DEVICE.type):
        return operation(*args, **kwargs)
    indexes_device = operation in _INDEXING and isinstance(args[0], OnDevice)
    checked = [args[0], *args[2:3]] if indexes_device else tensors
    if here and operation not in _TRANSFERS and any(not isinstance(t, OnDevice) and t.dim() for t in checked):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")

    if operation.name() in _MISSING:
        raise NotImplementedError(f"The operator {operation.name()} is not currently implemented for the device.")
    # autograd has a thread for each device, and the caller waits while that works.
    if type(threading.current_thread()) is threading.Thread:
        raise RuntimeError(f"A second thread has used the device, in {operation}")

    plain_args, plain_kwargs = tree_map_only(OnDevice, lambda tensor: tensor.values_on_cpu, (args, kwargs))
    to_device = target is None or target.type == DEVICE.type
    found = operation(
        *plain_args, **{**plain_kwargs, **({"device": torch.device("cpu")} if target and to_device else {})}
    )
    if not to_device or (operation is aten.copy_.default and not isinstance(args[0], OnDevice)):
        if operation in _TRANSFERS:
            traffic.update(down=max(here[-1].nbytes, found.nbytes), syncs=1)
        return found
    if operation in _TRANSFERS + _INDEXING:
        traffic["up"] += sum(max(x.nbytes, found.nbytes * (operation in _TRANSFERS)) for x in tensors if x.is_cpu)
    masks = operation in _INDEXING and any(x is not None and x.dtype == torch.bool for x in args[1])
    traffic["syncs"] += masks or operation in _SIZED_BY_VALUES or isinstance(found, bool | int | float)
    return return_and_correct_aliasing(operation, args, kwargs, tree_map_only(torch.Tensor, OnDevice, found))
