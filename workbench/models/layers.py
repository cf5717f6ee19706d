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
from workbench.models.skeleton import Skeleton, empty_model
from workbench.recipe.matching import Address

Role = Literal["linear", "expert", "router", "head", "embedding", "tower"]

_SMALLEST_MATRIX_SIDE = 32
_SAME_TASK = (
    *("AutoModel", "AutoModelForCausalLM", "AutoModelForImageTextToText"),
    *("AutoModelForSeq2SeqLM", "AutoModelForSpeechSeq2Seq"),
)
_NEW_HEAD = ("AutoModelForSequenceClassification", "AutoModelForTokenClassification", "AutoModelForQuestionAnswering")


@dataclass(frozen=True)
class Layer:
    """A weight matrix of `rows` outputs by `columns` inputs. An embedding has a row for each token."""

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
    """Whether transformers loads it only as a part of one tensor for all experts."""

    @property
    def is_embedding(self) -> bool:
        """It is also true in a tower."""
        return "Embedding" in self.address.classes

    @property
    def reshaped(self) -> bool:
        """Whether the model holds it in another shape than the packed formats do."""
        return self.transposed or self.stacked


def is_layer(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | nn.Embedding) or is_transposed(module)


def is_transposed(module: nn.Module) -> bool:
    """Whether it is GPT-2's Conv1D, a Linear that keeps its weight as inputs by outputs."""
    return type(module).__name__ == "Conv1D"


def matrix(module: Any) -> torch.Tensor:
    """A view of a layer's weight as outputs by inputs."""
    return module.weight.T if is_transposed(module) else module.weight


def find_blocks(model: Any) -> list[str]:
    """The names of the blocks, in the order in which they run. An encoder's come before its decoder's."""
    return [*encoder_blocks(model), *_blocks_in(model, _decoder(model))]


def encoder_blocks(model: Any) -> list[str]:
    """Those of an encoder whose output a decoder reads. Any other model has none."""
    return _blocks_in(model, model.get_encoder()) if model.config.is_encoder_decoder else []


def _blocks_in(model: Any, stack: nn.Module) -> list[str]:
    """The members of its ModuleList with the most weights."""
    inside = set(stack.modules()) - tower_modules(model)
    sizes = {
        name: sum(parameter.numel() for parameter in module.parameters())
        for name, module in model.named_modules()
        if type(module) is nn.ModuleList and module in inside and len(module)
    }
    if not sizes:
        raise ModelError(f"{type(model).__name__} has no list of blocks, so it cannot be compressed block by block.")
    name = max(sizes, key=sizes.__getitem__)
    return [f"{name}.{index}" for index in range(len(model.get_submodule(name)))]


def find_addresses(skeleton: Skeleton) -> dict[str, Address]:
    """The names and classes by which a recipe can target each module."""
    addresses: dict[str, Address] = {}
    heads = _heads(skeleton.model)
    for name, module in skeleton.model.named_modules():
        if not name:
            continue
        key = skeleton.keys.get(f"{name}.weight", name).removesuffix(".weight")
        classes = {base.__name__ for base in type(module).__mro__} - {"Module", "object"}
        if module in heads:
            classes.add("lm_head")  # Recipes call it that, whatever the model does.
        if is_transposed(module):
            classes.add("Linear")
        parent = addresses.get(name.rpartition(".")[0])
        addresses[name] = Address(
            names=tuple(dict.fromkeys((name, key))),
            classes=frozenset(classes),
            ancestor_classes=parent.classes | parent.ancestor_classes if parent else frozenset(),
        )
    return addresses


def find_layers(skeleton: Skeleton, blocks: list[str], addresses: dict[str, Address]) -> list[Layer]:
    """Every layer whose weight is stored, in the model's order."""
    roles = _roles(skeleton.model)
    places = {
        inner: (index, inner.removeprefix(f"{block}."))
        for index, block in enumerate(blocks)
        for inner, _ in skeleton.model.get_submodule(block).named_modules(prefix=block)
    }
    stacked = {matrix for key, shape in skeleton.stacks.items() for matrix in shape.matrices(key)}
    layers = []
    for name, module in skeleton.model.named_modules():
        if not is_layer(module) or f"{name}.weight" not in skeleton.keys:
            continue
        block, kind = places.get(name, (None, name))
        rows, columns = matrix(module).shape
        layer = Layer(
            name=name,
            key=addresses[name].names[-1],
            block=block,
            kind=kind,
            role=roles.get(module, "linear"),
            rows=rows,
            columns=columns,
            dtype=skeleton.tensor(f"{name}.weight").dtype,
            transposed=is_transposed(module),
            address=addresses[name],
            stacked=skeleton.keys[f"{name}.weight"] in stacked,
        )
        layers.append(layer)
    return layers


def tied_layers(skeleton: Skeleton, layers: list[Layer]) -> tuple[Layer, Layer] | None:
    """The embedding and the head, if they are one tensor and the files keep it under the embedding's key."""
    by_key = {f"{layer.key}.weight": layer for layer in layers}
    for key, stored_key in skeleton.ties.items():
        embedding, head = by_key.get(stored_key), by_key.get(key)
        if embedding and head and (embedding.role, head.role) == ("embedding", "head"):
            return embedding, head
    return None


def tower_modules(model: Any) -> set[nn.Module]:
    """The modules that a multimodal model has beside its language model. Text never reaches these."""
    config, decoder = model.config, _decoder(model)
    text_config = config.get_text_config()
    if text_config is not config and decoder is not model and not config.is_encoder_decoder:
        language = {*decoder.modules(), model.get_output_embeddings()}
        return {module for module in model.modules() if language.isdisjoint(module.modules())}

    # Any towers lie inside the language model. They have configs of their own, and their projectors are named for them.
    tower_configs = {type(getattr(config, name, None)) for name in config.sub_configs} - {type(text_config), type(None)}
    if not tower_configs:
        return set()
    outside_lists = {name: module for name, module in model.named_modules() if not re.search(r"\.\d+(\.|$)", name)}
    towers = [module for module in outside_lists.values() if type(getattr(module, "config", None)) in tower_configs]
    if towers or config.is_encoder_decoder:
        towers *= not config.is_encoder_decoder  # Its encoder may have a config of its own.
        towers += [module for name, module in outside_lists.items() if re.search("visual|vision|image|audio", name)]
    return {module for tower in towers for module in tower.modules()}


def tower_names(model: Any) -> list[str]:
    """The outermost of `tower_modules`."""
    towers = tower_modules(model)
    names = {name for name, module in model.named_modules() if module in towers}
    return sorted(name for name in names if name.rpartition(".")[0] not in names)


def loose_matrices(model: Any) -> list[str]:
    """The weight matrices in the blocks that belong to no layer or router, so that no recipe reaches them."""
    roles = _roles(model)
    return [
        name
        for block in find_blocks(model)
        for owner, module in model.get_submodule(block).named_modules(prefix=block)
        if not is_layer(module) and roles.get(module) != "router"
        for name, parameter in module.named_parameters(owner, recurse=False)
        if parameter.dim() > 1 and min(parameter.shape[-2:]) >= _SMALLEST_MATRIX_SIDE and not name.endswith("bias")
    ]


def _decoder(model: Any) -> Any:
    decoder = model.get_decoder()
    return model if is_layer(decoder) else decoder  # Some models call their head `decoder`.


def _roles(model: Any) -> dict[nn.Module, Role]:
    """The role of each module that is not a plain "linear" one."""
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
    return roles | dict.fromkeys(_heads(model), "head")


def _heads(model: Any) -> set[nn.Module]:
    """The layers that turn the last hidden states into a task's outputs. A classifier may have several."""
    heads = set(filter(None, [model.get_output_embeddings()]))
    if model.can_generate():
        return heads
    body = set(model.base_model.modules()) - set((getattr(model.base_model, "pooler", None) or nn.Module()).modules())
    return heads | {module for module in model.modules() if isinstance(module, nn.Linear) and module not in body}


@dataclass(frozen=True)
class Naming:
    """What one model class calls the layers of a checkpoint."""

    names: dict[str, str] = field(default_factory=dict)
    """By the skeleton's name for the layer. A layer that the class lacks has no entry."""
    others: list[str] = field(default_factory=list)
    """Its Linear modules that are none of the checkpoint's layers, such as a pooler or a classifier's new head."""

    @classmethod
    def of(cls, model: nn.Module, names: dict[str, str]) -> "Naming":
        known = set(names.values())
        linears = (name for name, module in model.named_modules() if isinstance(module, nn.Linear))
        return cls(names, [name for name in linears if name not in known])


def find_namings(skeleton: Skeleton, layers: list[Layer]) -> dict[str, Naming]:
    """The naming of the skeleton's class and of each class that an Auto class gives for its config, by class name."""
    import transformers

    model, config = skeleton.model, skeleton.model.config
    namings = {type(model).__name__: Naming.of(model, {layer.name: layer.name for layer in layers})}
    for auto in (*_SAME_TASK, *_NEW_HEAD):
        mapping = getattr(transformers, auto)._model_mapping
        is_half = auto == "AutoModelForCausalLM" and (config.is_encoder_decoder or not model.can_generate())
        if type(config) not in mapping or is_half:
            continue
        cls = mapping[type(config)]
        if isinstance(cls, type) and cls.__name__ not in namings:
            naming = _naming_in(cls, config, layers)
            # A class whose body has another prefix finds none of the weights, so it is no reader of this checkpoint.
            namings[cls.__name__] = naming if naming.names or auto in _SAME_TASK else Naming()
    return namings


def _naming_in(cls: Any, config: Any, layers: list[Layer]) -> Naming:
    if cls.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    try:
        model = empty_model(cls, copy.deepcopy(config), config.name_or_path)
    except ModelError:  # A class that cannot be built from this config reads no checkpoint of it.
        return Naming()
    ours = {f"{layer.key}.weight": layer.name for layer in layers if layer.role != "expert"}
    state = model.state_dict()
    theirs = module_keys(model, ours)
    return Naming.of(model, {ours[key]: name.removesuffix(".weight") for key, name in theirs.items() if name in state})
