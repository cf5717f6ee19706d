"""The widget asks where the model will run, offers what that runtime reads, and exports a run."""

import pytest

import workbench as wb
from tests.tiny import tiny_checkpoint
from tests.ui.gate import PATIENCE_SECONDS, until
from tests.ui.screen import control, section, settle, text, view

DATA = {"num_calibration_samples": 8, "max_seq_length": 64, "evaluation_tokens": 128}


def offered(bench, label):
    return {option[1] if isinstance(option, tuple) else option for option in control(bench, label).options}


def test_the_runtime_decides_the_presets_and_the_schemes(new_bench, model):
    bench = new_bench(model)
    assert {"w4a16", "q4_k_m", "mlx_4bit"} < offered(bench, "Preset")
    control(bench, "Loaded by").value = "llama.cpp"
    settle(bench)
    assert bench.recipe == wb.Recipe.load("q4_k_m") and bench.plan.runtimes == ["llama.cpp", "workbench"]
    assert offered(bench, "Preset") == {
        "",
        "q8_0",
        "q6_k",
        "q5_k_m",
        "q4_k_m",
        "q4_0",
        "iq4_nl",
        "iq4_xs",
        "q3_k_m",
        "q2_k",
    }
    for label in ("scheme", "Give a scheme"):
        assert "Q5_K" in offered(bench, label) and "W4A16" not in offered(bench, label)

    control(bench, "Loaded by").value = "vllm"
    assert bench.recipe == wb.Recipe.load("w4a16") and offered(bench, "Preset").isdisjoint({"w3a16", "q8_0"})
    bench.steps.set(0, effort="fast")
    bench.configure(runtime="mlx")
    assert bench.recipe.modifiers[0].effort == "fast"  # A recipe of the user's own stays.
    with pytest.raises(wb.WorkbenchError, match="such as mlx_4bit"):
        _ = bench.plan
    assert new_bench(model, runtime="mlx").recipe == wb.Recipe.load("mlx_4bit")


def test_the_layer_map_changes_only_the_chosen_layers_of_a_gguf(new_bench, model):
    bench = new_bench(model, "q4_0")
    before = bench.plan.layers.set_index("name").scheme
    bench.override("model.layers.1.mlp.up_proj", "Q5_1")
    bench.exclude("model.layers.0.mlp.up_proj")
    changes = before.compare(bench.plan.layers.set_index("name").scheme).other.fillna("")
    assert changes.to_dict() == {"model.layers.0.mlp.up_proj": "", "model.layers.1.mlp.up_proj": "Q5_1"}
    bench.exclude("model.embed_tokens")
    assert bench.plan.layers.set_index("name").method["model.embed_tokens"] == ""


@pytest.mark.slow
def test_a_fit_for_llama_cpp_is_run_answered_and_saved_as_a_file(new_bench, model, here):
    bench = new_bench(model, runtime="llama.cpp", **DATA)
    fit = bench.fit(bits=5.5, effort="default")
    bench.run()
    bench.wait(PATIENCE_SECONDS)
    assert bench.result.output_bytes <= fit.bytes and bench.answers[0].compressed
    bench.export("mine.gguf")
    bench.wait(PATIENCE_SECONDS)
    assert (here / "mine.gguf").read_bytes() == (bench.result.folder / "model.gguf").read_bytes()


@pytest.mark.slow
def test_a_run_is_exported_or_told_why_not(new_bench, here):
    bench = new_bench(tiny_checkpoint(here / "source"), "w8a16", **DATA)
    bench.run()
    bench.wait(PATIENCE_SECONDS)
    control(panel := section(view(bench, "Runs", "Save as"), "save"), "Format").value = "gguf"
    until(lambda: "Run the preset q8_0" in text(panel))  # Its scales are float32.
    bench.export("for-mac", "mlx")
    bench.wait(PATIENCE_SECONDS)
    assert "verified it" in text(panel) and "MLX_8BIT" in wb.inspect(here / "for-mac").compression[0]


def test_the_magic_writes_a_gguf_file(shell, model, here):
    shell.run_cell(f"%%compress {model} -o x.gguf --no-evaluate --as result\nq8_0").raise_error()
    assert (here / "x.gguf").stat().st_size == shell.user_ns["result"].output_bytes
