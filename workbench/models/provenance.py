"""What a loaded model came from: its files, their compression, and whether its weights have changed since."""

import filecmp
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.errors import Notice, WorkbenchError
from workbench.formats.compressed_tensors.config import quantization_config
from workbench.formats.compressed_tensors.layers import WEIGHT_PARTS
from workbench.formats.config import is_wide_float, model_dtype
from workbench.formats.reading import activation_tensors, block_format_of, dense_tensors, quantized_layers
from workbench.models.adapters.opening import open_source
from workbench.models.conversion import Converted, module_keys
from workbench.models.fake_quant import Hook, install_hooks, make_hooks
from workbench.models.offload import Slot, is_pretrained, slots_of
from workbench.models.skeleton import as_transformers_reads, build_skeleton
from workbench.storage.adapter import Merge
from workbench.storage.lazy import LazyTensor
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
    without_run,
)
from workbench.storage.source import Checkpoint, carried_files, open_weights


@dataclass(frozen=True, repr=False)
class Compression:
    """What a dense model needs to be saved again as the checkpoint that it was loaded from.

    It is plain data on the CPU. It is copied and pickled with the model, but is no part of the state dict.
    """

    quantization: dict[str, Any] | None
    scales: dict[str, torch.Tensor]
    """Those of weights and of activations, by key."""
    extras: dict[str, torch.Tensor]
    """The tensors that the model's class does not load, by key."""
    keys: dict[str, str]
    """The key of each of the model's names."""
    conversions: list[Any]
    hooks: list[tuple[str, Hook]]
    side_files: dict[str, bytes]

    def has_scales(self, name: str) -> bool:
        """Whether the files stored this weight with scales of its own."""
        return name in self.keys and f"{self.keys[name]}_scale" in self.scales


def read_compression(model: nn.Module, checkpoint: Checkpoint, stored: Converted) -> Compression:
    """What to attach to `model` once it holds `stored`. The result does not depend on the files."""
    quantization = quantization_config(checkpoint.config)
    if quantization and (quantization["config_groups"] or quantization.get("kv_cache_scheme")):
        quantization.pop("sparsity_config", None)
        if quantization["config_groups"]:
            quantization["quantization_status"] = "compressed"  # The weights will lie on their grids.
    else:
        quantization = None
    weights = dense_tensors(checkpoint) if stored.unused else {}
    return Compression(
        quantization=quantization,
        extras={key: weights[key].read() for key in stored.unused},
        keys=stored.keys,
        conversions=stored.conversions,
        hooks=make_hooks(model, quantization, activation_tensors(checkpoint)),
        side_files=_updated_side_files(checkpoint, compression_of(model)),
        scales=scales_of(checkpoint),
    )


def scales_of(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """The scales and zero points of a checkpoint, by key, in the form that goes beside dense weights."""
    layers = quantized_layers(checkpoint)
    scales = {key: tensor.read() for key, tensor in activation_tensors(checkpoint).items()}
    for key, layer in layers.items():
        stored = layer.parts["weight_scale"].dtype
        parts = layer.scales(stored if is_wide_float(stored) else model_dtype(checkpoint))
        scales |= {f"{key}.{part}": scale for part, scale in parts.items()}
    for key, tensor in checkpoint.tensors.items():  # A tied head may have scales but no weight of its own.
        layer_key, _, part = key.rpartition(".")
        if layers and part in WEIGHT_PARTS[1:] and layer_key not in layers:
            scales[key] = tensor.read()
    return scales


def _updated_side_files(checkpoint: Checkpoint, earlier: Compression | None) -> dict[str, bytes]:
    """A model keeps its tokenizer if the checkpoint has none, but never the description of its earlier weights."""
    new = {name: content_of(file) for name, file in carried_files(checkpoint.folder).items()}
    if block_format_of(checkpoint):  # The model will be saved dense, which the run's record does not describe.
        new = without_run(new)
    has_tokenizer = any(map(is_tokenizer_file, new))

    def is_outdated(name: str) -> bool:
        return name in (*RUN_FILES, CARD, BASE_CARD) or (has_tokenizer and is_tokenizer_file(name))

    return {name: file for name, file in (earlier.side_files if earlier else {}).items() if not is_outdated(name)} | new


def attach(model: Any, compression: Compression) -> None:
    """Record the compression of the weights that the model holds now, in place of any earlier one."""
    install_hooks(model, compression.hooks)
    if is_pretrained(model):
        model._weight_conversions = compression.conversions
    model._workbench_compression = compression
    model._workbench_fingerprint = _fingerprint(model)


def compression_of(model: nn.Module) -> Compression | None:
    return vars(model).get("_workbench_compression")


def merge_of(model: nn.Module) -> Merge | None:
    """The adapter and the base that `wb.load` made the model from."""
    return vars(model).get("_workbench_merge")


def is_unchanged(model: nn.Module) -> bool:
    """Whether the model still has the weights that it had at `attach`. The files need not exist any more."""
    return bool(vars(model).get("_workbench_fingerprint") == _fingerprint(model))


def _fingerprint(model: nn.Module) -> str:
    """A hash of each tensor's shape and first rows, which any training moves. A wider dtype gives the same hash."""
    digest = hashlib.sha256()
    for name, slot in sorted(slots_of(model).items()):
        digest.update(repr((name, slot.spec.shape)).encode())
        if _is_readable(slot):
            rows = _first_rows(slot.read())
            digest.update(rows.bfloat16().contiguous().view(-1).view(torch.int16).numpy().tobytes())
    return digest.hexdigest()


def _is_readable(slot: Slot) -> bool:
    return slot.has_values and slot.spec.nbytes > 0


def _first_rows(tensor: LazyTensor) -> torch.Tensor:
    return tensor.read() if len(tensor.shape) < 2 else tensor.rows(0, min(tensor.height, 2))


def is_its_folder(model: Any, checkpoint: Checkpoint) -> bool:
    """Whether a model, whose view `checkpoint` is, still has exactly the tensors of its folder, in whichever dtype."""
    if checkpoint.source is None:
        return False
    try:
        held = build_skeleton(checkpoint, like=model)
        stored = build_skeleton(open_source(checkpoint.source), like=model)
        return all(name in stored.keys and _is_cast_of(held.tensor(name), stored.tensor(name)) for name in held.keys)
    except WorkbenchError:  # The files have changed or gone.
        return False


def _is_cast_of(held: LazyTensor, stored: LazyTensor) -> bool:
    if held.shape != stored.shape:
        return False
    return all(held.rows(*span).equal(stored.rows(*span).to(held.dtype)) for span in held.spans())


def origin_folder(model: Any) -> Path | None:
    """The folder, or the snapshot in the Hub's cache, that a model's `name_or_path` stands for. This stays offline."""
    return next(iter(_possible_origins(model)), None)


def origin_warnings(model: Any) -> list[Notice]:
    """A warning if the model may come from any of several cached revisions whose side files differ."""
    folders = _possible_origins(model)
    if all(_have_same_side_files(folders[0], other) for other in folders[1:]):
        return []
    message = (
        f"Several revisions of {model.name_or_path} are cached, and their weights do not tell which this is. "
        f"The tokenizer and other side files are taken from {folders[0].name[:8]}. "
        "If the model came from another, load it with wb.load(..., revision=...)."
    )
    return [Notice("warning", message)]


def _possible_origins(model: Any) -> list[Path]:
    """transformers does not record the revision that it loaded, so these are the folders with the closest weights."""
    if loaded_from := vars(model).get("_workbench_origin"):
        return [loaded_from] if os.path.isdir(loaded_from) else []  # noqa: PTH112 (Never raises.)
    configs = _config_files(str(getattr(model, "name_or_path", None) or ""))
    folders = [config.parent.resolve() for config in configs if _model_type(config) == model.config.model_type]
    if len(folders) < 2:
        return folders
    shared = {folder: _count_shared_tensors(model, folder) for folder in folders}
    return [folder for folder in folders if shared[folder] == max(shared.values())]


def _config_files(name: str) -> list[Path]:
    """The config.json of a folder, or of each cached revision of a Hub id with the main branch first."""
    from huggingface_hub import constants, try_to_load_from_cache
    from huggingface_hub.file_download import repo_folder_name

    if os.path.isdir(name):  # noqa: PTH112 (Never raises.)
        return [Path(name) / CONFIG]
    if not is_repo_id(name):
        return []
    main = try_to_load_from_cache(name, CONFIG)
    repo = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
    return sorted(repo.glob(f"snapshots/*/{CONFIG}"), key=lambda config: (str(config) != main, config))


def _model_type(config: Path) -> str | None:
    try:
        return as_transformers_reads(read_json(config)).get("model_type")
    except WorkbenchError:
        return None


def _count_shared_tensors(model: Any, folder: Path) -> int:
    """How many of the model's tensors begin as the folder's do. A merged adapter leaves some of them as they were."""
    try:
        stored = open_weights(folder).tensors
    except WorkbenchError:  # Only its config or its tokenizer was downloaded.
        return -1
    slots = {name: slot for name, slot in slots_of(model).items() if _is_readable(slot)}
    count = 0
    for key, name in module_keys(model, stored).items():
        if name in slots and slots[name].spec.shape == stored[key].shape:
            held = _first_rows(slots[name].read())
            count += held.equal(_first_rows(stored[key]).to(held.dtype))
    return count


def _have_same_side_files(first: Path, second: Path) -> bool:
    """The card does not count, since revisions often differ in nothing else."""
    names = {*side_files(first), *side_files(second)} - {CARD}
    same, _, _ = filecmp.cmpfiles(first, second, names, shallow=False)
    return len(same) == len(names)
