"""Opening what the user calls a model (a Hub id, a folder or a loaded one) as a skeleton and a tokenizer."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from workbench.errors import DataError, ModelError
from workbench.models.adapters.loaded import require_known_adapters
from workbench.models.adapters.opening import open_source
from workbench.models.as_checkpoint import checkpoint_of, source_folders
from workbench.models.offload import is_pretrained, uncompiled, unwrapped
from workbench.models.sharing import agree
from workbench.models.skeleton import Skeleton, build_skeleton, untied
from workbench.storage.adapter import WithBase
from workbench.storage.side_files import MAIN_TOKENIZER_FILES, read_tokenizer, tokenizer_from
from workbench.storage.source import Checkpoint, carried_files, gguf_in, open_checkpoint


def open_model(
    model: Any, revision: str | None = None, trust_remote_code: bool = False, weights: bool = True
) -> Skeleton:
    """The skeleton of a model. Without `weights` nothing large is downloaded, so tensors may be unreadable."""
    if isinstance(model, nn.Module) and is_pretrained(unwrapped(model)):
        skeleton = build_skeleton(checkpoint_of(model), like=unwrapped(model))
    elif isinstance(model, str | os.PathLike | WithBase):
        checkpoint = open_source(model, revision=revision, download=weights, trust_remote_code=trust_remote_code)
        skeleton = build_skeleton(checkpoint, trust_remote_code)
        if weights and not all(agree(keys, skeleton.weights) for keys in skeleton.ties.items()):
            # The config ties tensors that differ in the files. transformers believes the files.
            skeleton = build_skeleton(replace(checkpoint, config=untied(checkpoint.config)), trust_remote_code)
    else:
        if isinstance(model, nn.Module):
            require_known_adapters(uncompiled(model))
        raise ModelError(f"Expected a Hub id, a folder or a transformers model, not {type(model).__name__}.")

    _ = skeleton.task  # It refuses a model that is for no known task.
    config = skeleton.model.config.get_text_config()
    for setting in ("hidden_size", "vocab_size"):
        if not getattr(config, setting, None):
            raise ModelError(
                f"{type(skeleton.model).__name__} is not one stack of blocks over one vocabulary (its config has no "
                f"{setting}), so it cannot be compressed."
            )
    return skeleton


@dataclass(frozen=True)
class ModelSource:
    """A model that can be opened many times, since whatever fills a skeleton needs one to itself."""

    source: Any
    revision: str | None = None
    trust_remote_code: bool = False
    like: Any = None
    """A loaded model, whose class the files are opened with."""

    @property
    def is_loaded(self) -> bool:
        return isinstance(self.source, nn.Module)

    def open(self) -> Skeleton:
        if self.like is not None:
            return build_skeleton(open_checkpoint(self.source), like=unwrapped(self.like))
        return open_model(self.source, self.revision, self.trust_remote_code)

    def of_folder(self, folder: Path) -> "ModelSource":
        """The source for a checkpoint that was made from this model."""
        return ModelSource(folder, None, self.trust_remote_code, self.source if self.is_loaded else self.like)

    def folders(self) -> list[Path]:
        """The folders that it reads, which an output must never replace."""
        if self.is_loaded:
            return source_folders(self.source)
        return open_source(self.source, revision=self.revision, trust_remote_code=self.trust_remote_code).folders


def load_tokenizer(checkpoint: Checkpoint, trust_remote_code: bool = False) -> Any:
    """The tokenizer beside the weights or inside their GGUF file, or None if there is none."""
    folder = checkpoint.folder
    is_beside = folder is not None and any(any(folder.glob(pattern)) for pattern in MAIN_TOKENIZER_FILES)
    inside = carried_files(folder) if not is_beside and gguf_in(folder) else {}
    if folder is None or not (is_beside or "tokenizer.json" in inside):
        return None
    try:
        return read_tokenizer(folder, trust_remote_code) if is_beside else tokenizer_from(inside)
    except Exception as error:  # Each tokenizer class fails in its own way.
        raise DataError(
            f"The tokenizer of {checkpoint.name} cannot be loaded ({error}). Repair its files, or pass tokenizer=."
        ) from error
