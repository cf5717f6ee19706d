"""Opening any source in files: a whole model as it is, and an adapter merged into its base."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from workbench.errors import CheckpointError, Notice, WorkbenchError
from workbench.formats.reading import dense_tensors
from workbench.models.adapters.classes import merged_from_files
from workbench.models.adapters.settings import Settings, read_settings
from workbench.models.adapters.stored import AdapterFile
from workbench.storage.adapter import Merge, StoredAdapter, WithBase
from workbench.storage.merged_files import merged_side_files, side_folder
from workbench.storage.side_files import ADAPTER_CONFIG, CONFIG, read_json
from workbench.storage.source import Checkpoint, open_files, open_weights

Source = str | os.PathLike[str] | WithBase

_NAME_IT = "Name the model that it was trained on with base_model= (--base-model)."
_SAMPLED_ROWS = 32


def open_source(
    source: Source,
    *,
    revision: str | None = None,
    download: bool = True,
    trust_remote_code: bool = False,
    **access: Any,
) -> Checkpoint:
    """Like `open_checkpoint`, but it takes an adapter too. `revision` is then the adapter's."""
    given = source if isinstance(source, WithBase) else None
    name = source.adapter if isinstance(source, WithBase) else source
    found = open_files(name, revision=revision, download=download, **access)
    if isinstance(found, Checkpoint):
        if given:
            raise CheckpointError(f"{found.name} is a whole model, and base_model is for an adapter. Leave it out.")
        return found

    settings = read_settings(read_json(found.folder / ADAPTER_CONFIG), found.name)
    merge = partial(_merged, found, AdapterFile(found, settings), settings, trust_remote_code)
    access |= {"download": download}
    if given:
        return merge(_open_base(found, given.base, given.base_revision, access), is_base_given=True)
    named = partial(_open_base, found, settings.base_model_name_or_path, settings.revision)
    if not found.has_weights_beside:
        return merge(named(access))
    if found.is_from_hub:  # transformers takes the named base then, which is right whatever the other weights are.
        with suppress(CheckpointError):
            return merge(named(access))
    beside = open_weights(name, revision=revision, **access)
    return _with_weights_beside(beside, merge, partial(named, access | {"local_files_only": True}))


def _open_base(
    adapter: StoredAdapter, name: str | os.PathLike[str] | None, revision: str | None, access: dict[str, Any]
) -> Checkpoint:
    if not name:
        raise CheckpointError(f"{adapter.name} is an adapter that does not say what its base is. {_NAME_IT}")
    try:
        base = open_files(name, revision=revision, **access)
        if isinstance(base, StoredAdapter) and base.folder == adapter.folder and base.has_weights_beside:
            base = open_weights(name, revision=revision, **access)
    except CheckpointError as error:
        raise CheckpointError(
            f"{adapter.name} is an adapter, and its base cannot be opened: {error} If it has moved, name it with "
            "base_model= (--base-model)."
        ) from None
    if isinstance(base, StoredAdapter):
        raise CheckpointError(
            f"The base of {adapter.name}, {base.name}, has an adapter too. Merge that one with wb.decompress, and "
            "name the result with base_model= (--base-model)."
        )
    return base


def _merged(
    adapter: StoredAdapter,
    file: AdapterFile,
    settings: Settings,
    trust_remote_code: bool,
    base: Checkpoint,
    is_base_given: bool = False,
) -> Checkpoint:
    assert base.folder
    own_config = read_json(adapter.folder / CONFIG) if (adapter.folder / CONFIG).is_file() else {}
    checkpoint = merged_from_files(base, file, settings, own_config, trust_remote_code)
    notices = list(checkpoint.notices)
    if adapter.has_weights_beside and base.folder != adapter.folder:
        notices.append(Notice("note", "The adapter is merged into its base, and the weights beside it are not used."))
    return replace(
        checkpoint,
        name=adapter.name,
        notices=tuple(notices),
        folder=side_folder(merged_side_files(adapter.folder, base.folder), checkpoint.config),
        merge=Merge(adapter.folder, base.folder, base.name, is_base_given),
    )


def _with_weights_beside(
    beside: Checkpoint, merge: Callable[[Checkpoint], Checkpoint], open_named: Callable[[], Checkpoint]
) -> Checkpoint:
    """transformers adds an adapter to the weights beside it, even if they have it merged. That is not done here."""
    share = None
    with suppress(WorkbenchError):
        if (named := open_named()).folder != beside.folder:
            share = _share_included(beside, named, merge(named))
    if share is not None and share > 0.5:
        message = "The weights beside the adapter include it already, as its base shows, so it is not added again."
        return replace(beside, notices=(Notice("note", message),))
    notice = Notice("note", "The weights beside the adapter do not include it, as its base shows, so it is added.")
    if share is None:
        message = (
            "The adapter is added to the weights beside it, as transformers does. Its base is not at hand to show "
            "whether they include it already. If they do, move the adapter's files away, or name the model that it "
            "was trained on with base_model= (--base-model)."
        )
        notice = Notice("warning", message)
    checkpoint = merge(beside)
    return replace(checkpoint, notices=(notice, *checkpoint.notices))


def _share_included(beside: Checkpoint, base: Checkpoint, merged: Checkpoint) -> float | None:
    """How far `beside` lies from `base` towards `merged`, or None if their tensors cannot be compared.

    This is a projection, which the noise of another dtype or of a quantized base hardly moves.
    """
    own, before = dense_tensors(beside), dense_tensors(base)
    keys = [key for key, tensor in merged.tensors.items() if key in own and key in before and len(tensor.shape) > 1]
    keys = [key for key in keys if own[key].shape == before[key].shape == merged.tensors[key].shape]
    along = whole = 0.0
    for key in keys:
        height = min(own[key].height, _SAMPLED_ROWS)
        found, start, end = (tensors[key].rows(0, height).double() for tensors in (own, before, merged.tensors))
        along += float(((found - start) * (end - start)).sum())
        whole += float((end - start).square().sum())
    if not keys:
        return None
    return along / whole if whole else 0.0
