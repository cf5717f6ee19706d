"""Workbench: prune, smooth and quantize language models from a notebook.

The names in `__all__` are the public interface. Each is imported on first use, so `import workbench` loads no torch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_NAMES_BY_MODULE = {
    "errors": ["WorkbenchError", "WorkbenchWarning"],
    "recipe.recipe": ["Recipe"],
    "planning.plan": ["Plan"],
    "planning.model_info": ["inspect"],
    "api.preview": ["preview"],
    "api.oneshot": ["oneshot", "plan"],
    "api.fit": ["fit", "sensitivity"],
    "api.importance": ["importance"],
    "api.compare": ["compare"],
    "api.serving": ["serving"],
    "api.bench": ["bench"],
    "api.train": ["train"],
    "api.rerun": ["rerun"],
    "api.result": ["Result", "runs"],
    "engine.saving": ["save"],
    "api.upload": ["push_to_hub"],
    "api.load": ["load"],
    "api.export": ["export"],
    "api.decompress": ["decompress"],
    "models.loading": ["load_state"],
    "quality.verify": ["verify"],
    "api.evaluate": ["evaluate"],
    "accuracy.task": ["Task"],
    "api.sweep": ["sweep"],
    "api.report": ["report"],
    "storage.disk_cache": ["cache"],
    "ui.workbench": ["Workbench"],
    "recipe.modifiers": ["AWQMapping"],
    "api.load_context": ["load_context"],
    "formats.compressed_tensors.offloading": ["dispatch_for_generation"],
    "api.model_free": ["model_free_ptq"],
    "api.llm_compressor": [
        "get_rank_partition",
        "get_local_gpu_group_size",
        "init_gpu_group_dist",
        "fix_batch_if_needed",
    ],
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
_MODEL_CLASSES = ("DeepseekV32ForCausalLM",)
"""Scripts import these from llm-compressor, which had them before transformers did."""


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return sorted([*_MODULE_OF, *_modifiers()])
    if name in _MODULE_OF:
        return getattr(import_module(f"workbench.{_MODULE_OF[name]}"), name)
    if name.endswith("Modifier") and name in _modifiers():
        return _modifiers()[name]
    if name in _MODEL_CLASSES:
        return getattr(import_module("transformers"), name)
    unavailable = import_module("workbench.recipe.unavailable")
    if name in unavailable.UNAVAILABLE_NAMES:
        raise unavailable.UnavailableName(unavailable.refusal(name))
    raise AttributeError(f"module 'workbench' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), "__version__"]


def _modifiers() -> Any:
    return import_module("workbench.recipe.catalogue").MODIFIERS


def load_ipython_extension(shell: Any) -> None:
    """Register `%%compress` and `%recompress`; IPython calls this on `%load_ext workbench`."""
    import_module("workbench.ui.magic").register(shell)
