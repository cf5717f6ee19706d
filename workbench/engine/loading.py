"""From any checkpoint to a model with dense weights that runs, and is saved again, as that checkpoint."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from workbench.checkpoint.config import is_tied, is_wide_float
from workbench.checkpoint.dense import dense_tensors
from workbench.checkpoint.lazy import Spec
from workbench.checkpoint.source import Checkpoint, as_path, open_checkpoint
from workbench.engine import pretrained
from workbench.models import stock
from workbench.models.building import build_model
from workbench.models.compression import Compression, attach, read_compression
from workbench.models.conversion import to_modules
from workbench.models.filling import fill, require_tensors, with_ties
from workbench.models.live import FILLED_FROM
from workbench.models.offload import is_pretrained, slots_of, unwrapped
from workbench.models.sharing import actual_ties, agree, possible_ties, set_tied, with_listed_ties
from workbench.models.views import keep_only

Model = TypeVar("Model", bound=nn.Module)


def load(
    source: str | os.PathLike[str],
    device_map: Any = None,
    dtype: str | torch.dtype | None = "auto",
    *,
    revision: str | None = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> Any:
    """A transformers model from a folder or a Hub id: plain, ours or llm-compressor's.

    `options` are as in `from_pretrained`: `max_memory`, `offload_folder`, `attn_implementation`, `token`, `cache_dir`,
    `local_files_only` and the settings of the config.
    """
    access = {name: options.pop(name) for name in ("token", "cache_dir", "local_files_only") if name in options}
    checkpoint = open_checkpoint(source, revision=revision, **access)
    model, stored = build_model(checkpoint, device_map, dtype, trust_remote_code, options)
    _adopt(model, read_compression(model, checkpoint, stored))
    return model


def load_into(model: Model, folder: str | os.PathLike[str]) -> Model:
    """Put a checkpoint's effective weights into `model`, in place, wherever its tensors live.

    Every name and shape is checked before anything changes. The model does not need `folder` afterwards.
    """
    module, checkpoint = unwrapped(model), open_checkpoint(folder)
    wanted = stock.dense_specs(module, {name: slot.spec for name, slot in slots_of(module).items()})
    weights = with_listed_ties(checkpoint, dense_tensors(checkpoint, _main_dtype(wanted)))
    stored = to_modules(module, weights, wanted)
    possible = possible_ties(module, wanted) if is_pretrained(module) else actual_ties(slots_of(module))
    ties = _ties_of(checkpoint, stored.tensors, possible)
    tensors = with_ties(stored.tensors, ties)
    require_tensors(module, wanted, tensors, checkpoint.name)
    state = read_compression(module, checkpoint, stored)

    emptied = stock.strip(module)
    slots = slots_of(module)
    keep_only(slots, ties)
    if is_pretrained(module) and possible:
        set_tied(module, ties == possible)
    fill(slots, tensors, ties, changed=emptied)
    _adopt(module, state)
    return model


def decompress_into(model: Model, folder: str | os.PathLike[str]) -> Model:
    """`load_into`, after which no output that is made from the model replaces `folder`."""
    load_into(model, folder)
    setattr(unwrapped(model), FILLED_FROM, as_path(folder).resolve())
    return model


def _ties_of(checkpoint: Checkpoint, tensors: Mapping[str, Any], possible: list[list[str]]) -> list[list[str]]:
    """Those of the `possible` ties that neither the checkpoint's config nor its tensors speak against."""
    return [] if is_tied(checkpoint.config) is False else [names for names in possible if agree(names, tensors)]


def _main_dtype(specs: Mapping[str, Spec]) -> torch.dtype | None:
    floats = [spec for spec in specs.values() if is_wide_float(spec.dtype)]
    return max(floats, key=lambda spec: spec.height * spec.width).dtype if floats else None


def _adopt(model: Any, state: Compression) -> None:
    attach(model, state)
    if is_pretrained(model):
        # Unlike a bound method, a partial follows the model through pickling.
        model.save_pretrained = partial(pretrained.save_pretrained, model)
        model.push_to_hub = partial(pretrained.push_to_hub, model)


def updated(model: nn.Module, folder: Path) -> nn.Module:
    try:
        return load_into(model, folder)
    except BaseException as error:
        error.add_note(
            f"Every block is compressed in {folder}, but any of the model's own may be old or new. "
            f"wb.decompress({str(folder)!r}, model=model) finishes the job."
        )
        raise
