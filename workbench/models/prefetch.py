"""Reading the next block while this one is worked on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from workbench.checkpoint.lazy import LazyTensor
from workbench.models.background import Background
from workbench.models.skeleton import Skeleton


class Prefetch:
    """For CUDA, weights wait in pinned memory, from where they are sent without stopping the host. For any other
    device they are read and dropped: that leaves them in the system's cache, and costs the process no memory."""

    def __init__(self, skeleton: Skeleton, device: torch.device) -> None:
        self._skeleton, self._device = skeleton, device
        self._waiting: dict[str, torch.Tensor] = {}

    @contextmanager
    def reading(self, parameters: Sequence[str]) -> Iterator[None]:
        self._waiting = {}
        with Background() as background:
            # A loaded model's tensors are at hand, or else behind hooks that only its own thread may call.
            if self._skeleton.checkpoint.is_in_files:
                background.do(self._read, parameters)
            yield

    def take(self, parameter: str) -> torch.Tensor | None:
        """On the device, in its stored dtype; None if it was not read ahead."""
        waiting = self._waiting.pop(parameter, None)
        return None if waiting is None else waiting.to(self._device, non_blocking=True)

    def _read(self, parameters: Sequence[str]) -> None:
        for parameter in parameters:
            if pins_for(self._device):
                self._waiting[parameter] = _pinned(self._skeleton.tensor(parameter), self._device)
            elif stored := self._skeleton.checkpoint.tensors.get(self._skeleton.keys[parameter]):
                for _ in stored.slices():
                    pass


def pins_for(device: torch.device) -> bool:
    return device.type == "cuda"


def _pinned(stored: LazyTensor, device: torch.device) -> torch.Tensor:
    # A new thread would otherwise start a context on the first GPU.
    with torch.cuda.device(device if device.type == "cuda" else -1):
        copy = torch.empty(stored.shape, dtype=stored.dtype, pin_memory=device.type == "cuda")
    return stored.copy_to(copy)
