"""Reading a skeleton's weights for one device."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from workbench.backends import is_on_every_device
from workbench.checkpoint.lazy import LazyTensor, in_memory, rows_of
from workbench.errors import CheckpointError
from workbench.models.prefetch import Prefetch
from workbench.models.skeleton import Skeleton


class WeightLoader:
    """Weights cross to an accelerator as they are stored, and are decoded and widened there.

    Those that are kept cross once, however often they are read. A CPU keeps none, since the system caches the files.
    """

    def __init__(self, skeleton: Skeleton, device: torch.device) -> None:
        self.skeleton, self.device = skeleton, device
        self._prefetch = Prefetch(skeleton, device)
        self._kept: dict[LazyTensor, torch.Tensor] = {}

    def inside(self, modules: Iterable[str]) -> list[str]:
        """The names of the modules' stored parameters and buffers."""
        model, keys = self.skeleton.model, self.skeleton.keys
        names = (f"{module}.{inner}" for module in modules for inner in model.get_submodule(module).state_dict())
        return [name for name in names if name in keys]

    @contextmanager
    def prefetching(self, modules: Iterable[str]) -> Iterator[None]:
        with self._prefetch.reading(self.inside(modules)):
            yield

    @contextmanager
    def keeping(self, parameters: Iterable[str]) -> Iterator[None]:
        added = []
        try:
            for parameter in parameters if self.device.type != "cpu" else ():
                if (stored := self.skeleton.tensor(parameter)) not in self._kept:
                    self._kept[stored] = self.read(
                        parameter, stored.dtype if is_on_every_device(stored.dtype) else torch.float32
                    )
                    added.append(parameter)
            yield
        finally:
            self.drop(added)

    def drop(self, parameters: Iterable[str]) -> None:
        for parameter in parameters:
            self._kept.pop(self.skeleton.tensor(parameter), None)

    def kept(self, parameter: str) -> torch.Tensor | None:
        """Do not write to it."""
        return self._kept.get(self.skeleton.tensor(parameter))

    def tensor(self, parameter: str) -> LazyTensor:
        """From the device if it is kept there, and else from the checkpoint."""
        kept = self.kept(parameter)
        return self.skeleton.tensor(parameter) if kept is None else in_memory(kept)

    def read(self, parameter: str, dtype: torch.dtype, rows: range | None = None) -> torch.Tensor:
        """A copy on the device, of all its rows or of some."""
        if (kept := self.kept(parameter)) is not None:
            return (kept if rows is None else kept[rows.start : rows.stop]).to(dtype, copy=True)
        if rows is None and (sent := self._prefetch.take(parameter)) is not None:
            return self._checked(parameter, sent.to(dtype))
        stored = rows_of(self.skeleton.tensor(parameter), rows)
        return self._checked(parameter, stored.copy_to(torch.empty(stored.shape, dtype=dtype, device=self.device)))

    def _checked(self, parameter: str, values: torch.Tensor) -> torch.Tensor:
        if values.is_floating_point() and parameter.endswith("weight") and not _finite(values):
            raise CheckpointError(
                f"{self.skeleton.keys[parameter]} in {self.skeleton.checkpoint.name} has NaN or infinite values. "
                "The source is damaged: use another copy."
            )
        return values


def _finite(tensor: torch.Tensor) -> bool:
    return not tensor.numel() or bool(torch.stack(tensor.aminmax()).isfinite().all())
