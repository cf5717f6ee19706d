"""Finished tensors on their way into the shards."""

from collections.abc import Mapping
from pathlib import Path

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


class Shards:
    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan, self._folder = plan, folder
        self._writer = ShardWriter(folder, plan.output.specs, plan.options.max_shard_size)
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

    def parameter(self, name: str, values: torch.Tensor) -> None:
        key = self._plan.skeleton.keys[name]
        if key in self._stacked:
            stack, index = self._stacked[key]
            self._writer.replace_expert(
                stack, index, values.T if self._plan.output.stacks[stack].transposed else values
            )
        else:
            self._write(key, values)

    def quantized(self, plan: LayerPlan, weight: torch.Tensor, scales: Scales) -> None:
        named = {"scale": scales.scale, "zero_point": scales.zero_point, "global_scale": scales.global_scale}
        found = {f"weight_{name}": tensor for name, tensor in named.items() if tensor is not None}
        if "weight_zero_point" in found:
            found["weight_zero_point"] = found["weight_zero_point"].to(torch.int8)
        if scales.grid.tile == (None, None):
            found = {name: tensor.reshape(1) for name, tensor in found.items()}
        self._packed(plan, weight, found)

    def parts(self, module: str, tensors: Mapping[str, torch.Tensor]) -> None:
        plan = self._plan.steps.layers.get(module)
        key = plan.layer.key if plan else self._plan.skeleton.key_of(module)
        for part, tensor in tensors.items():
            self._write(f"{key}.{part}", tensor)

    def close(self) -> list[Notice]:
        self._writer.close()
        write_config(self._folder, self._plan.output.config)
        return self._writer.notices

    def _packed(self, plan: LayerPlan, weight: torch.Tensor, scales: Mapping[str, torch.Tensor]) -> None:
        assert plan.quantization
        self.parts(plan.layer.name, pack(plan.quantization.stored, weight, scales))

    def _write(self, key: str, tensor: torch.Tensor) -> None:
        spec = self._plan.output.specs[key]
        self._writer.write(key, tensor.to(spec.dtype).reshape(spec.shape))
