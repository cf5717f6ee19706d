"""The steps of a recipe, as validated settings with llm-compressor's names.

The first paragraph of a step's docstring, and the docstring of each setting, are the help that the widget shows.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, field_validator, model_validator

import workbench
from workbench.errors import RecipeError
from workbench.recipe import dialect
from workbench.recipe.limits import exceeded_limit
from workbench.recipe.matching import Pattern, Patterns
from workbench.recipe.messages import KeyProblem, SettingPath, explain, shown
from workbench.recipe.schemes import (
    USUAL_SCHEMES,
    ActivationOrder,
    ConfigGroup,
    Effort,
    Observer,
    QuantizationArgs,
    Scheme,
    Settings,
    check_scheme_name,
)

Fraction = Annotated[float, Field(ge=0, lt=1)]


class Modifier(Settings):
    """One step of a recipe. Add steps with `+` to get a Recipe."""

    family: ClassVar[Literal["cutting", "transform", "smoothing", "pruning", "training", "quantization"]]
    method: ClassVar[str]
    """The name under which plans and results list this step."""
    starting_settings: ClassVar[dict[str, Any]] = {}
    """What a step begins with when it is added in the widget. Its form shows the settings with `examples` first."""
    other_keys: ClassVar[dialect.OtherKeys] = dialect.EVERY_STEP

    ignore: Patterns | None = Field(default=None, examples=[["lm_head"]])
    """Layers to leave alone. The output head is left alone too, unless a quantizing step writes out its `targets` or
    `ignore`: then it is quantized if it matches the targets and is not ignored."""
    sequential_update: bool | None = None
    """Calibrate each block on the outputs of the compressed blocks before it, at the cost of a second forward pass."""

    def __init__(self, /, *unnamed: Any, **settings: Any) -> None:
        name = type(self).__name__
        if unnamed:
            raise SettingError(f"{name} takes its settings by name, as in GPTQModifier(scheme='W4A16').")
        if problem := exceeded_limit(settings):
            raise SettingError(f"{name}: {problem}")
        try:
            super().__init__(**settings)
        except ValidationError as error:
            path, message = explain(type(self), error, settings, dialect.old_spellings(type(self)))
            raise SettingError(message, path) from None

    @model_validator(mode="before")
    @classmethod
    def _translate(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return dialect.translate(cls, settings)

    def changed(self, **settings: Any) -> "Modifier":
        """Return a step of the same kind with these settings. None takes a scheme away."""
        removed = [name for name in ("scheme", "config_groups") if settings.get(name, ...) is None]
        return type(self)(**{name: x for name, x in (self.written() | settings).items() if name not in removed})

    def __add__(self, other: Any) -> "workbench.Recipe":
        # Recipes are built on modifiers, so this module reaches them only through the package's lazy public name.
        return workbench.Recipe([self]) + other

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in self.written().items())})"


class SettingError(RecipeError):
    """A modifier's setting is wrong. `path` leads to it from the modifier, by keys and list positions."""

    def __init__(self, message: str, path: SettingPath = ()) -> None:
        super().__init__(message)
        self.path = path


class TimedModifier(Modifier):
    """The settings of every step that can act during a part of a training."""

    start: float | None = Field(default=None, ge=-1, le=1e8)
    """When it begins to act in a training. Left out, at once."""
    end: float | None = Field(default=None, ge=-1, le=1e8)
    """When it is over. Left out or -1, with the training."""
    time_unit: Literal["epoch", "step"] = "epoch"
    """The unit of this step's times."""

    @model_validator(mode="after")
    def _starts_first(self) -> "TimedModifier":
        if self.end is not None and 0 <= self.end < (self.start or 0):
            raise KeyProblem("end", f"end ({self.end:g}) lies before start ({self.start:g}); swap them")
        return self


class CuttingModifier(Modifier):
    """The settings of every step that makes the model's shape smaller. These run before all other steps."""

    family = "cutting"
    starting_settings: ClassVar[dict[str, Any]] = {"sparsity": 0.25}

    sequential_update: bool | None = None
    """A cut always calibrates each block on the cut blocks before it."""


class REAPPruningModifier(CuttingModifier):
    """Remove the experts that add least to the output, with their rows of the router. Needs calibration data."""

    method = "reap"

    sparsity: Fraction | None = Field(default=None, examples=[0.25])
    """The share of each block's experts to remove. Left out, as many as `drop` names in any block."""
    drop: Patterns | None = None
    """Experts that go however much they matter, such as model.layers.3.mlp.experts.5."""
    ignore: Patterns | None = None
    """Experts that stay however little they matter."""
    report_path: str | None = Field(default=None, pattern=r"\.json$")
    """A JSON file to write each expert's saliency and number of tokens to."""

    @model_validator(mode="after")
    def _does_something(self) -> "REAPPruningModifier":
        if not (self.sparsity or self.drop or (self.sparsity == 0 and self.report_path)):
            raise ValueError("say how many experts to remove: add 'sparsity' (such as 0.25), or name some in 'drop'")
        return self


GENERAL_SHARE = 0.25


class RefittingModifier(CuttingModifier):
    """The settings of the cuts that fit the weights which stay."""

    general_text: float = Field(default=GENERAL_SHARE, ge=0, le=0.9)
    """The share of built-in text to mix into your data, so that the model still copes with other kinds. 0 adds none."""


class DepthPruningModifier(RefittingModifier):
    """Drop the blocks that matter least, and fit the block before each gap to stand in. Needs calibration data."""

    method = "depth"

    sparsity: float | None = Field(default=None, gt=0, lt=1, examples=[0.2])
    """The share of the blocks to drop. Left out, just those in `drop`."""
    drop: (
        Annotated[tuple[int | Pattern, ...], BeforeValidator(lambda x: x if isinstance(x, list | tuple) else [x])]
        | None
    ) = None
    """Blocks that go however much they matter, by their numbers from 0 or their names."""
    ignore: Patterns | None = None
    """Blocks that stay however little they matter, by name."""

    @model_validator(mode="after")
    def _drops_something(self) -> "DepthPruningModifier":
        if not self.sparsity and not self.drop:
            raise ValueError("say which blocks to drop: add 'sparsity' (such as 0.2), or list their numbers in 'drop'")
        return self


class WidthPruningModifier(RefittingModifier):
    """Remove the MLP neurons that the others can best stand in for, in experts too. Needs calibration data."""

    method = "width"

    sparsity: float = Field(gt=0, lt=1, examples=[0.2])
    """The share of each MLP's neurons to remove."""
    multiple_of: int | None = Field(default=None, ge=1, le=1 << 20)
    """What the widths stay multiples of, beside what the later steps need. Left out, a power of two from 8 to 256."""
    ignore: Patterns | None = None
    """MLPs that keep their width. It must name all those that share one in the config, such as the shared experts."""


class SpinQuantModifier(Modifier):
    """Rotate the hidden states and the attention's values, to spread their outliers. Any reader loads the result."""

    family = "transform"
    method = "spinquant"
    other_keys = dialect.SPINQUANT

    rotations: tuple[Literal["R1", "R2"], ...] = Field(default=("R1", "R2"), min_length=1, examples=[["R2"]])
    """R1 turns the hidden states, which gives a tied head its own weights. R2 turns each head's values."""
    transform_type: Literal["hadamard", "random-hadamard"] = "hadamard"
    """'random-hadamard' first gives the channels random signs, from a fixed seed."""
    transform_block_size: int | None = Field(default=None, ge=2)
    """Turn runs of so many channels, instead of all of them together."""
    ignore: None = None
    """A rotation cannot leave a layer out."""


SchemeName = Annotated[str, AfterValidator(check_scheme_name)]


class QuantizingModifier(Modifier):
    """The settings of every step that can carry a quantization scheme."""

    other_keys = dialect.QUANTIZING

    scheme: SchemeName | dict[SchemeName, Patterns] | None = Field(default=None, examples=list(USUAL_SCHEMES))
    """A preset scheme such as W4A16, Q4_K_M or MLX_4BIT, whose groups adapt to the model; or presets with targets."""
    config_groups: dict[str, ConfigGroup] | None = None
    """Schemes written out, each with its own targets."""
    targets: Patterns | None = Field(default=None, examples=[["Linear"]])
    """The layers to work on: class names, module names, block names or `re:` patterns. Left out, every Linear, and
    for GGUF and MLX the embedding too."""
    kv_cache_scheme: QuantizationArgs | None = None
    """Calibrate scales for a quantized key-value cache."""
    weight_observer: Observer | None = None
    """How weight scales are chosen, in every scheme of this step."""
    input_observer: Observer | None = None
    """How static input scales are chosen."""
    output_observer: Observer | None = None
    """How static output scales are chosen."""
    signed_scales: bool = True
    """Let scales be negative, so that symmetric weight-only integer grids use every level."""
    keep_tied: bool = False
    """Where a targeted embedding is tied to the head, quantize it once for both. If not, they become two tensors."""
    runtime: Literal["transformers", "vllm", "sglang", "workbench", "llama.cpp", "mlx"] | None = None
    """The program that must be able to load the output. Left out, the one that a scheme of GGUF or MLX is for, or else
    stock transformers, even where that costs size."""
    tensor_parallel_size: int | None = Field(default=None, ge=1, le=1024)
    """The ranks among which a server will split the model. A preset's groups then divide each rank's share."""

    @field_validator("scheme", mode="before")
    @classmethod
    def _names_presets(cls, scheme: Any) -> Any:
        if isinstance(scheme, dict) and not scheme.keys().isdisjoint(Scheme.model_fields):
            raise ValueError("a scheme written out here is not available; move it to a group under 'config_groups'")
        return scheme

    @model_validator(mode="after")
    def _one_kind_of_scheme(self) -> "QuantizingModifier":
        if self.scheme and self.config_groups:
            raise KeyProblem("scheme", "give either 'scheme' or 'config_groups', not both")
        return self

    @property
    def has_scheme(self) -> bool:
        return bool(self.scheme or self.config_groups)

    @property
    def scheme_names(self) -> list[str]:
        return [self.scheme] if isinstance(self.scheme, str) else list(self.scheme or ())


class QuantizationModifier(QuantizingModifier):
    """Round weights to the nearest grid point. Before a GPTQModifier that has no scheme, only declare that scheme."""

    family = "quantization"
    method = "rtn"
    starting_settings: ClassVar[dict[str, Any]] = {"scheme": "W8A16", "ignore": ["lm_head"]}
    other_keys = dialect.ROUND_TO_NEAREST

    @model_validator(mode="after")
    def _quantizes_something(self) -> "QuantizationModifier":
        if not self.has_scheme and not self.kv_cache_scheme:
            raise ValueError("there is nothing to quantize; add 'scheme' (such as W4A16) or 'config_groups'")
        return self


class GPTQModifier(QuantizingModifier):
    """Round weights column by column, and let the later columns make up for each error. Needs calibration data."""

    family = "quantization"
    method = "gptq"
    starting_settings: ClassVar[dict[str, Any]] = {"scheme": "W4A16", "ignore": ["lm_head"]}

    effort: Effort = Field(default="default", examples=["best"])
    """'best' loses less, and takes several times as long. Each layer then makes up for those before it (GPTAQ), and
    errors count by their effect on the model's predictions (YAQA). 'max' loses least: it equalizes, and reads every
    sample and as much built-in text. 'fast' reads fewer samples, and rounds each column only once."""
    equalize: bool | None = None
    """First even out the layers' columns, by moving scale into the norms and layers before them. That loses less, but
    adapters that were trained on the original no longer fit. Left out, only effort 'max' does it."""
    dampening_frac: float = Field(default=0.01, ge=0, le=1e12)
    """Added to the Hessian's diagonal, as a fraction of its mean. More trusts the calibration data less."""
    block_size: int = Field(default=128, ge=1)
    """Accepted for llm-compressor's recipes. It does not change the result."""
    actorder: ActivationOrder = "weight"
    """Round the most active inputs first; null rounds from left to right."""
    quantize: Literal[True] = True
    """Kept for old recipes: GPTQ always quantizes."""


class AutoRoundModifier(QuantizingModifier):
    """Tune the rounding and the ranges of a whole block by gradient descent. Needs calibration data, and much time."""

    family = "quantization"
    method = "autoround"
    starting_settings: ClassVar[dict[str, Any]] = {"scheme": "W4A16", "ignore": ["lm_head"]}
    other_keys = dialect.AUTOROUND

    iters: int = Field(default=200, ge=0, le=100_000, examples=[200])
    """Optimizer steps for each block."""
    batch_size: int = Field(default=8, ge=1)
    """Calibration samples in each step."""
    lr: float | None = Field(default=None, gt=0, le=1)
    """The learning rate of the first step, from where it falls to zero. Left out, 1 / iters."""

    @model_validator(mode="after")
    def _has_grid(self) -> "AutoRoundModifier":
        if not self.has_scheme:
            raise ValueError("there is no grid to round to; add 'scheme' (such as W4A16) or 'config_groups'")
        return self


class Mapping(Settings):
    """A layer whose outputs are scaled down, and the layers whose inputs are scaled up to match."""

    smooth_layer: Pattern
    balance_layers: Patterns

    _translate = model_validator(mode="before")(dialect.smoothing_mapping)


@dataclass
class AWQMapping:
    """An entry of a smoothing step's `mappings`, in the form in which llm-compressor's scripts write it."""

    smooth_layer: str
    balance_layers: Sequence[str]
    activation_hook_target: str | None = None
    """It has no effect, since the balance layers' own inputs are observed."""


class SmoothingModifier(Modifier):
    """The settings of every step that moves scale between neighbouring layers without changing the model's output."""

    family = "smoothing"
    other_keys = dialect.SMOOTHING

    mappings: tuple[Mapping, ...] | None = None
    """What is smoothed into what. Left out, every such pair is found by observing the model."""

    @field_validator("mappings")
    @classmethod
    def _not_empty(cls, mappings: tuple[Mapping, ...] | None) -> tuple[Mapping, ...] | None:
        if mappings == ():
            raise ValueError("the list is empty; leave it out to have the mappings found")
        return mappings


class SmoothQuantModifier(SmoothingModifier):
    """Move activation outliers into the weights, so that activations can be quantized. Needs calibration data."""

    method = "smoothquant"

    smoothing_strength: float = Field(default=0.5, ge=0, le=1, examples=[0.7])
    """0 evens out the weights' columns, 1 evens out the activations' channels."""


class LogarithmicEqualizationModifier(SmoothingModifier):
    """Shrink each activation channel's range to its logarithm. Needs calibration data."""

    method = "log-equalization"
    other_keys = dialect.LOG_EQUALIZATION


class AWQModifier(SmoothingModifier, QuantizingModifier):
    """Scale up the weights that meet large activations, so that rounding hurts them less. Needs calibration data.

    It uses the scheme of the quantization step that follows. Given a scheme of its own, it also rounds to it.
    """

    method = "awq"
    other_keys = dialect.AWQ

    duo_scaling: bool | Literal["both"] = True
    """Let the weights' sizes shape the scales, as well as the activations'; 'both' tries each way."""
    n_grid: int = Field(default=20, ge=2, le=200)
    """How many strengths to try."""


def _mask_structure(value: Any) -> str:
    if isinstance(value, int) and 0 < value // 60 < value % 60:
        raise ValueError(f"{value} is what other YAML readers make of an unquoted {value // 60}:{value % 60}; quote it")
    text = str(value).replace(" ", "").lower()
    if text in ("unstructured", "0:0"):
        return "0:0"
    match = re.fullmatch(r"(\d{1,3}):(\d{1,3})", text)
    if not match or not 0 < int(match[1]) < int(match[2]):
        raise ValueError(f"{shown(value)} is not 'unstructured', or N:M with N below M, as in '2:4'")
    return f"{int(match[1])}:{int(match[2])}"


class PruningModifier(Modifier):
    """The settings of every step that sets weights to zero."""

    family = "pruning"
    starting_settings: ClassVar[dict[str, Any]] = {"sparsity": 0.5}
    other_keys = dialect.PRUNING

    targets: Patterns | None = Field(default=None, examples=[["Linear"]])
    """The layers to prune: class names, module names, block names or `re:` patterns. Left out, all in the blocks."""
    sparsity: Fraction | tuple[Fraction, ...] | dict[Pattern, Fraction] | None = Field(default=None, examples=[0.5])
    """The share of zeros: one number, one per target or block, or a map from layer patterns to numbers."""
    mask_structure: Annotated[str, BeforeValidator(_mask_structure)] = Field(default="0:0", examples=["2:4", "4:8"])
    """'N:M' puts N zeros in every M neighbouring weights; '0:0' puts them anywhere."""
    effort: Effort = Field(default="default", examples=["best"])
    """'best' loses less, and takes several times as long. It fits the remaining weights to the original model's
    outputs, which needs calibration data, and SparseGPT chooses its mask by ADMM. 'max' reads every sample and as
    much built-in text, and 'fast' reads fewer samples."""
    preserve_sparsity_mask: bool = True
    """Keep the zeros that the source checkpoint has, and add to them."""

    @model_validator(mode="after")
    def _has_amount(self) -> "PruningModifier":
        if self.pattern is None:
            if self.sparsity in (None, (), {}):
                raise ValueError("say how much to prune: add 'sparsity' (such as 0.5) or 'mask_structure' ('2:4')")
            return self
        share = self.pattern[0] / self.pattern[1]
        if self.sparsity is not None and not (isinstance(self.sparsity, float) and abs(self.sparsity - share) < 0.01):
            raise KeyProblem(
                "sparsity",
                f"mask_structure {self.mask_structure} makes {share:.0%} of the weights zero, but sparsity is "
                f"{self.sparsity}; remove one of them",
            )
        return self

    @property
    def pattern(self) -> tuple[int, int] | None:
        """N and M of an N:M mask, or None for unstructured pruning."""
        zeros, span = map(int, self.mask_structure.split(":"))
        return (zeros, span) if span else None


class SparseGPTModifier(PruningModifier):
    """Prune column by column, and let the remaining weights make up for each loss. Needs calibration data."""

    method = "sparsegpt"

    dampening_frac: float = Field(default=0.01, ge=0, le=1e12)
    """Added to the Hessian's diagonal, as a fraction of its mean. More trusts the calibration data less."""
    block_size: int = Field(default=128, ge=1)
    """Columns whose unstructured mask is chosen together."""
    quantize: bool = False
    """Old recipes: also run GPTQ, with the scheme that a QuantizationModifier before this step declares."""


class WandaPruningModifier(PruningModifier):
    """In each row, drop the weights whose size times their input's size is least. Needs calibration data."""

    method = "wanda"


class SchedulerArgs(Settings):
    """The settings of a gradual pruning's schedule."""

    exponent: float = Field(default=2.0, gt=0, le=100)
    """The exponent of the two polynomial schedules."""
    steps: tuple[tuple[float, Fraction], ...] = ()
    """For multi_step: pairs of a time and the sparsity from then on."""


class MagnitudePruningModifier(PruningModifier, TimedModifier):
    """Drop each layer's smallest weights. Needs no data. With a schedule, a training drops them little by little."""

    method = "magnitude"
    other_keys = dialect.MAGNITUDE

    init_sparsity: Fraction | None = None
    """In a training, the share of zeros at `start`, from where it grows to `sparsity` at `end`."""
    update: float | None = Field(default=None, ge=-1, le=1e8)
    """The time between two changes of the mask. Left out, one step."""
    update_scheduler: Literal["cubic", "linear", "polynomial", "polynomial_decay", "multi_step"] = "cubic"
    """How the share of zeros grows. 'cubic' prunes fast at first, and slowly at the end."""
    scheduler_args: SchedulerArgs | None = None
    """The `exponent` of a polynomial schedule, or the `steps` of multi_step."""
    apply_globally: Literal[False] = False
    """Ranking weights across layers is not available."""

    @model_validator(mode="after")
    def _grows(self) -> "MagnitudePruningModifier":
        steps = self.scheduler_args.steps if self.scheduler_args else ()
        if bool(steps) != (self.update_scheduler == "multi_step"):
            message = "multi_step, and no other schedule, takes scheduler_args: {steps: [[time, sparsity], ...]}"
            raise KeyProblem("update_scheduler", message)
        shares = [self.init_sparsity or 0.0, *(share for _, share in sorted(steps))]
        shares += [self.sparsity] if isinstance(self.sparsity, float) else []
        if shares != sorted(shares):
            raise KeyProblem("init_sparsity", f"pruned weights never come back, so the sparsity cannot go {shares}")
        return self

    @property
    def is_gradual(self) -> bool:
        is_timed = (self.start or 0) > 0 or (self.end or 0) > 0
        return is_timed or self.init_sparsity is not None or self.update_scheduler == "multi_step"


class ConstantPruningModifier(TimedModifier):
    """Keep the zeros that are there through every other step."""

    family = "pruning"
    method = "constant"

    targets: Patterns | None = Field(default=None, examples=[["Linear"]])
    """The layers whose zeros stay. Left out, all in the blocks."""


class TrainingModifier(Modifier):
    """The optimizer's settings. Steps that train together share them, and the keywords of `train` override them."""

    family = "training"
    starting_settings: ClassVar[dict[str, Any]] = {"max_steps": 100}
    other_keys = dialect.TRAINING

    ignore: Patterns | None = None
    """Modules whose weights are not trained."""
    sequential_update: None = None
    """Training calibrates nothing."""
    max_steps: int | None = Field(default=None, ge=1, le=10**8, examples=[100, 1000])
    """Optimizer steps; in block-wise training, for each block. Left out, one pass over the data, up to 1,000."""
    num_train_epochs: float | None = Field(default=None, gt=0, le=10**4)
    """Passes over the data, where max_steps is left out."""
    learning_rate: float | None = Field(default=None, ge=0, examples=[1e-4])
    """The peak learning rate. Left out, each tensor gets one in proportion to the size of its weights."""
    per_device_train_batch_size: int = Field(default=1, ge=1, le=10**5)
    """Samples in one forward pass."""
    gradient_accumulation_steps: int = Field(default=1, ge=1, le=10**5)
    """Forward passes for one update."""
    blockwise: bool | None = None
    """Fit one block at a time to the teacher's, in little memory. Left out, only if the whole model does not fit."""
    optim: Annotated[Literal["adamw", "adafactor", "sgd"] | None, BeforeValidator(dialect.optimizer)] = None
    """Left out, AdamW; or block by block Adafactor, which takes next to no memory."""
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] = "linear"
    """How the learning rate changes after the warm-up."""
    warmup_ratio: float = Field(default=0.1, ge=0, le=1)
    """The share of the steps over which the rate rises."""
    warmup_steps: Annotated[int, Field(ge=0)] | Fraction | None = None
    """The number of warm-up steps, or below 1 their share, in place of warmup_ratio."""
    weight_decay: float = Field(default=0.0, ge=0)
    """The weight decay of the matrices. Norms, biases and scales have none."""
    max_grad_norm: float = Field(default=1.0, ge=0)
    """Gradients are clipped to this norm. 0 leaves them as they are."""
    adam_beta1: Fraction = 0.9
    """The momentum of AdamW and of SGD."""
    adam_beta2: Fraction = 0.99
    """The decay of AdamW's second moment."""
    adam_epsilon: float = Field(default=1e-12, gt=0)
    """Keeps AdamW from dividing by zero."""
    eval_steps: int | None = Field(default=None, ge=1)
    """Steps between measurements on held-out text. Left out, as few as keep their cost under a tenth."""
    keep_best: bool = True
    """If the held-out figure ends worse than it began, save the best state that was measured instead of the last."""


OPTIMIZER_SETTINGS = tuple(name for name in TrainingModifier.model_fields if name not in Modifier.model_fields)


class FineTuningModifier(TrainingModifier):
    """Train the model to predict the text itself, with no teacher. Zeros and quantization stay. Needs data."""

    method = "finetune"


class DistillingModifier(TrainingModifier, TimedModifier):
    """The settings of every step that trains against a teacher."""

    other_keys = dialect.DISTILLING

    orig_scale: float = Field(default=1.0, ge=0)
    """The weight of the loss on the text itself."""
    distill_scale: float = Field(default=1.0, ge=0)
    """The weight of the loss against the teacher."""

    @model_validator(mode="after")
    def _has_loss(self) -> "DistillingModifier":
        if not self.orig_scale and not self.distill_scale:
            raise KeyProblem("distill_scale", "with orig_scale and distill_scale both 0, there is nothing to learn")
        return self


class LogitDistillationModifier(DistillingModifier):
    """Train the model to predict what the original predicts, which wins back most quality. Needs data, and time."""

    method = "distill-logits"

    orig_scale: float = Field(default=0.0, ge=0)
    """The weight of the loss on the text itself."""
    temperature: float = Field(default=1.0, ge=0.01, le=100)
    """Above 1, unlikely tokens count for more."""
    general_text: float | None = Field(default=None, ge=0, le=0.9, examples=[0.25])
    """The share of built-in text to mix into your data. Left out, a quarter for a cut of the teacher, or else none."""


class OutputDistillationModifier(DistillingModifier):
    """Train the model on the text, and its layers to give what the original's give. Needs data, and time."""

    method = "distill-outputs"
    other_keys = dialect.OUTPUT_DISTILLATION

    targets: Patterns | None = Field(default=None, examples=[["re:.*mlp$"]])
    """The modules whose outputs are compared. Left out, the blocks."""
    comparison: Literal["square_head", "relative", "l1_distance", "l2_distance", "kl_divergence"] = "square_head"
    """square_head is the squared error over the teacher's square, for a sample; 'relative' is the same for each token.
    kl_divergence is of the outputs' softmaxes."""
