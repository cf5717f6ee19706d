"""A head that is the embedding table too. Changing either parts them, unless the table is quantized for both."""

from workbench.engine.planning.schemes import Misfit
from workbench.engine.planning.selection import Selection
from workbench.engine.planning.steps import Steps
from workbench.models.layers import Layer
from workbench.recipe.matching import Match
from workbench.recipe.schemes import Scheme


def keep_tie(selection: Selection, steps: Steps, step: int, schemes: dict[Layer, tuple[Match, Scheme]]) -> Layer | None:
    """For a step with `keep_tied`. Returns the head, which the step must then leave to the table."""
    if steps.tied is None:
        selection.note(step, "keep_tied has no effect, since this model's head has weights of its own.", "keep_tied")
        return None
    table, head = steps.tied
    if table not in schemes:
        raise selection.error(step, f"keep_tied needs {table.name} among the targets. Add it, or remove keep_tied.")
    if head in schemes and schemes[head][0] >= Match.REGEX and schemes[head][1] != schemes[table][1]:
        raise selection.error(step, f"with keep_tied, {head.name} has the scheme of {table.name}. Do not target it.")
    if schemes[table][1].output_activations:
        raise Misfit("a tied table can have only its weights quantized. Give it a group of its own.")
    share(steps, table, head)
    return head


def share(steps: Steps, table: Layer, head: Layer) -> None:
    steps.layers[table.name].tied_to, steps.layers[head.name].tied_to = head, table


def check_tie(selection: Selection, steps: Steps) -> None:
    """Once every step is resolved."""
    if steps.tied is None:
        return
    table, head = (steps.layers[layer.name] for layer in steps.tied)
    if table.tied_to and table.quantization and (head.changes or head.quantization):
        message = f"keep_tied cannot hold, because another step changes {head.layer.name}. Remove one of the two."
        raise selection.error(table.quantization.step or 0, message)
