"""The Open a checkpoint tab: the tools for any one checkpoint."""

import ipywidgets as widgets

from workbench.ui import markup
from workbench.ui.checkpoints import CheckpointTools
from workbench.ui.controls import (
    button,
    checkbox,
    columns,
    disable_while_busy,
    html,
    job_status,
    panel,
    path_field,
    row,
    show,
)
from workbench.ui.wording import FIELDS, for_the_widget


def checkpoint_page(tools: CheckpointTools) -> widgets.Box:
    checkpoint = path_field("Checkpoint", "A folder or a Hub id")
    dense_folder = path_field("Decompress to", "Its name, with -dense")
    overwrite = checkbox("Overwrite")
    model = path_field("Made from", "The one in its record")
    dataset = path_field("Calibrated on", "The one in its record")
    base = path_field(FIELDS["base_model"], "The one that the adapter names")
    base_row = row(base)

    inspect = button("Inspect", lambda: tools.inspect(checkpoint.value, base.value))
    verify = button("Verify", lambda: tools.verify(checkpoint.value))
    decompress = button(
        "Decompress", lambda: tools.decompress(checkpoint.value, dense_folder.value, overwrite.value, base.value)
    )
    rerun = button("Rerun", lambda: tools.rerun(checkpoint.value, model.value, dataset.value, base.value))
    summaries = html()

    def draw() -> None:
        summaries.value = "".join(map(markup.summary, tools.summaries))

    def draw_base() -> None:
        message = for_the_widget(tools.status.message)
        show(base_row, bool(base.value) or FIELDS["base_model"] in message)

    tools.watch(draw, "summaries")
    tools.watch(draw_base, "status")
    disable_while_busy(tools.state, inspect, verify, decompress, rerun)
    controls = panel(
        "tools",
        row(checkpoint, inspect, verify),
        html(markup.hint("One that Workbench or llm-compressor wrote, a plain model or an adapter.")),
        base_row,
        row(dense_folder, overwrite, decompress),
        row(model, dataset, rerun),
    )
    return columns(controls, panel("findings", job_status(tools), summaries), "wb-checkpoint")
