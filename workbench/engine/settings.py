"""The settings of a run that decide its bytes, as its record holds them. The recipe is in a file of its own."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, JsonValue, field_validator

from workbench.data.sources import dataset_name
from workbench.engine.planning.course import Course
from workbench.engine.planning.lesson_cost import precision_of
from workbench.engine.planning.plan import Plan
from workbench.recipe.training import DESCENT_SETTINGS

DATA_KEYWORDS = (
    *("num_calibration_samples", "max_seq_length", "batch_size", "evaluation_tokens", "dataset_config_name", "splits"),
    *("concatenate_data", "text_column", "shuffle_calibration_samples", "seed", "remove_columns"),
)
_RUN_KEYWORDS = ("evaluate", "max_shard_size", "save_compressed", "sparse_format", "runtime", "tensor_parallel_size")
_OTHER_KEYWORDS = ("device", "max_memory", "mixed_precision", "gradient_checkpointing", *DESCENT_SETTINGS)
Unrecorded = Literal["model", "dataset", "preprocessing_func", "raw_kwargs"]


class RunSettings(BaseModel):
    keywords: dict[str, JsonValue]
    """Those of `oneshot` or `train` whose values are plain."""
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
    """torch's, for all ranks together. They decide the order of its sums."""

    @field_validator("keywords")
    @classmethod
    def _only_known(cls, keywords: dict[str, JsonValue]) -> dict[str, JsonValue]:
        """A record may come from anyone, and must not set `trust_remote_code` or `overwrite`."""
        known = (*DATA_KEYWORDS, *_RUN_KEYWORDS, *_OTHER_KEYWORDS)
        return {name: value for name, value in keywords.items() if name in known}


def settings_of(plan: Plan) -> RunSettings:
    options, data, source = plan.options, plan.options.data, plan.skeleton.checkpoint
    keywords = {name: _plain(getattr(data, name)) for name in DATA_KEYWORDS}
    keywords |= {name: getattr(options, name) for name in _RUN_KEYWORDS}
    keywords |= {"runtime": plan.readers.chosen_for, "device": _devices(plan), "max_memory": dict(options.limits)}
    teacher: Any = None
    if isinstance(plan, Course):
        keywords |= _training_keywords(plan)
        if options.teacher is not None:
            teacher = options.teacher if plan.teacher.source is None else "named"

    dataset = dataset_name(data)
    unrecorded: dict[Unrecorded, bool] = {
        "model": source.folder is None,
        "dataset": dataset is None and data.dataset is not None,
        "preprocessing_func": data.preprocessing_func is not None,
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


def _training_keywords(course: Course) -> dict[str, Any]:
    """With what was left to the machine: the precision, and whether the whole model fitted in its memory."""
    options, blockwise = course.options, {lesson.blockwise for lesson in course.lessons.values()}
    checked = next(iter(course.lessons.values())).settings.model_dump(mode="json")
    keywords = {name: checked[name] for name in options.descent}
    keywords |= {"mixed_precision": precision_of(options), "gradient_checkpointing": options.gradient_checkpointing}
    return keywords | ({"blockwise": blockwise.pop()} if len(blockwise) == 1 else {})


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
