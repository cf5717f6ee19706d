import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import workbench as wb
from tests.tiny import tiny_checkpoint
from workbench import cli

SMALL = ["--samples", "4", "--seq-len", "32"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("cli") / "tiny")


@pytest.fixture(scope="module")
def result(model):
    return wb.oneshot(model, "w4a16", output_dir=model.parent / "w4a16", num_calibration_samples=4, max_seq_length=32)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, and returns its status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        capsys.readouterr()
        try:
            status = cli.main(list(map(str, words)))
        except SystemExit as ended:
            status = ended.code
        return status, *capsys.readouterr()

    return run


def test_compress_writes_what_oneshot_writes(run, model, result):
    status, output, errors = run("compress", model, "--recipe", "w4a16", *SMALL, "-o", "out")
    assert status == 0
    assert f"{result.quality.kl:.4f}" in output
    assert "compress" in errors, "the progress bar"
    assert Path("out/model.safetensors").read_bytes() == (result.folder / "model.safetensors").read_bytes()


@pytest.mark.slow
def test_compress_takes_a_recipe_file_data_and_storage_flags(run, model):
    Path("mine.yaml").write_text(wb.Recipe.load("sparse-2of4").to_yaml())
    Path("rows.jsonl").write_text("".join(json.dumps({"a": "no", "b": f"Row {n}. " * 9}) + "\n" for n in range(20)))
    data = ["--dataset", "rows.jsonl", "--text-column", "b", "--samples", "6", "--batch-size", "2"]
    data += ["--shuffle", "--seed", "1", "--concatenate", "--seq-len", "32"]
    storage = ["--sparse-format", "bitmask", "--max-shard-size", "100kB"]
    assert run("compress", model, "-r", "mine.yaml", *data, *storage, "--no-evaluate", "--device", "cpu")[0] == 0
    (folder,) = Path("workbench-runs").iterdir()
    made = wb.Result(folder)
    assert (made.data.tokens, made.quality) == (6 * 32, None) and made.data.source == "rows.jsonl"
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(shards.values())) > 1 and any(name.endswith("bitmask") for name in shards)


def test_an_output_is_replaced_only_on_request(run, model, result):
    shutil.copytree(result.folder, "out")
    command = ["compress", model, "-r", "fp8", "--no-evaluate", "-o", "out"]
    status, _, errors = run(*command)
    assert status == 2 and "overwrite" in errors
    assert wb.Result("out").recipe == wb.Recipe.load("w4a16")
    assert run(*command, "--overwrite")[0] == 0
    assert wb.Result("out").recipe == wb.Recipe.load("fp8")


def test_plan_prints_the_plan_and_writes_nothing(run, model):
    status, output, _ = run("plan", model, "-r", "w8a16", "--dense")
    assert (status, output) == (0, f"{wb.plan(model, 'w8a16', save_compressed=False)}\n")
    assert "model.layers.1.mlp.down_proj" in run("plan", model, "-r", "w8a16", "--layers")[1]
    assert not list(Path().iterdir())


def test_decompress_writes_the_same_model_dense(run, result):
    assert run("decompress", result.folder, "-o", "dense")[:2] == (0, "Wrote dense\n")
    assert "quantization_config" not in json.loads(Path("dense/config.json").read_text())
    ids = torch.arange(6, 30)[None]
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("dense")(ids).logits, result.model(ids).logits)


def test_verify_tells_a_sound_checkpoint_from_a_truncated_one(run, result):
    shutil.copytree(result.folder, "copy")
    status, output, _ = run("verify", "copy")
    assert status == 0 and "OK" in output
    os.truncate("copy/model.safetensors", result.output_bytes - 100)
    status, output, _ = run("verify", "copy")
    assert status == 1 and "model.safetensors" in output


def test_evaluate_measures_against_the_base(run, model, result):
    Path("text.txt").write_text("Some other text to measure on. " * 100)
    status, output, _ = run("evaluate", result.folder, "--base", model, "--dataset", "text.txt")
    assert (status, output) == (0, f"{wb.evaluate(result.folder, model, 'text.txt')}\n")


@pytest.mark.slow
def test_train_distils_a_compressed_checkpoint(run, result):
    Path("distil.yaml").write_text("LogitDistillationModifier: {}")
    words = ["-r", "distil.yaml", "--max-steps", "3", "--seq-len", "32", "--evaluation-tokens", "64", "-o", "out"]
    assert run("train", result.folder, *words)[0] == 0
    assert wb.Result("out").history.step.max() == 3 and wb.Result("out").output_bytes == result.output_bytes


@pytest.mark.slow
def test_fit_writes_a_recipe_that_compress_runs_and_compare_lists(run, model, result):
    words = ["fit", model, "--size", result.output_bytes, "--runtime", "workbench", *SMALL]
    status, output, errors = run(*words)
    assert status == 0 and "Predicted KL" in errors
    assert run(*words, "-o", "fit.yaml")[0] == 0 and wb.Recipe.load("fit.yaml") == wb.Recipe.load(output)
    assert run(*words, "-o", "fit.yaml")[0] == 2
    assert run("compress", model, "-r", "fit.yaml", *SMALL, "-o", "fitted")[0] == 0
    status, output, _ = run("compare", "fitted", result.folder)
    assert status == 0 and output.index("original") < output.index("* ") < output.index("fitted") < output.index(
        "w4a16"
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required: COMMAND"),
        ("squeeze", "invalid choice"),
        ("compress MODEL", "--recipe"),
        ("compress MODEL -r w4a61", "Did you mean 'w4a16'"),
        ("compress ./nowhere -r w4a16", "There is no folder nowhere"),
        ("compress MODEL -r w4a16 --samples 0", "num_calibration_samples"),
        ("compress MODEL -r w4a16 --dataset ./nothing.txt", "nothing.txt"),
        ("compress MODEL -r w4a16 --device abacus", "abacus"),
        ("compress MODEL -r w4a16 --max-shard-size big", "not a size"),
        ("compress MODEL -r w4a16 --stage encore", "encore"),
        ("compress MODEL -r w4a16 -o MODEL --overwrite", "tiny"),
        ("plan MODEL -r missing.yaml", "missing.yaml"),
        ("plan MODEL -r w4a16 --sparse-format csr", "'bitmask'"),
        ("plan MODEL -r w4a16 --max-memory 1MB", "max_memory"),
        ("fit MODEL", "--size"),
        ("fit MODEL --size 1kB", "smallest possible size"),
        ("compare", "nothing to compare"),
        ("decompress MODEL", "--output-dir"),
        ("decompress ./nowhere -o out", "There is no folder nowhere"),
        ("verify ./nowhere", "There is no folder nowhere"),
        ("evaluate MODEL", "--base"),
        ("evaluate MODEL --base ./nowhere", "There is no folder nowhere"),
    ],
)
def test_a_mistake_is_status_2_and_a_message(run, model, command, message):
    status, output, errors = run(*(model if word == "MODEL" else word for word in command.split()))
    assert (status, output) == (2, "")
    assert message in errors and "Traceback" not in errors
    assert not list(Path().iterdir())


def test_the_process_itself_ends_with_status_2(tmp_path):
    command = [sys.executable, "-m", "workbench", "plan", "model", "-r", "w4a61"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 2
    assert ended.stderr.startswith("workbench: error: ") and ended.stderr.count("\n") == 1


def test_an_interrupt_is_status_130(run, model, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("workbench.engine.reporter.Reporter.layer", interrupt)
    assert run("compress", model, "-r", "fp8", "-o", "out")[0] == 130
    assert not list(Path().iterdir())


@pytest.mark.parametrize("words", [["--help"], ["compress", "--help"], ["--version"]])
def test_help_imports_no_torch(words):
    command = [sys.executable, "-X", "importtime", "-m", "workbench", *words]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert "workbench" in ended.stdout
    assert "workbench.cli" in imported and "pydantic" not in imported and "torch" not in imported


@pytest.fixture
def lab_flags(run, monkeypatch):
    def lab_flags(*words):
        monkeypatch.setattr(os, "execv", lambda _, command: sys.exit(command))
        command = run("lab", *words)[0]
        assert command[:3] == [sys.executable, "-m", "jupyterlab"]
        return command[3:]

    return lab_flags


def test_lab_opens_the_quickstart_and_passes_flags_on(lab_flags):
    root, address, *rest = lab_flags("--no-browser", "--port", "9000")
    assert Path(root.partition("=")[2], address.partition("=/lab/tree/")[2]).is_file()
    assert address.endswith("quickstart.ipynb")
    assert rest == ["--no-browser", "--port", "9000"]


@pytest.mark.parametrize("place", [".", "--notebook-dir=.", "--ServerApp.root_dir=."])
def test_lab_serves_the_place_that_is_named(lab_flags, place):
    assert lab_flags(place) == [place]


@pytest.mark.slow
def test_the_progress_bar_can_be_switched_off(model, tmp_path):
    command = [sys.executable, "-m", "workbench", "compress", model, "-r", "fp8", "--no-evaluate", "-o", tmp_path / "o"]
    ended = subprocess.run(command, env=os.environ | {"TQDM_DISABLE": "1"}, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "%" not in ended.stderr
    assert wb.verify(tmp_path / "o").ok


def test_a_run_has_its_name_in_every_list_until_it_is_deleted(run, model):
    words = ["compress", model, "-r", "fp8", "--evaluation-tokens", "64", "--name"]
    assert "Small one" in run(*words, " Small  one")[1] and "Small one" in run("compare")[1]
    for name, message in (("Small one", "is taken"), ("original", "is taken"), ("", "1 to 60 characters")):
        status, _, errors = run(*words, name)
        assert status == 2 and message in errors
    (result,) = wb.runs()
    result.rename("Größe 8")
    table = wb.compare()
    assert list(table.name) == ["original", "Größe 8"] and table.difference("Größe 8", result.folder.name)
    assert wb.verify(result.folder)
    result.delete()
    assert not list(Path().iterdir())


@pytest.mark.parametrize("flag", ["--max-shard-size", "--max-memory"])
def test_a_small_size_without_a_unit_is_refused(run, model, flag):
    status, _, errors = run("compress", model, "-r", "fp8", flag, "20")
    assert status == 2 and "Write '20GB', '20MB' or '20B'" in errors
