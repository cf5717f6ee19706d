"""What a loaded model came from: its files, their compression, and whether its weights have changed since."""

import filecmp
import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.errors import Notice, WorkbenchError
from workbench.formats.compressed_tensors.config import is_wide_float
from workbench.formats.compressed_tensors.decoding import WEIGHT_PARTS
from workbench.formats.dense import (
    activation_tensors,
    dense_tensors,
    model_dtype,
    quantization_config,
    quantized_layers,
)
from workbench.models.activations import Hook, install_hooks, make_hooks
from workbench.models.conversion import Converted, module_keys
from workbench.models.offload import is_pretrained, slots_of
from workbench.models.skeleton import as_transformers_reads, build_skeleton
from workbench.storage.lazy import LazyTensor, Tensors, in_memory
from workbench.storage.side_files import (
    BASE_CARD,
    CARD,
    CONFIG,
    RUN_FILES,
    content_of,
    is_repo_id,
    is_tokenizer_file,
    read_json,
    side_files,
)
from workbench.storage.source import Checkpoint, open_checkpoint

_SAMPLE_ATTRIBUTE = "_workbench_sample"


def is_its_folder(model: Any, checkpoint: Checkpoint) -> bool:
    """Whether every tensor of `checkpoint`, which is that of `model`, is its folder's, in whichever dtype."""
    if checkpoint.folder is None:
        return False
    try:
        own, stored = (build_skeleton(x, like=model) for x in (checkpoint, open_checkpoint(checkpoint.folder)))
        return own.keys.keys() <= stored.keys.keys() and all(_same(own.tensor(x), stored.tensor(x)) for x in own.keys)
    except WorkbenchError:  # The files have changed or gone.
        return False


def remember_values(model: nn.Module) -> None:
    """For a model that we have filled, from files that may not last."""
    setattr(model, _SAMPLE_ATTRIBUTE, _sample(model))


def has_remembered_values(model: nn.Module) -> bool:
    return bool(vars(model).get(_SAMPLE_ATTRIBUTE) == _sample(model))


def without_original(record: bytes) -> bytes:
    """A run record for weights that have changed since: they have no original, and their quality is not known."""
    try:
        found = json.loads(record)
        found["source"]["is_changed"] = True
    except (ValueError, RecursionError, KeyError, TypeError):
        return record
    return json.dumps(found | {"original": None, "measured_against": None, "quality": None}).encode()


def first_rows(tensor: LazyTensor) -> torch.Tensor:
    return tensor.read() if len(tensor.shape) < 2 else tensor.rows(0, min(tensor.height, 2))


def _same(own: LazyTensor, stored: LazyTensor) -> bool:
    return own.shape == stored.shape and all(own.rows(*x).equal(stored.rows(*x).to(own.dtype)) for x in own.spans())


def _sample(model: nn.Module) -> str:
    """Of each tensor's shape and a few of its rows, which any training moves. A wider dtype gives the same."""
    found = hashlib.sha256()
    for name, slot in sorted(slots_of(model).items()):
        found.update(repr((name, slot.spec.shape)).encode())
        if slot.has_values and slot.spec.nbytes:
            rows = first_rows(slot.read())
            found.update(rows.bfloat16().contiguous().view(-1).view(torch.int16).numpy().tobytes())
    return found.hexdigest()


_COMPRESSION_ATTRIBUTE = "_workbench_compression"


@dataclass(frozen=True, repr=False)
class Compression:
    """Plain data on the CPU. It is copied and pickled with the model, but is no part of its state dict."""

    quantization: dict[str, Any] | None
    scales: dict[str, torch.Tensor]
    """Of weights and of activations, by key."""
    extras: dict[str, torch.Tensor]
    """The tensors that the model's class does not load, by key."""
    keys: dict[str, str]
    """What the files call each of the model's names."""
    conversions: list[Any]
    hooks: list[tuple[str, Hook]]
    side_files: dict[str, bytes]

    def has_scales(self, name: str) -> bool:
        """Whether the files stored this weight, with scales of its own."""
        return name in self.keys and f"{self.keys[name]}_scale" in self.scales


def compression_of(model: nn.Module) -> Compression | None:
    return vars(model).get(_COMPRESSION_ATTRIBUTE)


def read_compression(model: nn.Module, checkpoint: Checkpoint, stored: Converted) -> Compression:
    """The state that `model` will have once it holds `stored`. It does not depend on the files afterwards."""
    quantization = quantization_config(checkpoint.config)
    if quantization and (quantization["config_groups"] or quantization.get("kv_cache_scheme")):
        quantization.pop("sparsity_config", None)
        if quantization["config_groups"]:
            quantization["quantization_status"] = "compressed"  # The weights will lie on their grids.
    else:
        quantization = None
    weights = dense_tensors(checkpoint) if stored.unused else {}
    extras = {key: weights[key].read() for key in stored.unused}
    hooks = make_hooks(model, quantization, activation_tensors(checkpoint))
    files = _side_files(checkpoint, compression_of(model))
    return Compression(quantization, scales_of(checkpoint), extras, stored.keys, stored.conversions, hooks, files)


def attach(model: Any, state: Compression) -> None:
    """Put `state` in the place of any earlier one."""
    install_hooks(model, state.hooks)
    if is_pretrained(model):
        model._weight_conversions = state.conversions
    setattr(model, _COMPRESSION_ATTRIBUTE, state)
    remember_values(model)


def scales_of(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """The tensors that go beside dense weights to make a checkpoint's layers "unpacked" ones."""
    layers = quantized_layers(checkpoint)
    found = {key: tensor.read() for key, tensor in activation_tensors(checkpoint).items()}
    for key, layer in layers.items():
        stored = layer.parts["weight_scale"].dtype
        scales = layer.scales(stored if is_wide_float(stored) else model_dtype(checkpoint))
        found |= {f"{key}.{part}": scale for part, scale in scales.items()}
    for key, tensor in checkpoint.tensors.items():  # A tied head may have scales but no weight of its own.
        layer_key, _, part = key.rpartition(".")
        if layers and part in WEIGHT_PARTS[1:] and layer_key not in layers:
            found[key] = tensor.read()
    return found


def _side_files(checkpoint: Checkpoint, earlier: Compression | None) -> dict[str, bytes]:
    """A tokenizer outlasts a checkpoint that has none; the description of earlier weights does not."""
    own = {name: content_of(file) for name, file in side_files(checkpoint.folder).items()}
    has_tokenizer = any(map(is_tokenizer_file, own))

    def is_outdated(name: str) -> bool:
        return name in (*RUN_FILES, CARD, BASE_CARD) or (has_tokenizer and is_tokenizer_file(name))

    return {name: file for name, file in (earlier.side_files if earlier else {}).items() if not is_outdated(name)} | own


def origin_folder(model: Any) -> Path | None:
    """The folder, or the place in the Hub's cache, that `name_or_path` stands for. The network is not used."""
    return next(iter(_possible_origins(model)), None)


def doubts_of_origin(model: Any) -> list[Notice]:
    """transformers does not record which revision it has loaded, and several may have the same weights."""
    folders = _possible_origins(model)
    if all(_same_side_files(folders[0], other) for other in folders[1:]):
        return []
    message = (
        f"Several revisions of {model.name_or_path} are cached, and their weights do not tell which this is. "
        f"The tokenizer and other side files are taken from {folders[0].name[:8]}. "
        "If the model came from another, load it with wb.load(..., revision=...)."
    )
    return [Notice("warning", message)]


def _possible_origins(model: Any) -> list[Path]:
    """Of the revisions in the cache, those whose weights are closest to the model's. The main branch comes first."""
    from huggingface_hub import constants, try_to_load_from_cache
    from huggingface_hub.file_download import repo_folder_name

    if loaded_from := vars(model).get("_workbench_origin"):
        return [loaded_from] if os.path.isdir(loaded_from) else []  # noqa: PTH112 (Never raises.)
    name, configs = str(getattr(model, "name_or_path", None) or ""), []
    if name and os.path.isdir(name):  # noqa: PTH112 (Never raises.)
        configs = [Path(name) / CONFIG]
    elif is_repo_id(name):
        main, repo = try_to_load_from_cache(name, CONFIG), repo_folder_name(repo_id=name, repo_type="model")
        cached = Path(constants.HF_HUB_CACHE, repo).glob(f"snapshots/*/{CONFIG}")
        configs = sorted(cached, key=lambda config: (str(config) != main, config))
    folders = [config.parent.resolve() for config in configs if _kind(config) == model.config.model_type]
    if len(folders) < 2:
        return folders
    shared = {folder: _shared_tensors(model, folder) for folder in folders}
    return [folder for folder in folders if shared[folder] == max(shared.values())]


def _shared_tensors(model: Any, folder: Path) -> int:
    """How many of the model's tensors begin as the folder's do. A merged adapter leaves some of them as they were."""
    try:
        stored = open_checkpoint(folder).tensors
    except WorkbenchError:  # Only its config or its tokenizer was downloaded.
        return -1
    slots = {name: slot for name, slot in slots_of(model).items() if slot.has_values and slot.spec.nbytes}
    count = 0
    for key, name in module_keys(model, stored).items():
        if name in slots and slots[name].spec.shape == stored[key].shape:
            held = first_rows(slots[name].read())
            count += held.equal(first_rows(stored[key]).to(held.dtype))
    return count


def _kind(config: Path) -> str | None:
    try:
        return as_transformers_reads(read_json(config)).get("model_type")
    except WorkbenchError:
        return None


def _same_side_files(first: Path, second: Path) -> bool:
    """Revisions often differ in nothing but their cards."""
    names = {*side_files(first), *side_files(second)} - {CARD}
    return len(filecmp.cmpfiles(first, second, names, shallow=False)[0]) == len(names)


def left_behind(model: Any, folder: Path | None, held: Tensors, is_quantized: bool) -> Tensors:
    """What `from_pretrained` did not keep: tensors that the class has no place for, and the scales of fused experts."""
    if folder is None:
        return {}
    try:
        source = open_checkpoint(folder)
        if as_transformers_reads(source.config).get("architectures") != [type(model).__name__]:
            return {}
        weights = dense_tensors(source)
        all_held = source.tensors.keys() <= held.keys()
        extras = () if all_held else build_skeleton(source, like=model).extra_keys
        scales = scales_of(source) if is_quantized and not all_held else {}
    except WorkbenchError:  # The model is whole without its files, which may have changed or gone since.
        return {}
    found = {key: weights[key] for key in extras if key not in held}
    for key, scale in scales.items():
        layer = key.rpartition(".")[0]
        if (f"{layer}.weight" in held or f"{layer}.weight" in found) and f"{layer}.weight_scale" not in held:
            found[key] = in_memory(scale)
    return found
