"""Running a block's first sublayer, which is its attention, only when its weights have changed.

Asymmetric calibration takes each batch through a block seven times, and the attention gives only three results.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Literal

import torch

from workbench.engine.activations import Activations, BatchSlice
from workbench.engine.calibration import Calibrator
from workbench.models.weight_loader import replacing_forwards
from workbench.storage.writer import Background

Side = Literal["original", "compressed"]


class FirstSublayer:
    """Its outputs wait where the block's own will be, so they take no more room: the original's, and then ours."""

    def __init__(self, calibrator: Calibrator, index: int, first_readers: Collection[str]) -> None:
        """`first_readers` names the block's layers in the order in which they run."""
        block, plans = calibrator.plan.blocks[index], calibrator.plan.steps.in_block(index)
        first = next(iter(first_readers), "").removeprefix(f"{block}.")
        self._prefix = first.partition(".")[0] + "."
        self._module = calibrator.runner.model.get_submodule(f"{block}.{self._prefix[:-1]}" if first else block)
        self._stream, self._index, self._device = calibrator.stream, index, calibrator.runner.device
        inside = [plan for plan in plans if plan.layer.name.startswith(f"{block}.{self._prefix}")]
        self._is_usable = (
            "." in first
            and calibrator.runner.splits_by_sample
            and not any(plan.is_tuned for plan in plans)
            and not any(plan.layer.role == "expert" for plan in inside)
        )
        self.unfinished = {plan.layer.name for plan in inside}
        """Its layers that are yet to be compressed."""
        self._held: dict[int, tuple[Side, int | None]] = {}
        """For each batch, whose output it is, and how many Nones follow that if it comes in a tuple."""

    @contextmanager
    def reusing(self, side: Side, piece: BatchSlice, watched: Collection[str] = ()) -> Iterator[None]:
        """Around a run of the block. `watched` are the modules, by their names in it, whose inputs must be seen."""
        is_settled = side == "original" or not self.unfinished
        holder, nones = self._held.get(piece.number, (None, None))
        if not (self._is_usable and is_settled and self._stream.pieces == 1):
            yield
        elif holder == side and not any(f"{name}.".startswith(self._prefix) for name in watched):
            output = self._stream.cache.get(self._index + 1, piece.number).hidden
            output = output.to(self._device, copy=True)
            returned = output if nones is None else (output, *[None] * nones)
            with replacing_forwards({self._module: lambda *_, **__: returned}):
                yield
        elif holder in (side, "compressed"):
            yield
        else:
            with self._keeping(side, piece):
                yield

    @contextmanager
    def reusing_last(self, piece: BatchSlice) -> Iterator[None]:
        """Around the run of the finished block, whose output then takes the place."""
        with self.reusing("compressed", piece) if piece.number in self._held else nullcontext():
            yield
        self._held.pop(piece.number, None)

    @contextmanager
    def _keeping(self, side: Side, piece: BatchSlice) -> Iterator[None]:
        """A sublayer that is called twice, or gives more than hidden states, always runs."""
        calls: list[tuple[torch.Tensor, int | None] | None] = []

        def keep(_: Any, args: Any, kwargs: Any, output: Any) -> None:
            hidden, *others = output if isinstance(output, tuple) else (output,)
            given = args[0] if args else kwargs.get("hidden_states")
            is_plain = torch.is_tensor(hidden) and hidden.shape == getattr(given, "shape", None)
            nones = len(others) if isinstance(output, tuple) else None
            calls.append((hidden.clone(), nones) if is_plain and all(x is None for x in others) else None)

        with self._module.register_forward_hook(keep, with_kwargs=True):
            yield
        if len(calls) == 1 and calls[0]:
            with Background() as writing:
                self._stream.cache.put(self._index + 1, piece.number, Activations(calls[0][0], {}), writing)
            self._held[piece.number] = side, calls[0][1]
        elif calls:
            self._is_usable = False
