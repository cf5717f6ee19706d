"""Quantization settings as a recipe writes them. compressed-tensors defines what they mean."""

from importlib import import_module
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from workbench.errors import suggest
from workbench.recipe import dialect
from workbench.recipe.matching import Patterns
from workbench.recipe.messages import alternatives, shown

USUAL_SCHEMES = (
    *("W4A16", "W4A16_ASYM", "W8A16", "W8A8", "W4A8"),
    *("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "NVFP4A16", "MXFP4A16"),
)
"""The schemes of compressed-tensors that the widget offers. `scheme_names` has them all, but imports torch."""
GGUF_MIXES = ("Q4_K_M", "Q8_0", "Q6_K", "Q5_K_M", "IQ4_NL", "IQ4_XS", "Q4_0", "Q3_K_M", "Q2_K")
"""llama-quantize's names for whole files. Some are also the name of the type that most of their tensors have."""
MLX_BITS, MLX_GROUPS = (2, 3, 4, 5, 6, 8), (128, 64, 32)
BLOCK_SCHEMES = {
    "llama.cpp": (*GGUF_MIXES, "Q5_K", "Q5_1", "Q5_0", "Q4_K", "Q4_1", "Q3_K"),
    "mlx": tuple(f"MLX_{bits}BIT{group}" for group in ("", "_G32", "_G128") for bits in MLX_BITS),
}
"""The schemes that only one runtime reads, by that runtime."""
EVERY_MATRIX = ("Linear", "Embedding")
"""What they target, unless the step says otherwise."""

# The `memoryless_` and `static_` observers differ from the plain ones only in a moving average, which we never keep.
Observer = Annotated[
    Literal["minmax", "memoryless_minmax", "static_minmax", "mse", "memoryless_mse", "imatrix_mse"],
    BeforeValidator(dialect.observer),
]
ActivationOrder = Annotated[
    Literal["weight", "static", "group", "dynamic"] | None, BeforeValidator(dialect.activation_order)
]
Effort = Literal["fast", "default", "best", "max"]


class Settings(BaseModel):
    """The base of everything that a recipe holds. It is frozen, and takes no unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool):
            types = alternatives(cls.model_fields[info.field_name or ""].annotation)
            if int in types or float in types:
                raise ValueError(f"must be a number, not {shown(value)}")
        return value

    def written(self) -> dict[str, Any]:
        """Return the settings that were given, as plain data."""
        return self.model_dump(mode="json", exclude_unset=True)


class SearchSettings(Settings):
    """Settings of the `mse` and `imatrix_mse` observers."""

    maxshrink: float | None = Field(default=None, gt=0, lt=1)
    """The largest fraction by which a range may shrink."""
    grid: float | None = Field(default=None, ge=1, le=1000)
    """Ranges shrink in steps of 1/grid."""
    norm: float | None = Field(default=None, gt=0, le=8)
    """The power to which rounding errors are raised."""
    patience: int | None = Field(default=None, ge=1)
    """Stop after this many steps that improve nothing."""

    _translate = model_validator(mode="before")(dialect.observer_kwargs)


class QuantizationArgs(Settings):
    """How one kind of tensor is rounded."""

    num_bits: int = Field(default=8, ge=2, le=8)
    """Bits per value."""
    type: Literal["int", "float"] = "int"
    """Integers, or floats of 4, 6 or 8 bits."""
    symmetric: bool = True
    """False adds a zero point to every scale."""
    strategy: Literal["tensor", "channel", "group", "block", "token", "tensor_group", "attn_head"] | None = None
    """Which values share a scale."""
    group_size: int | None = Field(default=None, ge=-1)
    """Neighbouring inputs that share a scale; it must divide the layer's input width."""
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    """Rows and columns that share a scale, for the block strategy."""
    dynamic: bool | Literal["local"] = False
    """Compute activation scales while the model runs, instead of calibrating them."""
    actorder: ActivationOrder = None
    """Have GPTQ round the most active inputs first."""
    observer: Observer | None = None
    """How scales are chosen. Left out, the best that the run's data allows."""
    observer_kwargs: SearchSettings = SearchSettings()
    """Settings of the observer's search."""
    scale_dtype: str | None = None
    """The dtype in which scales are stored, for the FP4 and MX formats."""
    zp_dtype: str | None = None
    """The dtype in which zero points are stored."""

    _translate = model_validator(mode="before")(dialect.library_object)

    @field_validator("type", "strategy", mode="before")
    @classmethod
    def _lowercase(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    @field_validator("scale_dtype", "zp_dtype", mode="before")
    @classmethod
    def _dtype_name(cls, value: Any) -> Any:
        return value if value is None else str(value)

    @field_validator("block_structure", mode="before")
    @classmethod
    def _rows_by_columns(cls, value: Any) -> Any:
        return value.split("x") if isinstance(value, str) else value

    @model_validator(mode="after")
    def _consistent(self) -> "QuantizationArgs":
        if self.type == "float" and (self.num_bits not in (4, 6, 8) or not self.symmetric):
            raise ValueError("float grids are symmetric and have 4, 6 or 8 bits")
        try:
            self.stored()
        except ValidationError as error:
            raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ").splitlines()[0]) from None
        return self

    def stored(self) -> Any:
        """Return compressed-tensors' `QuantizationArgs`, without the settings that only calibration needs."""
        return _library().QuantizationArgs(
            **self.model_dump(exclude={"actorder", "observer", "observer_kwargs"}, exclude_none=True)
        )


class Scheme(Settings):
    """How a layer's weights, inputs and outputs are quantized."""

    weights: QuantizationArgs | None = None
    input_activations: QuantizationArgs | None = None
    output_activations: QuantizationArgs | None = None


class ConfigGroup(Scheme):
    """A scheme and the layers that get it."""

    targets: Patterns = ("Linear",)
    """Class names, module names, block names or `re:` patterns."""
    format: str | None = None
    """The packed format; it must be the one that compressed-tensors infers for the scheme."""

    _translate = model_validator(mode="before")(dialect.library_object)


def _library() -> Any:
    """Import compressed-tensors on first use, because it loads torch."""
    # If a widget's thread is loading transformers, this waits for it. The library's `from transformers import` would
    # wait too, but then get the module that transformers replaces as it loads.
    import_module("transformers")
    return import_module("compressed_tensors.quantization")


def scheme_names() -> list[str]:
    """Return compressed-tensors' preset schemes, without the codebook ones, which stock transformers cannot load."""
    return [name for name in _library().quant_scheme.PRESET_SCHEMES if not name.startswith("LUTB")]


def runtime_of_scheme(name: str) -> str | None:
    """Return the one runtime that reads a scheme of GGUF or MLX, and None for any other scheme."""
    return next((runtime for runtime, names in BLOCK_SCHEMES.items() if name in names), None)


def check_scheme_name(name: str) -> str:
    """Return the preset's own spelling of `name`, or raise ValueError."""
    spelling = name.strip().upper().replace("-", "_")
    if not runtime_of_scheme(spelling) and spelling not in scheme_names():
        known = [*scheme_names(), *(name for names in BLOCK_SCHEMES.values() for name in names)]
        raise ValueError(
            f"{shown(name)} is not a scheme that we write.{suggest(spelling, known)} Known: {', '.join(known)}"
        )
    return spelling


def named_scheme(name: str) -> Scheme:
    return Scheme(**_library().quant_scheme.PRESET_SCHEMES[name])
