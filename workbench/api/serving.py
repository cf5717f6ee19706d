"""`wb.serving`: the memory that a model takes in the program that serves it, and what fits a card."""

import os
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from workbench.display import Summarised, Summary
from workbench.engine.outputs import last_name
from workbench.errors import ModelError, Notice, WorkbenchError
from workbench.formats.reading import BLOCK_FORMATS, block_format_of
from workbench.planning.gpus import GENERATIONS
from workbench.planning.model_info import ModelInfo, inspect
from workbench.planning.plan import Plan
from workbench.planning.runtimes import SERVERS, TITLES, require_runtime
from workbench.planning.served_model import ServedModel, runtime_dtype
from workbench.planning.serving_memory import (
    ServingMemory,
    checked_cache_type,
    checked_count,
    parse_memory,
    usual_context,
)
from workbench.recipe.recipe import Recipe
from workbench.storage.side_files import RECIPE, RECORD
from workbench.units import counted, format_size


@dataclass(frozen=True, repr=False, kw_only=True)
class Serving(Summarised):
    """What a model needs in one runtime. With tensor parallelism, every size is that on each GPU.

    The sizes of the weights and the cache are counted. `overhead_bytes` is an estimate, and so is what follows from
    it: `needed_bytes`, `fits`, `sequences` and `longest_context`. The last three are None without `memory`. Whatever
    depends on the cache is None for the few models whose cache cannot be found.
    """

    model: str
    runtime: str
    tensor_parallel_size: int
    memory: int | None
    context: int
    weight_bytes: int
    """In the runtime, which may differ from the size of the files."""
    attention: str | None = None
    """The kinds of layer that have a cache, in words."""
    kv_cache_dtype: str | None = None
    kv_bytes_per_token: int | None = None
    """What a further token adds to the cache, until any sliding windows are full."""
    cache_bytes: int | None = None
    """The cache of one sequence of `context` tokens, with any state of constant size."""
    overhead_bytes: int | None = None
    """The activations, the driver, and the share of the memory that the runtime leaves free."""
    needed_bytes: int | None = None
    """The weights, one sequence's cache and the overhead."""
    fits: bool | None = None
    sequences: int | None = None
    """How many sequences of `context` tokens fit at once. It is None for a model that keeps no cache."""
    longest_context: int | None = None
    """That of one sequence, up to the model's own limit. It is None if nothing limits it."""
    tensor_parallel_sizes: list[int]
    native_gpus: list[str]
    """For vLLM and SGLang, the generations of NVIDIA's GPUs that compute every layer as its scheme says."""
    weight_only_gpus: list[str]
    """Those that fall back to kernels which leave the activations in 16 bits."""
    notices: tuple[Notice, ...] = ()

    def facts(self) -> list[tuple[str, str]]:
        """Labels with plain text, in which there is no path."""
        each = f" on each of {self.tensor_parallel_size} GPUs" * (self.tensor_parallel_size > 1)
        facts = [(f"Weights in {TITLES[self.runtime]}", format_size(self.weight_bytes) + each)]
        facts.append(("KV cache", self._cache_line()))
        if self.cache_bytes and self.attention:
            facts.append(("Cached layers", self.attention))
        if self.needed_bytes and self.overhead_bytes is not None:
            overhead = f"with an estimated {roughly(self.overhead_bytes)} of overhead"
            facts.append(("Memory to serve", f"about {roughly(self.needed_bytes)}{each}, {overhead}"))
        if self.memory:
            facts.append((f"Fits {format_size(self.memory)} (estimate)", self._verdict()))
        if self.tensor_parallel_sizes:
            facts.append(("Tensor-parallel sizes", ", ".join(map(str, self.tensor_parallel_sizes))))
        if self.runtime in SERVERS:
            facts.append(("Native on", _generations(self.native_gpus)))
        if self.weight_only_gpus:
            facts.append(("Weight-only on", _generations(self.weight_only_gpus)))
        return facts

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON takes them. `estimates` names those that are not counted."""
        plain = {field.name: getattr(self, field.name) for field in fields(self)}
        estimates = ["overhead_bytes", "needed_bytes", "fits", "sequences", "longest_context"]
        return plain | {"notices": [str(notice) for notice in self.notices], "estimates": estimates}

    def summary(self) -> Summary:
        return Summary(f"Serving {self.model} with {TITLES[self.runtime]}", self.facts(), self.notices)

    def _cache_line(self) -> str:
        if not self.cache_bytes:
            return "not known" if self.cache_bytes is None else "none"
        line = f"{format_size(self.cache_bytes)} for {counted(self.context, 'token')}"
        if not self.kv_bytes_per_token:
            return line
        line += f", at {format_size(self.kv_bytes_per_token)} a token in {self.kv_cache_dtype}"
        return line + " until the windows are full" * (self.cache_bytes < self.kv_bytes_per_token * self.context)

    def _verdict(self) -> str:
        longest = self.longest_context
        if not self.fits:
            short = f"no, by about {roughly((self.needed_bytes or 0) - (self.memory or 0))}"
            return f"{short}; a sequence of up to {counted(longest, 'token')} does" if longest else short
        if self.sequences is None:
            return "yes"
        verdict = f"yes, with {counted(self.sequences, 'sequence')} of {counted(self.context, 'token')}"
        return f"{verdict}, or one of {longest:,}" if longest and longest > self.context else verdict


def roughly(size: int) -> str:
    """An estimate has not earned a tenth of a megabyte."""
    return format_size(round(size, -7) if size >= 10**8 else size).replace(".0 MB", " MB")


def _generations(names: list[str]) -> str:
    if len(names) > 1 and names == list(GENERATIONS[-len(names) :]):
        return f"{names[0]} and later"
    return ", ".join(names) or "no GPU that is known"


def serving(
    model_or_plan: Any,
    memory: int | str | None = None,
    context: int | None = None,
    *,
    runtime: str | None = None,
    kv_cache_dtype: str | None = None,
    tensor_parallel_size: int | None = None,
    revision: str | None = None,
    base_model: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
) -> Serving:
    """The memory that a model takes when it is served, and whether it fits. No weight is read.

    Args:
        model_or_plan: a Plan, a Result, a folder, a GGUF file, a Hub id, a loaded model, or what `inspect` returns.
        memory: that of one GPU, such as "24GB".
        context: the tokens of a sequence, prompt and answer together. By default it is the model's longest.
        runtime: what serves it. By default it is the one that the recipe names or the format is for, or else vLLM if
            that loads the model, or else transformers.
        kv_cache_dtype: as the runtime spells it, such as "fp8" or "q8_0". By default a server follows the model's
            `kv_cache_scheme`.
        tensor_parallel_size: the GPUs that share the model, by default as in its recipe.
    """
    memory = None if memory is None else parse_memory(memory)
    context = checked_count(context, "context", 32768)
    ranks = checked_count(tensor_parallel_size, "tensor_parallel_size", 2)
    if runtime is not None:
        require_runtime(runtime)
    access = {"revision": revision, "base_model": base_model, "trust_remote_code": trust_remote_code}
    model, recipe = _opened(model_or_plan, runtime, access)

    named = recipe.runtime if recipe else None
    runtime = runtime or (named if named and named not in model.refusals else model.usual_runtime)
    if ranks is None:
        ranks = (recipe.runtime_setting("tensor_parallel_size") if recipe and runtime in SERVERS else None) or 1
    model.require_loaded_by(runtime, ranks)
    cache_type = checked_cache_type(kv_cache_dtype, runtime)
    if model.steps.cache and runtime in SERVERS:
        cache_type = cache_type or "fp8"

    gpus = model.gpus(runtime)
    context = context or usual_context(model.skeleton)
    weights = Serving(
        model=last_name(model.skeleton.checkpoint.name),
        runtime=runtime,
        tensor_parallel_size=ranks,
        memory=memory,
        context=context,
        weight_bytes=model.weight_bytes(runtime, ranks),
        tensor_parallel_sizes=list(model.tensor_parallel_sizes) if runtime in SERVERS else [],
        native_gpus=list(gpus.native),
        weight_only_gpus=list(gpus.weight_only),
        notices=_notices(model, runtime, context),
    )
    try:
        needs = ServingMemory.of(model.skeleton, runtime, cache_type, ranks)
    except ModelError as error:
        if memory is not None:
            raise ModelError(f"{error} Leave out memory to see the rest.") from None
        return replace(weights, notices=(*weights.notices, Notice("warning", str(error))))
    return _with_cache(weights, needs)


def _with_cache(serving: Serving, needs: ServingMemory) -> Serving:
    weights, context, memory = serving.weight_bytes, serving.context, serving.memory
    cache, needed = needs.cache.bytes_at(context), needs.needed_bytes(weights, context)
    serving = replace(
        serving,
        attention=needs.cache.shape.description(),
        kv_cache_dtype=needs.cache.dtype,
        kv_bytes_per_token=needs.cache.bytes_per_token,
        cache_bytes=cache,
        overhead_bytes=needed - weights - cache,
        needed_bytes=needed,
    )
    if memory is None:
        return serving
    sequences = max(needs.room(memory, context) - weights, 0) // cache if cache else None
    longest = needs.longest_context(weights, memory)
    return replace(serving, fits=needed <= memory, sequences=sequences, longest_context=longest)


def _opened(given: Any, runtime: str | None, access: dict[str, Any]) -> tuple[ServedModel, Recipe | None]:
    """The model, with the recipe that makes it or has made it."""
    if isinstance(given, Plan):
        return ServedModel.of_plan(given), given.recipe
    if isinstance(folder := getattr(given, "folder", None), Path):  # A Result, whose module imports this one.
        access = access | {
            "trust_remote_code": access["trust_remote_code"] or getattr(given, "_trust_remote_code", False)
        }
        given = folder
    info = given if isinstance(given, ModelInfo) else inspect(given, **access)
    checkpoint = info.skeleton.checkpoint
    if runtime in BLOCK_FORMATS and not (info.is_quantized or block_format_of(checkpoint)):
        return ServedModel.of_export(info, BLOCK_FORMATS[runtime]), None
    recipe = None
    if checkpoint.folder and (checkpoint.folder / RECORD).is_file():
        with suppress(WorkbenchError):
            recipe = Recipe.load(checkpoint.folder / RECIPE)
    return ServedModel.of_checkpoint(info), recipe


def _notices(model: ServedModel, runtime: str, context: int) -> tuple[Notice, ...]:
    skeleton, title, notices = model.skeleton, TITLES[runtime], []
    if (limit := skeleton.task.max_positions) and context > limit:
        message = f"The model's config allows {counted(limit, 'token')}. For {context:,}, its positions must be scaled."
        notices.append(Notice("warning", message))
    is_quantized = model.is_packed and any(plan.quantization for plan in model.steps.layers.values())
    if is_quantized and model.expands_in(runtime):
        notices.append(Notice("warning", f"{title} expands packed weights, so there they save disk and not memory."))
    if model.steps.cache and runtime not in SERVERS:
        notices.append(Notice("note", f"Under kv_cache_scheme, {title} rounds the cache but keeps it at full size."))
    if runtime_dtype(skeleton, runtime) != skeleton.dtype:
        notices.append(Notice("note", f"{title} runs this float32 model in 16 bits."))
    if skeleton.task.form.media and skeleton.task.name == "generation" and runtime not in BLOCK_FORMATS:
        message = "The tokens of images and sound count towards the context. Encoding them takes further memory."
        notices.append(Notice("note", message))
    return tuple(notices)
