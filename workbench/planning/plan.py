"""A plan: what a recipe will do to one model, known before any weight is read."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from workbench.algorithms.cuts.base import CutResult
from workbench.data.general import takes_general_text, with_general_text
from workbench.data.options import HELD_OUT_TOKENS
from workbench.data.prepare import DEFAULT_LENGTH, Data, Needs, batches, default_samples
from workbench.data.report import DataReport
from workbench.display import Summarised, Summary, Table
from workbench.errors import CheckpointError, ModelError, Notice, WorkbenchError
from workbench.formats.blocks import BlockFormat
from workbench.formats.reading import BLOCK_FORMATS
from workbench.models.devices import compute_dtype
from workbench.models.skeleton import Skeleton
from workbench.planning.block_output import Target
from workbench.planning.cutting import Cutting, plan_cutting
from workbench.planning.estimate import (
    Forecast,
    Workload,
    check_limits,
    duration,
    forecast,
    saved_specs,
    with_cutting,
    workload,
)
from workbench.planning.layer_plan import Steps
from workbench.planning.model_info import ModelInfo
from workbench.planning.options import Options
from workbench.planning.output import Output, Readers, choose_form, lay_out
from workbench.planning.resolve import advise, resolve
from workbench.planning.reuse import CacheKeys, Reuse, model_key
from workbench.planning.selection import Selection
from workbench.quality.evaluate import data_needs
from workbench.recipe.recipe import Recipe
from workbench.samples import Sample, Samples
from workbench.storage.cache import weights_identity
from workbench.storage.disk_cache import DiskCache
from workbench.units import counted, format_count, format_estimate, format_size

if TYPE_CHECKING:
    import pandas


def chosen_recipe(source: Any, options: Options) -> Recipe:
    """With the call's `stage`, `effort`, `runtime` and `tensor_parallel_size`."""
    recipe = Recipe.load(source)
    recipe = recipe if options.stage is None else recipe.only(options.stage)
    is_usual = options.runtime in (_runtime_of(recipe, options), recipe.runtime or "transformers")
    recipe = recipe.for_runtime(
        runtime=None if is_usual else options.runtime, tensor_parallel_size=options.tensor_parallel_size
    )
    return recipe if options.effort is None else recipe.with_effort(options.effort)


def selection_of(info: ModelInfo, recipe: Recipe, options: Options, samples: Data | None = None) -> Selection:
    """Until there are `samples`, a dataset is taken to have whatever images or sound the model takes."""
    runtime = options.runtime or _runtime_of(recipe, options)
    size = options.tensor_parallel_size or recipe.runtime_setting("tensor_parallel_size") or 1
    target = None
    if output_format := block_format_for(recipe, options):
        if options.is_repacked or size > 1:
            raise WorkbenchError(
                f"{output_format.title} has one form. Leave out save_compressed, sparse_format and "
                "tensor_parallel_size. wb.decompress makes a dense checkpoint of it afterwards."
            )
        if (task := info.skeleton.task).name != "generation":
            raise ModelError(
                f"Workbench writes {output_format.title} only for models that generate text from a decoder, and this "
                f"one is for {task.title}. Use a preset such as w8a16 or w4a16."
            )
        target = Target.of(info, output_format, options.data.given_tokenizer)
    may_have_media = options.data.names_data and bool(info.skeleton.task.form.media)
    has_media = bool(samples.report.rows_with_media) if samples else may_have_media
    return Selection(recipe, info.blocks, info.layers, info.modules, runtime, size, target, has_media)


def block_format_for(recipe: Recipe, options: Options) -> BlockFormat | None:
    """The format of the output, if that is GGUF or MLX."""
    return BLOCK_FORMATS.get(options.runtime or _runtime_of(recipe, options))


def _runtime_of(recipe: Recipe, options: Options) -> str:
    """A call that chooses a form of its own gets that form, for no runtime in particular."""
    return recipe.runtime or ("workbench" if options.is_repacked else "transformers")


def cutting_of(info: ModelInfo, recipe: Recipe, options: Options) -> Cutting | None:
    """The cuts that are still to be made."""
    if options.is_cut or all(modifier.family != "cutting" for modifier in recipe.modifiers):
        return None
    return plan_cutting(info, selection_of(info, recipe, options))


def make_plan(
    info: ModelInfo, recipe: Recipe, options: Options, read_data: bool = True, samples: Data | None = None
) -> "Plan":
    """`samples` are prepared already, for another rank or another stage."""
    given, cutting = info, cutting_of(info, recipe, options)
    info = cutting.info if cutting else info
    skeleton, blocks = info.skeleton, info.blocks
    selection = selection_of(info, recipe, options, samples)
    steps = resolve(selection, skeleton)
    output = lay_out(selection, steps, info, options.max_shard_size)
    options, readers = choose_form(selection, steps, info, output, options)
    notices = [*(cutting.notices if cutting else ()), *selection.notices, *advise(steps, skeleton, options)]

    widest = max((plan.layer.columns for plan in steps.layers.values() if plan.needs_inputs), default=0)
    needs_data = steps.needs_data or cutting is not None
    needs = data_needs(skeleton, needs_data, options.evaluate, widest)
    length = options.data.max_seq_length or DEFAULT_LENGTH
    tokens = (options.data.num_calibration_samples or default_samples(needs.width)) * length * needs_data
    if read_data:
        samples = samples or info.samples(options.data, needs)
        calibrates_towers = any(plan.layer.role == "tower" and plan.needs_inputs for plan in steps.active)
        if calibrates_towers and selection.has_media and not samples.report.rows_with_media:
            return make_plan(given, recipe, options, samples=samples)
        notices += samples.notices
        tokens = samples.report.tokens
    batch = options.data.batch_size * length if options.data.batch_size else batch_tokens(options.device)
    held_out = (
        samples.report.held_out_tokens
        if samples
        else (options.data.evaluation_tokens or HELD_OUT_TOKENS) * options.evaluate
    )
    sample_tokens = tokens // len(samples.calibration) if samples and samples.calibration else length
    stride = steps.sample_stride(tokens)
    if stride > 1:
        message = f"The run calibrates on one in {stride} of the rows, which is enough at this effort."
        notices.append(Notice("note", f"{message} effort: max takes them all."))
    rows, used = samples.calibration[::stride] if samples else (), tokens // stride
    if rows and samples and steps.general_share:
        rows, general = _with_general_rows(samples, needs, stride, steps.general_share)
        used = sum(map(len, rows))
        if general:
            notices.append(Notice("note", f"At this effort, {general:,} of the {used:,} tokens are built-in text."))
    longest = length, min(length, held_out)
    if samples:
        longest = max(map(len, rows), default=0), max(map(len, samples.held_out), default=0)
    sizes = sample_tokens, batch, held_out, longest, samples
    work = workload(info, steps, options, used * steps.needs_data, *sizes)
    predicted = forecast(work, steps, output, options)
    if cutting:
        if cutting.general_share and samples and takes_general_text(samples, needs):
            tokens = int(tokens / (1 - cutting.general_share))
            message = f"Up to {cutting.general_share:.0%} of the tokens that a cut is fitted on are built-in text."
            notices.append(Notice("note", f"{message} For a model that only meets your kind, set general_text to 0."))
        uncut = workload(given, Steps({}), replace(options, launched=1, devices=(options.device,)), tokens, *sizes)
        predicted = with_cutting(predicted, uncut, cutting, options)
    check_limits(predicted, options)
    return Plan(
        recipe,
        tuple(notices),
        options,
        skeleton,
        blocks,
        steps,
        output,
        samples,
        rows,
        work,
        predicted,
        readers,
        cutting,
    )


def _with_general_rows(samples: Data, needs: Needs, stride: int, share: float) -> tuple[tuple[Sample, ...], int]:
    """The rows to use, and how many of their tokens are built-in text. Among sampled rows it displaces others."""
    own = samples.calibration[::stride]
    displaced = int(len(own) * share) if stride > 1 else 0
    kept = tuple(own[place * len(own) // (len(own) - displaced)] for place in range(len(own) - displaced))
    mixed = with_general_text(replace(samples, calibration=kept), needs, share)
    general = sum(map(len, mixed)) - sum(map(len, kept))
    return (tuple(mixed), general) if general else (own, 0)


def batch_tokens(device: torch.device) -> int:
    """Enough to keep the device busy; more only costs memory."""
    return 1024 if device.type == "cpu" else 8192


@dataclass(frozen=True, repr=False, eq=False)
class Plan(Summarised):
    recipe: Recipe
    notices: tuple[Notice, ...]
    options: Options
    skeleton: Skeleton
    blocks: list[str]
    steps: Steps
    output: Output
    samples: Data | None
    calibration_rows: Sequence[Sample]
    """Those that go through the blocks."""
    work: Workload
    forecast: Forecast
    readers: Readers
    cutting: Cutting | None
    """With cuts, `skeleton` and all that follows from it are of the model that they leave."""

    @property
    def source(self) -> Skeleton:
        """The model as the run is given it."""
        return self.cutting.source.skeleton if self.cutting else self.skeleton

    @property
    def cuts(self) -> list[CutResult]:
        """The experts, blocks and neurons that the recipe removes."""
        return list(self.cutting.results) if self.cutting else []

    @cached_property
    def layers(self) -> "pandas.DataFrame":
        """A row for each layer. Those that are left alone have an empty `method`."""
        import pandas

        return pandas.DataFrame(self.layer_records()).astype({"block": "Int64"})

    @property
    def warnings(self) -> list[str]:
        return [notice.message for notice in self.notices if notice.level == "warning"]

    @property
    def runtimes(self) -> list[str]:
        """The runtimes that read the output rightly, by the names that `runtime` takes."""
        return self.readers.runtimes

    @property
    def tensor_parallel_sizes(self) -> list[int]:
        """The usual numbers of ranks among which a server can split the output."""
        return self.readers.tensor_parallel_sizes

    @property
    def source_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.source.checkpoint.tensors.values())

    @property
    def output_bytes(self) -> int:
        return self.forecast.output_bytes

    @property
    def peak_bytes(self) -> int:
        """An estimate of the RAM that the process will need."""
        return self.forecast.ram_bytes

    @property
    def peak_device_bytes(self) -> int | None:
        """The same of GPU memory; None on the CPU."""
        return self.forecast.device_bytes

    @property
    def disk_bytes(self) -> int:
        """The most that the run will have on the output's disk, with what it keeps to resume from."""
        return self.forecast.disk_bytes

    @cached_property
    def seconds(self) -> float:
        """A rough estimate of the run's time, without any download."""
        if not (reuse := self.reuse) or not reuse.words:
            return self.uncached_seconds
        work = replace(self.work, tokens=0) if reuse.last_pass < 0 else self.work
        unsolved = reuse.unsolved_layers / max(reuse.unsolved_layers + reuse.solved_layers, 1)
        return duration(work, self.steps, self.options, self.forecast, unsolved)

    @cached_property
    def uncached_seconds(self) -> float:
        return duration(self.work, self.steps, self.options, self.forecast)

    @cached_property
    def disk_cache(self) -> DiskCache | None:
        """None if the run uses none. Ranks would each have to find the same in theirs."""
        if not self.options.cache or self.options.ranks > 1:
            return None
        disk = DiskCache(spared=self.disk_bytes)
        return disk if disk.limit else None

    @cached_property
    def source_identity(self) -> object:
        """It changes with the original's weights. For a loaded model, finding it reads them all."""
        return weights_identity(self.source.checkpoint, self.source.checkpoint.is_in_files)

    @cached_property
    def source_key(self) -> str | None:
        """The original's part in the cache's keys."""
        return model_key(self.source, self.source_identity, self.options.device) if self.disk_cache else None

    def cache_keys(self, dtype: torch.dtype) -> CacheKeys | None:
        """For a run that computes in `dtype`. A cut model is made anew by each run, so nothing of it is kept."""
        if self.cutting or not self.samples or not self.steps.needs_data or not self.source_key:
            return None
        return CacheKeys(self.source_key, dtype, self.steps, self.work, self.batches(), self.options.device)

    @cached_property
    def reuse(self) -> Reuse | None:
        """What the cache has for the run, where that is known without reading a weight."""
        dtype = torch.float16 if self.work.tries_fp16 else compute_dtype(self.options.device, self.skeleton.dtype)
        with suppress(OSError, CheckpointError):  # A Hub model's weights may not be downloaded yet.
            if self.disk_cache and self.source.checkpoint.is_in_files and (keys := self.cache_keys(dtype)):
                return Reuse.of(self.disk_cache, keys, self.steps, len(self.blocks))
        return None

    @property
    def cache_fact(self) -> tuple[str, str]:
        if not self.disk_cache:
            return "Cache", "not used"
        words = self.reuse and self.reuse.words
        return "Cache", f"has {words}; {self.disk_cache.usage}" if words else self.disk_cache.usage

    @property
    def device(self) -> str:
        return str(self.options.device)

    @property
    def data(self) -> DataReport | None:
        return self.samples.report if self.samples else None

    def batches(self, rank: int = 0, ranks: int = 1) -> list[Samples]:
        return batches(
            self.calibration_rows[rank::ranks], self.options.data.batch_size, batch_tokens(self.options.device)
        )

    def treatments(self) -> list[tuple[str, int]]:
        """Each thing that happens to layers, with their number, the commonest first."""
        return Counter(plan.description for plan in self.steps.layers.values()).most_common()

    def cut_facts(self) -> list[tuple[str, str]]:
        if not self.cutting:
            return []
        sizes = (format_count(info.parameters) for info in (self.cutting.source, self.cutting.info))
        return [*((f"Cut by {cut.method}", cut.description) for cut in self.cuts), ("Parameters", " to ".join(sizes))]

    def layer_records(self) -> list[dict[str, Any]]:
        return [
            {
                "name": plan.layer.name,
                "block": plan.layer.block,
                "kind": plan.layer.kind,
                "rows": plan.layer.rows,
                "columns": plan.layer.columns,
                "method": plan.method,
                "scheme": plan.quantization.label if plan.quantization else None,
                "bits": plan.bits,
                "sparsity": plan.sparsity,
                "pattern": "{}:{}".format(*plan.pattern) if plan.pattern else None,
                "bytes": sum(spec.nbytes for spec in saved_specs(plan, self.options).values()),
                "key": plan.layer.key,
            }
            for plan in self.steps.layers.values()
        ]

    def summary(self) -> Summary:
        records = self.layer_records()
        memory = f"about {format_size(self.peak_bytes)} of RAM"
        if self.forecast.device_bytes:
            memory += f" and {format_size(self.forecast.device_bytes)} on {self.device}"
        facts = [
            *self.cut_facts(),
            *((counted(count, "layer"), kind) for kind, count in self.treatments()),
            *([("KV cache", f"{self.steps.cache.args.num_bits} bits")] if self.steps.cache else []),
            *([("Calibration", self.data.line())] if self.data else []),
            *self.readers.facts(),
            ("Size", f"{format_size(self.source_bytes)} to {format_size(self.output_bytes)}"),
            ("Memory", memory + f", for each of {self.options.ranks} ranks" * (self.options.ranks > 1)),
            ("Disk", f"{format_size(self.disk_bytes)} while it runs"),
            self.cache_fact,
            ("Time", f"roughly {format_estimate(self.seconds)}"),
        ]
        shown = ["name", "rows", "columns", "method", "scheme", "sparsity", "bytes"]
        tables = [Table("Layers", shown, [[record[column] for column in shown] for record in records])]
        if self.data and self.data.example:
            facts.insert(-5 - len(self.readers.facts()), ("First row", dict(self.data.summary().facts)["First row"]))
        return Summary(f"Plan for {self.skeleton.checkpoint.name}", facts, self.notices, tables)
