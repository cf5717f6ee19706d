"""transformers' conversions between stored keys and parameters, in both directions, on lazy tensors."""

import bisect
import copy
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from workbench.errors import ModelError, some
from workbench.models.offload import is_pretrained
from workbench.storage.lazy import LazyTensor, Spec, Tensors


def module_keys(model: Any, file_keys: Iterable[str]) -> dict[str, str]:
    """What each key of the files is called in `model`, by transformers' own renamings. Nothing is fused or split."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [entry for entry in get_model_conversion_mapping(model) if isinstance(entry, WeightRenaming)]
    state, prefix = model.state_dict(), model.base_model_prefix

    def rename(key: str) -> str:
        renamed, _ = rename_source_key(key, renamings, [], prefix, state)
        return key if renamed not in state and key in state else str(renamed)

    return {key: rename(key) for key in file_keys}


def split_weights(model: Any) -> list[str]:
    """For each stored weight that transformers divides among several modules, a pattern of the first part's name."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    return [
        entry.target_patterns[0]
        for entry in get_model_conversion_mapping(model)
        if hasattr(entry, "operations") and len(entry.target_patterns) > 1
        if all(pattern.endswith(".weight") for pattern in entry.source_patterns)
    ]


def converted_keys(model: Any, file_keys: Iterable[str]) -> dict[str, str]:
    """The keys whose tensors transformers would split, join or transpose as it loads them, with the first name made."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    conversions = get_model_conversion_mapping(model)
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
    if not converters:
        return {}
    state, prefix = model.state_dict(), model.base_model_prefix
    renamed = {key: rename_source_key(key, renamings, converters, prefix, state) for key in file_keys}
    return {key: name for key, (name, pattern) in renamed.items() if pattern and (name in state or key not in state)}


_MOVE_WHOLE_ROWS = {"Chunk", "Concatenate", "MergeModulelist", "SplitModulelist"}


@dataclass(frozen=True)
class Converted:
    tensors: Tensors
    """By the model's names."""
    keys: dict[str, str]
    """What the files call each name, and each part of a tensor that is joined."""
    unused: list[str]
    """Keys that the model has no place for."""
    conversions: list[Any]
    """Those that were needed, which transformers keeps as `_weight_conversions`."""


def to_modules(model: Any, tensors: Tensors, wanted: Mapping[str, Spec]) -> Converted:
    """A checkpoint's tensors as `from_pretrained` would hand them to the parameters in `wanted`."""
    if not is_pretrained(model):
        found = {key: tensor for key, tensor in tensors.items() if key in wanted}
        return Converted(found, {key: key for key in found}, [key for key in tensors if key not in wanted], [])
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import dot_natural_key, rename_source_key

    conversions = get_model_conversion_mapping(model)
    renamings, converters = _by_kind(conversions)
    found, keys, unused, jobs = {}, {}, [], _Jobs(model, converters)
    for key in sorted(tensors, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if name not in wanted:
            unused.append(key)
        elif pattern is None:
            found[name], keys[name] = tensors[key], key
        else:
            jobs.add(name, key, pattern, tensors[key])
            keys[rename_source_key(key, renamings, [])[0]] = key
    found |= {name: tensor for job in jobs.by_name.values() for name, tensor in job.outputs().items()}
    return Converted(found, keys, unused, [conversion for conversion in conversions if conversion.was_used()])


def to_files(model: Any, tensors: Tensors, keys: Mapping[str, str]) -> Tensors:
    """A model's tensors as `save_pretrained` would store them, in order. `keys` has the renamings that are known."""
    if not is_pretrained(model):
        return tensors
    from transformers.core_model_loading import rename_source_key

    renamings, converters = _by_kind([conversion.reverse_transform() for conversion in _conversions_of(model)[::-1]])
    jobs = _Jobs(model, converters)
    parts: dict[str, Callable[[], Tensors]] = {}
    for name, tensor in tensors.items():
        first, pattern = rename_source_key(name, [], converters)
        parts[first] = (
            partial(dict, {name: tensor}) if pattern is None else jobs.add(first, name, pattern, tensor).outputs
        )
    return {
        keys.get(name) or rename_source_key(name, renamings, [])[0]: tensor
        for part in parts.values()
        for name, tensor in part().items()
    }


def _conversions_of(model: Any) -> list[Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange

    usual = get_model_conversion_mapping(model, add_legacy=False)
    used = getattr(model, "_weight_conversions", None)
    if used is None:
        return [conversion for conversion in usual if not isinstance(conversion, PrefixChange)]

    def without_dequantizing(conversion: Any) -> list[Any]:
        if not any(hasattr(operation, "hf_quantizer") for operation in getattr(conversion, "operations", ())):
            return [conversion]
        return [other for other in usual if other.target_patterns == conversion.target_patterns]

    return [plain for conversion in used for plain in without_dequantizing(conversion)]


def _by_kind(conversions: list[Any]) -> tuple[list[Any], list[Any]]:
    converters = [conversion for conversion in conversions if hasattr(conversion, "operations")]
    return [conversion for conversion in conversions if conversion not in converters], converters


@dataclass
class _Job:
    """One run of a converter, such as the joining of one block's experts."""

    model: Any
    converter: Any
    name: str
    inputs: list[tuple[str, str, LazyTensor]] = field(default_factory=list)

    def outputs(self) -> Tensors:
        empty = [torch.empty(t.shape, dtype=t.dtype, device="meta") for t in self._tensors]
        try:
            shapes = self._run(empty)
        except Exception as error:  # Each operation fails in its own way.
            raise ModelError(
                f"{some(key for key, _, _ in self.inputs)} cannot be made into {self.name} ({error}). "
                "Check that the checkpoint is complete and is this model's."
            ) from error
        if len(empty) == len(shapes) == 1 and _is_all_of(next(iter(shapes.values())), empty[0]):
            return dict.fromkeys(shapes, self._tensors[0])
        readers = self._row_readers(shapes) or {name: partial(self._convert_rows, name, []) for name in shapes}
        return {name: LazyTensor(tuple(meta.shape), meta.dtype, readers[name]) for name, meta in shapes.items()}

    @property
    def _tensors(self) -> list[LazyTensor]:
        return [tensor for _, _, tensor in self.inputs]

    def _run(self, values: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)
        for (key, pattern, _), value in zip(self.inputs, values, strict=True):
            converter.add_tensor(self.name, key, pattern, value)
        found = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in found.items()}

    def _convert_rows(self, name: str, kept: list[torch.Tensor], start: int, stop: int) -> torch.Tensor:
        """The whole result is kept from the first slice that is read until the last."""
        whole = kept.pop() if kept else self._run([tensor.read() for tensor in self._tensors])[name]
        spec = Spec(tuple(whole.shape), whole.dtype)
        whole = whole.reshape(spec.height, spec.width) if whole.dim() != 2 else whole
        if stop < spec.height:
            kept.append(whole)
        return whole[start:stop]

    def _row_readers(self, shapes: Mapping[str, torch.Tensor]) -> dict[str, Callable[[int, int], torch.Tensor]]:
        """If the converter only moves rows about, running it on their numbers tells where each one goes."""
        tensors = self._tensors
        everything: list[Spec | torch.Tensor] = [*tensors, *shapes.values()]
        if (
            not {type(operation).__name__ for operation in self.converter.operations} <= _MOVE_WHOLE_ROWS
            or any(len(tensor.shape) < 2 or 0 in tensor.shape for tensor in everything)
            or len({(tensor.shape[-1], tensor.dtype) for tensor in everything}) > 1
        ):
            return {}
        # A gap between inputs keeps a run of consecutive numbers inside one of them.
        step = max(tensor.height for tensor in tensors) + 1
        numbers = [
            torch.arange(index * step, index * step + tensor.height, device="cpu").view(*tensor.shape[:-1], 1)
            for index, tensor in enumerate(tensors)
        ]
        return {name: _gathered(tensors, moved.flatten(), step) for name, moved in self._run(numbers).items()}


@dataclass
class _Jobs:
    model: Any
    converters: list[Any]
    by_name: dict[str, _Job] = field(default_factory=dict)

    def add(self, name: str, key: str, pattern: str, tensor: LazyTensor) -> _Job:
        converter = next(converter for converter in self.converters[::-1] if pattern in converter.source_patterns)
        job = self.by_name.setdefault(name, _Job(self.model, converter, name))
        job.inputs.append((key, pattern, tensor))
        return job


def _is_all_of(view: torch.Tensor, tensor: torch.Tensor) -> bool:
    is_view = view is tensor or view._base is tensor
    return is_view and (view.shape, view.stride(), view.dtype) == (tensor.shape, tensor.stride(), tensor.dtype)


def _gathered(tensors: list[LazyTensor], numbers: torch.Tensor, step: int) -> Callable[[int, int], torch.Tensor]:
    edges = [0, *((numbers.diff() != 1).nonzero().flatten() + 1).tolist(), len(numbers)]
    origins = [divmod(number, step) for number in numbers[edges[:-1]].tolist()]

    def rows(start: int, stop: int) -> torch.Tensor:
        first = bisect.bisect_right(edges, start) - 1
        cuts = [start, *edges[first + 1 : bisect.bisect_left(edges, stop)], stop]
        pieces = []
        for run, (low, high) in enumerate(itertools.pairwise(cuts), first):
            index, row = origins[run]
            pieces.append(tensors[index].rows(row + low - edges[run], row + high - edges[run]))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    return rows
