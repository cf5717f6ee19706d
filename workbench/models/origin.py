"""The files that a loaded model came from, if they are still on this machine."""

import filecmp
import os
from pathlib import Path
from typing import Any

from workbench.checkpoint.dense import dense_tensors
from workbench.checkpoint.lazy import Tensors, in_memory
from workbench.checkpoint.local_paths import is_repo_id
from workbench.checkpoint.names import CARD, CONFIG
from workbench.checkpoint.side_files import read_json, side_files
from workbench.checkpoint.source import open_checkpoint
from workbench.errors import Notice, WorkbenchError
from workbench.models.changes import first_rows
from workbench.models.classes import as_transformers_reads
from workbench.models.compression import scales_of
from workbench.models.keys import module_keys
from workbench.models.offload import slots_of
from workbench.models.skeleton import build_skeleton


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
