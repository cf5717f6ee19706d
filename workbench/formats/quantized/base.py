"""What the readers of other tools' formats have in common: each finds weights, and says what they replace."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from workbench.errors import CheckpointError
from workbench.formats.compressed_tensors.layers import QuantizedLayer, Storage
from workbench.formats.config import Config, quantization_section
from workbench.formats.interface import Audit, Contents, ModelLayout, Reader
from workbench.formats.reshaping import transposed
from workbench.storage.lazy import LazyTensor, Shapeless, Tensors

_WITH_CONV1D = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D = tuple(f".{name}.weight" for name in ("c_attn", "q_attn", "c_proj", "c_fc"))


@dataclass(frozen=True)
class SourceWeight:
    """One quantized tensor of a source: a layer's weight, or a stack of experts."""

    name: str
    dense: LazyTensor
    parts: tuple[str, ...]
    """The names of the stored tensors that it replaces, with that of its codes first."""
    bits: int
    label: str
    translate: Callable[[], Mapping[str, QuantizedLayer]] = dict
    """Returns its matrices with the same codes and scales in the layout of compressed-tensors, if that has one."""


class SourceFormat(Reader):
    keeps_pruning = True
    """Whether a pruned model still has its zeros after this format's tools have quantized it."""

    @abstractmethod
    def find(self, contents: Contents, section: Config) -> Iterator[SourceWeight]:
        """Yield the quantized weights, also if no tensor can be read. `section` is the `quantization_config`."""

    def leftovers(self, contents: Contents, weights: list[SourceWeight]) -> set[str]:
        """Return the names of the other tensors that a dense model has no use for."""
        return set()

    def weights(self, contents: Contents) -> list[SourceWeight]:
        """Return the quantized weights, in the shapes in which the model holds them."""
        found = list(self.find(contents, quantization_section(contents.config) or {}))
        if contents.config.get("model_type") not in _WITH_CONV1D:
            return found
        # The tools put a Linear in the place of each Conv1D, which holds its matrix transposed.
        return [
            replace(weight, dense=transposed(weight.dense))
            if weight.name.endswith(_CONV1D) and not isinstance(weight.dense, Shapeless)
            else weight
            for weight in found
        ]

    def decode(self, contents: Contents) -> Tensors:
        weights = self.weights(contents)
        by_codes = {weight.parts[0]: weight for weight in weights}
        spent = {part for weight in weights for part in weight.parts} | self.leftovers(contents, weights)
        dense = {}
        for name, tensor in contents.tensors.items():
            if weight := by_codes.get(name):
                if weight.name != name and weight.name in contents.tensors:
                    raise damaged(f"{weight.name} is stored twice, also as {name}")
                dense[weight.name] = weight.dense
            elif name not in spent:
                dense[name] = tensor
        return dense

    def audit(self, contents: Contents, model: ModelLayout) -> Audit:
        if self.weights(contents):
            return Audit()
        return Audit([f"config.json says that weights are quantized with {self.quant_methods[0]}, but none is."])


def translated(
    key: str, storage: Storage, shape: tuple[int, int], parts: Tensors, weights: Config, inputs: Config | None = None
) -> QuantizedLayer:
    """Return a layer of compressed-tensors. Its `parts` must have the shapes in which that stores them."""
    group = {"targets": [key], "weights": {"symmetric": True, **weights}, "input_activations": inputs}
    return QuantizedLayer(key, key, group, storage, shape, parts)


def damaged(cause: str) -> CheckpointError:
    return CheckpointError(f"{cause}. Restore the original config.json and weights.")


def unsupported(what: str, readable: str) -> CheckpointError:
    return CheckpointError(f"This model is {what}; only {readable} can be read. Use the model that it was made from.")


def part(tensors: Tensors, name: str, shape: tuple[int, ...] | None = None, floats: bool | None = None) -> LazyTensor:
    """Return a tensor that a quantized weight needs. Raises unless it has `shape`, and is of `floats` or is not."""
    if name not in tensors:
        raise damaged(f"{name} is missing, and its layer's codes mean nothing without it")
    tensor = tensors[name]
    if shape is not None and tensor.shape != shape:
        raise damaged(f"{name} has shape {list(tensor.shape)}, but its layer's settings make it {list(shape)}")
    if floats is not None and tensor.dtype.is_floating_point != floats:
        raise damaged(f"{name} holds {tensor.dtype}, not {'floats' if floats else 'integers'}")
    return tensor
