"""What a run would do, without reading any weights."""

from typing import Any

from workbench.engine.options import parse_options, parse_training_options
from workbench.engine.planning.course import make_course
from workbench.engine.planning.plan import Plan, chosen_recipe, make_plan
from workbench.engine.planning.survey import Survey, inspect
from workbench.recipe.legs import is_training
from workbench.recipe.recipe import Recipe


def plan(model: Any, recipe: Any, *, read_data: bool = True, **keywords: Any) -> Plan:
    """What `oneshot` would do with the same arguments, or `train` if the recipe or a keyword is one for training.

    Reads no weights, and no data unless `read_data`. `model` may also be what `inspect` returns.
    """
    recipe = Recipe.load(recipe)
    keywords = {name: value for name, value in keywords.items() if name not in ("output_dir", "on_event")}
    trains = is_training(recipe, keywords)
    options = (parse_training_options if trains else parse_options)(keywords)
    recipe = chosen_recipe(recipe, options)
    if not isinstance(model, Survey):
        model = inspect(model, revision=options.revision, trust_remote_code=options.trust_remote_code)
    return (make_course if trains else make_plan)(model, recipe, options, read_data)
