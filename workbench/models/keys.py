"""Which tensor in the files fills which parameter. transformers renames keys as it loads them."""

from collections.abc import Iterable
from typing import Any


def module_keys(model: Any, file_keys: Iterable[str]) -> dict[str, str]:
    """What each key of the files is called in `model`, by transformers' own renamings. Nothing is fused or split."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [entry for entry in get_model_conversion_mapping(model) if isinstance(entry, WeightRenaming)]
    state, prefix = model.state_dict(), model.base_model_prefix

    def rename(key: str) -> str:
        renamed, _ = rename_source_key(key, renamings, [], prefix, state)
        return key if renamed not in state and key in state else str(renamed)

    return {key: rename(key) for key in file_keys}


def split_weights(model: Any) -> list[str]:
    """For each stored weight that transformers divides among several modules, a pattern of the first part's name."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    return [
        entry.target_patterns[0]
        for entry in get_model_conversion_mapping(model)
        if hasattr(entry, "operations") and len(entry.target_patterns) > 1
        if all(pattern.endswith(".weight") for pattern in entry.source_patterns)
    ]


def converted_keys(model: Any, file_keys: Iterable[str]) -> dict[str, str]:
    """The keys whose tensors transformers would split, join or transpose as it loads them, with the first name made."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    conversions = get_model_conversion_mapping(model)
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
    if not converters:
        return {}
    state, prefix = model.state_dict(), model.base_model_prefix
    renamed = {key: rename_source_key(key, renamings, converters, prefix, state) for key in file_keys}
    return {key: name for key, (name, pattern) in renamed.items() if pattern and (name in state or key not in state)}
