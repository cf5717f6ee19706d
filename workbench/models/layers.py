"""A model's blocks, the layers that a recipe can work on, and their names under each Auto class."""

import copy
import re
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn

from workbench.errors import ModelError
from workbench.models.conversion import module_keys
from workbench.models.experts import Experts
from workbench.models.skeleton import Skeleton
from workbench.recipe.matching import Address

Role = Literal["linear", "expert", "router", "head", "embedding", "tower"]
_LEAST_SIDE = 32


@dataclass(frozen=True)
class Layer:
    """A weight matrix of `rows` outputs by `columns` inputs; for a table, entries by their width."""

    name: str
    key: str
    """Its name in the files."""
    block: int | None
    kind: str
    """Its name within its block."""
    role: Role
    rows: int
    columns: int
    dtype: torch.dtype
    transposed: bool
    address: Address
    stacked: bool = False
    """transformers loads it only as a part of one tensor for all experts."""

    @property
    def reshaped(self) -> bool:
        """Whether the model holds it in another shape than the packed formats do."""
        return self.transposed or self.stacked


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's Conv1D is a Linear that keeps its weight as inputs by outputs."""
    return type(module).__name__ == "Conv1D"


def matrix(module: Any) -> torch.Tensor:
    """A view of a layer's weight as outputs by inputs."""
    return module.weight.T if is_transposed(module) else module.weight


def find_blocks(model: Any) -> list[str]:
    """The names of the decoder's repeated blocks: its list of modules that holds the most weights."""
    inside = set(_decoder(model).modules()) - tower_modules(model)
    lists = [(name, m) for name, m in model.named_modules() if type(m) is nn.ModuleList and m in inside and len(m)]
    if not lists:
        raise ModelError(f"{type(model).__name__} has no list of blocks, so it cannot be compressed block by block.")
    name, blocks = max(lists, key=lambda entry: sum(parameter.numel() for parameter in entry[1].parameters()))
    return [f"{name}.{index}" for index in range(len(blocks))]


def addresses(skeleton: Skeleton) -> dict[str, Address]:
    """How a recipe can name each module."""
    found: dict[str, Address] = {}
    head = skeleton.model.get_output_embeddings()
    for name, module in skeleton.model.named_modules():
        if not name:
            continue
        parent = found.get(name.rpartition(".")[0])
        key = skeleton.keys.get(f"{name}.weight", name).removesuffix(".weight")
        classes = {base.__name__ for base in type(module).__mro__} - {"Module", "object"}
        classes |= {"lm_head"} if module is head else set()  # Recipes call it that, whatever the model does.
        found[name] = Address(
            names=tuple(dict.fromkeys((name, key))),
            classes=frozenset(classes | {"Linear"} if is_transposed(module) else classes),
            ancestor_classes=parent.classes | parent.ancestor_classes if parent else frozenset(),
        )
    return found


def find_layers(skeleton: Skeleton, blocks: list[str], named: dict[str, Address]) -> list[Layer]:
    model = skeleton.model
    roles = _roles(model)
    block_list = blocks[0].rpartition(".")[0] + "."
    stacked = {matrix for key, shape in skeleton.stacks.items() for matrix in shape.matrices(key)}
    layers = []
    for name, module in model.named_modules():
        if not is_layer(module) or f"{name}.weight" not in skeleton.keys:
            continue
        index, _, kind = name.removeprefix(block_list).partition(".") if name.startswith(block_list) else ("", "", name)
        rows, columns = matrix(module).shape
        layers.append(
            Layer(
                name=name,
                key=named[name].names[-1],
                block=int(index) if index else None,
                kind=kind,
                role=roles.get(module, "linear"),
                rows=rows,
                columns=columns,
                dtype=skeleton.tensor(f"{name}.weight").dtype,
                transposed=is_transposed(module),
                address=named[name],
                stacked=skeleton.keys[f"{name}.weight"] in stacked,
            )
        )
    return layers


def tied_layers(skeleton: Skeleton, layers: list[Layer]) -> tuple[Layer, Layer] | None:
    """The embedding table and the head, if they are one tensor and the files keep it under the table's name."""
    by_key = {f"{layer.key}.weight": layer for layer in layers}
    pairs = ((by_key.get(stored), by_key.get(key)) for key, stored in skeleton.ties.items())
    return next(((x, y) for x, y in pairs if x and y and (x.role, y.role) == ("embedding", "head")), None)


def tower_modules(model: Any) -> set[nn.Module]:
    """What a multimodal model has beside its language model. Text never reaches these."""
    config, decoder = model.config, _decoder(model)
    text = config.get_text_config()
    if text is not config and decoder is not model:
        language = {*decoder.modules(), model.get_output_embeddings()}
        return {module for module in model.modules() if language.isdisjoint(module.modules())}
    # Here the towers lie inside the language model. They have configs of their own, and their projectors are named so.
    others = {type(getattr(config, name, None)) for name in config.sub_configs} - {type(text), type(None)}
    unlisted = {name: m for name, m in model.named_modules() if others and not re.search(r"\.\d+(\.|$)", name)}
    towers = [module for module in unlisted.values() if type(getattr(module, "config", None)) in others]
    towers += [module for name, module in unlisted.items() if towers and re.search("visual|vision|image|audio", name)]
    return {inner for tower in towers for inner in tower.modules()}


def loose_matrices(model: Any) -> list[str]:
    """Weight matrices in the blocks that are no layer's, so that no recipe reaches them. Routers are not counted."""
    roles = _roles(model)
    return [
        name
        for block in find_blocks(model)
        for owner, module in model.get_submodule(block).named_modules(prefix=block)
        if not is_layer(module) and roles.get(module) != "router"
        for name, parameter in module.named_parameters(owner, recurse=False)
        if parameter.dim() > 1 and min(parameter.shape[-2:]) >= _LEAST_SIDE and not name.endswith("bias")
    ]


def is_layer(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | nn.Embedding) or is_transposed(module)


def _decoder(model: Any) -> Any:
    """Some models call their head `decoder`."""
    found = model.get_decoder()
    return model if is_layer(found) else found


def _roles(model: Any) -> dict[nn.Module, Role]:
    roles: dict[nn.Module, Role] = {}
    for module in model.modules():
        children = dict(module.named_children())
        for name, child in children.items():
            if "router" in name or ("experts" in children and "gate" in name):
                roles |= dict.fromkeys(child.modules(), "router")
        if isinstance(module, Experts):
            roles |= dict.fromkeys(module.modules(), "expert")
        if isinstance(module, nn.Embedding):
            roles[module] = "embedding"
    roles |= dict.fromkeys(tower_modules(model), "tower")
    roles[model.get_output_embeddings()] = "head"
    return roles


_SAME_TASK = ("AutoModel", "AutoModelForCausalLM", "AutoModelForImageTextToText")
_NEW_HEAD = ("AutoModelForSequenceClassification", "AutoModelForTokenClassification", "AutoModelForQuestionAnswering")


@dataclass(frozen=True)
class Naming:
    names: dict[str, str] = field(default_factory=dict)
    """By our name for the layer. A class that lacks a layer has no entry for it."""
    others: list[str] = field(default_factory=list)
    """Its Linear modules that are none of our layers, such as a pooler or a classifier's new head."""


def auto_names(skeleton: Skeleton, layers: list[Layer]) -> dict[str, Naming]:
    """By the class: the skeleton's own, and those that the Auto classes give for its config."""
    import transformers

    model, config = skeleton.model, skeleton.model.config
    found = {type(model).__name__: _naming(model, {layer.name: layer.name for layer in layers})}
    for auto in (*_SAME_TASK, *_NEW_HEAD):
        mapping = getattr(transformers, auto)._model_mapping
        if type(config) in mapping and isinstance(other := mapping[type(config)], type) and other.__name__ not in found:
            found[other.__name__] = _naming_in(other, config, layers, auto in _NEW_HEAD)
    return found


def _naming_in(model_class: Any, config: Any, layers: list[Layer], has_new_head: bool) -> Naming:
    is_of_text = model_class.config_class is config.sub_configs.get("text_config")
    try:
        with torch.device("meta"):
            model = model_class._from_config(copy.deepcopy(config.get_text_config() if is_of_text else config))
    except Exception:  # A class that cannot be built from this config reads no checkpoint of it.
        return Naming()
    layers = [layer for layer in layers if layer.role != "expert"]
    names, state = module_keys(model, (f"{layer.key}.weight" for layer in layers)), model.state_dict()
    renamed = ((layer.name, names[f"{layer.key}.weight"]) for layer in layers)
    naming = _naming(model, {ours: theirs.removesuffix(".weight") for ours, theirs in renamed if theirs in state})
    if has_new_head and not naming.names:  # Its body has another prefix, so it finds none of the source's weights.
        return Naming()
    return naming


def _naming(model: nn.Module, names: dict[str, str]) -> Naming:
    known = set(names.values())
    linears = (name for name, module in model.named_modules() if isinstance(module, nn.Linear))
    return Naming(names, [name for name in linears if name not in known])
