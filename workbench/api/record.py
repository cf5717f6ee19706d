"""What a run leaves beside the weights: its recipe, its record and its model card."""

import json
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, Field, FiniteFloat, JsonValue, TypeAdapter, ValidationError, field_validator

from workbench.algorithms.cuts.base import CutResult
from workbench.api.serving import serving
from workbench.data.report import DataReport
from workbench.data.sources import dataset_name
from workbench.engine.events import LayerResult, TrainingPoint
from workbench.engine.outputs import (
    BASE_CARD_LINK,
    FORMAT_VERSION,
    Inputs,
    Original,
    last_name,
    local_notes,
    located,
    original_of,
    published,
)
from workbench.engine.reporter import Reporter
from workbench.engine.run import Outcome, StageResult
from workbench.errors import CheckpointError, Notice
from workbench.models.pooling import is_embedder
from workbench.models.provenance import is_its_folder
from workbench.planning.plan import Plan
from workbench.quality.continuation import Continuation
from workbench.quality.figures import Quality
from workbench.recipe.modifiers import OPTIMIZER_SETTINGS
from workbench.storage.cache import library_versions, weights_fingerprint
from workbench.storage.side_files import (
    BASE_CARD,
    CARD,
    RECIPE,
    RECORD,
    RUN_FILES,
    card_metadata,
    content_of,
    is_gguf,
    is_local,
    read_json,
    tokenizer_fingerprint,
    write_json,
)
from workbench.storage.source import commit_of
from workbench.training.plan import TrainingPlan
from workbench.units import counted

DATA_KEYWORDS = (
    *("num_calibration_samples", "max_seq_length", "batch_size", "evaluation_tokens", "dataset_config_name", "splits"),
    *("concatenate_data", "text_column", "shuffle_calibration_samples", "seed", "remove_columns"),
)
_RUN_KEYWORDS = ("evaluate", "max_shard_size", "save_compressed", "sparse_format", "runtime", "tensor_parallel_size")
_OTHER_KEYWORDS = ("device", "max_memory", "mixed_precision", "gradient_checkpointing", *OPTIMIZER_SETTINGS)
Unrecorded = Literal["model", "dataset", "preprocessing_func", "data_collator", "raw_kwargs"]


class RunSettings(BaseModel):
    """What `rerun` needs to make the same call again."""

    keywords: dict[str, JsonValue]
    """The keywords of `oneshot` or `train` whose values are plain."""
    dataset: str | list[str] | None = None
    """Paths or a Hub id. None is the built-in set."""
    unrecorded: list[Unrecorded] = []
    """What the call was given as Python objects, or what may hold an access token."""
    is_tokenizer_given: bool = False
    teacher: Literal["named", "self", "disable"] | None = None
    """The name of one that was named is the record's `measured_against`."""
    loaded_dtype: str | None = None
    """None if the model was streamed from its files."""
    threads: Annotated[int, Field(ge=1, le=4096)] | None = None
    """The number of torch's threads over all ranks, which decides the order of its sums."""

    @field_validator("keywords")
    @classmethod
    def _only_known(cls, keywords: dict[str, JsonValue]) -> dict[str, JsonValue]:
        """A record may come from anyone, and must not set `trust_remote_code` or `overwrite`."""
        known = (*DATA_KEYWORDS, *_RUN_KEYWORDS, *_OTHER_KEYWORDS)
        return {name: value for name, value in keywords.items() if name in known}


def _settings(plan: Plan) -> RunSettings:
    options, data, source = plan.options, plan.options.data, plan.source.checkpoint
    keywords = {name: _plain(getattr(data, name)) for name in DATA_KEYWORDS}
    keywords |= {name: getattr(options, name) for name in _RUN_KEYWORDS}
    keywords |= {"runtime": plan.readers.chosen_for, "device": _devices(plan), "max_memory": dict(options.limits)}
    teacher: Any = None
    if isinstance(plan, TrainingPlan):
        keywords |= _training_keywords(plan)
        if plan.options.teacher is not None:
            teacher = "named" if plan.teacher.source else plan.options.teacher

    dataset = dataset_name(data)
    unrecorded: dict[Unrecorded, bool] = {
        "model": source.folder is None,
        "dataset": dataset is None and data.dataset is not None,
        "preprocessing_func": data.preprocessing_func is not None,
        "data_collator": callable(data.data_collator),
        "raw_kwargs": bool(data.raw_kwargs),
    }
    return RunSettings(
        keywords=keywords,
        dataset=dataset,
        unrecorded=[name for name, is_so in unrecorded.items() if is_so],
        is_tokenizer_given=data.given_tokenizer is not None,
        teacher=teacher,
        loaded_dtype=None if source.is_in_files else str(plan.skeleton.dtype).removeprefix("torch."),
        threads=options.threads * options.launched,
    )


def _training_keywords(plan: TrainingPlan) -> dict[str, Any]:
    """They include what was left to the machine: the precision, and whether the whole model fitted in its memory."""
    options, configs = plan.options, list(plan.configs.values())
    checked = configs[0].settings.model_dump(mode="json")
    keywords = {name: checked[name] for name in options.overrides}
    keywords |= {"mixed_precision": options.mixed_precision, "gradient_checkpointing": options.gradient_checkpointing}
    if len({config.blockwise for config in configs}) == 1:
        keywords["blockwise"] = configs[0].blockwise
    return keywords


def _devices(plan: Plan) -> list[str]:
    """The ranks of a launcher give the same bytes as so many devices of one call."""
    options = plan.options
    if options.launched == 1:
        return [str(device) for device in options.devices]
    return [f"cuda:{rank}" if options.device.type == "cuda" else plan.device for rank in range(options.launched)]


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if value is None or isinstance(value, str | int):
        return value
    return [_plain(each) for each in value] if isinstance(value, list | tuple) else str(value)


@dataclass(frozen=True)
class RecordedSource:
    name: str
    bytes: int
    recipes: list[str]
    revision: str | None = None
    """The commit of a model from the Hub."""
    fingerprint: str | None = None
    is_changed: bool = False
    """Whether it was a loaded model whose weights were no longer those under its name."""
    base_model: str | None = None
    """What an adapter was merged into."""
    base_revision: str | None = None


@dataclass(frozen=True)
class PlannedLayer:
    sparsity: float
    pattern: str | None


@dataclass(frozen=True)
class RecordedPlan:
    layers: list[PlannedLayer]


@dataclass(frozen=True)
class Record:
    """The part of a run record that is read back. A field that is added later needs a default."""

    source: RecordedSource
    device: str
    plan: RecordedPlan
    data: DataReport | None
    layers: list[LayerResult]
    notices: list[Notice]
    quality: Quality | None
    seconds: FiniteFloat
    peak_bytes: int
    peak_device_bytes: int | None
    original: Original | None
    measured_against: str | None
    """The teacher of a training. Any other run is measured against its source."""
    stages: list[StageResult]
    history: list[TrainingPoint]
    versions: dict[str, str]
    left_out: list[str]
    """The files beside the source that were not copied. Like local paths, they are known only where the run was."""
    settings: RunSettings | None = None
    """The first release recorded none."""
    cuts: tuple[CutResult, ...] = ()
    sample: Continuation | None = None


_RECORD = TypeAdapter(Record)
_MOST_DIGITS = 18


def write_record(
    folder: Path, plan: Plan, outcome: Outcome, quality: Quality | None, inputs: Inputs, reporter: Reporter
) -> None:
    """Replaces the source's own record, whose recipes are kept in the new one."""
    source, spent = _source(plan, folder), reporter.spent
    record = {
        "format_version": FORMAT_VERSION,
        "run_id": secrets.token_hex(8),
        "versions": library_versions(),
        "source": asdict(source),
        "settings": _settings(plan).model_dump(),
        "original": asdict(original) if (original := _original(plan, source)) else None,
        "tokenizer": tokenizer_fingerprint(inputs.files),
        "device": plan.device,
        "ranks": plan.options.ranks,
        "plan": {"output_bytes": plan.output_bytes, "peak_bytes": plan.peak_bytes, "layers": plan.layer_records()},
        "data": asdict(plan.data) if plan.data else None,
        "layers": [asdict(layer) for layer in outcome.layers],
        "notices": [asdict(notice) for notice in reporter.notices],
        "quality": asdict(quality) if quality else None,
        "measured_against": plan.teacher.name if isinstance(plan, TrainingPlan) else None,
        "stages": [asdict(stage) for stage in outcome.stages],
        "cuts": [asdict(cut) for cut in plan.cuts],
        "sample": asdict(outcome.sample) if outcome.sample else None,
        "history": [asdict(point) for point in outcome.history],
        "seconds": spent.seconds,
        "phase_seconds": spent.phase_seconds,
        "peak_bytes": spent.peak_bytes,
        "peak_device_bytes": spent.peak_device_bytes,
    }
    write_json(folder / RECORD, published(record, inputs.left_out))
    (folder / RECIPE).write_text(_public_recipe(plan), encoding="utf-8")


def _public_recipe(plan: Plan) -> str:
    """It names no folder of this machine."""
    return plan.recipe.with_steps(
        lambda step: step.changed(report_path=Path(path).name) if (path := getattr(step, "report_path", None)) else step
    ).to_yaml()


def read_record(folder: Path) -> Record:
    path = folder / RECORD
    if not path.is_file():
        raise CheckpointError(f"{folder} has no {RECORD}, so it is not the output of a run. Open it with wb.load.")
    content, either_way = read_json(path), "The weights open with wb.load either way."
    if (version := content.get("format_version")) != FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {version!r}, and this release reads {FORMAT_VERSION}. Upgrade Workbench. "
            + either_way
        )
    try:
        content = located(json.loads(path.read_bytes(), parse_int=_bounded_int))
        return _RECORD.validate_json(json.dumps(content | {"left_out": local_notes(content).left_out}), strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        fault = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    except (ValueError, RecursionError) as error:
        fault = str(error)
    raise CheckpointError(f"{path} is damaged ({fault}). Restore it, or delete it. {either_way}")


def _bounded_int(digits: str) -> int:
    if len(digits) > _MOST_DIGITS:
        raise ValueError(f"a whole number has over {_MOST_DIGITS} digits")
    return int(digits)


def _source(plan: Plan, folder: Path) -> RecordedSource:
    source = plan.source.checkpoint
    commit = commit_of(next(iter(source.folders), None))
    is_changed = source.model is not None and not is_its_folder(source.model, source)
    base = (merge.base_name, commit_of(merge.base_folder)) if (merge := source.merge) else (None, None)
    return RecordedSource(
        source.name, plan.source_bytes, _earlier_recipes(folder), commit, weights_fingerprint(source), is_changed, *base
    )


def _original(plan: Plan, source: RecordedSource) -> Original | None:
    """The last model on the way here that was not compressed; None if that is this one, or is in no files."""
    is_compressed = any(layer.pruners or layer.quantization for layer in plan.steps.active)
    is_compressed = is_compressed or bool(plan.steps.cache or plan.cuts)
    merge = plan.source.checkpoint.merge
    base = source.base_model if merge and merge.is_base_given else None
    own = Original(source.name, plan.options.revision, base) if is_compressed and not source.is_changed else None
    return original_of(plan.source.checkpoint) or own


def _earlier_recipes(folder: Path) -> list[str]:
    """The recipes that made the source, first to last, from the side files that were copied from it."""
    try:
        before = read_record(folder).source.recipes
    except CheckpointError:
        before = []
    path = folder / RECIPE
    return [*before, path.read_text(encoding="utf-8", errors="replace")] if path.is_file() else before


_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
_MARK = "Compressed with Workbench"
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\w+:|//)|(?<=www)\.")


def described_by(inputs: Inputs) -> list[str]:
    """The files in which a run will describe itself, and the one to which it will move the source's card."""
    is_moved = CARD in inputs.files and BASE_CARD not in inputs.files and not _is_ours(inputs.files[CARD])
    return [*RUN_FILES, CARD, *[BASE_CARD] * is_moved]


def _is_ours(card: bytes | Path) -> bool:
    return _MARK.encode() in content_of(card)


def write_card(folder: Path, plan: Plan, outcome: Outcome, quality: Quality | None) -> None:
    """The source's own card is kept under another name, unless it is one of these."""
    card, base = folder / CARD, folder / BASE_CARD
    if card.is_file() and not base.exists() and not _is_ours(card):
        card.rename(base)
    source = plan.source.checkpoint.name
    stated = card_metadata(base)
    metadata = {key: stated[key] for key in _INHERITED if key in stated} | {"library_name": "transformers"}
    if "/" in source and not is_local(source) and not is_gguf(source):
        metadata["base_model"] = source
    if is_embedder(folder):
        metadata["library_name"] = "sentence-transformers"
    if blocks := plan.output.blocks:
        metadata |= {"library_name": blocks.target.format.library, "tags": [blocks.target.format.library]}
    elif "quantization_config" in plan.output.config:
        metadata["tags"] = ["compressed-tensors"]

    recipe = _public_recipe(plan).strip()
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", recipe)))
    parts = [
        f"---\n{yaml.safe_dump(metadata, allow_unicode=True)}---",
        f"# {_as_text(last_name(source))}, compressed",
        f"{_MARK}." + BASE_CARD_LINK * base.is_file(),
        "\n".join(_card_facts(plan, outcome, quality)),
        f"{fence}yaml\n{recipe}\n{fence}",
    ]
    card.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _card_facts(plan: Plan, outcome: Outcome, quality: Quality | None) -> list[str]:
    lines = [f"- {stage.name}: {stage.description}" for stage in outcome.stages]
    lines += [f"- {label}: {fact}" for label, fact in plan.cut_facts()]
    lines += [f"- {counted(count, 'layer')}: {kind}" for kind, count in plan.treatments()]
    data = plan.data if plan.data and plan.data.rows_used else None
    calibration = f"{data.line()} (fingerprint {data.fingerprint})" if data else "none"
    lines.append(f"- {'Training data' if outcome.stages else 'Calibration'}: {calibration}")
    if quality:
        teacher = isinstance(plan, TrainingPlan) and f"the teacher, {last_name(plan.teacher.name)}"
        held_out = " held-out ".join(quality.amount.split())
        lines.append(
            f"- Against {teacher or quality.reference}, on {held_out} from {quality.text}"
            + ", with 95% intervals" * bool(quality.damage_interval)
            + ":"
        )
        lines += [f"  - {name}: {value}" for name, value in quality.facts()]
    else:
        lines.append("- Quality was not measured")
    lines += [f"- {label}: {fact}" for label, fact in plan.readers.facts()]
    lines += _serving_facts(plan) if quality else []
    lines = [_as_text(line) for line in lines]
    if any(layer.quantization and layer.quantization.signed for layer in plan.steps.active):
        lines.append("- Some weight scales are negative, so a converter must not assume that they are all positive")
    if blocks := plan.output.blocks:
        lines.append(f"- In this folder, run it with {blocks.target.format.usage}")
    if plan.options.sparse_format:
        lines.append("- Stored with bitmasks: open it with `workbench.load` or `workbench.decompress`")
    return lines


def _serving_facts(plan: Plan) -> list[str]:
    """They come from running an empty model, which any class may refuse. A card does without them."""
    with suppress(Exception):
        known = dict(plan.readers.facts())
        return [f"- Serving: {label}: {fact}" for label, fact in serving(plan).facts() if label not in known]
    return []


def _as_text(text: str) -> str:
    """One line of Markdown that shows as it is written. Names of folders, files and stages are the user's."""
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", " ".join(text.splitlines()))
