"""A stand-in accelerator that computes on the CPU. Like a GPU, it refuses operations that mix devices.

torch cannot forget a backend, so only a process of its own may import this.
"""

import weakref

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_TRANSFERS = (aten._to_copy.default, aten.copy_.default)
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)
_storages = weakref.WeakSet()


class Backend(backend_registration._DummyBackendModule):
    def memory_allocated(self, device=None):
        return sum(storage.nbytes() for storage in list(_storages))

    def mem_get_info(self, device=None):
        return 2**30 - self.memory_allocated(), 2**30

    def empty_cache(self):
        pass


backend_registration._setup_privateuseone_for_python_backend("standin", Backend())
DEVICE = torch.device("standin", 0)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.values_on_cpu = values
        _storages.add(values.untyped_storage())
        return tensor

    def tolist(self):
        return self.values_on_cpu.tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


class SecondDevice(TorchDispatchMode):
    """Within this, tensors can be made on DEVICE."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})

    def __enter__(self):
        # This constructor goes around the dispatcher.
        self._tensor = construct = torch.tensor
        torch.tensor = lambda data, device=None, **more: construct(data, **more).to(device)
        return super().__enter__()

    def __exit__(self, *error):
        torch.tensor = self._tensor
        return super().__exit__(*error)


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

    plain_args, plain_kwargs = tree_map_only(OnDevice, lambda tensor: tensor.values_on_cpu, (args, kwargs))
    to_device = target is None or target.type == DEVICE.type
    found = operation(
        *plain_args, **{**plain_kwargs, **({"device": torch.device("cpu")} if target and to_device else {})}
    )
    if not to_device or (operation is aten.copy_.default and not isinstance(args[0], OnDevice)):
        return found
    return return_and_correct_aliasing(operation, args, kwargs, tree_map_only(torch.Tensor, OnDevice, found))
