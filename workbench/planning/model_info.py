"""What is known of a model before any recipe, from its config and the headers of its weights."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from workbench.data.options import DataOptions
from workbench.data.prepare import Data, Needs, prepare
from workbench.display import Summarised, Summary, Table
from workbench.formats.bitmask import bitmask_layers
from workbench.formats.blocks import stored_types
from workbench.formats.compressed_tensors.config import quantization_config
from workbench.formats.reading import quantization_of, quantized_layers, source_lines
from workbench.models.layers import Layer, Naming, find_addresses, find_blocks, find_layers, find_namings
from workbench.models.processor import load_processor
from workbench.models.skeleton import Skeleton
from workbench.models.source import load_tokenizer, open_model
from workbench.storage.adapter import with_base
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
"""The matrices that vLLM or SGLang fuse as they load a model: the name of the whole, and those of its parts."""

_OTHER = "norms, biases and the rest"


def inspect(
    model: Any, *, revision: str | None = None, trust_remote_code: bool = False, base_model: Any = None
) -> "ModelInfo":
    """Describe a Hub id, a folder or a loaded model without reading or downloading its weights."""
    model = with_base(model, base_model)
    return ModelInfo(open_model(model, revision, trust_remote_code, weights=False), trust_remote_code)


def open_model_info(model: Any, revision: str | None, trust_remote_code: bool) -> "ModelInfo":
    """Like `inspect`, but the weights are downloaded, so that they can be read."""
    return ModelInfo(open_model(model, revision, trust_remote_code), trust_remote_code)


@dataclass(frozen=True)
class Part:
    """The tensors of one kind of layer, as they are stored."""

    kind: str
    layers: int
    parameters: int
    bytes: int


class ModelInfo(Summarised):
    """A model's blocks, layers and sizes.

    Give it to `plan` in place of the model to plan many recipes quickly. It also keeps the data that was last read.
    """

    def __init__(self, skeleton: Skeleton, trust_remote_code: bool = False) -> None:
        self.skeleton = skeleton
        self.blocks = find_blocks(skeleton.model)
        self.modules = find_addresses(skeleton)
        self.layers = find_layers(skeleton, self.blocks, self.modules)
        self.derived: dict[object, Any] = {}
        """What a format has worked out from the config and the tokenizer."""
        self._trust_remote_code = trust_remote_code
        self._data_options: DataOptions | None = None
        self._data: dict[Needs, Data] = {}

    def reshaped(self, skeleton: Skeleton) -> "ModelInfo":
        """Returns the info of the same model in another shape, which shares the tokenizer and the data."""
        info = ModelInfo(skeleton, self._trust_remote_code)
        info.samples = self.samples  # type: ignore[method-assign]
        return info

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.skeleton.checkpoint, self._trust_remote_code)

    @cached_property
    def processor(self) -> Any:
        return load_processor(self.skeleton.model.config, self.skeleton.checkpoint.folder, self._trust_remote_code)

    def samples(self, options: DataOptions, needs: Needs) -> Data:
        """The tokenized samples. Only a dataset that is given by name can be known to be the same as last time."""
        is_named = isinstance(options.dataset, str | None)
        if not is_named or options != self._data_options:
            self._data = {}
        self._data_options = options if is_named else None
        if needs not in self._data:
            self._data[needs] = prepare(options, needs, lambda: self.tokenizer, lambda: self.processor)
        return self._data[needs]

    @cached_property
    def fused_names(self) -> dict[str, list[str]]:
        """For each layer that a server fuses with others, the last parts of the names that servers give the whole."""
        siblings: dict[tuple[str, int], dict[str, str]] = defaultdict(dict)
        for layer in self.layers:
            parent = layer.name.rpartition(".")[0]
            siblings[parent, layer.columns] |= {name.rpartition(".")[2]: layer.name for name in layer.address.names}
        wholes: dict[str, list[str]] = {}
        for by_leaf in siblings.values():
            for whole, parts in _fusions_among(frozenset(by_leaf)):
                for part in parts:
                    wholes.setdefault(by_leaf[part], []).append(whole)
        return wholes

    @cached_property
    def namings(self) -> dict[str, Naming]:
        """What each class that may load the model calls its layers."""
        return find_namings(self.skeleton, self.layers)

    @cached_property
    def block_weights(self) -> int:
        """The number of parameters in the largest block."""
        blocks = map(self.skeleton.model.get_submodule, self.blocks)
        return max(sum(parameter.numel() for parameter in block.parameters()) for block in blocks)

    @property
    def parameters(self) -> int:
        """The number of parameters, in which a tied tensor counts once."""
        return sum(part.parameters for part in self.parts)

    @property
    def stored_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.skeleton.checkpoint.tensors.values())

    @cached_property
    def parts(self) -> list[Part]:
        """The size of each kind of layer, the largest first."""
        skeleton = self.skeleton
        kinds = {layer.key: general_kind(layer) for layer in self.layers}
        sizes: Counter[str] = Counter()
        counts: Counter[str] = Counter()
        in_stacks: dict[str, Counter[str]] = defaultdict(Counter)
        for layer in self.layers:
            if layer.role == "expert":
                in_stacks[layer.key.rsplit(".", 2)[0]][kinds[layer.key]] += layer.rows * layer.columns
        for key, tensor in skeleton.checkpoint.tensors.items():
            module = key.rpartition(".")[0]
            # The bytes of stacked experts are shared out by the number of weights. The first kind takes the remainder.
            shares = in_stacks.get(module) or Counter({kinds.get(module, _OTHER): 1})
            portions = {kind: tensor.nbytes * share // shares.total() for kind, share in shares.items()}
            sizes.update(portions)
            sizes[next(iter(shares))] += tensor.nbytes - sum(portions.values())
        for key, tensor in skeleton.weights.items():
            if key not in skeleton.ties:
                counts[kinds.get(key.rpartition(".")[0], _OTHER)] += math.prod(tensor.shape)
        layers = Counter(kinds.values())
        sizes.update(dict.fromkeys(counts, 0))
        return [Part(kind, layers[kind], counts[kind], size) for kind, size in sizes.most_common()]

    @property
    def ties(self) -> list[tuple[str, str]]:
        """The pairs of layers that are one tensor."""
        return [(key.removesuffix(".weight"), to.removesuffix(".weight")) for key, to in self.skeleton.ties.items()]

    @cached_property
    def compression(self) -> list[str]:
        """A line for each compression that the files declare. Pruned weights that are stored dense do not show."""
        checkpoint = self.skeleton.checkpoint
        config = quantization_config(checkpoint.config) or {}
        groups = Counter(layer.group_name for layer in quantized_layers(checkpoint).values())
        lines = [
            f"{counted(count, 'layer')}: {_describe_group(config['config_groups'][name])}"
            for name, count in groups.most_common()
        ]
        types = Counter(stored_types(checkpoint.config).values())
        lines += [f"{counted(count, 'layer')}: {name}" for name, count in types.most_common()]
        lines += source_lines(checkpoint)
        if masked := bitmask_layers(checkpoint.tensors):
            lines.append(f"{counted(len(masked), 'layer')}: pruned, with bitmasks")
        if kv_cache := config.get("kv_cache_scheme"):
            lines.append(f"KV cache: {_describe_numbers(kv_cache)}")
        return lines

    @property
    def is_quantized(self) -> bool:
        checkpoint = self.skeleton.checkpoint
        section = quantization_config(checkpoint.config) or {}
        return bool(section.get("config_groups") or section.get("kv_cache_scheme") or quantization_of(checkpoint))

    def summary(self) -> Summary:
        skeleton = self.skeleton
        facts = [
            ("Architecture", f"{type(skeleton.model).__name__}, {len(self.blocks)} blocks"),
            *([("Task", skeleton.task.title)] if skeleton.task.name != "generation" else []),
            ("Parameters", f"{format_count(self.parameters)} in {str(skeleton.dtype).removeprefix('torch.')}"),
            ("Size", format_size(self.stored_bytes)),
            ("Tied", "; ".join(f"{name} is {other}" for name, other in self.ties) or "nothing"),
            ("Compression", "; ".join(self.compression) or "none"),
        ]
        if merge := skeleton.checkpoint.merge:
            facts.insert(0, ("Adapter", f"merged into {merge.base_name}"))
        rows = [
            [part.kind, part.layers or None, f"{part.parameters:,}", format_size(part.bytes)] for part in self.parts
        ]
        table = Table("Size by kind of layer", ["kind", "layers", "parameters", "size"], rows)
        return Summary(skeleton.checkpoint.name, facts, skeleton.checkpoint.notices, [table])


def fused_with(leaf: str) -> str | None:
    """One name for all the layers of a module that some server fuses with this one, or None if none does."""
    return _fusion_families().get(leaf)


@cache
def _fusion_families() -> dict[str, str]:
    families: dict[str, str] = {}
    for _, parts in _FUSIONS:
        family = next((families[part] for part in parts if part in families), parts[0])
        families |= dict.fromkeys(parts, family)
    return families


@cache
def _fusions_among(leaves: frozenset[str]) -> list[tuple[str, tuple[str, ...]]]:
    return [(whole, parts) for whole, parts in _FUSIONS if leaves.issuperset(parts) and whole not in leaves]


def general_kind(layer: Layer) -> str:
    """A layer's name within its block, with a star for the number of an expert or the like."""
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", layer.kind)


def _describe_group(group: dict[str, Any]) -> str:
    kinds = {"weights": "weights", "input_activations": "inputs", "output_activations": "outputs"}
    return ", ".join(f"{_describe_numbers(group[kind])} {word}" for kind, word in kinds.items() if group.get(kind))


def _describe_numbers(args: dict[str, Any]) -> str:
    group = f" g{args['group_size']}" if (args.get("group_size") or 0) > 0 else ""
    return f"{'fp' if args.get('type') == 'float' else 'int'}{args.get('num_bits', 8)}{group}"
