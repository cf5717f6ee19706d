"""Writing a `quantization_config` that means the same to every reader, and proving that it does."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from workbench.formats.compressed_tensors.config import PLAIN_EXPERTS, with_plain_experts
from workbench.models.layers import Layer
from workbench.models.skeleton import Skeleton
from workbench.planning.layer_plan import LayerPlan, Steps, by_scheme
from workbench.planning.model_info import ModelInfo

UNRESOLVED = "no scheme that it can settle on"
"""In place of a group, where the reader would raise."""


class Resolver:
    """Each method returns the name of a config group, or None if the reader leaves the layer unquantized."""

    def __init__(self, quantization: dict[str, Any]) -> None:
        self._groups: dict[str, dict[str, Any]] = quantization["config_groups"]
        self._group_of = {target: name for name, group in self._groups.items() for target in group["targets"]}
        self._order = {target: number for number, target in enumerate(self._group_of)}
        self._patterns = _compiled(self._group_of)
        self._ignored, self._ignored_patterns = set(quantization["ignore"]), _compiled(quantization["ignore"])

    def transformers(self, name: str, kind: str) -> str | None:
        """compressed-tensors takes a name before a pattern, and a pattern before the class."""
        if self._ignores(name):
            return None
        found = [name] * (name in self._group_of) or sorted(self._matching(name)) or [kind]
        return self._group_of.get(found[0])

    def transformers_experts(self) -> str | None:
        """It decodes the experts of all blocks by one group, whatever that group's patterns match."""
        targets = {name: group["targets"] for name, group in self._groups.items()}
        naming = (name for name in targets if any(x.startswith("re:") and "experts" in x for x in targets[name]))
        by_class = (name for name in targets if not all(x.startswith("re:") for x in targets[name]))
        found = next(naming, None) or next(by_class, None) or next(iter(targets), UNRESOLVED)
        return None if found == PLAIN_EXPERTS else found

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
        if (found := self._first(name)) or not is_linear or not self._group_of:
            return found
        by_shard = {self._first(shard) for shard in shards}
        return self._group_of.get("Linear") or (by_shard.pop() if len(by_shard) == 1 else None) or UNRESOLVED

    def _ignores(self, name: str) -> bool:
        return name in self._ignored or any(pattern.match(name) for pattern in self._ignored_patterns.values())

    def _matching(self, name: str) -> Iterator[str]:
        return (target for target, pattern in self._patterns.items() if pattern.match(name))

    def _first(self, name: str) -> str | None:
        """Servers take the targets in the config's order."""
        found = [*self._matching(name), *[name] * (name in self._group_of)]
        return self._group_of[min(found, key=self._order.__getitem__)] if found else None


def _compiled(targets: Iterable[str]) -> dict[str, re.Pattern[str]]:
    return {target: re.compile(target.removeprefix("re:")) for target in targets if target.startswith("re:")}


# A `quantization_config` whose `targets` and `ignore` mean the same to every reader.
#
# Each reader has names of its own for a layer. transformers' Auto classes differ in their prefixes, and servers rename
# the files' prefixes and fuse siblings. So targets are patterns without a prefix, and what is ignored is listed under
# each of its names. Every reader looks at `ignore` first.


_ANY_PREFIX = r"re:(?:.*\.)?"
_KNOWN_TO_EVERY_SERVER = ("qkv_proj", "gate_up_proj", "w13")


def spell(steps: Steps, info: ModelInfo, keys: Iterable[str]) -> dict[str, Any]:
    """`keys` are those of the tensors that will be written."""
    import compressed_tensors

    groups, speller = by_scheme(steps), _Speller(steps, info)
    plain = [plan for plan in steps.layers.values() if not plan.quantization and plan.layer.role != "embedding"]
    # Readers take the closest match, so the main scheme can claim every Linear that nothing else names.
    by_class = bool(groups) and len(groups[0]) >= len(plain)
    written = {}
    for number, plans in enumerate(groups):
        assert plans[0].quantization
        targets = speller.main_targets(plans, len(groups)) if by_class and not number else speller.targets(plans)
        written[f"group_{number}"] = {**plans[0].quantization.stored.model_dump(mode="json"), "targets": targets}
    formats = Counter(group["format"] for group in written.values() if group["format"] != "dense")
    ignore = [*speller.ignored(plain), *routers(info.skeleton), *_carried(info.skeleton)]
    ignore += [name for naming in info.namings.values() for name in naming.others]
    quantization = {
        "quant_method": "compressed-tensors",
        "format": next(iter(formats), "dense") if len(formats) < 2 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": written,
        "ignore": list(dict.fromkeys(ignore)),
        "kv_cache_scheme": steps.cache.args.stored().model_dump(mode="json") if steps.cache else None,
        "version": compressed_tensors.__version__,
    }
    return with_plain_experts(quantization, keys)


class _Speller:
    def __init__(self, steps: Steps, info: ModelInfo) -> None:
        self._namings = info.namings
        self._fused = info.fused_names
        self._experts = Counter(layer.block for layer in info.layers if layer.role == "expert")
        # A tower's blocks may be called like the language model's, which matters once it is not ignored.
        self._needs_prefixes = any(plan.quantization and plan.layer.role == "tower" for plan in steps.layers.values())

    def main_targets(self, plans: list[LayerPlan], schemes: int) -> list[str]:
        """To servers a head is no Linear. Of several schemes, transformers gives experts the one that names them."""
        roles = ("embedding", "head", "expert") if schemes > 1 else ("embedding", "head")
        return ["Linear", *self.targets([plan for plan in plans if plan.layer.role in roles])]

    def targets(self, plans: list[LayerPlan]) -> list[str]:
        patterns, layers = self._whole_experts([plan.layer for plan in plans])
        names: list[str] = []
        blocks: dict[tuple[str, str], set[int]] = {}
        for layer in layers:
            for name in self._names(layer, self._fused.get(layer.name, ())):
                place = _in_block(name, layer.block)
                if place and layer.block is not None and not (self._needs_prefixes and layer.role != "expert"):
                    # transformers takes any pattern with that word in it for one of its fused experts.
                    kind = re.escape(place[1]).replace("experts", "experts" if layer.role == "expert" else "expert[s]")
                    blocks.setdefault((place[0], kind), set()).add(layer.block)
                else:
                    names.append(name)
        return [*dict.fromkeys(names), *patterns, *_patterns(blocks)]

    def ignored(self, plans: list[LayerPlan]) -> list[str]:
        patterns, layers = self._whole_experts([plan.layer for plan in plans])
        names = []
        for layer in layers:
            fused = [leaf for leaf in self._fused.get(layer.name, ()) if leaf not in _KNOWN_TO_EVERY_SERVER]
            names += self._names(layer, fused)
        return names + patterns

    def _names(self, layer: Layer, fused: Iterable[str]) -> list[str]:
        names = dict.fromkeys(
            [*layer.address.names, *filter(None, (x.names.get(layer.name) for x in self._namings.values()))]
        )
        return [*names, *(f"{name.rpartition('.')[0]}.{leaf}" for leaf in fused for name in names)]

    def _whole_experts(self, layers: list[Layer]) -> tuple[list[str], list[Layer]]:
        """Patterns for the blocks all of whose experts are among `layers`, and the other layers."""
        counts = Counter(layer.block for layer in layers if layer.role == "expert")
        whole = {x.block: x for x in layers if x.role == "expert" and counts[x.block] == self._experts[x.block]}
        whole.pop(None, None)
        blocks: dict[tuple[str, str], set[int]] = {}
        for block, layer in whole.items():
            for place in filter(None, (_in_block(name, block) for name in self._names(layer, ()))):
                container = re.split(r"\.\d+(?:\.|$)", place[1])[0]
                blocks.setdefault((place[0], re.escape(container) + r"(?:\..*)?"), set()).add(block or 0)
        return list(_patterns(blocks)), [x for x in layers if x.role != "expert" or x.block not in whole]


def _in_block(name: str, block: int | None) -> tuple[str, str] | None:
    """What the list of blocks is called, and the name within the block."""
    before, found, kind = name.partition(f".{block}.")
    return (before.rpartition(".")[2], kind) if found else None


def _patterns(blocks: dict[tuple[str, str], set[int]]) -> Iterator[str]:
    """One for all the kinds of layer that are in the same blocks."""
    kinds: dict[tuple[int, ...], list[tuple[str, str]]] = {}
    for place, numbers in blocks.items():
        kinds.setdefault(tuple(sorted(numbers)), []).append(place)
    for indices, places in kinds.items():
        lists, names = ("|".join(dict.fromkeys(part)) for part in zip(*places, strict=True))
        yield rf"{_ANY_PREFIX}(?:{lists})\.(?:{'|'.join(map(str, indices))})\.(?:{names})$"


def routers(skeleton: Skeleton) -> list[str]:
    """transformers gives routers classes of their own, but to servers they are Linear."""
    modules = dict(skeleton.model.named_modules())
    siblings = [name for name in modules if f"{name.rpartition('.')[0]}.experts" in modules]
    found = [
        name for name in siblings if f"{name}.weight" in skeleton.keys and "Linear" not in type(modules[name]).__name__
    ]
    return [spelling for name in found for spelling in (name, skeleton.key_of(name))]


def carried_matrices(skeleton: Skeleton) -> list[str]:
    """The layers that transformers does not load and a server may, such as those that predict further tokens."""
    keys = (key for key in skeleton.extra_keys if len(skeleton.weights[key].shape) > 1)
    return [key.removesuffix(".weight") for key in keys]


def _carried(skeleton: Skeleton) -> Iterator[str]:
    """For each, the outermost module that holds nothing of the model's own."""
    if not (carried := carried_matrices(skeleton)):
        return
    own = {key[:end] for key in skeleton.keys.values() for end, letter in enumerate(key) if letter == "."}
    for name in carried:
        above = (name[:end] for end, letter in enumerate(name) if letter == ".")
        root = next((module for module in above if module not in own), None)
        yield name if root is None else rf"re:{re.escape(root)}\..*"


class Proof:
    """Each method yields what its reader would get wrong."""

    def __init__(self, steps: Steps, info: ModelInfo, quantization: dict[str, Any]) -> None:
        self._info, self._resolver = info, Resolver(quantization)
        numbered = enumerate(by_scheme(steps))
        self._groups = {plan.layer.name: f"group_{number}" for number, plans in numbered for plan in plans}
        self._labels = {self._groups[name]: x.quantization.label for name, x in steps.layers.items() if x.quantization}

    def transformers(self) -> Iterator[str]:
        """Under each Auto class. It matches neither Conv1D layers nor experts by their names."""
        for layer in self._info.layers:
            kind = "Embedding" if "Embedding" in layer.address.classes else "Linear"
            if layer.reshaped:
                continue
            if layer.role == "expert":
                yield from self._misread(layer.name, layer.name, self._resolver.transformers_experts())
                continue
            for auto, naming in self._info.namings.items():
                if name := naming.names.get(layer.name):
                    yield from self._misread(layer.name, f"{name} of {auto}", self._resolver.transformers(name, kind))
        for auto, naming in self._info.namings.items():
            for name in naming.others:
                yield from self._misread("", f"{name} of {auto}", self._resolver.transformers(name, "Linear"))

    def server(self, runtime: str) -> Iterator[str]:
        """It renames prefixes in its modules and in the config alike, so the files' names stand for its own."""
        resolve, skeleton = getattr(self._resolver, runtime), self._info.skeleton
        fused, shards = self._info.fused_names, dict[str, list[str]]()
        served = []
        for layer in (layer for layer in self._info.layers if not layer.stacked):
            parent = layer.key.rpartition(".")[0]
            if layer.role == "expert" and not parent.endswith(".0"):  # It asks for the first expert alone.
                continue
            names = [f"{parent}.{leaf}" for leaf in fused.get(layer.name, ()) if layer.role != "expert"]
            for name in names:
                shards.setdefault(name, []).append(layer.key)
            served += [(layer, name) for name in names or [layer.key]]
        for layer, name in served:
            is_linear = layer.role != "head" and "Embedding" not in layer.address.classes
            yield from self._misread(layer.name, name, resolve(name, shards.get(name, ()), is_linear))
        for name in (*routers(skeleton), *carried_matrices(skeleton)):
            yield from self._misread(name, name, resolve(name, (), True))

    def _misread(self, layer: str, name: str, found: str | None) -> Iterator[str]:
        if found != (wanted := self._groups.get(layer)):
            taken, written = (self._labels.get(group or "", group or "unquantized") for group in (found, wanted))
            yield f"{name}, which is {written} and would be taken for {taken}"
