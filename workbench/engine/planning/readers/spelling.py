"""A `quantization_config` whose `targets` and `ignore` mean the same to every reader.

Each reader has names of its own for a layer. transformers' Auto classes differ in their prefixes, and servers rename
the files' prefixes and fuse siblings. So targets are patterns without a prefix, and what is ignored is listed under
each of its names. Every reader looks at `ignore` first.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from workbench.checkpoint.plain_experts import with_plain_experts
from workbench.engine.planning.steps import LayerPlan, Steps, by_scheme
from workbench.engine.planning.survey import Survey
from workbench.models.layers import Layer
from workbench.models.skeleton import Skeleton

_ANY_PREFIX = r"re:(?:.*\.)?"
_KNOWN_TO_EVERY_SERVER = ("qkv_proj", "gate_up_proj", "w13")


def spell(steps: Steps, survey: Survey, keys: Iterable[str]) -> dict[str, Any]:
    """`keys` are those of the tensors that will be written."""
    import compressed_tensors

    groups, speller = by_scheme(steps), _Speller(steps, survey)
    plain = [plan for plan in steps.layers.values() if not plan.quantization and plan.layer.role != "embedding"]
    # Readers take the closest match, so the main scheme can claim every Linear that nothing else names.
    by_class = bool(groups) and len(groups[0]) >= len(plain)
    written = {}
    for number, plans in enumerate(groups):
        assert plans[0].quantization
        targets = speller.main_targets(plans, len(groups)) if by_class and not number else speller.targets(plans)
        written[f"group_{number}"] = {**plans[0].quantization.stored.model_dump(mode="json"), "targets": targets}
    formats = Counter(group["format"] for group in written.values() if group["format"] != "dense")
    ignore = [*speller.ignored(plain), *routers(survey.skeleton), *_carried(survey.skeleton)]
    ignore += [name for naming in survey.namings.values() for name in naming.others]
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
    def __init__(self, steps: Steps, survey: Survey) -> None:
        self._namings = survey.namings
        self._fused = survey.fused_names
        self._experts = Counter(layer.block for layer in survey.layers if layer.role == "expert")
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
