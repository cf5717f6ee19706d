"""What is known of a model before any recipe, from its config and the headers of its weights."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from workbench.checkpoint.bitmask import bitmask_layers
from workbench.checkpoint.dense import quantization_config, quantized_layers
from workbench.data.options import DataOptions
from workbench.data.prepare import Data, Needs, prepare
from workbench.display import Summarised, Summary, Table
from workbench.engine.planning.fusion import fused_names
from workbench.models.auto_names import Naming, auto_names
from workbench.models.layers import Layer, addresses, find_blocks, find_layers
from workbench.models.opening import load_tokenizer, open_model
from workbench.models.skeleton import Skeleton
from workbench.units import counted, format_count, format_size

_OTHER = "norms, biases and the rest"


def inspect(model: Any, *, revision: str | None = None, trust_remote_code: bool = False) -> "Survey":
    """Describe a Hub id, a folder or a loaded model without reading or downloading its weights."""
    return Survey(open_model(model, revision, trust_remote_code, weights=False), trust_remote_code)


def open_survey(model: Any, revision: str | None, trust_remote_code: bool) -> "Survey":
    """The same, with weights that can be read."""
    return Survey(open_model(model, revision, trust_remote_code), trust_remote_code)


@dataclass(frozen=True)
class Part:
    """The tensors of one kind of layer, as they are stored."""

    kind: str
    layers: int
    parameters: int
    bytes: int


class Survey(Summarised):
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
