"""transformers' `save_pretrained` and `push_to_hub`, for the models that we load or compress."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from workbench.checkpoint.lazy import in_memory
from workbench.engine import upload
from workbench.engine.saving import SAVE_OPTIONS, save
from workbench.errors import WorkbenchError, suggest
from workbench.models.offload import slots_of
from workbench.models.sharing import same_values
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
    """`wb.save`, which takes its keywords here too."""
    repo_id = options.pop("repo_id", None)
    for_saving, for_upload = _sorted_options(options)
    if not model.should_save_on_this_rank(is_main_process):
        return
    if state_dict is not None and not _is_own(model, state_dict):
        raise WorkbenchError("state_dict is not this model's own. Call model.load_state_dict with it, then save.")
    folder = save(model, save_directory, max_shard_size, **for_saving)
    if push_to_hub:
        upload.push_to_hub(folder, repo_id or Path(folder).resolve().name, max_shard_size, **for_upload)


def push_to_hub(model: Any, repo_id: str, *, max_shard_size: int | str | None = None, **options: Any) -> Any:
    """`wb.push_to_hub`, with the model's tags."""
    for_saving, for_upload = _sorted_options(options)
    tags = for_upload.pop("tags", None) or []
    tags = [*(model.model_tags or []), *([tags] if isinstance(tags, str) else tags)]
    return upload.push_to_hub(model, repo_id, max_shard_size or SHARD_SIZE, tags=tags, **for_saving, **for_upload)


def _sorted_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords that are `save`'s, and those that are the upload's."""
    saving, uploading = SAVE_OPTIONS, upload.UPLOAD_OPTIONS
    known = [*saving, *uploading, *_FIXED, *_WITHOUT_EFFECT]
    for name, value in options.items():
        if name not in known:
            raise WorkbenchError(f"{name!r} is not a setting for saving.{suggest(name, known) or ' Leave it out.'}")
        if name in _FIXED and value != _FIXED[name]:
            raise WorkbenchError(f"Workbench cannot save with {name}={value!r}. Leave it out.")
    return {n: options[n] for n in saving if n in options}, {n: options[n] for n in uploading if n in options}


def _is_own(model: Any, state_dict: Mapping[str, torch.Tensor]) -> bool:
    """Trainer and accelerate pass the model's own state dict, or a copy of it."""
    slots = slots_of(model)
    return state_dict.keys() == slots.keys() and all(
        tensor.is_meta
        or tensor.data_ptr() == slots[name].tensor.data_ptr()
        or same_values(in_memory(tensor), slots[name].read())
        for name, tensor in state_dict.items()
    )
