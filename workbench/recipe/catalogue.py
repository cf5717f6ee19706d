"""Every step that a recipe can have, by name, in the order in which the widget offers them."""

from workbench.recipe import modifiers
from workbench.recipe.modifiers import Modifier

MODIFIERS: dict[str, type[Modifier]] = {
    name: found
    for name, found in vars(modifiers).items()
    if isinstance(found, type) and issubclass(found, Modifier) and "method" in vars(found)
}
"""A class is a step if it names its `method`. The others only hold settings that steps share."""
