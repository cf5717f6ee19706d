"""transformers' weight conversions between a checkpoint's keys and a model's names, applied to lazy tensors.

A renaming only changes a key. A converter also splits, joins or transposes tensors, as when it fuses experts.
"""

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

_ROW_MOVING_OPERATIONS = {"Chunk", "Concatenate", "MergeModulelist", "SplitModulelist"}

_RowReader = Callable[[int, int], torch.Tensor]


def conversions_of(model: Any, **options: Any) -> list[Any]:
    """The renamings and converters that `from_pretrained` tries for this model."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    return get_model_conversion_mapping(model, **options)


def renamings_and_converters(conversions: list[Any]) -> tuple[list[Any], list[Any]]:
    renamings = [conversion for conversion in conversions if not hasattr(conversion, "operations")]
    converters = [conversion for conversion in conversions if hasattr(conversion, "operations")]
    return renamings, converters


def module_keys(model: Any, file_keys: Iterable[str]) -> dict[str, str]:
    """The model's name for each key, by the renamings alone."""
    renamings, _ = renamings_and_converters(conversions_of(model))
    state = model.state_dict()
    return {key: _name_in(model, state, key, renamings, [])[0] for key in file_keys}


def converted_keys(model: Any, file_keys: Iterable[str]) -> dict[str, str]:
    """The keys that a converter applies to, each with the name of the first tensor that the converter makes."""
    renamings, converters = renamings_and_converters(conversions_of(model))
    if not converters:
        return {}
    state = model.state_dict()
    renamed = {key: _name_in(model, state, key, renamings, converters) for key in file_keys}
    return {key: name for key, (name, pattern) in renamed.items() if pattern}


def split_weights(model: Any) -> list[str]:
    """For each stored weight that transformers divides among several modules, a pattern of the first part's name."""
    _, converters = renamings_and_converters(conversions_of(model))
    return [
        converter.target_patterns[0]
        for converter in converters
        if len(converter.target_patterns) > 1
        if all(pattern.endswith(".weight") for pattern in converter.source_patterns)
    ]


def _name_in(
    model: Any, names: Mapping[str, Any], key: str, renamings: list[Any], converters: list[Any]
) -> tuple[str, str | None]:
    """The name that `key` loads into, and the converter's pattern that it matches, if any."""
    from transformers.core_model_loading import rename_source_key

    name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, names)
    return (key, None) if name not in names and key in names else (name, pattern)


def specs_of(model: Any) -> dict[str, Spec]:
    """The shape and dtype of each entry of a model's state dict."""
    return {name: Spec(tuple(tensor.shape), tensor.dtype) for name, tensor in model.state_dict().items()}


@dataclass(frozen=True)
class Converted:
    """A checkpoint's tensors as a model takes them."""

    tensors: Tensors
    """By the model's names."""
    keys: dict[str, str]
    """The key of each name, and of each part of a tensor that is joined."""
    unused: list[str]
    """The keys that the model has no place for."""
    conversions: list[Any]
    """Those that were applied, which transformers keeps as `_weight_conversions`."""


def to_modules(model: Any, tensors: Tensors, wanted: Mapping[str, Spec]) -> Converted:
    """A checkpoint's tensors as `from_pretrained` would hand them to the parameters in `wanted`."""
    if not is_pretrained(model):
        used = {key: tensor for key, tensor in tensors.items() if key in wanted}
        return Converted(used, {key: key for key in used}, [key for key in tensors if key not in wanted], [])
    from transformers.core_model_loading import dot_natural_key, rename_source_key

    conversions = conversions_of(model)
    renamings, converters = renamings_and_converters(conversions)
    converted, keys, unused = {}, {}, []
    calls: dict[str, _ConverterCall] = {}
    for key in sorted(tensors, key=dot_natural_key):
        name, pattern = _name_in(model, wanted, key, renamings, converters)
        if name not in wanted:
            unused.append(key)
        elif pattern is None:
            converted[name] = tensors[key]
            keys[name] = key
        else:
            calls.setdefault(name, _ConverterCall(model, converters, name)).inputs.append((key, pattern, tensors[key]))
            keys[rename_source_key(key, renamings, [])[0]] = key
    for call in calls.values():
        converted |= call.outputs()
    return Converted(converted, keys, unused, [conversion for conversion in conversions if conversion.was_used()])


def to_files(model: Any, tensors: Tensors, keys: Mapping[str, str]) -> Tensors:
    """A model's tensors as `save_pretrained` would store them, in order. `keys` has the renamings that are known."""
    from transformers.core_model_loading import rename_source_key

    reverses = [conversion.reverse_transform() for conversion in reversed(_applied_conversions(model))]
    renamings, converters = renamings_and_converters(reverses)
    calls: dict[str, _ConverterCall] = {}
    parts: dict[str, Callable[[], Tensors]] = {}
    for name, tensor in tensors.items():
        first, pattern = rename_source_key(name, [], converters)
        if pattern is None:
            parts[first] = partial(dict, {name: tensor})
        else:
            calls.setdefault(first, _ConverterCall(model, converters, first)).inputs.append((name, pattern, tensor))
            parts[first] = calls[first].outputs
    return {
        keys.get(name) or rename_source_key(name, renamings, [])[0]: tensor
        for part in parts.values()
        for name, tensor in part().items()
    }


def _applied_conversions(model: Any) -> list[Any]:
    """The conversions that saving must undo. One that also dequantized is replaced by its plain counterpart."""
    from transformers.core_model_loading import PrefixChange

    usual = conversions_of(model, add_legacy=False)
    used = getattr(model, "_weight_conversions", None)
    # Loading an adapter replaces them by those of the adapter's file.
    if used is None or any("lora_" in pattern for conversion in used for pattern in conversion.source_patterns):
        return [conversion for conversion in usual if not isinstance(conversion, PrefixChange)]
    applied = []
    for conversion in used:
        if any(hasattr(operation, "hf_quantizer") for operation in getattr(conversion, "operations", ())):
            applied += [plain for plain in usual if plain.target_patterns == conversion.target_patterns]
        else:
            applied.append(conversion)
    return applied


@dataclass
class _ConverterCall:
    """One application of a converter, such as the fusing of one block's experts."""

    model: Any
    converters: list[Any]
    """All of the model's. The last that has the pattern of the first input is the one that applies."""
    name: str
    """That of the first output."""
    inputs: list[tuple[str, str, LazyTensor]] = field(default_factory=list)
    """Each input's key, the pattern that it matches, and its tensor."""

    def outputs(self) -> Tensors:
        """The results as lazy tensors. Their shapes come from a run on the meta device."""
        empty = [torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for tensor in self._tensors]
        try:
            results = self._run(empty)
        except Exception as error:  # Each operation fails in its own way.
            raise ModelError(
                f"{some(key for key, _, _ in self.inputs)} cannot be made into {self.name} ({error}). "
                "Check that the checkpoint is complete and is this model's."
            ) from error
        if len(empty) == len(results) == 1 and _is_whole_view(next(iter(results.values())), empty[0]):
            return dict.fromkeys(results, self._tensors[0])
        if self._only_moves_rows(results.values()):
            readers = self._gathering_readers()
        else:
            readers = {name: partial(self._convert_rows, name, []) for name in results}
        return {name: LazyTensor(tuple(meta.shape), meta.dtype, readers[name]) for name, meta in results.items()}

    @property
    def _tensors(self) -> list[LazyTensor]:
        return [tensor for _, _, tensor in self.inputs]

    @property
    def _converter(self) -> Any:
        _, pattern, _ = self.inputs[0]
        return next(converter for converter in reversed(self.converters) if pattern in converter.source_patterns)

    def _run(self, values: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self._converter)
        for (key, pattern, _), value in zip(self.inputs, values, strict=True):
            converter.add_tensor(self.name, key, pattern, value)
        results = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}

    def _convert_rows(self, name: str, kept: list[torch.Tensor], start: int, stop: int) -> torch.Tensor:
        """Rows of one output. The whole output stays in `kept` from the first slice that is read until the last."""
        whole = kept.pop() if kept else self._run([tensor.read() for tensor in self._tensors])[name]
        spec = Spec(tuple(whole.shape), whole.dtype)
        whole = whole.reshape(spec.height, spec.width) if whole.dim() != 2 else whole
        if stop < spec.height:
            kept.append(whole)
        return whole[start:stop]

    def _only_moves_rows(self, results: Iterable[torch.Tensor]) -> bool:
        tensors: list[Spec | torch.Tensor] = [*self._tensors, *results]
        return (
            all(type(operation).__name__ in _ROW_MOVING_OPERATIONS for operation in self._converter.operations)
            and all(len(tensor.shape) >= 2 and 0 not in tensor.shape for tensor in tensors)
            and len({(tensor.shape[-1], tensor.dtype) for tensor in tensors}) == 1
        )

    def _gathering_readers(self) -> dict[str, _RowReader]:
        """Readers that take rows straight from the inputs. Converting the rows' numbers shows where each one goes."""
        tensors = self._tensors
        # The gap between inputs keeps a run of consecutive numbers inside one of them.
        stride = max(tensor.height for tensor in tensors) + 1
        numbers = [
            torch.arange(index * stride, index * stride + tensor.height, device="cpu").view(*tensor.shape[:-1], 1)
            for index, tensor in enumerate(tensors)
        ]
        return {name: _gathering_reader(tensors, moved.flatten(), stride) for name, moved in self._run(numbers).items()}


def _is_whole_view(view: torch.Tensor, tensor: torch.Tensor) -> bool:
    is_view = view is tensor or view._base is tensor
    return is_view and (view.shape, view.stride(), view.dtype) == (tensor.shape, tensor.stride(), tensor.dtype)


def _gathering_reader(tensors: list[LazyTensor], numbers: torch.Tensor, stride: int) -> _RowReader:
    """Row `i` of the result is row `numbers[i] % stride` of `tensors[numbers[i] // stride]`."""
    edges = [0, *((numbers.diff() != 1).nonzero().flatten() + 1).tolist(), len(numbers)]
    origins = [divmod(number, stride) for number in numbers[edges[:-1]].tolist()]

    def rows(start: int, stop: int) -> torch.Tensor:
        first = bisect.bisect_right(edges, start) - 1
        cuts = [start, *edges[first + 1 : bisect.bisect_left(edges, stop)], stop]
        pieces = []
        for run, (low, high) in enumerate(itertools.pairwise(cuts), first):
            index, row = origins[run]
            pieces.append(tensors[index].rows(row + low - edges[run], row + high - edges[run]))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    return rows
