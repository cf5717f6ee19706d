"""Loading any checkpoint as a model with dense weights that runs, and is saved again, as that checkpoint."""

import gc
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from workbench.api import upload
from workbench.engine.saving import SAVE_OPTIONS, save
from workbench.errors import ModelError, WorkbenchError, suggest, warn
from workbench.formats.config import is_tied, is_wide_float, ties_by_files
from workbench.formats.reading import dense_tensors
from workbench.models import as_checkpoint
from workbench.models.adapters.opening import open_source
from workbench.models.as_checkpoint import FILLED_FROM
from workbench.models.conversion import to_modules
from workbench.models.loading import build_model
from workbench.models.offload import fill, is_pretrained, require_tensors, slots_of, unwrapped, with_ties
from workbench.models.provenance import Compression, attach, read_compression
from workbench.models.sharing import (
    actual_ties,
    agree,
    believed_ties,
    declared_ties,
    keep_only,
    merged_groups,
    possible_ties,
    same_values,
    set_tied,
    with_listed_ties,
)
from workbench.storage.adapter import with_base
from workbench.storage.lazy import Spec, in_memory
from workbench.storage.source import Checkpoint, open_checkpoint
from workbench.units import SHARD_SIZE

_FIXED = {"variant": None, "save_original_format": True, "distributed_checkpoint": False}
_WITHOUT_EFFECT = ("save_peft_format", "save_function", "skip_sparsity_compression_stats", "use_temp_dir")


def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: Mapping[str, torch.Tensor] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = SHARD_SIZE,
    **options: Any,
) -> None:
    """Stand in for transformers' method on a model from `wb.load`. It takes the keywords of `wb.save` too."""
    repo_id = options.pop("repo_id", None)
    for_saving, for_upload = _split_options(options)
    if not model.should_save_on_this_rank(is_main_process):
        return
    if state_dict is not None and not _is_own(model, state_dict):
        raise WorkbenchError("state_dict is not this model's own. Call model.load_state_dict with it, then save.")
    folder = save(model, save_directory, max_shard_size, **for_saving)
    if push_to_hub:
        upload.push_to_hub(folder, repo_id or Path(folder).resolve().name, max_shard_size, **for_upload)


def push_to_hub(model: Any, repo_id: str, *, max_shard_size: int | str | None = None, **options: Any) -> Any:
    """Stand in for transformers' method, by calling `wb.push_to_hub` with the model's tags."""
    for_saving, for_upload = _split_options(options)
    tags = for_upload.pop("tags", None) or []
    tags = [*(model.model_tags or []), *([tags] if isinstance(tags, str) else tags)]
    return upload.push_to_hub(model, repo_id, max_shard_size or SHARD_SIZE, tags=tags, **for_saving, **for_upload)


def _split_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the keywords that are for saving, and those that are for uploading."""
    saving, uploading = SAVE_OPTIONS, upload.UPLOAD_OPTIONS
    known = [*saving, *uploading, *_FIXED, *_WITHOUT_EFFECT]
    for name, value in options.items():
        if name not in known:
            raise WorkbenchError(f"{name!r} is not a setting for saving.{suggest(name, known) or ' Leave it out.'}")
        if name in _FIXED and value != _FIXED[name]:
            raise WorkbenchError(f"Workbench cannot save with {name}={value!r}. Leave it out.")
    for_saving = {name: options[name] for name in saving if name in options}
    return for_saving, {name: options[name] for name in uploading if name in options}


def _is_own(model: Any, state_dict: Mapping[str, torch.Tensor]) -> bool:
    """Trainer and accelerate pass the model's own state dict, or a copy of it."""
    slots = slots_of(model)
    return state_dict.keys() == slots.keys() and all(
        tensor.is_meta
        or tensor.data_ptr() == slots[name].tensor.data_ptr()
        or same_values(in_memory(tensor), slots[name].read())
        for name, tensor in state_dict.items()
    )


Model = TypeVar("Model", bound=nn.Module)


def load(
    source: str | os.PathLike[str],
    device_map: Any = None,
    dtype: str | torch.dtype | None = "auto",
    *,
    revision: str | None = None,
    trust_remote_code: bool = False,
    base_model: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Any:
    """Load a transformers model from a folder or a Hub id: a plain one, ours or llm-compressor's.

    An adapter gives the merged model, and `base_model` replaces the base that it names.

    `options` are as in `from_pretrained`: `max_memory`, `offload_folder`, `attn_implementation`, `token`, `cache_dir`,
    `local_files_only` and the settings of the config.
    """
    access = {name: options.pop(name) for name in ("token", "cache_dir", "local_files_only") if name in options}
    source = with_base(source, base_model)
    checkpoint = open_source(source, revision=revision, trust_remote_code=trust_remote_code, **access)
    model, stored = build_model(checkpoint, device_map, dtype, trust_remote_code, options)
    _adopt(model, read_compression(model, checkpoint, stored))
    warn(checkpoint.notices)
    return model


def load_into(model: Model, checkpoint: Checkpoint) -> Model:
    """Put a checkpoint's effective weights into `model`, in place, wherever its tensors live.

    Every name and shape is checked before anything changes. The model does not need the files afterwards.
    """
    if not as_checkpoint.takes_dense_weights(model):
        raise ModelError("This model has an adapter or bitsandbytes' layers, so it cannot be filled. Use wb.load.")
    module = unwrapped(model)
    wanted = as_checkpoint.dense_specs(module, {name: slot.spec for name, slot in slots_of(module).items()})
    weights = with_listed_ties(checkpoint, dense_tensors(checkpoint, _main_dtype(wanted)))
    stored = to_modules(module, weights, wanted)
    possible = possible_ties(module, wanted) if is_pretrained(module) else actual_ties(slots_of(module))
    if is_pretrained(module) and ties_by_files(checkpoint.config.get("model_type")):
        possible = merged_groups(believed_ties(module, declared_ties(module), stored.tensors).items(), wanted)
    ties = _ties_of(checkpoint, stored.tensors, possible)
    tensors = with_ties(stored.tensors, ties)
    require_tensors(module, wanted, tensors, checkpoint.name)
    state = read_compression(module, checkpoint, stored)

    emptied = as_checkpoint.remove_stock_quantization(module)
    slots = slots_of(module)
    keep_only(slots, ties)
    if is_pretrained(module) and possible:
        set_tied(module, ties == possible)
    fill(slots, tensors, ties, changed=emptied)
    _adopt(module, state)
    return model


def decompress_into(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Call `load_into`, and note the checkpoint's folders, so that no output made from the model replaces them."""
    load_into(model, checkpoint)
    setattr(unwrapped(model), FILLED_FROM, checkpoint.folders)


def _ties_of(checkpoint: Checkpoint, tensors: Mapping[str, Any], possible: list[list[str]]) -> list[list[str]]:
    """Return those of the `possible` ties that neither the checkpoint's config nor its tensors contradict."""
    return [] if is_tied(checkpoint.config) is False else [names for names in possible if agree(names, tensors)]


def _main_dtype(specs: Mapping[str, Spec]) -> torch.dtype | None:
    floats = [spec for spec in specs.values() if is_wide_float(spec.dtype)]
    return max(floats, key=lambda spec: spec.height * spec.width).dtype if floats else None


def _adopt(model: Any, state: Compression) -> None:
    attach(model, state)
    _bind_saving(model)


def _bind_saving(model: Any) -> None:
    if is_pretrained(model):
        # Unlike a bound method, a partial follows the model through pickling.
        model.save_pretrained = partial(save_pretrained, model)
        model.push_to_hub = partial(push_to_hub, model)


def _rebuild(model: Any, folder: Path) -> Any:
    """Gives a model the modules and the config of a checkpoint in another shape. It stays the same object."""
    module: Any = unwrapped(model)
    places = {slot.tensor.device for slot in slots_of(module).values()}
    device_map = {"": places.pop()} if len(places) == 1 and torch.device("meta") not in places else "auto"
    settings = {"dtype": module.dtype, "attn_implementation": module.config._attn_implementation}
    is_remote = not type(module).__module__.startswith("transformers.")
    sources, is_training = as_checkpoint.source_folders(module), module.training
    module._modules.clear()  # There may be no room for both.
    gc.collect()
    rebuilt = load(folder, device_map, trust_remote_code=is_remote, **settings).train(is_training)
    vars(module).clear()
    vars(module).update(vars(rebuilt), **{FILLED_FROM: sources})
    _bind_saving(module)
    return model


def updated(model: nn.Module, folder: Path, is_cut: bool = False) -> nn.Module:
    """Put a run's output into the model that it was made from. An error says how to finish that."""
    try:
        return _rebuild(model, folder) if is_cut else load_into(model, open_checkpoint(folder))
    except BaseException as error:
        if is_cut:
            error.add_note(f"The cut model is whole in {folder}, but the one in memory is not. Open it with wb.load.")
            raise
        error.add_note(
            f"Every block is compressed in {folder}, but any of the model's own may be old or new. "
            f"wb.decompress({str(folder)!r}, model=model) finishes the job."
        )
        raise
