"""What is known of a model before any recipe, from its config and the headers of its weights."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from workbench.data.options import DataOptions
from workbench.data.prepare import Data, Needs, prepare
from workbench.display import Summarised, Summary, Table
from workbench.formats.bitmask import bitmask_layers
from workbench.formats.dense import quantization_config, quantized_layers
from workbench.models.layers import Layer, Naming, addresses, auto_names, find_blocks, find_layers
from workbench.models.skeleton import Skeleton
from workbench.models.source import load_tokenizer, open_model
from workbench.units import counted, format_count, format_size

_QKV = ("q_proj", "k_proj", "v_proj")
_LATENT = ("q_a_proj", "kv_a_proj_with_mqa")
_FUSIONS = (
    ("qkv_proj", _QKV),
    ("qkv_proj", ("query", "key", "value")),
    ("merged_qkv", ("wq", "wk", "wv")),
    ("qkvb_proj", (*_QKV, "b_proj")),
    ("in_proj_qkvgfab", (*_QKV, "b_proj", "f_a_proj")),
    ("fused_qkvbfg_a_proj", (*_QKV, "b_proj", "f_a_proj", "g_a_proj")),
    ("qkv_gate_proj", (*_QKV, "output_gate_proj")),
    ("kv_proj", ("key_proj", "value_proj")),
    ("fused_qkv_a_proj", _LATENT),
    ("fused_qkv_a_proj_with_mqa", _LATENT),
    ("fused_wqa_wkv", ("wq_a", "wkv")),
    ("fused_wkv_wgate", ("wkv", "wgate")),
    ("wk_weights_proj", ("wk", "weights_proj")),
    ("index_qkv_proj", ("index_q_proj", "index_k_proj")),
    ("in_proj_qkvz", ("in_proj_qkv", "in_proj_z")),
    ("in_proj_ba", ("in_proj_b", "in_proj_a")),
    ("gate_up_proj", ("gate_proj", "up_proj")),
    ("gate_up_proj", ("w1", "w3")),
    ("w13", ("w1", "w3")),
    ("fc13", ("fc1", "fc3")),
)
"""What a server calls the matrix, and its parts."""


def fused_with(leaf: str) -> str | None:
    """One name for all the layers of a module that some server fuses with this one."""
    return _first_names().get(leaf)


def fused_names(layers: Iterable[Layer]) -> dict[str, list[str]]:
    """For each layer that is fused, the last parts of the names that servers give the whole."""
    modules: dict[tuple[str, int], dict[str, str]] = {}
    for layer in layers:
        parent = modules.setdefault((layer.name.rpartition(".")[0], layer.columns), {})
        parent |= {name.rpartition(".")[2]: layer.name for name in layer.address.names}
    found: dict[str, list[str]] = {}
    for leaves in modules.values():
        for whole, parts in _fusions_among(frozenset(leaves)):
            for part in parts:
                found.setdefault(leaves[part], []).append(whole)
    return found


@cache
def _fusions_among(leaves: frozenset[str]) -> list[tuple[str, tuple[str, ...]]]:
    return [(whole, parts) for whole, parts in _FUSIONS if leaves.issuperset(parts) and whole not in leaves]


@cache
def _first_names() -> dict[str, str]:
    found: dict[str, str] = {}
    for _, parts in _FUSIONS:
        found |= dict.fromkeys(parts, next((found[part] for part in parts if part in found), parts[0]))
    return found


_OTHER = "norms, biases and the rest"


def inspect(model: Any, *, revision: str | None = None, trust_remote_code: bool = False) -> "ModelInfo":
    """Describe a Hub id, a folder or a loaded model without reading or downloading its weights."""
    return ModelInfo(open_model(model, revision, trust_remote_code, weights=False), trust_remote_code)


def open_model_info(model: Any, revision: str | None, trust_remote_code: bool) -> "ModelInfo":
    """The same, with weights that can be read."""
    return ModelInfo(open_model(model, revision, trust_remote_code), trust_remote_code)


@dataclass(frozen=True)
class Part:
    """The tensors of one kind of layer, as they are stored."""

    kind: str
    layers: int
    parameters: int
    bytes: int


class ModelInfo(Summarised):
    """Give it to `plan` in place of the model to plan many recipes quickly: it keeps the layout and the rows."""

    def __init__(self, skeleton: Skeleton, trust_remote_code: bool = False) -> None:
        self.skeleton = skeleton
        self.blocks = find_blocks(skeleton.model)
        self.modules = addresses(skeleton)
        self.layers = find_layers(skeleton, self.blocks, self.modules)
        self._trust_remote_code = trust_remote_code
        self._data_options: DataOptions | None = None
        self._rows: dict[Needs, Data] = {}

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.skeleton.checkpoint, self._trust_remote_code)

    def rows(self, options: DataOptions, needs: Needs) -> Data:
        # Only data that is given by name can be known to be the same as before.
        if not isinstance(options.dataset, str | None) or options != self._data_options:
            self._rows = {}
        self._data_options = options if isinstance(options.dataset, str | None) else None
        if needs not in self._rows:
            self._rows[needs] = prepare(options, needs, lambda: self.tokenizer)
        return self._rows[needs]

    @cached_property
    def fused_names(self) -> dict[str, list[str]]:
        return fused_names(self.layers)

    @cached_property
    def namings(self) -> dict[str, Naming]:
        return auto_names(self.skeleton, self.layers)

    @cached_property
    def block_weights(self) -> int:
        """The parameters of the largest block."""
        blocks = map(self.skeleton.model.get_submodule, self.blocks)
        return max(sum(parameter.numel() for parameter in block.parameters()) for block in blocks)

    @property
    def parameters(self) -> int:
        """A tied tensor counts once."""
        return sum(part.parameters for part in self.parts)

    @property
    def stored_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.skeleton.checkpoint.tensors.values())

    @cached_property
    def parts(self) -> list[Part]:
        """By kind of layer, the largest first."""
        skeleton = self.skeleton
        kinds = {layer.key: general_kind(layer) for layer in self.layers}
        sizes: Counter[str] = Counter()
        counts: Counter[str] = Counter()
        for key, tensor in skeleton.checkpoint.tensors.items():
            sizes[kinds.get(key.rpartition(".")[0], _OTHER)] += tensor.nbytes
        for key, tensor in skeleton.weights.items():
            counts[kinds.get(key.rpartition(".")[0], _OTHER)] += math.prod(tensor.shape) * (key not in skeleton.ties)
        layers = Counter(kinds.values())
        return [Part(kind, layers[kind], counts[kind], size) for kind, size in sizes.most_common()]

    @property
    def ties(self) -> list[tuple[str, str]]:
        """Pairs of layers that are one tensor."""
        return [(key.removesuffix(".weight"), to.removesuffix(".weight")) for key, to in self.skeleton.ties.items()]

    @cached_property
    def compression(self) -> list[str]:
        """What the files say has been done already; empty for a plain model. Zeros stored as such do not show."""
        checkpoint = self.skeleton.checkpoint
        config = quantization_config(checkpoint.config) or {}
        groups = Counter(layer.group_name for layer in quantized_layers(checkpoint).values())
        found = [
            f"{counted(count, 'layer')}: {_scheme(config['config_groups'][name])}"
            for name, count in groups.most_common()
        ]
        if masked := bitmask_layers(checkpoint.tensors):
            found.append(f"{counted(len(masked), 'layer')}: pruned, with bitmasks")
        if cache := config.get("kv_cache_scheme"):
            found.append(f"KV cache: {_numbers(cache)}")
        return found

    def summary(self) -> Summary:
        skeleton = self.skeleton
        facts = [
            ("Architecture", f"{type(skeleton.model).__name__}, {len(self.blocks)} blocks"),
            ("Parameters", f"{format_count(self.parameters)} in {str(skeleton.dtype).removeprefix('torch.')}"),
            ("Size", format_size(self.stored_bytes)),
            ("Tied", "; ".join(f"{name} is {other}" for name, other in self.ties) or "nothing"),
            ("Compression", "; ".join(self.compression) or "none"),
        ]
        rows = [
            [part.kind, part.layers or None, f"{part.parameters:,}", format_size(part.bytes)] for part in self.parts
        ]
        table = Table("Size by kind of layer", ["kind", "layers", "parameters", "size"], rows)
        return Summary(skeleton.checkpoint.name, facts, tables=[table])


def general_kind(layer: Layer) -> str:
    """Its name within its block, with a star for the number of an expert or the like."""
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", layer.kind)


def _scheme(group: dict[str, Any]) -> str:
    kinds = {"weights": "weights", "input_activations": "inputs", "output_activations": "outputs"}
    return ", ".join(f"{_numbers(group[kind])} {word}" for kind, word in kinds.items() if group.get(kind))


def _numbers(args: dict[str, Any]) -> str:
    group = f" g{args['group_size']}" if (args.get("group_size") or 0) > 0 else ""
    return f"{'fp' if args.get('type') == 'float' else 'int'}{args.get('num_bits', 8)}{group}"
