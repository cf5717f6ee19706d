"""The arguments of `model_free_ptq` as a recipe that needs no data."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from workbench.errors import RecipeError
from workbench.recipe.dialect import library_object
from workbench.recipe.modifiers import QuantizationModifier
from workbench.recipe.recipe import Recipe
from workbench.recipe.schemes import Scheme, named_scheme, runtime_of_scheme

_DEQUANTIZERS = ("CompressedTensorsDequantizer", "FP8BlockDequantizer")
"""The converters of compressed-tensors that only decode the source, as reading it does anyway."""


def model_free_recipe(scheme: Any = None, config: Any = None, ignore: Iterable[str] | None = ()) -> Recipe:
    """`scheme` is a preset's name or a `QuantizationScheme`, and `config` a `QuantizationConfig`. Dicts do as well."""
    if (scheme is None) == (config is None):
        raise RecipeError("Give either scheme, such as 'FP8_BLOCK', or config, but not both.")
    ignored = (ignore,) if isinstance(ignore, str) else tuple(ignore or ())
    if isinstance(scheme, str):
        step = QuantizationModifier(scheme=scheme, ignore=ignored)
    else:
        config = {"config_groups": {"group_0": scheme}} if config is None else library_object(config)
        if not isinstance(config, Mapping) or not isinstance(config.get("config_groups"), Mapping):
            raise RecipeError("config must be a QuantizationConfig of compressed-tensors, with its config_groups.")
        step = QuantizationModifier(
            config_groups={name: _with_targets(group) for name, group in config["config_groups"].items()},
            ignore=(*(config.get("ignore") or ()), *ignored),
            **({"kv_cache_scheme": cache} if (cache := config.get("kv_cache_scheme")) else {}),
        )
    if calibrated := next(_needing_data(step), None):
        raise RecipeError(
            f"{calibrated} calibration data, which model_free_ptq does not read. "
            "Pass the same settings to oneshot in a QuantizationModifier, with a dataset."
        )
    return Recipe([step])


def check_converter(kind: type) -> None:
    if kind.__name__ not in _DEQUANTIZERS:
        raise RecipeError(
            f"The converter {kind.__name__} is not available in Workbench, which decodes a quantized source by "
            "itself. Leave it out, or first run it with compressed-tensors' convert_checkpoint."
        )


def _with_targets(group: Any) -> Any:
    """A group with an empty list of targets is for every Linear."""
    group = library_object(group)
    if isinstance(group, Mapping) and not group.get("targets"):
        return {key: value for key, value in group.items() if key != "targets"}
    return group


def _needing_data(step: QuantizationModifier) -> Iterator[str]:
    schemes: list[Scheme] = [named_scheme(name) for name in step.scheme_names if not runtime_of_scheme(name)]
    for scheme in (*schemes, *(step.config_groups or {}).values()):
        if any(args and args.dynamic is not True for args in (scheme.input_activations, scheme.output_activations)):
            yield "The scales of this scheme's activations need"
        if scheme.weights and scheme.weights.observer == "imatrix_mse":
            yield "The observer imatrix_mse needs"
    if step.kv_cache_scheme and step.kv_cache_scheme.dynamic is not True:
        yield "The scales of the KV cache need"
