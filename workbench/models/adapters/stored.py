"""Reading the tensors of an adapter's file as changes to a model. Every tensor is used, or the adapter is refused."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from torch import nn

from workbench.errors import CheckpointError, ModelError, some
from workbench.models.adapters.changes import Change, LowRank, NewRows, Shift
from workbench.models.adapters.merging import Adapter
from workbench.models.adapters.settings import MERGE_WITH_PEFT, Settings, is_named
from workbench.models.conversion import module_keys
from workbench.storage.adapter import StoredAdapter
from workbench.storage.lazy import Tensors

_PARTS = {
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_B.bias": "bias",
    "lora_embedding_A": "a",
    "lora_embedding_B": "b",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "trainable_tokens_delta": "tokens",
}
_PART = re.compile(rf"(?P<module>.+)\.(?P<part>{'|'.join(map(re.escape, _PARTS))})")
_WRAPPERS = ("base_layer", "token_adapter", "original_module", "modules_to_save")
_AGAIN = "Save the adapter again."


@dataclass(frozen=True)
class _Layer:
    module: str
    """Its name as the adapter has it."""
    depth: int
    """The number of wrappers around its own. Each adapted parameter of a module has one."""
    parts: Tensors


class AdapterFile:
    """An adapter's tensors, sorted and checked as far as that is possible without its base."""

    def __init__(self, stored: StoredAdapter, settings: Settings) -> None:
        self.name, self._settings = stored.name, settings
        self._saved: Tensors = {}
        self._copies: Tensors = {}
        parts: dict[str, Tensors] = defaultdict(dict)
        for key, tensor in stored.tensors.items():
            key = key.removeprefix("base_model.model.")
            if found := _PART.fullmatch(key):
                parts[found["module"]][_PARTS[found["part"]]] = tensor
            elif ".lora_" in key:
                raise ModelError(f"{self.name} holds {key}, which is no part of a known LoRA. {MERGE_WITH_PEFT}")
            else:
                (self._copies if self._is_copy(key) else self._saved)[_plain(key)] = tensor
        self._layers = [_Layer(_plain(key), key.split(".").count("base_layer"), own) for key, own in parts.items()]
        if not self._layers:
            raise CheckpointError(f"{self.name} holds no LoRA tensors. {_AGAIN}")
        for layer in self._layers:
            self._require_whole(layer)

    def _is_copy(self, key: str) -> bool:
        words = key.split(".")
        modules = (".".join(words[:end]) for end in range(1, len(words)))
        return "original_module" not in words and any(is_named(x, self._settings.modules_to_save) for x in modules)

    def _require_whole(self, layer: _Layer) -> None:
        if layer.parts.keys() == {"tokens"}:
            return
        factors = [tensor for part, tensor in layer.parts.items() if part in ("a", "b")]
        if any(len(factor.shape) < 2 or not factor.numel for factor in factors):
            raise CheckpointError(
                f"The factors of {layer.module} in {self.name} are empty or flat, as when they are saved from one "
                f"rank of a sharded training. Gather them first. {_AGAIN}"
            )
        if layer.parts.keys() - {"bias"} != {"a", "b", *["magnitude"] * self._settings.use_dora}:
            kind = "DoRA" if self._settings.use_dora else "plain LoRA"
            raise CheckpointError(
                f"{self.name} is a {kind} by its config, but its tensors for {layer.module} are not those of one. "
                + _AGAIN
            )

    def for_model(self, model: Any, keys: Tensors) -> tuple[Adapter, list[str]]:
        """What it does to an empty model whose files have `keys`, and what it has that the model has no place for."""
        state = model.state_dict()
        parameters = [self._parameters(layer, model) for layer in self._layers]
        wanted = [*self._saved, *self._copies, *(f"{layer.module}.weight" for layer in self._layers)]
        names = module_keys(model, [*wanted, *(name for own in parameters for name in own)])
        adapter = Adapter(self.name)
        unplaced = [key for key in (*self._saved, *self._copies) if names[key] not in state]
        adapter.saved = {names[key]: tensor for key, tensor in self._saved.items()}
        adapter.copies = {names[key]: tensor for key, tensor in self._copies.items()}
        if self._settings.ensure_weight_tying:
            adapter.saved, adapter.copies = adapter.saved | adapter.copies, {}

        for layer, own in zip(self._layers, parameters, strict=True):
            key = own[-1 - layer.depth] if layer.depth < len(own) else f"{layer.module}.weight"
            if names[key] in state:
                module = model.get_submodule(names[key].rpartition(".")[0])
                adapter.changes += self._changes(layer, key, names[key], module, is_parameter=key in own)
            elif key in keys:  # An expert from before transformers fused them.
                adapter.changes += self._changes(layer, key, key, None, is_parameter=False)
            else:
                unplaced.append(layer.module)
        order = {name: position for position, name in enumerate(state)}
        adapter.changes.sort(key=lambda change: order.get(change[0], -1))
        return adapter, unplaced

    def _parameters(self, layer: _Layer, model: Any) -> list[str]:
        """Those of the layer's module that are among the `target_parameters`, the innermost wrapper's first."""
        if not self._settings.target_parameters:
            return []
        try:
            module = model.get_submodule(layer.module)
        except AttributeError:
            return []
        names = (f"{layer.module}.{name}" for name, _ in module.named_parameters(recurse=False))
        return [name for name in names if is_named(name, self._settings.target_parameters)]

    def _changes(self, layer: _Layer, key: str, name: str, module: Any, is_parameter: bool) -> list[tuple[str, Change]]:
        parts, settings = layer.parts, self._settings
        if "tokens" in parts:
            return [(name, NewRows(tuple(settings.tokens_of(layer.module)), parts["tokens"]))]

        owner = name.rpartition(".")[0]
        rank, scale = settings.rank_and_scale([key, name] if is_parameter else [layer.module, owner])
        weight = getattr(module, name.rpartition(".")[2], None)
        is_stack = is_parameter and weight is not None and weight.dim() == 3
        if parts["a"].shape[0] != rank * (len(weight) if weight is not None and is_stack else 1):
            raise CheckpointError(
                f"The config of {self.name} gives {layer.module} the rank {rank}, but its A is "
                f"{list(parts['a'].shape)}. Restore the config that was saved with these tensors."
            )
        is_table, is_conv1d = isinstance(module, nn.Embedding), type(module).__name__ == "Conv1D"
        is_layer = is_conv1d or isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)
        is_transposed = getattr(module, "is_transposed", False) if is_stack else is_table or is_conv1d
        low_rank = LowRank(
            parts["a"],
            parts["b"],
            scale,
            parts.get("magnitude"),
            is_transposed=is_transposed and (is_stack or not is_parameter),
            is_rounded=is_parameter or not is_layer or settings.init_lora_weights == "mica",
        )
        changes: list[tuple[str, Change]] = [(name, low_rank)]
        if "bias" in parts:
            if getattr(module, "bias", None) is None:
                raise ModelError(
                    f"{self.name} adds a bias to {owner} (lora_bias), and that layer has none to hold it. "
                    "Compress its base model, and load the adapter onto the result."
                )
            changes.append((f"{owner}.bias", Shift(parts["bias"], scale)))
        return changes


def _plain(key: str) -> str:
    return ".".join(word for word in key.split(".") if word not in _WRAPPERS)


def unplaced_error(name: str, unplaced: list[str], model: Any, base: str) -> ModelError:
    return ModelError(
        f"{name} has tensors for {some(unplaced)}, for which the {type(model).__name__} of {base} has no place. If "
        "that is the wrong model, name the right one with base_model= (--base-model). If not, merge the adapter with "
        "peft, and pass the merged model."
    )
