"""Finished tensors on their way into the shards."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from workbench.errors import Notice
from workbench.formats.compressed_tensors.config import as_held
from workbench.formats.compressed_tensors.encoding import pack
from workbench.formats.dense import matrix_tensors, quantized_layers
from workbench.methods.grid import Scales
from workbench.planning.layer_plan import LayerPlan
from workbench.planning.output import layer_specs
from workbench.planning.plan import Plan
from workbench.storage.side_files import write_config
from workbench.storage.writer import Background, ShardWriter, sync

Write = tuple[str, tuple[Any, ...]]
"""A method of ShardWriter, and its arguments."""
_WAITING_WRITES = 8


class Shards:
    """Without a `folder`, as on every rank but the leader, what is to be written waits in an outbox."""

    def __init__(self, plan: Plan, folder: Path | None, written: set[str] | None = None) -> None:
        self._plan, self._folder = plan, folder
        specs, limit = plan.output.specs, plan.options.max_shard_size
        self._writer: Any = _Outbox() if folder is None else ShardWriter(folder, specs, limit, written=written)
        self._told = written or set()
        self._next_row: dict[str, int] = {}
        self._writing: Background | None = None
        self._copying: Background | None = None
        self._flushing: Background | None = None
        self._stacked = {
            matrix: (key, index)
            for key, shape in plan.output.stacks.items()
            for index, matrix in enumerate(shape.matrices(key))
        }

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """Within this, other threads see to the files, so that an accelerator need not wait for the disk."""
        if not self._folder or self._plan.options.device.type == "cpu":
            yield
            return
        try:
            with (
                Background(_WAITING_WRITES) as self._writing,
                Background() as self._copying,
                Background() as self._flushing,
            ):
                yield
        finally:
            self._writing = self._copying = self._flushing = None

    def carry_over(self) -> None:
        """Write all that is still missing of what the plan does not change. Smoothing may write some of it again."""
        skeleton, steps = self._plan.skeleton, self._plan.steps
        pending = {key for plan in steps.layers.values() if plan.rounds or plan.prunings for key in layer_specs(plan)}
        kept = [plan for plan in steps.active if plan.quantization and plan.quantization.method == "kept"]
        kept = [plan for plan in kept if plan.grid]
        if kept:
            stored, exact = quantized_layers(skeleton.checkpoint), matrix_tensors(skeleton.checkpoint, torch.float32)
        for plan in kept:
            key = plan.layer.key
            pending |= {name for name in layer_specs(plan) if name.startswith(f"{key}.weight")}
            if f"{key}.weight_scale" not in self._told:
                self._packed(plan, exact[f"{key}.weight"].read(), stored[key].scales(torch.float32))
        weights = as_held(skeleton.weights, self._plan.output.stacks)
        # A table and a head are large, and no step of a block changes them. A loaded model's need its own thread.
        large = [plan for plan in steps.layers.values() if plan.layer.role in ("embedding", "head")]
        later = {f"{plan.layer.key}.weight" for plan in large if self._copying and skeleton.checkpoint.is_in_files}
        for key in self._plan.output.specs:
            if key in pending or key in self._told:
                continue
            if tensor := weights.get(key) or weights.get(skeleton.ties.get(key, "")):
                if self._copying and key in later:
                    self._copying.do(self._writer.copy, key, tensor)
                else:
                    self._writer.copy(key, tensor)
            elif tensor := skeleton.checkpoint.tensors.get(key):
                self._write(key, tensor.read())

    def parameter(self, name: str, values: torch.Tensor, rows: range | None = None) -> None:
        key = self._plan.skeleton.keys[name]
        if key in self._stacked:
            stack, index = self._stacked[key]
            matrix = values.T if self._plan.output.stacks[stack].transposed else values
            self._send(self._writer.replace_expert, stack, index, tensor=matrix)
        else:
            self._write(key, values, rows)

    def quantized(self, plan: LayerPlan, weight: torch.Tensor, scales: Scales, rows: range | None = None) -> None:
        named = {"scale": scales.scale, "zero_point": scales.zero_point, "global_scale": scales.global_scale}
        found = {f"weight_{name}": tensor for name, tensor in named.items() if tensor is not None}
        if "weight_zero_point" in found:
            found["weight_zero_point"] = found["weight_zero_point"].to(torch.int8)
        if scales.grid.tile == (None, None):
            found = {name: tensor.reshape(1) for name, tensor in found.items()}
        self._packed(plan, weight, found, rows)

    def parts(self, module: str, tensors: Mapping[str, torch.Tensor], rows: range | None = None) -> None:
        plan = self._plan.steps.layers.get(module)
        key = plan.layer.key if plan else self._plan.skeleton.key_of(module)
        for part, tensor in tensors.items():
            self._write(f"{key}.{part}", tensor, rows)

    def take_outbox(self) -> list[Write]:
        if self._folder:
            return []
        writes, self._writer = self._writer.writes, _Outbox()
        return list(writes)

    def deliver(self, writes: list[Write]) -> None:
        for method, arguments in writes:
            getattr(self._writer, method)(*arguments)

    def take_written(self) -> list[str]:
        """The tensors that have been finished since the last call."""
        if self._folder and self._writing and self._flushing:
            self._writing.wait()
            self._flushing.do(_flush, self._folder)
        new = self._writer.written - self._told if self._folder else set()
        self._told |= new
        return sorted(new)

    def close(self) -> list[Notice]:
        assert self._folder
        self._writer.close()
        write_config(self._folder, self._plan.output.config)
        return list(self._writer.notices)

    def _packed(
        self, plan: LayerPlan, weight: torch.Tensor, scales: Mapping[str, torch.Tensor], rows: range | None = None
    ) -> None:
        assert plan.quantization
        packed = pack(plan.quantization.stored, weight, scales)
        if "weight_shape" in packed:
            packed["weight_shape"] = torch.tensor([plan.layer.rows, plan.layer.columns])
        self.parts(plan.layer.name, packed, rows)

    def _write(self, key: str, tensor: torch.Tensor, rows: range | None = None) -> None:
        """`rows` are those of the layer that `tensor` is for, in order. A vector is for all of them."""
        spec = self._plan.output.specs[key]
        if rows is None or len(spec.shape) < 2:
            self._send(self._writer.write, key, tensor=tensor.to(spec.dtype).reshape(spec.shape))
        else:
            start = self._next_row[key] if rows.start else 0
            self._send(self._writer.write_rows, key, start, tensor=tensor.to(spec.dtype))
            self._next_row[key] = start + len(tensor)

    def _send(self, write: Callable[..., None], *where: Any, tensor: torch.Tensor) -> None:
        if self._writing:
            self._writing.do(write, *where, tensor.to("cpu", copy=True))
        else:
            write(*where, tensor)


def _flush(folder: Path) -> None:
    for shard in folder.iterdir():
        sync(shard)


class _Outbox:
    """Takes a ShardWriter's calls. Their tensors are copied, since a pickled view takes its whole storage along."""

    def __init__(self) -> None:
        self.writes: list[Write] = []
        self.write, self.write_rows, self.replace_expert = (
            partial(self._note, method) for method in ("write", "write_rows", "replace_expert")
        )

    def _note(self, method: str, *arguments: Any) -> None:
        *where, tensor = arguments
        self.writes.append((method, (*where, tensor.to("cpu", copy=True))))
