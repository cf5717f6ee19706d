"""A model that is to answer tasks. It is loaded only once something is asked that the cache cannot answer."""

import gc
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from workbench.accuracy.store import AnswerStore
from workbench.errors import ModelError
from workbench.models.devices import release_cache, release_heap
from workbench.models.skeleton import Skeleton
from workbench.storage.cache import library_versions, weights_fingerprint, weights_identity
from workbench.storage.side_files import content_of, is_tokenizer_file
from workbench.storage.source import Checkpoint, carried_files, generation_settings


class NotCached(Exception):
    """An answer is missing, and no model may be run."""


@dataclass(frozen=True)
class Loaded:
    model: Any
    spare_bytes: int
    """The memory that batches may take."""

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.model.device.type == "meta" else self.model.device


class Respondent:
    """`load` gives the model, and is None if only the cache may answer. `tokenizer_of` has the tokenizer's files."""

    def __init__(
        self,
        skeleton: Skeleton,
        tokenizer: Any,
        tokenizer_of: Checkpoint,
        device: torch.device,
        load: Callable[[], Loaded] | None = None,
    ) -> None:
        if tokenizer is None:
            raise ModelError(
                f"{skeleton.checkpoint.name} has no tokenizer, so it cannot read a task's prompts. Copy the "
                "tokenizer's files beside its weights."
            )
        self.name, self.kind, self.config = skeleton.checkpoint.name, skeleton.task, skeleton.model.config
        self.tokenizer = tokenizer
        self._checkpoint, self._tokenizer_of, self._device, self._load = skeleton.checkpoint, tokenizer_of, device, load
        self._loaded: Loaded | None = None
        self._in_training: list[torch.nn.Module] = []

    @property
    def writes_text(self) -> bool:
        return self.kind.name in ("generation", "translation")

    @cached_property
    def store(self) -> AnswerStore:
        """No path is part of a model's identity, so its answers are still found after its folder is renamed."""
        checkpoint, model = self._checkpoint, self._checkpoint.model
        if model is None:
            settings, device = generation_settings(checkpoint.folder), self._device
        else:
            settings, device = model.generation_config.to_dict() if model.can_generate() else {}, model.device
        files = carried_files(self._tokenizer_of.folder)
        tokenizer = {
            name: hashlib.sha256(content_of(files[name])).hexdigest() for name in filter(is_tokenizer_file, files)
        }
        config = {key: value for key, value in checkpoint.config.items() if key != "_name_or_path"}
        return AnswerStore(
            [_identity_of_weights(checkpoint), config, settings, tokenizer, device.type, library_versions()]
        )

    def loaded(self) -> Loaded:
        if self._load is None:
            raise NotCached
        if self._loaded is None:
            self._loaded = self._load()
            self._in_training = [module for module in self._loaded.model.modules() if module.training]
            self._loaded.model.eval()
        return self._loaded

    def release(self) -> None:
        """Frees a model that was loaded for this, and leaves the user's own in the mode that it was in."""
        if self._loaded is None:
            return
        for module in self._in_training:
            module.training = True
        device, self._loaded, self._in_training = self._loaded.device, None, []
        gc.collect()
        release_cache(device)
        release_heap()


def _identity_of_weights(checkpoint: Checkpoint) -> object:
    """A sample of the values stands in for each file's ctime, which changes when a run drops its own link to it."""
    if checkpoint.model is not None:
        return weights_identity(checkpoint, in_files=False)
    files: Any = weights_identity(checkpoint, in_files=True)
    return [[file[:4] for file in files], weights_fingerprint(checkpoint)]
