"""Writing `targets` and `ignore` so that they mean the same to every runtime, and checking that they do.

Each runtime has its own names for a layer. The Auto classes of transformers differ in their prefixes, and servers
rename the files' prefixes and fuse siblings. So targets are patterns without a prefix, and a layer that is ignored is
listed under each of its names. Every runtime looks at `ignore` first.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from workbench.formats.compressed_tensors.config import PLAIN_EXPERTS
from workbench.formats.config import Config
from workbench.formats.interface import Obstacle
from workbench.formats.output_model import Names, OutputLayer, OutputModel, Runtime

UNRESOLVED = "no scheme that it can settle on"
"""Stands in for the name of a config group where the runtime would raise."""

_ANY_PREFIX = r"re:(?:.*\.)?"
_KNOWN_TO_EVERY_SERVER = ("qkv_proj", "gate_up_proj", "w13")

_Places = dict[tuple[str, str], set[int]]
"""The numbers of some blocks, by the name of their list and a pattern for a name within a block."""


class TargetWriter:
    def __init__(self, model: OutputModel, names: Names) -> None:
        self._model, self._names = model, names
        self._plain = [layer for layer in model.layers if layer.scheme is None and layer.role != "embedding"]
        self._experts_in_block = Counter(layer.block for layer in model.layers if layer.role == "expert")
        # A tower's blocks may be called like the language model's, which matters once it is not ignored.
        self._needs_prefixes = any(layer.role == "tower" for layer in model.quantized)

    def config_groups(self) -> Config:
        groups = {}
        for number, layers in enumerate(self._model.groups):
            # Runtimes take the closest match, so the main scheme can claim every Linear that nothing else names.
            is_by_class = number == 0 and len(layers) >= len(self._plain)
            targets = self._main_targets(layers) if is_by_class else self._targets(layers)
            groups[_group_name(number)] = {**layers[0].scheme.model_dump(mode="json"), "targets": targets}
        return groups

    def ignore(self) -> list[str]:
        patterns, layers = self._whole_experts(self._plain)
        ignored = []
        for layer in layers:
            fused = [leaf for leaf in self._names.fused.get(layer.name, ()) if leaf not in _KNOWN_TO_EVERY_SERVER]
            ignored += self._spellings(layer, fused)
        ignored += [*patterns, *self._names.routers]
        ignored += [rf"re:{re.escape(root)}\..*" if root else name for name, root in self._names.unloaded.items()]
        ignored += [name for others in self._names.others_by_class.values() for name in others]
        return list(dict.fromkeys(ignored))

    def _main_targets(self, layers: list[OutputLayer]) -> list[str]:
        """To servers a head is no Linear. Of several schemes, transformers gives experts the one that names them."""
        roles = ("embedding", "head", "expert") if len(self._model.groups) > 1 else ("embedding", "head")
        return ["Linear", *self._targets([layer for layer in layers if layer.role in roles])]

    def _targets(self, layers: list[OutputLayer]) -> list[str]:
        patterns, layers = self._whole_experts(layers)
        names: list[str] = []
        places: _Places = {}
        for layer in layers:
            is_expert = layer.role == "expert"
            for name in self._spellings(layer, self._names.fused.get(layer.name, ())):
                place = _in_block(name, layer.block)
                if place and layer.block is not None and (is_expert or not self._needs_prefixes):
                    # transformers takes any pattern with that word in it for one of its fused experts.
                    kind = re.escape(place[1]).replace("experts", "experts" if is_expert else "expert[s]")
                    places.setdefault((place[0], kind), set()).add(layer.block)
                else:
                    names.append(name)
        return [*dict.fromkeys(names), *patterns, *_patterns(places)]

    def _spellings(self, layer: OutputLayer, fused: Iterable[str]) -> list[str]:
        """Return each name of the layer, and each again with its last part replaced by each of `fused`."""
        in_classes = (names[layer.name] for names in self._names.by_class.values() if layer.name in names)
        own = dict.fromkeys([layer.name, layer.key, *in_classes])
        return [*own, *(f"{name.rpartition('.')[0]}.{leaf}" for leaf in fused for name in own)]

    def _whole_experts(self, layers: list[OutputLayer]) -> tuple[list[str], list[OutputLayer]]:
        """Return patterns for the blocks all of whose experts are among `layers`, and the other layers."""
        experts = [layer for layer in layers if layer.role == "expert"]
        counts = Counter(layer.block for layer in experts)
        whole = {
            layer.block: layer
            for layer in experts
            if layer.block is not None and counts[layer.block] == self._experts_in_block[layer.block]
        }
        places: _Places = {}
        for block, layer in whole.items():
            for name in self._spellings(layer, ()):
                if place := _in_block(name, block):
                    container = re.split(r"\.\d+(?:\.|$)", place[1])[0]
                    places.setdefault((place[0], re.escape(container) + r"(?:\..*)?"), set()).add(block)
        others = [layer for layer in layers if layer.role != "expert" or layer.block not in whole]
        return list(_patterns(places)), others


def _group_name(number: int) -> str:
    return f"group_{number}"


def _in_block(name: str, block: int | None) -> tuple[str, str] | None:
    """Return the name of the list of blocks, and the name within the block."""
    before, number, kind = name.partition(f".{block}.")
    return (before.rpartition(".")[2], kind) if number else None


def _patterns(places: _Places) -> Iterator[str]:
    """Yield one pattern for all the kinds of layer that are in the same blocks."""
    by_blocks: dict[tuple[int, ...], list[tuple[str, str]]] = {}
    for place, blocks in places.items():
        by_blocks.setdefault(tuple(sorted(blocks)), []).append(place)
    for numbers, alike in by_blocks.items():
        lists, kinds = ("|".join(dict.fromkeys(part)) for part in zip(*alike, strict=True))
        yield rf"{_ANY_PREFIX}(?:{lists})\.(?:{'|'.join(map(str, numbers))})\.(?:{kinds})$"


class Resolver:
    """Imitates how each runtime finds a layer's config group. None means that it leaves the layer unquantized."""

    def __init__(self, quantization: Config) -> None:
        self._groups: dict[str, Config] = quantization["config_groups"]
        self._group_of = {target: name for name, group in self._groups.items() for target in group["targets"]}
        self._order = {target: number for number, target in enumerate(self._group_of)}
        self._patterns = _compiled(self._group_of)
        self._ignored = set(quantization["ignore"])
        self._ignored_patterns = _compiled(quantization["ignore"])

    def transformers(self, name: str, kind: str) -> str | None:
        """It takes a name before a pattern, and a pattern before the class."""
        if self._ignores(name):
            return None
        target = name if name in self._group_of else min(self._matching(name), default=kind)
        return self._group_of.get(target)

    def transformers_experts(self) -> str | None:
        """It decodes the experts of all blocks by one group, whatever that group's patterns match."""
        naming, by_class = [], []
        for name, group in self._groups.items():
            if any(target.startswith("re:") and "experts" in target for target in group["targets"]):
                naming.append(name)
            if not all(target.startswith("re:") for target in group["targets"]):
                by_class.append(name)
        chosen = [*naming, *by_class, *self._groups, UNRESOLVED][0]
        return None if chosen == PLAIN_EXPERTS else chosen

    def vllm(self, name: str, shards: Sequence[str], is_linear: bool) -> str | None:
        """`shards` are the layers that it fuses into this one, if any."""
        ignored = {True} if self._ignores(name) else set(map(self._ignores, shards))
        if True in ignored:
            return UNRESOLVED if False in ignored else None
        by_shard = [self._first(shard) for shard in shards]
        by_class = self._group_of.get("Linear") if is_linear else None
        return self._first(name) or (by_shard[0] if by_shard and all(by_shard) else by_class)

    def sglang(self, name: str, shards: Sequence[str], is_linear: bool) -> str | None:
        """It ignores by the ends of names too, tries the class before fused layers, and raises if nothing matches."""

        def ignores(layer: str) -> bool:
            ends = (layer[start + 1 :] for start, letter in enumerate(layer) if letter == ".")
            return self._ignores(layer) or not self._ignored.isdisjoint(ends)

        ignored = {True} if ignores(name) else set(map(ignores, shards))
        if True in ignored:
            return UNRESOLVED if False in ignored else None
        if (group := self._first(name)) or not is_linear or not self._group_of:
            return group
        by_shard = {self._first(shard) for shard in shards}
        return self._group_of.get("Linear") or (by_shard.pop() if len(by_shard) == 1 else None) or UNRESOLVED

    def _ignores(self, name: str) -> bool:
        return name in self._ignored or any(pattern.match(name) for pattern in self._ignored_patterns.values())

    def _matching(self, name: str) -> Iterator[str]:
        return (target for target, pattern in self._patterns.items() if pattern.match(name))

    def _first(self, name: str) -> str | None:
        """Servers take the targets in the config's order."""
        targets = [target for target in (*self._matching(name), name) if target in self._group_of]
        return self._group_of[min(targets, key=self._order.__getitem__)] if targets else None


def _compiled(targets: Iterable[str]) -> dict[str, re.Pattern[str]]:
    return {target: re.compile(target.removeprefix("re:")) for target in targets if target.startswith("re:")}


_Reading = tuple[OutputLayer | None, str, str | None]
"""One of our layers (or None for another module), a runtime's name for it, and the config group that it finds."""


def misreadings(quantization: Config, model: OutputModel, names: Names, runtime: Runtime) -> Iterator[Obstacle]:
    resolver = Resolver(quantization)
    group_of = {layer: _group_name(number) for number, layers in enumerate(model.groups) for layer in layers}
    labels = {None: "unquantized"} | {group_of[layers[0]]: layers[0].label for layers in model.groups}
    if runtime.name == "transformers":
        readings = _readings_of_transformers(resolver, model, names)
    else:
        readings = _readings_of_server(resolver, model, names, runtime.name)
    for layer, name, taken in readings:
        written = group_of.get(layer) if layer else None
        if taken != written:
            mistake = f"which is {labels[written]} and would be taken for {labels.get(taken, taken)}"
            yield Obstacle(f"{runtime.title} would misread {name}, {mistake}")


def _readings_of_transformers(resolver: Resolver, model: OutputModel, names: Names) -> Iterator[_Reading]:
    """These cover each Auto class. It matches neither Conv1D layers nor experts by their names."""
    for_experts = resolver.transformers_experts()
    for layer in model.layers:
        if layer.reshaped:
            continue
        if layer.role == "expert":
            yield layer, layer.name, for_experts
            continue
        kind = "Embedding" if layer.is_embedding else "Linear"
        for auto_class, own_names in names.by_class.items():
            if name := own_names.get(layer.name):
                yield layer, f"{name} of {auto_class}", resolver.transformers(name, kind)
    for auto_class, others in names.others_by_class.items():
        for name in others:
            yield None, f"{name} of {auto_class}", resolver.transformers(name, "Linear")


def _readings_of_server(resolver: Resolver, model: OutputModel, names: Names, server: str) -> Iterator[_Reading]:
    """A server renames prefixes in its modules and in the config alike, so the files' names stand for its own."""
    resolve = resolver.vllm if server == "vllm" else resolver.sglang
    shards: dict[str, list[str]] = {}
    served = []
    for layer in model.layers:
        parent, is_expert = layer.key.rpartition(".")[0], layer.role == "expert"
        if layer.stacked or (is_expert and not parent.endswith(".0")):  # It asks for the first expert alone.
            continue
        fused = [] if is_expert else [f"{parent}.{leaf}" for leaf in names.fused.get(layer.name, ())]
        for name in fused:
            shards.setdefault(name, []).append(layer.key)
        served += [(layer, name) for name in fused or [layer.key]]
    for layer, name in served:
        is_linear = layer.role != "head" and not layer.is_embedding
        yield layer, name, resolve(name, shards.get(name, ()), is_linear)
    for name in (*names.routers, *names.unloaded):
        yield None, name, resolve(name, (), True)
