"""The data keywords of `oneshot`, `train` and `plan`, under llm-compressor's names."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal

from workbench.data.splits import parse_splits
from workbench.errors import DataError

HELD_OUT_TOKENS = 4096
"""The default of `evaluation_tokens`."""
_PURPOSES = ("train", "calibration", "validation")


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """What to calibrate on and how to cut it. docs/calibration.md describes each keyword."""

    dataset: Any = field(default=None, repr=False)
    num_calibration_samples: int | None = None
    max_seq_length: int | None = None
    batch_size: int | None = None
    evaluation_tokens: int | None = None
    dataset_config_name: str | None = None
    dataset_path: str | os.PathLike[str] | None = None
    splits: str | Sequence[str] | Mapping[str, str] | None = None
    concatenate_data: bool = False
    text_column: str | None = None
    shuffle_calibration_samples: bool | None = None
    seed: int = 0
    tokenizer: Any = field(default=None, repr=False)
    processor: Any = field(default=None, repr=False)
    preprocessing_func: Callable[[Any], Any] | None = None
    data_collator: Callable[[Any], Any] | str | None = None
    remove_columns: str | Sequence[str] | None = None
    raw_kwargs: Mapping[str, Any] | None = field(default=None, repr=False)  # may hold an access token

    # These cannot change the result: sources are always streamed, and nothing is padded or cached.
    streaming: bool | None = None
    pad_to_max_length: bool | None = None
    overwrite_cache: bool | None = None
    preprocessing_num_workers: int | None = None
    dataloader_num_workers: int | None = None

    def __post_init__(self) -> None:
        counts = {"num_calibration_samples": 1, "max_seq_length": 2, "batch_size": 1, "evaluation_tokens": 2, "seed": 0}
        for name, least in counts.items():
            value = getattr(self, name)
            if value is None and name != "seed":
                continue
            if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
                raise DataError(f"{name}={value!r} must be a whole number, {least} or more.")
            object.__setattr__(self, name, int(value))
        for name, kinds, wanted in (
            ("concatenate_data", bool, "True or False"),
            ("shuffle_calibration_samples", bool | None, "True or False"),
            ("text_column", str | None, "a column's name"),
            ("dataset_config_name", str | None, "a configuration's name"),
            ("dataset_path", str | os.PathLike | None, "a path"),
            ("remove_columns", str | Sequence | None, "a column's name or a list of them"),
            ("raw_kwargs", Mapping | None, "a dict of keywords for datasets.load_dataset"),
        ):
            if not isinstance(getattr(self, name), kinds):
                raise DataError(f"{name}={getattr(self, name)!r} must be {wanted}.")
        if self.tokenizer is not None and self.processor is not None and self.tokenizer != self.processor:
            raise DataError("tokenizer and processor are two names for one thing. Give only one.")
        if self.preprocessing_func is not None and not callable(self.preprocessing_func):
            raise DataError("preprocessing_func must be a function of one row. Import it and pass the function itself.")
        if self.data_collator not in (None, "truncation", "padding") and not callable(self.data_collator):
            raise DataError("data_collator must be a function of a list of rows, 'truncation' or 'padding'.")
        if isinstance(self.splits, Mapping) and "train" in self.splits:
            for splits in self.splits.values():
                parse_splits(splits)
        else:
            parse_splits(self.splits)

    @property
    def names_data(self) -> bool:
        return self.dataset is not None or self.dataset_path is not None

    @property
    def given_tokenizer(self) -> Any:
        """The tokenizer under either of its names, or None to use the model's."""
        return self.processor if self.tokenizer is None else self.tokenizer


def split_for(purpose: Literal["train", "calibration", "validation"], splits: Any) -> Any:
    """Returns a training's split for one purpose. `splits` names what to train on, or is a dict by purpose."""
    if not isinstance(splits, Mapping):
        return splits if purpose == "train" else None
    if unknown := [key for key in splits if key not in _PURPOSES]:
        raise DataError(f"splits has the key {unknown[0]!r}. Its keys are {', '.join(map(repr, _PURPOSES))}.")
    if "train" not in splits:
        raise DataError(f"splits={splits!r} has no 'train' key. Write splits='train[:10%]', for example.")
    return splits.get(purpose)
