"""`wb.model_free_ptq`: a streamed run without data, with the arguments that llm-compressor gives it."""

import os
from collections.abc import Iterable
from typing import Any

import torch

from workbench.api.oneshot import oneshot
from workbench.api.result import Result
from workbench.errors import WorkbenchError
from workbench.recipe.model_free import check_converter, model_free_recipe


def model_free_ptq(
    model_stub: str | os.PathLike[str],
    save_directory: str | os.PathLike[str],
    scheme: Any = None,
    config: Any = None,
    ignore: Iterable[str] = (),
    max_workers: int | str = "auto",
    device: Any = None,
    converter: Any = None,
    **keywords: Any,
) -> Result:
    """Round the weights of a Hub id or a folder to a scheme, block by block, without loading the model or any data.

    Args:
        scheme: a preset's name, or a `QuantizationScheme` of compressed-tensors.
        config: in place of `scheme`, a `QuantizationConfig` with several.
        max_workers: has no effect. Several devices share the work if `device` lists them.
        converter: dequantizers of compressed-tensors are accepted, since a quantized source is decoded as it is read.
        keywords: those of `oneshot`, such as `overwrite` and `runtime`. Quality is measured only with `evaluate=True`.
    """
    recipe = model_free_recipe(scheme, config, ignore)
    for each in converter if isinstance(converter, list | tuple) else filter(None, [converter]):
        check_converter(type(each))
        if each.dtype != torch.bfloat16:
            raise WorkbenchError(
                f"{type(each).__name__} cannot choose dtype={each.dtype}: weights are decoded to the dtype in the "
                "model's config. Leave it out, or pass wb.load(source, dtype=...) to oneshot."
            )
    if "output_dir" in keywords or "recipe" in keywords:
        raise WorkbenchError("model_free_ptq takes save_directory and scheme. For output_dir or recipe, use oneshot.")
    keywords = {"evaluate": False, "device": "auto" if device is None else device, **keywords}
    return oneshot(model_stub, recipe, output_dir=save_directory, **keywords)
