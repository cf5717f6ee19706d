"""Reading and writing a loaded model's tensors wherever they live: on a device, or offloaded to RAM or to disk.

accelerate and compressed-tensors each offload in their own way. A `Slot` hides which of them holds a tensor.
"""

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
from workbench.storage.adapter import MERGEABLE_ADAPTERS
from workbench.storage.lazy import LazyTensor, Spec, Tensors, in_file, in_memory
from workbench.storage.shards import read_shard

_SMALLEST_PAGEOUT_BYTES = 1 << 18
_MADV_PAGEOUT = 21

_Hooks = tuple[tuple[str, Any], ...]
"""accelerate's hooks on a module and on those around it, innermost first, each with the prefix of its module."""


def is_pretrained(model: object) -> bool:
    """Whether it is a transformers model, and not a wrapper that forwards to one. This imports nothing."""
    return hasattr(type(model), "get_expanded_tied_weights_keys")


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside any wrappers. The transformers model of a PeftModel with LoRA still has the adapter's layers."""
    model = uncompiled(model)
    if not any(cls.__module__.startswith("peft.") for cls in type(model).__mro__):
        return model
    kinds = [config.peft_type for config in getattr(model, "peft_config", {}).values()]
    if not kinds or any(kind not in MERGEABLE_ADAPTERS for kind in kinds):
        return model
    tuner: Any = model._modules.get("base_model", model)
    return inner if is_pretrained(inner := uncompiled(tuner.model)) else model


def uncompiled(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of `torch.compile` and data parallelism."""
    if not isinstance(model, nn.Module):
        raise ModelError(f"Expected a loaded model, not {type(model).__name__}. Pass a torch.nn.Module.")
    is_parallel = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    inner = model._modules.get("module" if is_parallel else "_orig_mod")
    return model if inner is None else uncompiled(inner)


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
        weakref.finalize(self, self._remove, self.path, os.getpid())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of the model reads the same files, so it keeps them alive too."""
        return self

    @staticmethod
    def _remove(path: Path, owner: int) -> None:
        if os.getpid() == owner:  # A forked worker must leave its parent's weights alone.
            shutil.rmtree(path, ignore_errors=True)


@dataclass(frozen=True)
class _OffloadStore:
    """Where offloaded tensors are: `memory` holds some, and `index` says which files hold the others."""

    memory: MutableMapping[Any, torch.Tensor]
    index: MutableMapping[Any, dict[str, Any]]
    folder: str | None = None


@dataclass(frozen=True)
class _OffloadFiles:
    """The slots of one model share this, so that each header is parsed once and new files go to one folder."""

    read: Callable[[Path], Tensors] = field(default_factory=lambda: cache(read_shard))
    scratch: Callable[[str | None], ScratchFolder] = field(default_factory=lambda: cache(ScratchFolder))


@dataclass(frozen=True)
class Slot:
    """One entry of a model's state dict. An offloaded one is `key` in `store`, and its module holds a placeholder."""

    name: str
    holder: MutableMapping[str, Any]
    """The module's dict of parameters or of buffers."""
    attribute: str
    files: _OffloadFiles
    hooks: tuple[Any, ...]
    store: _OffloadStore | None = None
    key: Any = None
    marked_tied: bool = False
    untraced: bool = False
    """Whether it went to disk in a way that leaves no sign of a tie."""

    @property
    def tensor(self) -> torch.Tensor:
        """What the module holds, which may be a placeholder on the meta device."""
        return self.holder[self.attribute]

    @property
    def spec(self) -> Spec:
        return Spec(tuple(self.tensor.shape), self.tensor.dtype)

    @property
    def has_values(self) -> bool:
        return bool(self.in_memory() or self.file)

    @property
    def file(self) -> Path | None:
        """The file that has its values, if it is offloaded to disk."""
        if not self.store or self.key in self.store.memory or self.key not in self.store.index:
            return None
        return Path(self._index_entry.get("safetensors_file") or f"{self.store.folder}/{self.key}.dat")

    @property
    def was_tied(self) -> bool:
        """Whether accelerate saw this tensor tied to another when it placed the model."""
        if self.marked_tied or self.tensor.is_meta:
            return self.marked_tied and self.has_values
        copies_by_address: dict[int, dict[Any, torch.Tensor]]
        copies_by_address = next((hook.tied_params_map for hook in self.hooks if hook.tied_params_map), {})
        moved = {copy.data_ptr() for copies in copies_by_address.values() for copy in copies.values()}
        return bool(self.tensor.numel()) and self.tensor.data_ptr() in copies_by_address.keys() | moved

    def in_memory(self) -> list[torch.Tensor]:
        """The copies that are not on disk, starting with the one that a forward pass uses."""
        offloaded = [self.store.memory[self.key]] if self.store and self.key in self.store.memory else []
        return [tensor for tensor in (*offloaded, self.tensor) if not tensor.is_meta]

    def identities(self) -> Iterator[Hashable]:
        """Two slots that have any of these in common are one tensor."""
        yield id(self.tensor)
        for tensor in self.in_memory():
            if tensor.numel():
                yield tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if self.file:
            yield self.file, self._index_entry.get("weight_name", self.key)

    def read(self, once: bool = False) -> LazyTensor:
        """Its values as a forward pass sees them. With `once`, mapped pages that the read brings in do not stay."""
        if not self.has_values:
            raise ModelError(f"{self.name} is on the meta device and has no values. Load the model's weights first.")
        if self.file:
            stored = self._read_file(self.file)
        else:
            stored = in_memory(self.in_memory()[0])
            if once and sys.platform == "linux":
                stored = _paging_out(stored)
        dtype = self.tensor.dtype  # A forward pass casts what is stored to the placeholder's dtype.
        return LazyTensor(self.spec.shape, dtype, lambda start, stop: stored.rows(start, stop).to(dtype))

    def write(self, values: LazyTensor) -> None:
        """Set its values. Memory is written in place. A file may be a checkpoint's, so a new one takes its place."""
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
        """Become one tensor with `other`. Returns False, with no change, if the two live in different places."""
        if self.store and other.store and self.store.index is other.store.index and other.file:
            entry = {"weight_name": other.key, **other._index_entry}
            if "safetensors_file" in entry and self.key not in self.store.memory:
                self.store.index[self.key] = entry
                self.holder[self.attribute] = self.tensor if self._is_keyed_by_placeholder else other.tensor
                return True
        if not self.store and not other.store and (self.tensor.is_meta or self.tensor.device == other.tensor.device):
            self.holder[self.attribute] = other.tensor
            return True
        return False

    @property
    def _index_entry(self) -> dict[str, Any]:
        return self.store.index[self.key] if self.store else {}

    @property
    def _is_keyed_by_placeholder(self) -> bool:
        """compressed-tensors finds a file by the identity of its placeholder, which therefore has to stay."""
        return self.key is self.tensor

    def _read_file(self, path: Path) -> LazyTensor:
        entry = self._index_entry
        if entry.get("safetensors_file"):
            return self.files.read(path)[entry.get("weight_name", self.key)]
        return in_file(path, 0, Spec(self.spec.shape, getattr(torch, entry["dtype"])))

    def _write_file(self, store: _OffloadStore, values: LazyTensor) -> None:
        scratch = self.files.scratch(store.folder)
        path = scratch.path / f"{secrets.token_hex(8)}.safetensors"
        safetensors_file.create(path, {self.name: self.spec})
        with path.open("ab") as file:
            for rows in values.slices():
                file.write(rows.to(self.tensor.dtype, copy=True).flatten().view(torch.uint8).numpy().data)
        store.index[self.key] = {
            "safetensors_file": str(path),
            "weight_name": self.name,
            "dtype": str(self.tensor.dtype).removeprefix("torch."),
            "scratch": scratch,  # The folder lasts as long as an entry refers to it.
        }

    def _hold(self, tensor: torch.Tensor) -> None:
        if not self._is_keyed_by_placeholder:
            is_parameter = isinstance(self.tensor, nn.Parameter)
            self.holder[self.attribute] = nn.Parameter(tensor, self.tensor.requires_grad) if is_parameter else tensor


def copy_into(tensor: torch.Tensor, values: LazyTensor) -> None:
    """Write in place, whatever the tensor's strides, also if it was made in inference mode."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.is_contiguous():
            values.copy_to(tensor)
        else:
            once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())  # An expanded view repeats.
            tensor[once].copy_(values.read()[once])


def _paging_out(tensor: LazyTensor) -> LazyTensor:
    """The same values, but pages that only a read brings into memory go back to Linux after it."""

    def rows(start: int, stop: int) -> torch.Tensor:
        view = tensor.rows(start, stop)
        if view.nbytes < _SMALLEST_PAGEOUT_BYTES or not view.is_contiguous() or _is_resident(view):
            return view
        copy = view.clone()
        # This advice never loses data, and a kernel that does not take it leaves the pages where they are.
        lead = view.data_ptr() % mmap.PAGESIZE
        span = ctypes.c_void_p(view.data_ptr() - lead), ctypes.c_size_t(view.nbytes + lead)
        ctypes.CDLL(None).madvise(*span, _MADV_PAGEOUT)
        return copy

    return replace(tensor, rows=rows)


def _is_resident(view: torch.Tensor) -> bool:
    """Only the middle and the end count, since reading what lies before a slice may have mapped its start."""
    try:
        with Path("/proc/self/pagemap").open("rb", buffering=0) as pages:
            for offset in (view.nbytes // 2, view.nbytes - 1):
                pages.seek((view.data_ptr() + offset) // mmap.PAGESIZE * 8)
                if not int.from_bytes(pages.read(8), sys.byteorder) >> 62:  # Neither present nor swapped out.
                    return False
    except OSError:
        pass
    return True


def slots_of(model: nn.Module) -> dict[str, Slot]:
    """Every parameter and persistent buffer, under each of its names."""
    return {slot.name: slot for slot in _slots_within(model, "", (), _OffloadFiles())}


def offloaded_values(held: Any) -> Any:
    """A module's dict of parameters or buffers, behind any offloading that compressed-tensors has put around it."""
    return getattr(held, "offloaded_values", held)


def _slots_within(module: nn.Module, prefix: str, outer_hooks: _Hooks, files: _OffloadFiles) -> Iterator[Slot]:
    hooks = (*((prefix, hook) for hook in _device_hooks(getattr(module, "_hf_hook", None))), *outer_hooks)
    held: Any
    for held in (module._parameters, module._buffers):
        holder = offloaded_values(held)
        for attribute, tensor in holder.items():
            if tensor is None or attribute in module._non_persistent_buffers_set:
                continue
            slot = Slot(prefix + attribute, holder, attribute, files, tuple(hook for _, hook in hooks))
            # Once a quantized model has run, compressed-tensors has put its own offloading in place of accelerate's.
            if hasattr(held, "offload_dir"):
                yield replace(slot, store=_OffloadStore({}, held.index, str(held.offload_dir)), key=tensor)
            else:
                yield _with_accelerate_store(slot, hooks, is_buffer=held is module._buffers)
    for name, child in module._modules.items():
        if child is not None:
            yield from _slots_within(child, f"{prefix}{name}.", hooks, files)


def _device_hooks(hook: Any) -> Iterator[Any]:
    """The `AlignDevicesHook`s in a hook, which may be a sequence of hooks or None."""
    if hasattr(hook, "weights_map"):
        yield hook
    for inner in getattr(hook, "hooks", ()):
        yield from _device_hooks(inner)


def _with_accelerate_store(slot: Slot, hooks: _Hooks, is_buffer: bool) -> Slot:
    """The slot with the store of the innermost hook that offloads it, if any does."""
    for prefix, hook in hooks:
        key = local = slot.name.removeprefix(prefix)
        if hook.offload and (hook.place_submodules or "." not in local) and (hook.offload_buffers or not is_buffer):
            weights = hook.weights_map
            while hasattr(weights, "prefix"):
                key, weights = weights.prefix + key, weights.dataset
            if hasattr(weights, "save_folder"):
                store = _OffloadStore(weights.state_dict, weights.index, weights.save_folder)
            else:
                store = _OffloadStore(weights, {})
            slot = replace(slot, store=store, key=key, marked_tied=local in hook.tied_params_names)
            untraced = hook.tied_params_map is None or hook.original_devices.get(local) == torch.device("meta")
            return replace(slot, untraced=untraced and slot.file is not None)
    return slot


def with_ties(tensors: Tensors, ties: Iterable[Sequence[str]]) -> Tensors:
    """`tensors`, together with the names that get their values through a tie."""
    completed = dict(tensors)
    for names in ties:
        if stored := [name for name in names if name in tensors]:
            completed |= {name: tensors[stored[0]] for name in names if name not in tensors}
    return completed


def missing_names(model: nn.Module, wanted: Iterable[str], present: Collection[str]) -> list[str]:
    """The wanted names that are not present, except those that the model's class can do without."""
    optional = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    return [name for name in wanted if name not in present and not any(re.search(each, name) for each in optional)]


def require_tensors(model: nn.Module, wanted: Mapping[str, Spec], tensors: Tensors, source: str) -> None:
    """Raise CheckpointError unless `tensors` has every name in `wanted`, in its shape."""
    remedy = "Check that the checkpoint is complete and belongs to this model."
    if missing := missing_names(model, wanted, tensors):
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
    """Write `tensors` into their slots, one at a time. Each group in `ties` becomes one tensor where it can.

    If this is interrupted, a note on the error lists the blocks that were touched, and those of the `changed` names.
    """
    first_of = {name: names[0] for names in ties for name in names[1:]}
    changed = list(changed)
    try:
        for name, slot in slots.items():
            if name in tensors:
                changed.append(name)
                if name not in first_of or not slot.tie_to(slots[first_of[name]]):
                    slot.write(tensors[name])
    except BaseException as error:
        blocks = dict.fromkeys(map(_block_of, changed))
        error.add_note(
            f"The model is partly changed. These parts have new weights, or some of them: {', '.join(blocks)}. "
            "The rest is as it was. Load the model again before using it."
        )
        raise


def _block_of(name: str) -> str:
    """A tensor's name up to its first number, or else its module's name."""
    numbered = re.match(r"(.*?\.)??\d+(?=\.)", name)
    return numbered[0] if numbered else name.rpartition(".")[0] or name
