"""The held-out rows on their way through one model's blocks."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from typing import Self

import torch

from workbench.checkpoint.activations import activation_args
from workbench.checkpoint.dense import activation_tensors, quantization_config
from workbench.data.batching import batches
from workbench.models.activations import install_hooks, make_hooks
from workbench.models.devices import release_heap
from workbench.models.experts import Experts
from workbench.models.skeleton import Skeleton
from workbench.models.walk import Batch, Walk

BATCH_TOKENS = 1024
MOST_BYTES_ON_A_DEVICE = 1 << 28
"""Of one model's hidden states. More than that wait in RAM."""
_LARGE_BLOCK_BYTES = 300_000_000


class HeldOut:
    def __init__(self, walk: Walk, ids: Sequence[torch.Tensor]) -> None:
        self.walk, self.ids = walk, ids
        self.at = 0
        """The block before which the rows stand."""
        width = walk.model.config.get_text_config().hidden_size
        size = sum(batch.numel() for batch in ids) * width * walk.residency.dtype.itemsize
        self._place = walk.device if size <= MOST_BYTES_ON_A_DEVICE else torch.device("cpu")

    @classmethod
    def of(cls, walk: Walk, rows: Sequence[torch.Tensor]) -> Self:
        return cls(walk, batches(rows, None, BATCH_TOKENS))

    @property
    def can_go_along(self) -> bool:
        """With calibration, which saves sending each block to an accelerator again, but rounds no activations."""
        quantization = quantization_config(self.walk.residency.skeleton.checkpoint.config)
        return self._place.type != "cpu" and not (quantization and activation_args(quantization))

    @cached_property
    def batches(self) -> list[Batch]:
        found = []
        for ids in self.ids:
            found.append(batch := self.walk.start(ids))
            batch.hidden = batch.hidden.to(self._place)
        return found

    def through_next_block(self) -> None:
        """It is loaded."""
        for batch in self.batches:
            batch.hidden = self.walk.run_on_device(self.at, batch).to(self._place)
        self.at += 1

    def through_the_rest(self) -> Iterator[int]:
        """Yields each block's index before it is loaded."""
        round_activations(self.walk.residency.skeleton)
        while self.at < len(self.walk.blocks):
            yield self.at
            with _resident(self.walk, self.at):
                self.through_next_block()
            release_heap()


def is_read_by_turns(block_bytes: int, device: torch.device) -> bool:
    """On a CPU, reading a layer again for each batch costs little beside multiplying by it."""
    return device.type == "cpu" and block_bytes > _LARGE_BLOCK_BYTES


def _resident(walk: Walk, index: int) -> AbstractContextManager[object]:
    name, residency = walk.blocks[index], walk.residency
    weights = sum(parameter.numel() for parameter in walk.model.get_submodule(name).parameters())
    if is_read_by_turns(weights * residency.dtype.itemsize, walk.device):
        with residency.loaded_by_turns(name), suppress(RuntimeError):
            if walk.peek(index, walk.probe()).isfinite().all():
                return residency.loaded_by_turns(name)
    return residency.loaded(name)


def round_activations(skeleton: Skeleton) -> None:
    """As transformers does, which leaves the activations inside fused experts alone."""
    checkpoint, model = skeleton.checkpoint, skeleton.model
    hooks = make_hooks(model, quantization_config(checkpoint.config), activation_tensors(checkpoint))
    experts = tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, Experts))
    install_hooks(model, [(name, hook) for name, hook in hooks if not name.startswith(experts)])
