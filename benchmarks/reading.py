"""Quantize one tiny model in several ways, and load each output with every Auto class."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

import workbench as wb
from benchmarks.judging import PROMPT, Wrong, distance
from benchmarks.shrinking import describe

AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModel")
_SAME = {torch.float32: 2e-3, torch.float16: 0.02, torch.bfloat16: 0.1}
_FP8_NOISE = 0.1


def recipes(source: Path) -> Iterator[tuple[str, torch.dtype, Any]]:
    """Yield each recipe with its name and its source's dtype. They test configs, so none needs data."""
    layers = wb.plan(source, "w8a16", read_data=False).layers
    inside = layers[layers.block.notna() & (layers.method != "")]
    last_kind = re.escape(inside.name.iloc[-1].rpartition(".")[2])
    yield "default", torch.float32, wb.QuantizationModifier(scheme="W4A16")
    yield (
        "partial",
        torch.float16,
        wb.QuantizationModifier(scheme="W8A16", targets=list(inside.name[inside.block == inside.block.max()])),
    )
    mixed = {"W4A16_ASYM": ["Linear"], "W8A16": [name for name in inside.name if re.search(f"{last_kind}$", name)]}
    yield "mixed", torch.float32, wb.QuantizationModifier(scheme=mixed, ignore=list(layers.name[layers.method == ""]))
    yield "fp8", torch.float16, "fp8"
    if not (inside["columns"] % 16).any():
        yield "fp4", torch.float16, wb.QuantizationModifier(scheme="NVFP4A16", targets=list(inside.name))


def read_by_every_class(model: Any, folder: Path) -> list[str]:
    """Return the names of the recipes that were saved dense. Raise Wrong if an Auto class misreads an output."""
    sources = {torch.float32: folder / "source", torch.float16: folder / "half"}
    model.half().save_pretrained(sources[torch.float16])
    autos = {dtype: dict(_classes_that_run(source)) for dtype, source in sources.items()}
    dense = []
    for name, dtype, recipe in recipes(sources[torch.float32]):
        if not autos[dtype]:
            continue
        keywords = {"device": "cpu", "evaluate": False, "on_event": [].append}
        result = wb.oneshot(sources[dtype], recipe, output_dir=folder / name, **keywords)
        dense += [name] * any("saved dense" in warning for warning in result.warnings)
        result.save(plain := folder / "plain", save_compressed=False)
        for auto, usual_faults in autos[dtype].items():
            _check(name, auto, result.folder, plain, usual_faults, dtype)
        shutil.rmtree(plain)
    return dense


def _check(name: str, auto: str, output: Path, plain: Path, usual_faults: set[str], stored: torch.dtype) -> None:
    try:
        outputs, faults, dtype = _run(auto, output)
    except Exception as error:
        raise Wrong(f"{auto} fails on the {name} recipe: {describe(error)}") from error
    if new := sorted(key for key in faults if key.rpartition(".")[0] not in usual_faults):
        raise Wrong(f"{auto} reports {new[:2]} after the {name} recipe")
    # The dense form of a few classes cannot round its activations.
    is_alike = name != "fp8" or "quantization_config" in (plain / "config.json").read_text("utf-8")
    tolerance = max(_SAME[dtype], _SAME[stored]) if is_alike else _FP8_NOISE
    if not (gap := distance(outputs.float(), _run(auto, plain)[0].float())) < tolerance:
        raise Wrong(f"under {auto}, the {name} recipe is {gap:.2g} from its own weights")


def _classes_that_run(source: Path) -> Iterator[tuple[str, set[str]]]:
    """Yield each Auto class that runs the source, with the modules that it reports missing or unexpected."""
    for auto in AUTO_CLASSES:
        try:
            outputs, faults, _ = _run(auto, source)
            # Missing weights are drawn at random, and must not affect the outputs.
            is_repeatable = not faults or outputs.equal(_run(auto, source)[0])
            if outputs.isfinite().all() and is_repeatable:
                yield auto, {key.rpartition(".")[0] for key in faults}
        except Exception:
            continue


@torch.no_grad()
def _run(auto: str, folder: Path) -> tuple[torch.Tensor, set[str], torch.dtype]:
    model, loading = getattr(transformers, auto).from_pretrained(folder, output_loading_info=True)
    outputs = model(input_ids=PROMPT, use_cache=False)
    last = outputs.last_hidden_state if auto == "AutoModel" else outputs.logits
    # AutoModel has no head, and so no place for the tensors of one.
    modules = dict(model.named_modules())
    unexpected = (key for key in loading["unexpected_keys"] if auto != "AutoModel" or key.rpartition(".")[0] in modules)
    return last, {*loading["missing_keys"], *unexpected}, model.dtype
