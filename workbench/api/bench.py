"""`wb.bench`: the tokens a second of a checkpoint in llama.cpp or vLLM, beside those of its original."""

import json
import os
import statistics
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Literal

from workbench.api.bench_programs import PROGRAMS, Timing, Trial
from workbench.api.decompress import decompress
from workbench.api.export import export
from workbench.api.result import Result
from workbench.display import Summarised, Summary
from workbench.engine.events import Listener, Progress
from workbench.engine.outputs import last_name, original_of
from workbench.engine.reporter import listening
from workbench.engine.saving import save
from workbench.errors import Notice, WorkbenchError, WorkbenchWarning
from workbench.formats.reading import block_format_of
from workbench.planning.model_info import ModelInfo, inspect, open_model_info
from workbench.planning.runtimes import TITLES
from workbench.planning.served_model import ServedModel
from workbench.planning.serving_memory import checked_count
from workbench.storage.runs import scratch_folder
from workbench.storage.source import gguf_in
from workbench.units import counted


@dataclass(frozen=True)
class Rate:
    """Tokens a second. `samples` has those of each repeat."""

    samples: tuple[float, ...]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.samples)

    @property
    def spread(self) -> float | None:
        """The standard deviation over the repeats, or None if there was only one."""
        return statistics.stdev(self.samples) if len(self.samples) > 1 else None

    def to_dict(self) -> dict[str, Any]:
        return {"mean": self.mean, "spread": self.spread, "samples": list(self.samples)}

    def __str__(self) -> str:
        digits = 0 if self.mean >= 100 else 1 if self.mean >= 10 else 2
        return " ± ".join(f"{figure:,.{digits}f}" for figure in (self.mean, self.spread) if figure is not None)


@dataclass(frozen=True, repr=False, kw_only=True)
class Speed(Summarised):
    """The measured speed of one sequence. The original's figures are None if it was not measured."""

    model: str
    base: str | None
    runtime: str
    version: str
    device: str
    prompt_tokens: int
    new_tokens: int
    prompt: Rate
    generation: Rate
    base_prompt: Rate | None
    base_generation: Rate | None
    notices: tuple[Notice, ...] = ()

    @property
    def prompt_speedup(self) -> float | None:
        return self.prompt.mean / self.base_prompt.mean if self.base_prompt else None

    @property
    def generation_speedup(self) -> float | None:
        return self.generation.mean / self.base_generation.mean if self.base_generation else None

    def facts(self) -> list[tuple[str, str]]:
        """Labels with plain text, in which there is no path."""
        repeats = len(self.prompt.samples)
        return [
            (f"Prompt of {counted(self.prompt_tokens, 'token')}", _beside(self.prompt, self.base_prompt)),
            (f"Generating {counted(self.new_tokens, 'token')}", _beside(self.generation, self.base_generation)),
            *([("Original", self.base)] if self.base else []),
            ("Measured with", f"{TITLES[self.runtime]} {self.version} on {self.device}"),
            ("Repeats", f"{repeats}, with their standard deviation" if repeats > 1 else "1"),
        ]

    def to_dict(self) -> dict[str, Any]:
        plain = {name: value.to_dict() if isinstance(value, Rate) else value for name, value in vars(self).items()}
        speedups = {"prompt_speedup": self.prompt_speedup, "generation_speedup": self.generation_speedup}
        return plain | speedups | {"notices": [str(notice) for notice in self.notices]}

    def summary(self) -> Summary:
        return Summary(f"Speed of {self.model}", self.facts(), self.notices)


def _beside(rate: Rate, original: Rate | None) -> str:
    text = f"{rate} tokens a second"
    if original is None:
        return text
    overlaps = min(rate.samples) <= max(original.samples) and min(original.samples) <= max(rate.samples)
    doubt = " (the repeats overlap)" * overlaps
    return f"{text}, {rate.mean / original.mean:.2f} times the original's {original}{doubt}"


def bench(
    model: Any,
    base: Any = None,
    *,
    runtime: Literal["llama.cpp", "vllm"] | None = None,
    program: str | os.PathLike[str] | None = None,
    prompt_tokens: int | None = None,
    new_tokens: int | None = None,
    repeats: int = 5,
    options: Mapping[str, Any] | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    on_event: Listener | None = None,
) -> Speed:
    """Measure how fast llama.cpp or vLLM reads a prompt and generates, for one sequence of random tokens.

    Args:
        model: a Result, a folder, a GGUF file, a Hub id or a loaded model.
        base: the original to measure beside it, by default the one that its run names. False measures none.
        runtime: by default llama.cpp for GGUF, and vLLM for the rest. For llama.cpp, a model that is not GGUF is
            exported to a scratch folder with its weights as they are.
        program: llama-bench or its folder, if that is not on PATH; or the Python interpreter that has vLLM.
        prompt_tokens, new_tokens: by default 512 and 128, or as many as the model takes.
        options: further settings for both models: llama-bench's long flags, such as {"threads": 4}, or the keywords
            of `vllm.LLM`, such as {"tensor_parallel_size": 2}.
        revision: that of `model` on the Hub.
    """
    counts = {"prompt_tokens": prompt_tokens, "new_tokens": new_tokens, "repeats": repeats}
    for keyword, value in counts.items():
        checked_count(value, keyword, 5 if keyword == "repeats" else 128)
    if runtime not in (None, *PROGRAMS):
        raise WorkbenchError(f"bench cannot measure with runtime={runtime!r}. Use 'llama.cpp' or 'vllm'.")
    options = _checked_options(options)
    model, base = (given.folder if isinstance(given, Result) else given for given in (model, base))
    info = inspect(model, revision=revision, trust_remote_code=trust_remote_code)
    chosen = _runtime_for(info, runtime)
    timer = PROGRAMS[chosen](None if program is None else os.path.expanduser(program))  # noqa: PTH111 (It never raises.)
    if chosen == "vllm" and trust_remote_code:
        options["trust_remote_code"] = True
    trial = _trial(info, prompt_tokens, new_tokens, repeats or 5, options)

    notices: list[Notice] = []
    sources = [(model, revision)]
    if original := _original(info, base, trust_remote_code, notices):
        sources.append(original)
    began, total, done = time.monotonic(), len(sources) * (timer.steps(trial) + 1), count()
    timed: list[tuple[str, Timing]] = []
    with listening(on_event) as listener, scratch_folder("bench") as scratch:

        def step(name: str) -> None:
            listener(Progress("evaluate", min(next(done), total), total, name, time.monotonic() - began))

        for number, (source, source_revision) in enumerate(sources):
            try:
                opened = open_model_info(source, source_revision, trust_remote_code)
                step(name := last_name(opened.skeleton.checkpoint.name))
                files = _files_for(chosen, opened, scratch / f"model-{number}", trust_remote_code)
                vocabulary = opened.skeleton.model.config.get_text_config().vocab_size
                timed.append((name, timer.time(files, vocabulary, trial, scratch, partial(step, name))))
            except WorkbenchError as error:
                if not timed:
                    raise
                # An original that does not fit the card is the usual reason for compressing it.
                notices.append(Notice("warning", f"The original was not measured. {error}"))
        listener(Progress("evaluate", total, total, "", time.monotonic() - began))

    (name, own), (base_name, of_base) = timed[0], timed[1] if len(timed) > 1 else (None, None)
    return Speed(
        model=name,
        base=base_name,
        runtime=chosen,
        version=own.version,
        device=own.device,
        prompt_tokens=trial.prompt_tokens,
        new_tokens=trial.new_tokens,
        prompt=Rate(tuple(own.prompt)),
        generation=Rate(tuple(own.generation)),
        base_prompt=Rate(tuple(of_base.prompt)) if of_base else None,
        base_generation=Rate(tuple(of_base.generation)) if of_base else None,
        notices=tuple(notices),
    )


def _checked_options(options: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps({**({} if options is None else options)})))
    except (TypeError, ValueError):
        raise WorkbenchError("options must be a dict of plain values, such as {'threads': 4}.") from None


def _runtime_for(info: ModelInfo, runtime: str | None) -> str:
    """Raises if the runtime would not generate text with the model."""
    skeleton, block_format = info.skeleton, block_format_of(info.skeleton.checkpoint)
    if skeleton.task.name != "generation":
        raise WorkbenchError(
            f"bench times models that generate text from a decoder. This is for {skeleton.task.title}."
        )
    if runtime is None and block_format and block_format.runtime not in PROGRAMS:
        raise WorkbenchError(
            f"bench measures with llama.cpp and vLLM. Time {block_format.title} with mlx_lm.benchmark."
        )
    runtime = runtime or (block_format.runtime if block_format else "vllm")
    if runtime == "vllm" and (refusal := ServedModel.of_checkpoint(info).refusals.get(runtime)):
        raise WorkbenchError(f"{refusal}. Measure a checkpoint that was made for vLLM or for llama.cpp.")
    return runtime


def _trial(
    info: ModelInfo, prompt_tokens: int | None, new_tokens: int | None, repeats: int, options: dict[str, Any]
) -> Trial:
    """Each of the two tests needs one more position than it has tokens."""
    limit = info.skeleton.task.max_positions
    if limit and max(prompt_tokens or 0, new_tokens or 0) >= limit:
        raise WorkbenchError(f"This model takes {limit:,} tokens. Give prompt_tokens and new_tokens below that.")
    most = limit - 1 if limit else 512
    return Trial(int(prompt_tokens or min(512, most)), int(new_tokens or min(128, most)), int(repeats), options)


def _original(
    info: ModelInfo, base: Any, trust_remote_code: bool, notices: list[Notice]
) -> tuple[Any, str | None] | None:
    """The original with its revision. One that was named must open, and is tried before anything is timed."""
    if base is False:
        return None
    if base is not None:
        inspect(base, trust_remote_code=trust_remote_code)
        return base, None
    if not (original := original_of(info.skeleton.checkpoint)):
        notices.append(Notice("note", "No run names this model's original. Name it with base= to measure both."))
        return None
    try:
        inspect(original.source, revision=original.revision, trust_remote_code=trust_remote_code)
    except WorkbenchError:
        message = f"The original, {last_name(original.name)}, cannot be opened. Name it with base= to measure both."
        notices.append(Notice("warning", message))
        return None
    return original.source, original.revision


def _files_for(runtime: str, info: ModelInfo, folder: Path, trust_remote_code: bool) -> Path:
    """What the runtime is to load. A model that is not in such files already is written to `folder`."""
    checkpoint = info.skeleton.checkpoint
    source: Any = checkpoint.model or checkpoint.source
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", WorkbenchWarning)  # They are about files that nobody keeps.
        if runtime == "llama.cpp":
            own = None if checkpoint.model else gguf_in(checkpoint.folder)
            return own or export(source, folder / "model.gguf")
        if checkpoint.model:
            return save(source, folder)
        return decompress(source, folder, trust_remote_code=trust_remote_code) if checkpoint.merge else Path(source)
