"""Experts that are not quantized, in a checkpoint that has a `quantization_config`.

transformers decodes experts by the first config group that has "experts" in a pattern, and fails on plain weights
unless that group is FP8. So such a checkpoint gets an FP8 group whose pattern matches nothing, in any reader.
"""

import re
from collections.abc import Iterable
from typing import Any

PLAIN_EXPERTS = "experts_are_not_quantized"
_GROUP = {
    "targets": ["re:no experts$"],
    "weights": {"num_bits": 8, "type": "float", "strategy": "channel"},
    "format": "float-quantized",
}
_OF_AN_EXPERT = re.compile(r"experts\.\d+\.[\w.]+\.(weight|weight_scale)$")


def with_plain_experts(quantization: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """`keys` are those of the checkpoint's tensors."""
    parts = {found[1] for key in keys if "experts." in key and (found := _OF_AN_EXPERT.search(key))}
    if parts != {"weight"}:
        return quantization
    return {**quantization, "config_groups": {PLAIN_EXPERTS: dict(_GROUP), **quantization["config_groups"]}}
