"""`wb.plan` and `wb.oneshot`. The widget, the magic and the command line all come through here."""

import os
from typing import Any

from workbench.api.lifecycle import options_for, plan_run, run
from workbench.api.result import Result
from workbench.engine.events import Listener
from workbench.planning.model_info import ModelInfo, inspect
from workbench.planning.options import parse_options
from workbench.planning.plan import Plan, chosen_recipe
from workbench.planning.resolve import refuse_training
from workbench.recipe.recipe import Recipe
from workbench.storage.adapter import with_base


def plan(model: Any, recipe: Any, *, read_data: bool = True, **keywords: Any) -> Plan:
    """What `oneshot` would do with the same arguments, or `train` if the recipe or a keyword is one for training.

    Reads no weights, and no data unless `read_data`. `model` may also be what `inspect` returns.
    """
    recipe = Recipe.load(recipe)
    keywords = {name: value for name, value in keywords.items() if name not in ("output_dir", "on_event")}
    options = options_for(recipe, keywords)
    recipe = chosen_recipe(recipe, options)
    if not isinstance(model, ModelInfo):
        model = with_base(model, options.base_model)
        model = inspect(model, revision=options.revision, trust_remote_code=options.trust_remote_code)
    return plan_run(model, recipe, options, read_data)


def oneshot(
    model: Any,
    recipe: Any,
    *,
    output_dir: str | os.PathLike[str] | None = None,
    on_event: Listener | None = None,
    **keywords: Any,
) -> Result:
    """Apply `recipe` to a Hub id, a folder or a loaded model, and write a verified checkpoint.

    An id or a folder is streamed block by block, and an adapter is merged into its base on the way. A loaded model is
    compressed in place, unless it has an adapter or bitsandbytes' layers, or the output is GGUF or MLX. If a run ends
    early, the same call goes on from its last finished block.

    Under `torchrun` or `accelerate launch` the ranks share the run, and rank 0 writes it. A rank on a machine that
    cannot see the output gets None.

    Args:
        recipe: a preset's name, a path, YAML text, a Recipe, a modifier or a list of modifiers.
        output_dir: left out, a streamed run goes to ./workbench-runs, and a loaded model's files go with the Result.
            A recipe for llama.cpp also takes the name of a .gguf file.
        on_event: called with each event of the run, in place of the progress bar.
        keywords: `dataset`, `num_calibration_samples`, `max_seq_length`, `batch_size` and the other settings of the
            data; `evaluate`, `tasks`, `overwrite`, `max_shard_size`, `save_compressed`, `sparse_format`, `device`,
            `max_memory`, `resume`, `cache`, `distributed`, `stage`, `effort`, `runtime`, `tensor_parallel_size`,
            `revision`, `base_model` and `trust_remote_code`.
    """
    options = parse_options(keywords)
    recipe = chosen_recipe(recipe, options)
    refuse_training(recipe)
    return run(model, recipe, options, output_dir, on_event)
