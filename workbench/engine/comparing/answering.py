"""Several models' answers to the same prompts, with one of them loaded at a time."""

import gc
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from workbench.checkpoint.forms import plain_bytes
from workbench.checkpoint.source import open_checkpoint
from workbench.engine.answers import NEW_TOKENS, bytes_to_generate
from workbench.engine.comparing.measuring import files_of
from workbench.engine.generation import checked_prompts, device_map_for, generate
from workbench.engine.loading import load
from workbench.engine.original import Original
from workbench.engine.preview import free_for_models
from workbench.errors import WorkbenchError
from workbench.models.opening import load_tokenizer
from workbench.units import format_size


def answer_in_turn(
    sources: dict[str, Original | Path],
    prompts: Sequence[str],
    device: Any = "auto",
    trust_remote_code: bool = False,
    **settings: Any,
) -> Iterator[tuple[str, list[str]]]:
    prompts = checked_prompts(prompts, settings.get("max_new_tokens", NEW_TOKENS))
    for name, source in sources.items():
        checkpoint = open_checkpoint(folder := files_of(source) if isinstance(source, Original) else source)
        if (needed := bytes_to_generate(plain_bytes(checkpoint))) > (free := free_for_models(device)):
            raise WorkbenchError(
                f"To answer, {name} takes {format_size(needed)}, and {format_size(free)} is free. "
                "wb.preview scores a text at any size."
            )
        model = load(folder, device_map_for(device), trust_remote_code=trust_remote_code)
        tokenizer = load_tokenizer(checkpoint, trust_remote_code)
        yield name, [generate(model, tokenizer, prompt, **settings) for prompt in prompts]
        del model
        gc.collect()
