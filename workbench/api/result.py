"""A finished run. Everything about it is read from its folder."""

import os
import warnings
from collections import Counter
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.api.answers import NEW_TOKENS
from workbench.api.load import load
from workbench.api.preview import device_map_for, generate
from workbench.api.record import read_record
from workbench.display import Summarised, Summary, Table
from workbench.engine.events import LayerResult
from workbench.engine.outputs import left_out_notices
from workbench.engine.run import StageResult
from workbench.engine.saving import repack, shard_layout
from workbench.errors import WorkbenchError, WorkbenchWarning, warn
from workbench.models.source import load_tokenizer
from workbench.recipe.recipe import Recipe
from workbench.storage.runs import RUNS, delete_run, free_name, kept_runs, name_of, set_name
from workbench.storage.shards import weight_bytes
from workbench.storage.side_files import RECIPE
from workbench.storage.source import as_path, open_checkpoint
from workbench.storage.writer import Shard
from workbench.units import SHARD_SIZE, counted, format_duration, format_size

if TYPE_CHECKING:
    import pandas

_COLUMNS = [field.name for field in fields(LayerResult)]
_COUNTS = {"block": "Int64", "routed_tokens": "Int64"}


class Result(Summarised):
    """`Result(folder)` opens an earlier run. `device` and `trust_remote_code` are for loading its model."""

    def __init__(
        self, folder: str | os.PathLike[str], *, device: Any = "auto", trust_remote_code: bool = False
    ) -> None:
        self.folder = as_path(folder).absolute()
        self._record = record = read_record(self.folder)
        self._device, self._trust_remote_code = device, trust_remote_code
        self.notices = (*record.notices, *left_out_notices(record.left_out))
        self.quality = record.quality
        """The quality against the original, or a training's teacher, on held-out text. None if not measured."""
        self.cuts = list(record.cuts)
        """What each cut has removed, and how much each block or expert mattered."""
        self.sample = record.sample
        """After a cut, what the model and its original write for one prompt."""
        self.data = record.data
        self.seconds: float = record.seconds
        self.peak_bytes: int = record.peak_bytes
        """The most RAM that the process held during the run."""
        self.peak_device_bytes: int | None = record.peak_device_bytes
        self.source = record.source.name
        """The Hub id or the folder that the run was given."""
        self.source_bytes: int = record.source.bytes
        self.output_bytes = weight_bytes(self.folder)
        self.is_identical: bool | None = None
        """For the result of `rerun`, whether it has the bytes of the run that it repeats."""

    @property
    def name(self) -> str:
        """What the widget and `compare` call the run. It is the folder's name until the run is given another."""
        return name_of(self.folder)

    def rename(self, name: str) -> None:
        """Give the run another name. Its folder and its files stay as they are."""
        root = self.folder.parent if self.folder.parent.name == RUNS.name else RUNS
        set_name(self.folder, free_name(name, self.folder, root))

    @cached_property
    def layers(self) -> "pandas.DataFrame":
        """What was really done, with a row for each layer that the recipe touched; see `LayerResult`."""
        import pandas

        return pandas.DataFrame(map(vars, self._record.layers), columns=_COLUMNS).astype(_COUNTS)

    @cached_property
    def experts(self) -> "pandas.DataFrame":
        """A row for each expert that calibration reached, with the tokens that the router sent to it."""
        layers = self.layers.dropna(subset="routed_tokens")[["name", "block", "routed_tokens"]]
        return layers.assign(name=[name.rpartition(".")[0] for name in layers.name]).drop_duplicates(ignore_index=True)

    @cached_property
    def stages(self) -> "pandas.DataFrame":
        """For a recipe that trains, a row for each stage that ran, with the quality after it."""
        import pandas

        rows = [(vars(stage.quality) if stage.quality else {}) | vars(stage) for stage in self._record.stages]
        return pandas.DataFrame(
            rows, columns=["name", "description", "kl", "perplexity", "top1", "seconds", "kl_interval"]
        )

    @cached_property
    def history(self) -> "pandas.DataFrame":
        """A row for each step of training; see `TrainingPoint`."""
        import pandas

        columns = ["stage", "step", "loss", "held_out_loss", "kl"]
        history = pandas.DataFrame(map(vars, self._record.history), columns=columns)
        return history.astype(dict.fromkeys(columns[2:], float))

    @property
    def warnings(self) -> list[str]:
        return [notice.message for notice in self.notices if notice.level == "warning"]

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe.load(self.folder / RECIPE)

    @cached_property
    def model(self) -> Any:
        """The saved files, loaded on first use; or the loaded model that was compressed in place."""
        return load(self.folder, device_map_for(self._device), trust_remote_code=self._trust_remote_code)

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(open_checkpoint(self.folder), self._trust_remote_code)

    def generate(self, prompt: str, max_new_tokens: int = NEW_TOKENS, chat: bool = False, **more: Any) -> str:
        """The compressed model's greedy continuation. `more` are keywords of transformers' `generate`."""
        return generate(self.model, self.tokenizer, prompt, max_new_tokens=max_new_tokens, chat=chat, **more)

    def save(
        self,
        folder: str | os.PathLike[str],
        max_shard_size: int | str = SHARD_SIZE,
        save_compressed: bool = True,
        safe_serialization: bool = True,
        *,
        sparse_format: str | None = None,
        overwrite: bool = False,
        skip_compression_stats: bool = True,
    ) -> Path:
        """Link or repack the run's files into `folder`, as `wb.save` would write them. Nothing is calibrated again."""
        return repack(
            self.folder,
            folder,
            overwrite=overwrite,
            max_shard_size=max_shard_size,
            save_compressed=save_compressed,
            sparse_format=sparse_format,
            safe_serialization=safe_serialization,
        )

    def shards(
        self, max_shard_size: int | str = SHARD_SIZE, save_compressed: bool = True, *, sparse_format: str | None = None
    ) -> list[Shard]:
        """The weight files that `save` would write. Only bitmasks make this read the weights, to count their zeros."""
        return shard_layout(self.folder, max_shard_size, save_compressed, sparse_format)

    def delete(self) -> None:
        """Remove a run from ./workbench-runs. What was saved from it stays, and so do files that you put there."""
        warn(delete_run(self.folder))

    def to_dict(self) -> dict[str, Any]:
        """Its chief figures as plain data."""
        names = ("name", "source", "source_bytes", "output_bytes", "seconds", "peak_bytes", "warnings")
        figures = {"folder": str(self.folder), **{name: getattr(self, name) for name in names}}
        return figures | {"quality": self.quality and self.quality.to_dict()}

    def _repr_html_(self) -> str:
        return f"<div>{self.summary().html()}{self.quality.details_html() if self.quality else ''}</div>"

    def summary(self) -> Summary:
        layers, stages = self._record.layers, self._record.stages
        kinds = Counter(", ".join(filter(None, (layer.method, layer.scheme))) for layer in layers)
        cost = f"{format_duration(self.seconds)} on {self._record.device}, {format_size(self.peak_bytes)} of RAM"
        if self.peak_device_bytes:
            cost += f", {format_size(self.peak_device_bytes)} of GPU memory"
        quality = [*(self.quality.summary().facts if self.quality else ())]
        written = self.sample.facts() if self.sample else []
        # A cut model may have collapsed though its other figures look well.
        first, quality = ([*quality[:1], *written], quality[1:]) if self.cuts else ([], quality)
        facts = [
            *first,
            *([("Name", self.name)] if self.name != self.folder.name else []),
            ("Folder", str(self.folder)),
            *((f"{number}. {stage.name}", _stage_line(stage)) for number, stage in enumerate(stages, 1)),
            *((f"Cut by {cut.method}", cut.description) for cut in self.cuts),
            *((counted(count, "layer"), kind) for kind, count in kinds.most_common()),
            *([("Training data" if stages else "Calibration", self.data.line())] if self.data else []),
            ("Size", f"{format_size(self.source_bytes)} to {format_size(self.output_bytes)}"),
            *quality,
            ("Run", cost),
        ]
        if routed := [layer.routed_tokens for layer in layers if layer.routed_tokens is not None]:
            facts.insert(-1, ("Tokens routed to an expert", f"{min(routed):,} to {max(routed):,}"))
        columns = [column for column in _COLUMNS if routed or column != "routed_tokens"]
        tables = [Table("Layers", columns, [[getattr(layer, column) for column in columns] for layer in layers])]
        tables += self.data.summary().tables if self.data else []
        return Summary(f"Compressed {self.source}", facts, self.notices, tables)


def runs() -> list[Result]:
    """The runs that ./workbench-runs keeps, oldest first. One that is damaged is left out, with a warning."""
    results = []
    for folder in kept_runs():
        try:
            results.append(Result(folder))
        except WorkbenchError as error:
            warnings.warn(f"{folder.name} is left out: {error}", WorkbenchWarning, stacklevel=2)
    return results


def _stage_line(stage: StageResult) -> str:
    return stage.description + (f": {stage.quality.headline}" if stage.quality else "")
