"""What llm-compressor's recipes can say, in any of its versions, that Workbench says differently or cannot do.

Old spellings are translated, keys that do not change the result are dropped, and the rest is refused with a remedy.
A step that llm-compressor does not have needs nothing here.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import NoneType
from typing import Any

from pydantic import BaseModel

from workbench.recipe.messages import KeyProblem, shown
from workbench.recipe.unavailable import LEGACY

# Stages and steps

IGNORED_SECTIONS = ("metadata", "version", "args")
IGNORED_STEPS = ("IMatrixGatherer",)  # It asks for input statistics, which calibration gathers anyway.
RENAMED_STEPS = {"vLLMQuantizationModifier": "QuantizationModifier"}


def step_name(written: str, settings: Mapping[str, Any]) -> str:
    """Return Workbench's name for a step."""
    if written == "SmoothQuantModifier" and settings.get("algorithm") == "log_equalization":
        return "LogarithmicEqualizationModifier"
    return RENAMED_STEPS.get(written, written)


def run_type(stage_name: str, stage_settings: Mapping[str, Any]) -> Any:
    """Return a stage's `run_type`, unchecked. If none is written, the word "train" in the stage's name gives one."""
    words = re.findall("[a-z]+", re.sub("post.train", "posttrain", stage_name.lower()))
    implied = "train" if "train" in words or "training" in words else None
    written = stage_settings.get("run_type", implied)
    if not isinstance(written, str):
        return written
    return "oneshot" if written.lower() == "post_train" else written.lower()


# The keys of each step


@dataclass(frozen=True)
class OtherKeys:
    """The keys that llm-compressor's version of a step takes beside the settings that Workbench's has.

    A modifier names them in its `other_keys` attribute, and takes those of its base classes too.
    """

    ignored: tuple[str, ...] = ()
    """Keys that do not change the result."""
    unavailable: Mapping[str, str] = field(default_factory=dict)
    """A remedy for each key. The key is accepted while it is switched off, as llm-compressor saves it."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """The setting that each old spelling stands for."""
    rewrite: Callable[[dict[str, Any], Any], None] | None = None
    """Translates the remaining keys in place. It is given the settings and the modifier's class."""


def translate(modifier: type[BaseModel], written: Mapping[str, Any]) -> dict[str, Any]:
    """Return a step's settings as Workbench spells them."""
    settings = dict(written)
    # A modifier gives the type None to an inherited setting that it does not have.
    own = {name for name, setting in modifier.model_fields.items() if setting.annotation is not NoneType}
    for keys in _other_keys(modifier):
        for key in keys.ignored:
            if key not in own:
                settings.pop(key, None)
        for key, remedy in keys.unavailable.items():
            if key not in own and settings.pop(key, None):
                raise KeyProblem(key, f"{key} is not available in Workbench. {remedy}")
        if keys.rewrite:
            keys.rewrite(settings, modifier)
    for old, new in old_spellings(modifier).items():
        if old in settings:
            if new in settings:
                raise KeyProblem(old, f"{old!r} is the old spelling of {new!r}; keep one of them")
            settings[new] = settings.pop(old)
    return settings


def old_spellings(modifier: type[BaseModel]) -> dict[str, str]:
    """Return the old keys that a modifier takes, each with the setting that it stands for."""
    renamed = {old: new for keys in _other_keys(modifier) for old, new in keys.renamed.items()}
    return {old: new for old, new in renamed.items() if new in modifier.model_fields}


def _other_keys(modifier: type) -> list[OtherKeys]:
    return [vars(base)["other_keys"] for base in modifier.__mro__ if "other_keys" in vars(base)]


def _keep_foldable_rotations(settings: dict[str, Any], _: Any) -> None:
    written = settings.get("rotations")
    if isinstance(written, str | list | tuple):
        names = [str(name).upper() for name in ([written] if isinstance(written, str) else written)]
        if online := sorted({"R3", "R4"}.intersection(names)):
            reason = "cannot be folded into the weights, so it is not available; keep R1 and R2"
            raise KeyProblem("rotations", f"{online[0]} {reason}")
        settings["rotations"] = list(dict.fromkeys(names))


def _spread_observers(settings: dict[str, Any], _: Any) -> None:
    """Read `observer: {weights: ..., input: ..., output: ...}`, and a bare name as the weights' observer."""
    observers = settings.pop("observer", None)
    if observers is None:
        return
    keys = {"weights": "weight_observer", "input": "input_observer", "output": "output_observer"}
    for kind, name in (observers if isinstance(observers, dict) else {"weights": observers}).items():
        if kind not in keys or keys[kind] in settings:
            raise KeyProblem("observer", f"observer.{kind} is unknown or set twice; the kinds are {', '.join(keys)}")
        settings[keys[kind]] = name


def _drop_own_algorithm(settings: dict[str, Any], modifier: Any) -> None:
    """llm-compressor saves a smoothing step's method as `algorithm`."""
    algorithm = settings.pop("algorithm", modifier.method)
    if str(algorithm).replace("_", "-") != modifier.method:
        remedy = "SmoothQuantModifier runs 'smoothquant', and LogarithmicEqualizationModifier 'log_equalization'"
        raise KeyProblem("algorithm", f"algorithm {shown(algorithm)} is not this step's: {remedy}")


def _join_n_and_m(settings: dict[str, Any], _: Any) -> None:
    if "prunen" in settings or "prunem" in settings:
        if "mask_structure" in settings:
            message = "'prunen' and 'prunem' are the old spelling of 'mask_structure'; keep one of them"
            raise KeyProblem("mask_structure", message)
        settings["mask_structure"] = f"{settings.pop('prunen', 0)}:{settings.pop('prunem', 0)}"


def _drop_implied_transforms(settings: dict[str, Any], _: Any) -> None:
    transforms = settings.pop("transforms", None)
    implied = "softmax" if settings.get("comparison") == "kl_divergence" else "identity"
    if transforms not in (None, "identity", ["identity"], implied, [implied]):
        raise KeyProblem("transforms", f"the transform {shown(transforms)} is not available; remove it")


_SCHEDULING = ("index", "group", "start", "end", "update", "disable_quantization_observer_epoch")
_TRACING = ("sequential_targets", "target_ids", "layer_prefix", "requires_calibration_data")
_MEMORY_USE = ("offload_hessians", "offload_device", "batched_quantization")
_PER_BLOCK = "Give 'sparsity' one number per block instead."
_OBSERVED = "The wiring is found by observing the model; remove it."

EVERY_STEP = OtherKeys(
    ignored=(*_SCHEDULING, *_TRACING, *_MEMORY_USE),
    unavailable={
        "scheme_overrides": LEGACY,
        "post_oneshot_calibration": LEGACY,
        "bypass_divisibility_checks": (
            "A group size that does not divide a layer's width makes a checkpoint that cannot be loaded; "
            "choose one that divides it, or ignore the layer."
        ),
        "num_calibration_steps": "Pass num_calibration_samples to oneshot instead.",
        "calibration_function": "Calibration uses the model's own forward pass; remove it.",
        "smooth_layer_quantization": "The search weighs only the rounding of the balance layers; remove it.",
        "learnable": "Rotations are fixed Hadamard matrices; remove it.",
        "randomize": "Every block gets the same rotations; remove it.",
        "transform_config": "Say what to rotate with 'rotations', 'transform_type' and 'transform_block_size'.",
        "sparsity_profile": _PER_BLOCK,
        "owl_m": _PER_BLOCK,
        "owl_lmbda": _PER_BLOCK,
    },
    renamed={"percdamp": "dampening_frac", "compress_layers": "targets"},
)
SPINQUANT = OtherKeys(
    ignored=("precision",),
    unavailable={
        "mappings": _OBSERVED,
        "norm_mappings": _OBSERVED,
        "ignore": "A rotation that left a layer out would change the model; remove it.",
    },
    rewrite=_keep_foldable_rotations,
)
QUANTIZING = OtherKeys(rewrite=_spread_observers)
ROUND_TO_NEAREST = OtherKeys(ignored=("actorder",))  # Plain rounding gives the same in any order.
AUTOROUND = OtherKeys(ignored=("enable_torch_compile", "device_ids", "disable_opt_rtn", "actorder"))
SMOOTHING = OtherKeys(rewrite=_drop_own_algorithm)
LOG_EQUALIZATION = OtherKeys(ignored=("smoothing_strength",))
# Early versions restated the grid of the step that follows, which is the one that AWQ searches against.
AWQ = OtherKeys(ignored=("bits", "num_bits", "symmetric", "group_size", "actorder", "max_chunk_memory"))
PRUNING = OtherKeys(rewrite=_join_n_and_m)
MAGNITUDE = OtherKeys(ignored=("leave_enabled",), renamed={"final_sparsity": "sparsity", "update_frequency": "update"})
TRAINING = OtherKeys(ignored=("sequential_update",))
DISTILLING = OtherKeys(ignored=("offload_layer_output",))
OUTPUT_DISTILLATION = OtherKeys(
    unavailable=dict.fromkeys(
        ("projection", "projection_args", "transforms_args", "comparison_args"),
        "Outputs are compared as they are; remove it.",
    ),
    rewrite=_drop_implied_transforms,
)


# Values. Each function runs before pydantic's own check, and leaves what it does not recognise to that.

_UNAVAILABLE_OBSERVERS = ("nvfp4_expanded_mse", "nvfp4_expanded_imatrix", "fouroversix")
_UNAVAILABLE_OBSERVER_KWARGS = {
    "averaging_constant": (1, "No observer keeps a moving average; remove it."),
    "expand": (1, "Ranges are only shrunk; remove it."),
    "magnitude_normalization": (False, "Errors are weighted by the inputs alone; remove it."),
    "triton_error_buffer": (1, "The search is the same on every device; remove it."),
}
"""Each key has the value at which it does nothing and is accepted, and a remedy."""
_OPTIMIZERS = {"adamw_torch": "adamw", "adamw_torch_fused": "adamw", "adamw_hf": "adamw"}


def observer(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    name = value.lower().replace("-", "_")
    if name in _UNAVAILABLE_OBSERVERS:
        raise ValueError(f"the observer {name} is not available in Workbench. The nearest are mse and imatrix_mse")
    return "memoryless_minmax" if name == "memoryless" else name


def observer_kwargs(value: Any) -> Any:
    if not isinstance(value, dict):
        return {} if value is None else value
    for key, (switched_off, remedy) in _UNAVAILABLE_OBSERVER_KWARGS.items():
        if value.get(key, switched_off) != switched_off:
            raise KeyProblem(key, f"{key} is not available in Workbench. {remedy}")
    ignored = ("chunk_size", "strict", *_UNAVAILABLE_OBSERVER_KWARGS)
    return {key: setting for key, setting in value.items() if key not in ignored}


def activation_order(value: Any) -> Any:
    if isinstance(value, bool):
        return "group" if value else None
    return value.lower() if isinstance(value, str) else value


def optimizer(value: Any) -> Any:
    return _OPTIMIZERS.get(value.lower(), value.lower()) if isinstance(value, str) else value


def smoothing_mapping(value: Any) -> Any:
    """Read `[balance layers, smooth layer]`, and llm-compressor's own mapping objects."""
    if isinstance(value, list | tuple) and len(value) == 2:
        return {"balance_layers": value[0], "smooth_layer": value[1]}
    if hasattr(value, "smooth_layer"):
        return {"balance_layers": getattr(value, "balance_layers", None), "smooth_layer": value.smooth_layer}
    if isinstance(value, dict):
        # This key says where llm-compressor hooks the inputs. Workbench observes the balance layers' own.
        return {key: part for key, part in value.items() if key != "activation_hook_target"}
    return value


def library_object(value: Any) -> Any:
    """Read compressed-tensors' own objects, which scripts written for llm-compressor pass in place of dicts."""
    if isinstance(value, BaseModel):
        return {name: getattr(value, name) for name in value.model_fields_set}
    return value
