"""Reading and writing a model's tensors wherever they live: on a device, or offloaded to memory or to disk."""

import ctypes
import mmap
import os
import re
import secrets
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from workbench.errors import CheckpointError, ModelError, some
from workbench.storage import safetensors_file
from workbench.storage.lazy import LazyTensor, Spec, Tensors, in_file, in_memory
from workbench.storage.shards import read_shard

_LEAST_BYTES = 1 << 18
_MADV_PAGEOUT = 21


def read_in_passing(tensor: LazyTensor) -> LazyTensor:
    """The same values. On Linux, pages that only this read brings into memory are handed back after it."""

    def rows(start: int, stop: int) -> torch.Tensor:
        found = tensor.rows(start, stop)
        if found.nbytes < _LEAST_BYTES or not found.is_contiguous() or _is_resident(found):
            return found
        copy = found.clone()
        # This advice never loses data, and a kernel that does not take it leaves the pages where they are.
        lead = found.data_ptr() % mmap.PAGESIZE
        span = ctypes.c_void_p(found.data_ptr() - lead), ctypes.c_size_t(found.nbytes + lead)
        ctypes.CDLL(None).madvise(*span, _MADV_PAGEOUT)
        return copy

    return replace(tensor, rows=rows) if sys.platform == "linux" else tensor


def _is_resident(rows: torch.Tensor) -> bool:
    """Judged by the middle and the end, as reading what lies before a slice may map its start."""
    try:
        with Path("/proc/self/pagemap").open("rb", buffering=0) as pages:
            for offset in (rows.nbytes // 2, rows.nbytes - 1):
                pages.seek((rows.data_ptr() + offset) // mmap.PAGESIZE * 8)
                if not int.from_bytes(pages.read(8), sys.byteorder) >> 62:  # Neither present nor swapped out.
                    return False
    except OSError:
        pass
    return True


class ScratchFolder:
    """A new folder inside `parent`, or among the temporary files. It is removed once nothing refers to this object."""

    def __init__(self, parent: str | os.PathLike[str] | None) -> None:
        try:
            if parent is not None:
                Path(parent).mkdir(parents=True, exist_ok=True)
            self.path = Path(tempfile.mkdtemp(prefix="workbench-offload-", dir=parent)).absolute()
        except OSError as error:
            place = parent or tempfile.gettempdir()
            raise CheckpointError(
                f"Cannot offload to {place}: {error.strerror}. Pass another offload_folder."
            ) from None
        weakref.finalize(self, _remove, self.path, os.getpid())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of the model reads the same files, so it keeps them too."""
        return self


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked worker must leave its parent's weights alone.
        shutil.rmtree(path, ignore_errors=True)


@dataclass(frozen=True)
class _Store:
    """Where offloaded tensors are: `memory` holds some, and `index` says which files hold the others."""

    memory: MutableMapping[Any, torch.Tensor]
    index: MutableMapping[Any, dict[str, Any]]
    folder: str | None = None


@dataclass(frozen=True)
class _Files:
    """Shared by the slots of one model, so that each header is parsed once and new files go to one folder."""

    read: Callable[[Path], Tensors] = field(default_factory=lambda: cache(read_shard))
    scratch: Callable[[str | None], ScratchFolder] = field(default_factory=lambda: cache(ScratchFolder))


@dataclass(frozen=True)
class Slot:
    """One entry of a model's state dict. An offloaded one is `key` in `store`, and the module has a placeholder."""

    name: str
    table: MutableMapping[str, Any]
    attribute: str
    files: _Files
    store: _Store | None = None
    key: Any = None
    hooks: tuple[Any, ...] = ()
    """The accelerate hooks of the module and of those around it."""
    marked_tied: bool = False
    untraced: bool = False
    """Whether it went to disk in a way that leaves no sign of a tie."""

    @property
    def tensor(self) -> torch.Tensor:
        return self.table[self.attribute]

    @property
    def spec(self) -> Spec:
        return Spec(tuple(self.tensor.shape), self.tensor.dtype)

    @property
    def has_values(self) -> bool:
        return bool(self.in_memory() or self.file)

    @property
    def file(self) -> Path | None:
        if not self.store or self.key in self.store.memory or self.key not in self.store.index:
            return None
        return Path(self._entry.get("safetensors_file") or f"{self.store.folder}/{self.key}.dat")

    @property
    def was_tied(self) -> bool:
        """Whether accelerate found this tensor tied to another when it placed the model."""
        if self.marked_tied or self.tensor.is_meta:
            return self.marked_tied and self.has_values
        places: dict[int, dict[Any, torch.Tensor]]
        places = next((hook.tied_params_map for hook in self.hooks if hook.tied_params_map), {})
        moved = {copy.data_ptr() for copies in places.values() for copy in copies.values()}
        return bool(self.tensor.numel()) and self.tensor.data_ptr() in places.keys() | moved

    def in_memory(self) -> list[torch.Tensor]:
        """The copies that are not on disk, starting with the one that a forward pass uses."""
        stored = [self.store.memory[self.key]] if self.store and self.key in self.store.memory else []
        return [tensor for tensor in (*stored, self.tensor) if not tensor.is_meta]

    def identities(self) -> Iterator[Hashable]:
        """Two slots that have any of these in common are one tensor."""
        yield id(self.tensor)
        for tensor in self.in_memory():
            if tensor.numel():
                yield tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if self.file:
            yield self.file, self._entry.get("weight_name", self.key)

    def read(self, once: bool = False) -> LazyTensor:
        """`once` says that the values will not be needed again soon."""
        if not self.has_values:
            raise ModelError(f"{self.name} is on the meta device and has no values. Load the model's weights first.")
        stored = self._read_file(self.file) if self.file else in_memory(self.in_memory()[0])
        stored = read_in_passing(stored) if once and not self.file else stored
        dtype = self.tensor.dtype  # A forward pass casts what is stored to the placeholder's dtype.
        return LazyTensor(self.spec.shape, dtype, lambda start, stop: stored.rows(start, stop).to(dtype))

    def write(self, values: LazyTensor) -> None:
        """In place in memory. Files are never changed, as they may be a checkpoint's: a new one takes over."""
        if self.store and self.key not in self.store.memory:
            self._write_file(self.store, values)
        elif not self.in_memory():
            self._hold(torch.empty_like(self.tensor, device="cpu"))
        for tensor in self.in_memory():
            copy_into(tensor.detach(), values)

    def separate(self) -> None:
        """Give this slot memory of its own, with the same values."""
        for hook in self.hooks:  # accelerate would swap in the tensor that it knows by this address.
            for tensor in self.in_memory():
                (hook.tied_params_map or {}).pop(tensor.data_ptr(), None)
        if self.store and self.key in self.store.memory:
            self.store.memory[self.key] = self.store.memory[self.key].detach().clone()
        is_placeholder = self.store and (self.file or self.key in self.store.memory)
        self._hold(self.tensor.detach().to("meta") if is_placeholder else self.tensor.detach().clone())

    def tie_to(self, other: "Slot") -> bool:
        """Become one tensor with `other`, unless they live in different places."""
        if self.store and other.store and self.store.index is other.store.index and other.file:
            entry = {"weight_name": other.key, **other._entry}
            if "safetensors_file" in entry and self.key not in self.store.memory:
                self.store.index[self.key] = entry
                self.table[self.attribute] = other.tensor if self.key is not self.tensor else self.tensor
                return True
        if not self.store and not other.store and (self.tensor.is_meta or self.tensor.device == other.tensor.device):
            self.table[self.attribute] = other.tensor
            return True
        return False

    @property
    def _entry(self) -> dict[str, Any]:
        return self.store.index[self.key] if self.store else {}

    def _read_file(self, path: Path) -> LazyTensor:
        if self._entry.get("safetensors_file"):
            return self.files.read(path)[self._entry.get("weight_name", self.key)]
        return in_file(path, 0, Spec(self.spec.shape, getattr(torch, self._entry["dtype"])))

    def _write_file(self, store: _Store, values: LazyTensor) -> None:
        scratch = self.files.scratch(store.folder)
        path = scratch.path / f"{secrets.token_hex(8)}.safetensors"
        safetensors_file.create(path, {self.name: self.spec})
        with path.open("ab") as file:
            for rows in values.slices():
                file.write(rows.to(self.tensor.dtype, copy=True).flatten().view(torch.uint8).numpy().data)
        dtype = str(self.tensor.dtype).removeprefix("torch.")
        store.index[self.key] = {
            "safetensors_file": str(path),
            "weight_name": self.name,
            "dtype": dtype,
            "scratch": scratch,
        }

    def _hold(self, tensor: torch.Tensor) -> None:
        if self.key is self.tensor:  # compressed-tensors finds a file by the identity of its placeholder.
            return
        is_parameter = isinstance(self.tensor, nn.Parameter)
        self.table[self.attribute] = nn.Parameter(tensor, self.tensor.requires_grad) if is_parameter else tensor


def is_pretrained(model: object) -> bool:
    """Whether it is a transformers model, rather than a wrapper that forwards to one. Imports nothing."""
    return hasattr(type(model), "get_expanded_tied_weights_keys")


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of `torch.compile` and data parallelism."""
    if not isinstance(model, nn.Module):
        raise ModelError(f"Expected a loaded model, not {type(model).__name__}. Pass a torch.nn.Module.")
    is_parallel = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    inner = model._modules.get("module" if is_parallel else "_orig_mod")
    return model if inner is None else unwrapped(inner)


def slots_of(model: nn.Module) -> dict[str, Slot]:
    """Every parameter and persistent buffer, under each of its names."""
    return {slot.name: slot for slot in _runner(model, "", (), _Files())}


def _runner(module: nn.Module, prefix: str, around: tuple[tuple[str, Any], ...], files: _Files) -> Iterator[Slot]:
    around = (*((prefix, hook) for hook in _placing_hooks(getattr(module, "_hf_hook", None))), *around)
    hooks = tuple(hook for _, hook in around)
    for held in (module._parameters, module._buffers):
        # Once a quantized model has run, compressed-tensors has put its own offloading in place of accelerate's.
        table = getattr(held, "offloaded_values", held)
        for attribute, tensor in table.items():
            if tensor is None or attribute in module._non_persistent_buffers_set:
                continue
            slot = Slot(prefix + attribute, table, attribute, files, hooks=hooks)
            if hasattr(held, "offload_dir"):
                yield replace(slot, store=_Store({}, held.index, str(held.offload_dir)), key=tensor)  # type: ignore[union-attr]
            else:
                yield _offloaded(slot, around, is_buffer=held is module._buffers)
    for name, child in module._modules.items():
        if child is not None:
            yield from _runner(child, f"{prefix}{name}.", around, files)


def _placing_hooks(hook: Any) -> Iterator[Any]:
    if hasattr(hook, "weights_map"):
        yield hook
    for inner in getattr(hook, "hooks", ()):
        yield from _placing_hooks(inner)


def _offloaded(slot: Slot, around: tuple[tuple[str, Any], ...], is_buffer: bool) -> Slot:
    for prefix, hook in around:
        key = local = slot.name.removeprefix(prefix)
        if hook.offload and (hook.place_submodules or "." not in local) and (hook.offload_buffers or not is_buffer):
            weights = hook.weights_map
            while hasattr(weights, "prefix"):
                key, weights = weights.prefix + key, weights.dataset
            is_loader = hasattr(weights, "save_folder")
            store = _Store(weights.state_dict, weights.index, weights.save_folder) if is_loader else _Store(weights, {})
            slot = replace(slot, store=store, key=key, marked_tied=local in hook.tied_params_names)
            untraced = hook.tied_params_map is None or hook.original_devices.get(local) == torch.device("meta")
            return replace(slot, untraced=untraced and slot.file is not None)
    return slot


def copy_into(tensor: torch.Tensor, values: LazyTensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.is_contiguous():
            values.copy_to(tensor)
        else:
            once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())  # An expanded view repeats.
            tensor[once].copy_(values.read()[once])


def with_ties(tensors: Tensors, ties: Iterable[Sequence[str]]) -> Tensors:
    """`tensors`, and the names that a tie gives a value to."""
    found = dict(tensors)
    for names in ties:
        if stored := [name for name in names if name in tensors]:
            found |= {name: tensors[stored[0]] for name in names if name not in tensors}
    return found


def require_tensors(
    model: nn.Module, wanted: Mapping[str, Spec], tensors: Tensors, source: str, optional: Collection[str] = ()
) -> None:
    """Raise unless `tensors` has every name in `wanted`, in its shape."""
    patterns = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    missing = [
        name
        for name in wanted
        if name not in tensors and name not in optional and not any(re.search(p, name) for p in patterns)
    ]
    remedy = "Check that the checkpoint is complete and belongs to this model."
    if missing:
        raise CheckpointError(f"{source} lacks {some(missing)}, which {type(model).__name__} needs. {remedy}")
    misfits = [
        f"{name} is {list(tensors[name].shape)} instead of {list(spec.shape)}"
        for name, spec in wanted.items()
        if name in tensors and tensors[name].shape != spec.shape
    ]
    if misfits:
        raise CheckpointError(f"{source} does not fit {type(model).__name__}: {some(misfits)}. {remedy}")


def fill(
    slots: Mapping[str, Slot], tensors: Tensors, ties: Iterable[Sequence[str]], changed: Iterable[str] = ()
) -> None:
    """Write one tensor at a time. Each group in `ties` ends up as one tensor, where its members live together."""
    first_of = {name: names[0] for names in ties for name in names[1:]}
    changed = list(changed)
    try:
        for name, slot in slots.items():
            if name in tensors:
                changed.append(name)
                if name not in first_of or not slot.tie_to(slots[first_of[name]]):
                    slot.write(tensors[name])
    except BaseException as error:
        blocks = dict.fromkeys(map(_block, changed))
        error.add_note(
            f"The model is partly changed. These parts have new weights, or some of them: {', '.join(blocks)}. "
            "The rest is as it was. Load the model again before using it."
        )
        raise


def _block(name: str) -> str:
    numbered = re.match(r"(.*?\.)??\d+(?=\.)", name)
    return numbered[0] if numbered else name.rpartition(".")[0] or name
