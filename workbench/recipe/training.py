"""The steps that train. The settings of the descent have the names of transformers' `TrainingArguments`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from workbench.recipe.explain import KeyProblem, shown
from workbench.recipe.matching import Patterns
from workbench.recipe.modifiers import Fraction, Modifier, TimedModifier

_OPTIMIZERS = {"adamw_torch": "adamw", "adamw_torch_fused": "adamw", "adamw_hf": "adamw"}


def _optimizer_name(value: Any) -> Any:
    return _OPTIMIZERS.get(value.lower(), value.lower()) if isinstance(value, str) else value


class TrainingModifier(Modifier):
    """The settings of the descent. Steps that train together share them, and keywords of `train` go before them."""

    family = "training"
    starting_settings: ClassVar[dict[str, Any]] = {"max_steps": 100}
    without_effect = Modifier.without_effect | {"sequential_update"}

    ignore: Patterns | None = None
    """Modules whose weights are not trained."""
    sequential_update: None = None
    """Training calibrates nothing."""
    max_steps: int | None = Field(default=None, ge=1, le=10**8, examples=[100, 1000])
    """Updates of the weights; block by block, of each block's. Left out, one pass over the data, up to 1,000."""
    num_train_epochs: float | None = Field(default=None, gt=0, le=10**4)
    """Passes over the data, where max_steps is left out."""
    learning_rate: float | None = Field(default=None, ge=0, examples=[1e-4])
    """The highest rate. Left out, each tensor gets one in proportion to the size of its weights."""
    per_device_train_batch_size: int = Field(default=1, ge=1, le=10**5)
    """Rows in one forward pass."""
    gradient_accumulation_steps: int = Field(default=1, ge=1, le=10**5)
    """Forward passes for one update."""
    blockwise: bool | None = None
    """Fit one block at a time to the teacher's, in little memory. Left out, only if the whole model does not fit."""
    optim: Annotated[Literal["adamw", "adafactor", "sgd"] | None, BeforeValidator(_optimizer_name)] = None
    """Left out, AdamW; or block by block Adafactor, which takes next to no memory."""
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] = "linear"
    """How the rate goes on after the warm-up."""
    warmup_ratio: float = Field(default=0.1, ge=0, le=1)
    """The share of the steps over which the rate rises."""
    warmup_steps: Annotated[int, Field(ge=0)] | Fraction | None = None
    """Their number, or below 1 their share, in place of warmup_ratio."""
    weight_decay: float = Field(default=0.0, ge=0)
    """Of the matrices. Norms, biases and scales have none."""
    max_grad_norm: float = Field(default=1.0, ge=0)
    """Longer gradients are shortened to this. 0 leaves them as they are."""
    adam_beta1: Fraction = 0.9
    """The momentum of AdamW and of SGD."""
    adam_beta2: Fraction = 0.99
    """How long AdamW remembers the gradients' sizes."""
    adam_epsilon: float = Field(default=1e-12, gt=0)
    """Keeps AdamW from dividing by zero."""
    eval_steps: int | None = Field(default=None, ge=1)
    """Steps between measurements on held-out text. Left out, as few as keep their cost under a tenth."""
    keep_best: bool = True
    """If the held-out figure ends worse than it began, save the best state that was measured instead of the last."""


DESCENT_SETTINGS = tuple(name for name in TrainingModifier.model_fields if name not in Modifier.model_fields)


class FineTuningModifier(TrainingModifier):
    """Train the model to predict the text itself, with no teacher. Zeros and quantization stay. Needs data."""

    method = "finetune"


class DistillingModifier(TrainingModifier, TimedModifier):
    """The settings of every step that trains against a teacher."""

    without_effect = TrainingModifier.without_effect - {"start", "end"} | {"offload_layer_output"}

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


class OutputDistillationModifier(DistillingModifier):
    """Train the model on the text, and its layers to give what the original's give. Needs data, and time."""

    method = "distill-outputs"

    targets: Patterns | None = Field(default=None, examples=[["re:.*mlp$"]])
    """The modules whose outputs are compared. Left out, the blocks."""
    comparison: Literal["square_head", "relative", "l1_distance", "l2_distance", "kl_divergence"] = "square_head"
    """square_head is the squared error over the teacher's square, for a row; 'relative' is the same for each token.
    kl_divergence is of the outputs' softmaxes."""

    @model_validator(mode="before")
    @classmethod
    def _compares_outputs_as_they_are(cls, settings: dict[str, Any]) -> dict[str, Any]:
        settings = dict(settings)
        transforms = settings.pop("transforms", None)
        implied = "softmax" if settings.get("comparison") == "kl_divergence" else "identity"
        if transforms not in (None, "identity", ["identity"], implied, [implied]):
            raise KeyProblem("transforms", f"the transform {shown(transforms)} is not available; remove it")
        for key in ("projection", "projection_args", "transforms_args", "comparison_args"):
            if settings.pop(key, None):
                raise KeyProblem(key, f"{key} is not available: outputs are compared as they are; remove it")
        return settings
