"""Writing a run's finished tensors into the shards of its output."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from workbench.errors import CheckpointError, Notice
from workbench.formats.reading import exact_layers, source_format_of
from workbench.formats.reshaping import as_held
from workbench.methods.grid import Scales
from workbench.planning.layer_plan import LayerPlan
from workbench.planning.output import layer_specs
from workbench.planning.plan import Plan
from workbench.storage.disk_cache import AddRecord
from workbench.storage.side_files import write_config
from workbench.storage.writer import Background, ShardWriter, sync

Write = tuple[str, tuple[Any, ...]]
"""The name of a method of ShardWriter, and its arguments."""
_WAITING_WRITES = 8


class Shards:
    """The output's weight files. Ranks other than rank 0 have no `folder`, and their writes wait in an outbox."""

    def __init__(self, plan: Plan, folder: Path | None, written: set[str] | None = None) -> None:
        """`written` names the tensors that an interrupted run has finished in that folder."""
        self._plan, self._folder = plan, folder
        specs, limit = plan.output.specs, plan.options.max_shard_size
        self._writer: Any = _Outbox() if folder is None else ShardWriter(folder, specs, limit, written=written)
        self._committed = written or set()
        self._next_row: dict[str, int] = {}
        self._record: AddRecord | None = None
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
        """Have other threads write the files meanwhile, so that an accelerator need not wait for the disk."""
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

    @contextmanager
    def recording(self, add: AddRecord) -> Iterator[None]:
        """Within this, each write of a layer also goes to `add`, in the form that `replay` takes."""
        self._record = add
        try:
            yield
        finally:
            self._record = None

    def replay(self, about: dict[str, Any], tensors: Mapping[str, torch.Tensor]) -> None:
        rows = about["rows"] and range(*about["rows"])
        if "module" in about:
            self.parts(about["module"], tensors, rows)
        else:
            self.parameter(about["parameter"], tensors["values"], rows)

    def carry_over(self) -> None:
        """Write the tensors that the plan does not change, if they are missing. Smoothing may write some again."""
        skeleton, plans = self._plan.skeleton, self._plan.steps.layers.values()
        skipped = self._committed | self._carry_over_codes()
        skipped |= {key for plan in plans if plan.quantizer or plan.pruners for key in layer_specs(plan)}
        weights = as_held(skeleton.weights, self._plan.output.stacks)
        # An embedding and a head are large, and no step of a block changes them, so another thread can copy them.
        # The tensors of a loaded model must be read on this one.
        large = {f"{plan.layer.key}.weight" for plan in plans if plan.layer.role in ("embedding", "head")}
        for key in self._plan.output.specs:
            if key in skipped:
                continue
            if tensor := weights.get(key) or weights.get(skeleton.ties.get(key, "")):
                if self._copying and skeleton.checkpoint.is_in_files and key in large:
                    self._copying.do(self._writer.copy, key, tensor)
                else:
                    self._writer.copy(key, tensor)
            elif tensor := skeleton.checkpoint.tensors.get(key):
                self._write(key, tensor.read())

    def _carry_over_codes(self) -> set[str]:
        """Pack the layers that keep the source's quantization, and return the keys that this has written."""
        checkpoint = self._plan.skeleton.checkpoint
        kept = [
            (plan, plan.grid)
            for plan in self._plan.steps.layers.values()
            if plan.quantization and plan.quantization.method == "kept" and plan.grid
            if not self._committed.issuperset(layer_specs(plan))
        ]
        if not kept:
            return set()
        stored, exact = exact_layers(checkpoint)
        is_translated = source_format_of(checkpoint) is not None
        written = set()
        for plan, grid in kept:
            key = plan.layer.key
            if is_translated:  # Its parts are in the output's layout already.
                for name in layer_specs(plan):
                    self._writer.copy(name, stored[key].parts[name.rpartition(".")[2]])
                    written.add(name)
            else:
                parts = self._pack(plan, exact[f"{key}.weight"].read(), stored[key].scales_on(grid))
                self.parts(plan.layer.name, parts)
                written |= {f"{key}.{part}" for part in parts}
        return written

    def parameter(self, name: str, values: torch.Tensor, rows: range | None = None) -> None:
        """Write a parameter that is not quantized, or the given `rows` of it."""
        if self._record:
            self._record({"parameter": name, "rows": rows and (rows.start, rows.stop)}, {"values": values})
        key = self._plan.skeleton.keys[name]
        if key in self._stacked:
            stack, index = self._stacked[key]
            matrix = values.T if self._plan.output.stacks[stack].transposed else values
            self._send(self._writer.replace_expert, stack, index, tensor=matrix)
        else:
            self._write(key, values, rows)

    def quantized(self, plan: LayerPlan, weight: torch.Tensor, scales: Scales, rows: range | None = None) -> None:
        """Pack and write a weight that lies on its grid, or the given `rows` of it."""
        self.parts(plan.layer.name, self._pack(plan, weight, scales), rows)

    def parts(self, module: str, tensors: Mapping[str, torch.Tensor], rows: range | None = None) -> None:
        """Write tensors of a module, which are given by the last part of their names."""
        if self._record:
            self._record({"module": module, "rows": rows and (rows.start, rows.stop)}, tensors)
        plan = self._plan.steps.layers.get(module)
        key = plan.layer.key if plan else self._plan.skeleton.key_of(module)
        for part, tensor in tensors.items():
            self._write(f"{key}.{part}", tensor, rows)

    def take_outbox(self) -> list[Write]:
        """Return the writes that are waiting to be sent to rank 0."""
        if self._folder:
            return []
        writes, self._writer = self._writer.writes, _Outbox()
        return list(writes)

    def deliver(self, writes: list[Write]) -> None:
        """Carry out the writes of another rank."""
        for method, arguments in writes:
            getattr(self._writer, method)(*arguments)

    def take_written(self) -> list[str]:
        """Return the keys of the tensors that have been finished since the last call."""
        if not self._folder:
            return []
        if self._writing and self._flushing:
            self._writing.wait()
            self._flushing.do(_flush, self._folder)
        new = self._writer.written - self._committed
        self._committed |= new
        return sorted(new)

    def close(self) -> list[Notice]:
        assert self._folder
        self._writer.close()
        write_config(self._folder, self._plan.output.config)
        return list(self._writer.notices)

    def _pack(self, plan: LayerPlan, weight: torch.Tensor, scales: Scales) -> dict[str, torch.Tensor]:
        assert plan.quantization
        if plan.block_type:
            if not (weight.sum() + scales.scale.sum()).isfinite():  # As bytes, nothing would show it.
                raise CheckpointError(
                    f"{plan.layer.name} has weights that are NaN or too large. Check the source model."
                )
            return plan.block_type.pack(weight, scales)
        return self._plan.output.format.pack(plan.quantization.stored, weight, scales, plan.layer.rows)

    def _write(self, key: str, tensor: torch.Tensor, rows: range | None = None) -> None:
        """`rows` are those of the layer that `tensor` is for, and must come in order. A vector is for all of them."""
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
    """Records a ShardWriter's calls. Their tensors are copied, since a pickled view takes its whole storage along."""

    def __init__(self) -> None:
        self.writes: list[Write] = []
        self.write = partial(self._record, "write")
        self.write_rows = partial(self._record, "write_rows")
        self.replace_expert = partial(self._record, "replace_expert")

    def _record(self, method: str, *arguments: Any) -> None:
        *where, tensor = arguments
        self.writes.append((method, (*where, tensor.to("cpu", copy=True))))
