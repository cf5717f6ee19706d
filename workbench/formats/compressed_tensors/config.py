"""Reading and writing the `quantization_config` of compressed-tensors, and matching its targets to layers."""

import copy
import re
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import Any

from workbench.errors import CheckpointError
from workbench.formats.config import Config, is_embedding, malformed, quantization_section
from workbench.formats.reshaping import RESHAPED, Reshaping

QUANT_METHODS = ("compressed-tensors", "compressed_tensors", "sparseml")
KINDS = ("weights", "input_activations", "output_activations")

PLAIN_EXPERTS = "experts_are_not_quantized"
"""The name of a config group that matches nothing, which a checkpoint gets if its experts are not quantized.

transformers decodes experts by the first group that has "experts" in a pattern, and fails on plain weights unless that
group is FP8.
"""
_PLAIN_EXPERTS_GROUP = {
    "targets": ["re:no experts$"],
    "weights": {"num_bits": 8, "type": "float", "strategy": "channel"},
    "format": "float-quantized",
}
_OF_AN_EXPERT = re.compile(r"experts\.\d+\.[\w.]+\.(weight|weight_scale)$")
_REMEDY = "Use the model that it was made from."


def quantization_config(config: Mapping[str, Any]) -> Config | None:
    """Return a copy of the section in one spelling, whichever version wrote it, or None if it is not this format's.

    The copy always has `config_groups`, and its presets are written out.
    """
    section = quantization_section(config)
    if section is None or section["quant_method"] not in QUANT_METHODS:
        return None
    section = copy.deepcopy(section)
    try:
        groups = {name: _read_group(name, group) for name, group in (section.get("config_groups") or {}).items()}
        groups.pop(PLAIN_EXPERTS, None)
        section |= {"quant_method": QUANT_METHODS[0], "config_groups": groups}
        _refuse_unreadable(section)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise malformed(f"{type(error).__name__}: {error}") from None
    return section


def _read_group(name: str, group: Any) -> Config:
    if isinstance(group, list):
        from compressed_tensors.quantization import preset_name_to_scheme

        group = preset_name_to_scheme(name, group).model_dump(mode="json")
    _require_names(group["targets"], f"the targets of {name}")
    if weights := group.get("weights"):
        size = weights.get("group_size") or 0
        weights["strategy"] = weights.get("strategy") or ("group" if size > 0 else "channel" if size else "tensor")
        if isinstance(weights.get("block_structure"), str):
            weights["block_structure"] = [int(side) for side in weights["block_structure"].split("x")]
        group["weights"] = weights = {"num_bits": 8, "type": "int", "symmetric": True, **weights}
        sizes = {"group": [size], "tensor_group": [size], "block": weights.get("block_structure") or [0]}
        numbers = [weights["num_bits"], *sizes.get(weights["strategy"], ())]
        if not all(type(number) is int and number > 0 for number in numbers):
            raise ValueError(f"the bits, group size or block of {name} are not positive whole numbers")
    return dict(group)


def _require_names(names: Any, what: str) -> None:
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{what} are not a list of names")


def _refuse_unreadable(section: Config) -> None:
    sparsity = section.get("sparsity_config") or {}
    for names in (section.get("ignore"), sparsity.get("targets"), sparsity.get("ignore")):
        _require_names(names or [], "ignore or targets")
    if "marlin-24" in (part.get("format") for part in (section, *section["config_groups"].values())):
        raise CheckpointError(f"This model is stored as marlin-24, a kernel's layout that has no reader. {_REMEDY}")
    transforms = (section.get("transform_config") or {}).get("config_groups") or {}
    for name, transform in transforms.items():
        if any(place["location"] not in ("weight_input", "weight_output") for place in transform["apply"]):
            raise CheckpointError(
                f"This model applies the transform {name!r} to its activations as it runs (an online transform), "
                f"so its weights mean nothing alone. {_REMEDY}"
            )


def is_settled(quantization: Config) -> bool:
    """Return whether readers take float weights as they are, rather than round them to their grid on every use."""
    return quantization.get("quantization_status") in ("compressed", "decompressed")


def reshapings(quantization: Config | None) -> dict[str, Reshaping]:
    """Return the weights that the section lists as reshaped, by the key of the model's tensor."""
    try:
        listed = (quantization or {}).get(RESHAPED) or {}
        shapes = {key: Reshaping(bool(entry["transposed"]), int(entry["experts"])) for key, entry in listed.items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise malformed(f"{RESHAPED} does not give 'transposed' and 'experts' for each tensor") from None
    if not all(0 <= shape.experts < 1 << 16 for shape in shapes.values()):
        raise malformed(f"{RESHAPED} has an impossible number of experts")
    return shapes


def scheme_of(group: Config) -> Any:
    """Return a config group as a `QuantizationScheme`, without the settings that the library no longer accepts."""
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    def current(args: Config | None) -> Config | None:
        known = {*QuantizationArgs.model_fields, "scale_block_structure"} - {"actorder"}  # One field has an alias.
        return args and {key: args[key] for key in args if key in known}

    kinds = {kind: current(group.get(kind)) for kind in KINDS}
    try:
        return QuantizationScheme.model_validate({"targets": group["targets"], **kinds})
    except ValueError as error:
        raise malformed(" ".join(str(error).split())) from None


def with_quantization(
    config: Config, section: Config, keys: Iterable[str], groups: Config | None = None, is_packed_here: bool = False
) -> Config:
    """Return `config` with `section` as its `quantization_config`. Every such section that we save is made here.

    `keys` are those of the checkpoint's tensors. New `groups` also set the overall format and the status, and
    `is_packed_here` says that the installed library has packed the weights, so that its version is recorded.
    """
    section = dict(section)
    if groups is not None:
        layouts = {group.get("format") for group in groups.values() if group.get("weights")} - {None, "dense"}
        overall = "mixed-precision" if len(layouts) > 1 else next(iter(layouts), "dense")
        section |= {"format": overall, "quantization_status": "compressed", "config_groups": groups}
    if is_packed_here:
        from compressed_tensors import __version__

        section["version"] = __version__
    parts_of_experts = {match[1] for key in keys if "experts." in key and (match := _OF_AN_EXPERT.search(key))}
    if parts_of_experts == {"weight"}:
        section["config_groups"] = {PLAIN_EXPERTS: dict(_PLAIN_EXPERTS_GROUP), **section["config_groups"]}
    return {**config, "quantization_config": section}


class Distance(IntEnum):
    """How closely a target names a layer. The closest wins, and among equals the first in the alphabet."""

    NAME = 0
    REGEX = 1
    CLASS = 2
    NONE = 3


def closest(key: str, targets: Iterable[str] | None, kind: str | None = None) -> tuple[Distance, str]:
    """Return the target that names a layer most closely, with its distance. `kind` is the layer's class, if known."""
    kind = kind or ("Embedding" if is_embedding(key) else "Linear")
    return min(((_distance(key, kind, target), target) for target in targets or ()), default=(Distance.NONE, ""))


def is_named(key: str, targets: Iterable[str] | None) -> bool:
    """Return whether a name or a pattern among the targets matches the layer. A class does not count."""
    return closest(key, targets)[0] < Distance.CLASS


def _distance(key: str, kind: str, target: str) -> Distance:
    if not target.startswith("re:"):
        return Distance.NAME if target == key else Distance.CLASS if target == kind else Distance.NONE
    import regex  # Most configs have no pattern, and decompressing those need not wait for this.

    from workbench.recipe.matching import matches_regex

    try:
        return Distance.REGEX if matches_regex(target, key) else Distance.NONE
    except regex.error as error:
        raise malformed(f"{target!r} is not a regular expression: {error}") from None
