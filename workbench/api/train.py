"""`wb.train`. The widget, the magic and the command line all come through here."""

import os
from typing import Any

from workbench.api.lifecycle import run
from workbench.api.result import Result
from workbench.engine.events import Listener
from workbench.planning.options import parse_training_options
from workbench.planning.plan import chosen_recipe


def train(
    model: Any,
    recipe: Any,
    distill_teacher: Any = None,
    *,
    output_dir: str | os.PathLike[str] | None = None,
    on_event: Listener | None = None,
    **keywords: Any,
) -> Result:
    """Run `recipe` on a Hub id, a folder or a loaded model, stage by stage, and write a verified checkpoint.

    Zeros stay zero and quantized layers stay on their grids. A loaded model gets the new weights once all is done.
    If a run ends early, the same call goes on from its last saved state, to the same result.

    Args:
        recipe: as for `oneshot`. If no stage of it says that it trains, the last one does.
        distill_teacher: a Hub id, a folder or a loaded model, which is never changed. Left out, the model that
            `model` was compressed from, or else `model` as it is given.
        keywords: those of `oneshot`; `max_steps`, `learning_rate`, `blockwise` and the other settings of a step that
            trains, which override the recipe's; `mixed_precision`, `gradient_checkpointing` and `save_steps`.
    """
    options = parse_training_options({**keywords, "distill_teacher": distill_teacher})
    return run(model, chosen_recipe(recipe, options), options, output_dir, on_event)
