import pytest
from IPython.core.error import UsageError
from transformers import AutoModelForCausalLM

import workbench as wb
from tests.tiny import token_rows
from tests.ui.screen import plotted, text
from workbench.engine.events import LayerResult
from workbench.ui import magic
from workbench.ui.run_log import Recorder

SMALL = "--samples 4 --seq-len 32 --no-evaluate"
YAML = "my_stage:\n  quant_modifiers:\n    GPTQModifier:\n      scheme: W8A16\n      ignore: [lm_head]\n"


@pytest.fixture
def displayed(shell, monkeypatch):
    """Makes the shell a notebook's, and lists the widgets that it shows."""
    shell.kernel, widgets = None, []
    monkeypatch.setattr(magic, "display", widgets.append)
    return widgets


def test_it_writes_what_oneshot_writes_and_binds_the_result(shell, model, here):
    result = shell.run_cell_magic("compress", f"{model} {SMALL} -o 'my model' --as small", YAML)
    assert shell.user_ns["small"] is result
    direct = wb.oneshot(model, YAML, num_calibration_samples=4, max_seq_length=32, evaluate=False)
    assert (here / "my model/model.safetensors").read_bytes() == (direct.folder / "model.safetensors").read_bytes()


def test_a_notebook_gets_the_live_view_and_the_widget_its_run(shell, displayed, model, new_bench):
    shell.run_cell_magic("compress", f"{model} {SMALL} --name 'My run'", "# Four bits.\nw4a16  # The usual.\n")
    (view,) = displayed
    assert "Finished in" in text(view)
    assert len(plotted(view)["layers"]) == 21

    bench = new_bench(model)
    assert bench.selected_run == "My run" and bench.portrait("model.layers.0.mlp.up_proj")
    with pytest.raises(UsageError, match="'My run' is taken"):
        shell.run_cell_magic("compress", f"{model} --name 'My run'", "w4a16")
    assert len(displayed) == 1


def test_the_model_and_the_data_may_be_variables(shell, displayed, model):
    shell.user_ns |= {"net": (net := AutoModelForCausalLM.from_pretrained(model)), "rows": iter(token_rows(5, 16))}
    result = shell.run_cell_magic("compress", "net --dataset rows --no-evaluate", "w4a16")
    assert result.model is net
    assert result.data.tokens == 5 * 16


@pytest.mark.slow
def test_a_recipe_that_trains_is_trained_and_its_teacher_may_be_a_variable(shell, displayed, model):
    shell.user_ns["wise"] = AutoModelForCausalLM.from_pretrained(model)
    recipe = "MagnitudePruningModifier: {sparsity: 0.5}\nLogitDistillationModifier:"
    result = shell.run_cell_magic(
        "compress", f"{model} --teacher wise --max-steps 3 --seq-len 32 --no-evaluate", recipe
    )
    assert [row[1] for row in plotted(displayed[0])["points"][1:]] == pytest.approx(list(result.history.loss[1:]), 1e-4)


@pytest.mark.parametrize(
    ("line", "cell", "message"),
    [
        ("MODEL", YAML.replace("scheme", "sheme"), "4 | sheme: W8A16"),
        ("MODEL", "w4a61", "Did you mean 'w4a16'"),
        ("./nowhere", "w4a16", "There is no folder nowhere"),
        ("", "w4a16", "required: MODEL"),
        ("MODEL --fast", "w4a16", "unrecognized arguments: --fast"),
        ("MODEL --samples many", "w4a16", "invalid int value"),
        ("MODEL --as class", "w4a16", "'class' cannot be one"),
        ("MODEL -o 'open", "w4a16", "No closing quotation"),
    ],
)
def test_a_mistake_is_a_usage_error_before_any_work(shell, displayed, model, here, line, cell, message):
    with pytest.raises(UsageError) as caught:
        shell.run_cell_magic("compress", line.replace("MODEL", model), cell)
    assert message in str(caught.value)
    assert not displayed and not list(here.iterdir())


@pytest.mark.slow
def test_an_interrupt_stops_without_a_traceback_and_the_cell_resumes(
    shell, displayed, model, here, monkeypatch, capsys
):
    class Interrupting(Recorder):
        def __call__(self, event):
            super().__call__(event)
            if isinstance(event, LayerResult) and event.block == 1:
                raise KeyboardInterrupt

    monkeypatch.setattr(magic, "Recorder", Interrupting)
    outcome = shell.run_cell(f"%%compress {model} {SMALL} --as small\nw4a16")
    assert not outcome.success
    assert capsys.readouterr().out.strip().startswith("Stopped. 1 of 3 blocks are finished, and the same call goes on")
    assert "Stopped after" in text(displayed[0])
    assert "small" not in shell.user_ns

    monkeypatch.setattr(magic, "Recorder", Recorder)
    result = shell.run_cell_magic("compress", f"{model} {SMALL}", "w4a16")
    assert "Resumed after 1 of 3" in repr(result) and list(here.glob("workbench-runs/[!.]*")) == [result.folder]


def test_recompress_repeats_a_run_on_data_that_is_a_variable(shell, model):
    shell.user_ns["rows"] = token_rows(5, 16)
    shell.run_cell_magic("compress", f"{model} --dataset rows --no-evaluate -o first", "w4a16")
    with pytest.raises(UsageError, match="--dataset"):
        shell.run_line_magic("recompress", "first")
    shell.run_line_magic("recompress", "first --dataset rows --as again")
    assert shell.user_ns["again"].is_identical and "--model" in shell.find_line_magic("recompress").__doc__


def test_its_help_lists_the_flags(shell):
    assert "--seq-len" in shell.find_cell_magic("compress").__doc__


@pytest.mark.parametrize("name", ["run-{1+1}", "$HOME-$$x", "it's {x} $x }{", "two\nlines {"])
def test_a_copied_cell_passes_its_names_on_as_they_are(shell, new_bench, name, monkeypatch):
    calls = []
    shell.user_ns |= {"x": "evaluated", "HOME": "evaluated"}
    monkeypatch.setitem(vars(wb), "oneshot", lambda model, _, **keywords: calls.append((model, keywords["dataset"])))
    shell.run_cell(new_bench(f"./{name}", "fp8", dataset=f"./{name}.txt").code("magic")).raise_error()
    assert calls == [(f"./{name}", f"./{name}.txt")]
