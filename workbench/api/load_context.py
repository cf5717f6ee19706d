"""`wb.load_context`: transformers' `from_pretrained`, for models that are too large for RAM or are quantized."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from workbench.api.load import load
from workbench.errors import ModelError, WorkbenchError
from workbench.formats.compressed_tensors.offloading import take_over_offloading
from workbench.formats.config import quantization_section
from workbench.models.devices import capacity
from workbench.models.offload import ScratchFolder
from workbench.units import parse_size

_SHARE_FOR_WEIGHTS = 0.7
"""Of the free RAM. The rest is for the run."""
_ACCESS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")
_IS_LOADING = ContextVar("is_loading", default=False)
"""One `from_pretrained` calls another, and only the outermost is changed."""


@contextmanager
def load_context(model_cls: Any = None, *, load_mtp: bool = True) -> Iterator[None]:
    """Within this, `model_cls.from_pretrained` gives a model that `oneshot` compresses, whatever its size and source.

    It takes `device_map="auto_offload"`, which keeps in RAM what fits and leaves the rest on disk, and
    `device_map="disk"`. A quantized checkpoint is decoded and an adapter is merged, as by `wb.load`.

    Args:
        model_cls: left out, AutoModelForCausalLM.
        load_mtp: has no effect. Layers for multi-token prediction are saved as they are, and cannot be quantized.
    """
    from transformers import AutoModelForCausalLM

    model_cls = AutoModelForCausalLM if model_cls is None else model_cls
    original: Any = getattr(getattr(model_cls, "from_pretrained", None), "__func__", None)
    if original is None or not isinstance(model_cls, type):
        raise WorkbenchError(f"load_context takes a model's class, such as AutoModelForCausalLM, not {model_cls!r}.")

    def from_pretrained(cls: Any, /, pretrained_model_name_or_path: Any, *arguments: Any, **options: Any) -> Any:
        stock = partial(original, cls, pretrained_model_name_or_path, *arguments)
        if _IS_LOADING.get():
            return stock(**options)
        token = _IS_LOADING.set(True)
        try:
            model = _loaded(cls, pretrained_model_name_or_path, stock, _with_placement(options))
        finally:
            _IS_LOADING.reset(token)
        take_over_offloading(_model_in(model))
        return model

    with patch.object(model_cls, "from_pretrained", classmethod(from_pretrained)):
        yield


def _with_placement(options: dict[str, Any]) -> dict[str, Any]:
    """Spell llm-compressor's two device maps as transformers does."""
    device_map, limits = options.get("device_map"), options.get("max_memory")
    if device_map not in ("auto_offload", "disk"):
        return options
    if limits is not None and not isinstance(limits, Mapping):
        raise WorkbenchError(f"max_memory={limits!r} must be a dict by device, such as {{'cpu': '100GiB'}}.")
    if device_map == "disk" and limits:
        raise WorkbenchError("device_map='disk' keeps no weight in memory. Remove max_memory, or use 'auto_offload'.")
    if device_map == "disk" or limits == {}:
        return options | {"device_map": {"": "disk"}, "max_memory": None}

    room = int(capacity(torch.device("cpu")).free_bytes * _SHARE_FOR_WEIGHTS)
    sizes = {place: parse_size(size, "max_memory") if size else 0 for place, size in (limits or {"cpu": room}).items()}
    # Every rank holds a model of its own, and the limit is for the machine.
    sizes["cpu"] = min(sizes.get("cpu", 0), room) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return options | {"device_map": "auto", "max_memory": sizes}


def _loaded(cls: Any, source: Any, stock: Callable[..., Any], options: dict[str, Any]) -> Any:
    if _needs_decoding(source, options):
        return _decoded(cls, source, options)
    device_map = options.get("device_map")
    if device_map != "auto" and not (isinstance(device_map, Mapping) and "disk" in device_map.values()):
        return stock(**options)
    scratch = ScratchFolder(options.get("offload_folder"))  # Ranks that are given one folder must not share its files.
    model = stock(**options | {"offload_folder": scratch.path})
    _model_in(model)._workbench_scratch = scratch
    return model


def _model_in(loaded: Any) -> Any:
    """With `output_loading_info`, transformers returns a pair."""
    return loaded[0] if isinstance(loaded, tuple) else loaded


def _needs_decoding(source: Any, options: dict[str, Any]) -> bool:
    """A script that passes a config of its own has chosen how transformers treats the checkpoint's quantization."""
    from transformers import PreTrainedConfig
    from transformers.utils import find_adapter_config_file

    if source is None or any(options.get(name) is not None for name in ("config", "quantization_config")):
        return False
    access = {name: options[name] for name in _ACCESS if name in options}
    try:
        if find_adapter_config_file(str(source), **access):
            return True
        config, _ = PreTrainedConfig.get_config_dict(source, **access)
    except OSError:  # `from_pretrained` says why.
        return False
    return quantization_section(config) is not None


def _decoded(cls: Any, source: Any, options: dict[str, Any]) -> Any:
    model = load(source, **{name: value for name, value in options.items() if value is not None})
    if issubclass(cls, torch.nn.Module) and not isinstance(model, cls):
        raise ModelError(
            f"{source} is decoded into a {type(model).__name__}, not a {cls.__name__}. Load it with that class, or "
            "make a dense copy with wb.decompress."
        )
    return model
