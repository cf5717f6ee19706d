"""What all steps of a recipe share. Their names and keywords are llm-compressor's, from all its versions."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field, ValidationError, model_validator

from workbench.errors import RecipeError
from workbench.recipe import unavailable
from workbench.recipe.explain import KeyProblem, SettingPath, explain
from workbench.recipe.limits import excess
from workbench.recipe.matching import Patterns
from workbench.recipe.schemes import (
    Settings,
)

if TYPE_CHECKING:
    from workbench.recipe.recipe import Recipe

Fraction = Annotated[float, Field(ge=0, lt=1)]


class Modifier(Settings):
    """One step of a recipe. Add steps with `+` to get a Recipe."""

    family: ClassVar[Literal["transform", "smoothing", "pruning", "training", "quantization"]]
    method: ClassVar[str]
    """The name under which plans and results list this step."""
    starting_settings: ClassVar[dict[str, Any]] = {}
    """What a step begins with when it is added in the widget. Its form shows the settings with `examples` first."""
    old_spellings: ClassVar[dict[str, str]] = {"percdamp": "dampening_frac", "compress_layers": "targets"}
    without_effect: ClassVar[frozenset[str]] = frozenset(
        {"index", "group", "start", "end", "update", "sequential_targets", "target_ids", "layer_prefix"}
        | {"offload_hessians", "offload_device", "batched_quantization", "requires_calibration_data"}
        | {"disable_quantization_observer_epoch"}
    )
    """Keys that steer llm-compressor's scheduling, tracing and memory use. They do not change a one-shot result."""

    ignore: Patterns | None = Field(default=None, examples=[["lm_head"]])
    """Layers to leave alone. The output head is left alone too, unless a quantizing step writes out its `targets` or
    `ignore`: then it is quantized if it matches the targets and is not ignored."""
    sequential_update: bool | None = None
    """Calibrate each block on the outputs of the compressed blocks before it, at the cost of a second forward pass."""

    def __init__(self, /, *unnamed: Any, **settings: Any) -> None:
        name = type(self).__name__
        if unnamed:
            raise SettingError(f"{name} takes its settings by name, as in GPTQModifier(scheme='W4A16').")
        if problem := excess(settings):
            raise SettingError(f"{name}: {problem}")
        try:
            super().__init__(**settings)
        except ValidationError as error:
            written_as = {new: old for old, new in self.old_spellings.items() if old in settings}
            path, message = explain(type(self), error, written_as)
            raise SettingError(message, path) from None

    @model_validator(mode="before")
    @classmethod
    def _modernise(cls, settings: dict[str, Any]) -> dict[str, Any]:
        current = {key: value for key, value in settings.items() if key not in cls.without_effect}
        for key in [key for key in unavailable.SETTINGS if key in current and key not in cls.model_fields]:
            if (value := current.pop(key)) is not None and value is not False:
                raise KeyProblem(key, f"{key} is not available in Workbench. {unavailable.SETTINGS[key]}")
        for old, new in cls.old_spellings.items():
            if old in current and new in cls.model_fields:
                if new in current:
                    raise KeyProblem(old, f"{old!r} is the old spelling of {new!r}; keep one of them")
                current[new] = current.pop(old)
        return current

    def __add__(self, other: Any) -> "Recipe":
        from workbench.recipe.recipe import Recipe

        return Recipe([self]) + other

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in self.written().items())})"


class SettingError(RecipeError):
    """A modifier's setting is wrong. `path` leads to it from the modifier, by keys and list positions."""

    def __init__(self, message: str, path: SettingPath = ()) -> None:
        super().__init__(message)
        self.path = path


class TimedModifier(Modifier):
    """The settings of every step that can act during a part of a training."""

    without_effect = Modifier.without_effect - {"start", "end"}

    start: float | None = Field(default=None, ge=-1, le=1e8)
    """When it begins to act in a training. Left out, at once."""
    end: float | None = Field(default=None, ge=-1, le=1e8)
    """When it is over. Left out or -1, with the training."""
    time_unit: Literal["epoch", "step"] = "epoch"
    """What this step's times count."""

    @model_validator(mode="after")
    def _starts_first(self) -> "TimedModifier":
        if self.end is not None and 0 <= self.end < (self.start or 0):
            raise KeyProblem("end", f"end ({self.end:g}) lies before start ({self.start:g}); swap them")
        return self
