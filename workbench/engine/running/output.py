"""Finished tensors on their way into the shards."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from workbench.checkpoint.dense import matrix_tensors, quantized_layers
from workbench.checkpoint.packing import pack
from workbench.checkpoint.reshaped import as_held
from workbench.checkpoint.side_files import write_config
from workbench.checkpoint.writer import ShardWriter
from workbench.engine.planning.output import layer_specs
from workbench.engine.planning.plan import Plan
from workbench.engine.planning.steps import LayerPlan
from workbench.errors import Notice
from workbench.methods.grid import Scales

Write = tuple[str, tuple[Any, ...]]
"""A method of ShardWriter, and its arguments."""


class Shards:
    """Without a `folder`, as on every rank but the leader, what is to be written waits in an outbox."""

    def __init__(self, plan: Plan, folder: Path | None, written: set[str] | None = None) -> None:
        self._plan, self._folder = plan, folder
        specs, limit = plan.output.specs, plan.options.max_shard_size
        self._writer: Any = _Outbox() if folder is None else ShardWriter(folder, specs, limit, written=written)
        self._told = written or set()
        self._next_row: dict[str, int] = {}
        self._stacked = {
            matrix: (key, index)
            for key, shape in plan.output.stacks.items()
            for index, matrix in enumerate(shape.matrices(key))
        }

    def carry_over(self) -> None:
        """Write everything that the plan does not change. What smoothing turns out to change is written again."""
        skeleton, steps = self._plan.skeleton, self._plan.steps
        pending = {key for plan in steps.layers.values() if plan.rounds or plan.prunings for key in layer_specs(plan)}
        kept = [plan for plan in steps.active if plan.quantization and plan.quantization.method == "kept"]
        kept = [plan for plan in kept if plan.grid]
        if kept:
            stored, exact = quantized_layers(skeleton.checkpoint), matrix_tensors(skeleton.checkpoint, torch.float32)
        for plan in kept:
            key = plan.layer.key
            pending |= {name for name in layer_specs(plan) if name.startswith(f"{key}.weight")}
            self._packed(plan, exact[f"{key}.weight"].read(), stored[key].scales(torch.float32))
        weights = as_held(skeleton.weights, self._plan.output.stacks)
        for key in self._plan.output.specs:
            if key in pending:
                continue
            if tensor := weights.get(key) or weights.get(skeleton.ties.get(key, "")):
                self._writer.copy(key, tensor)
            elif tensor := skeleton.checkpoint.tensors.get(key):
                self._write(key, tensor.read())

    def parameter(self, name: str, values: torch.Tensor, rows: range | None = None) -> None:
        key = self._plan.skeleton.keys[name]
        if key in self._stacked:
            stack, index = self._stacked[key]
            self._writer.replace_expert(
                stack, index, values.T if self._plan.output.stacks[stack].transposed else values
            )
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
            self._writer.write(key, tensor.to(spec.dtype).reshape(spec.shape))
        else:
            start = self._next_row[key] if rows.start else 0
            self._writer.write_rows(key, start, tensor.to(spec.dtype))
            self._next_row[key] = start + len(tensor)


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
