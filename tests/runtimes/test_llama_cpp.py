"""llama.cpp itself reads what we write, and writes what we read."""

import json
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress

import numpy as np
import pytest
import torch
from gguf import GGUFReader
from tokenizers import Tokenizer
from transformers import AutoModelForImageTextToText, AutoTokenizer

import workbench as wb
from benchmarks import llama_cpp
from tests.runs import distance, logits, run, stock
from tests.runtimes.families import AWKWARD, MODELS, checkpoint, rounded, tokenizer, with_tower
from workbench.errors import RecipeError
from workbench.formats.gguf.types import TYPES
from workbench.recipe.schemes import GGUF_MIXES

pytestmark = pytest.mark.slow
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def predicted(file, text=AWKWARD):
    """The ids that llama.cpp makes of a text, as a row, and its logits for the next token."""
    folder = file.with_name(f"{file.name}-logits")
    settings = ("--no-escape", "--ctx-size", 256, "--threads", 1, "--save-logits", "--logits-output-dir", folder)
    llama_cpp.run("debug", "--model", file, "--prompt", text, *settings)
    ids = np.fromfile(folder / f"llamacpp-{file.stem}-tokens.bin", np.int32)
    return torch.from_numpy(ids).long()[None], torch.from_numpy(
        np.fromfile(folder / f"llamacpp-{file.stem}.bin", np.float32)
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def types_in(file):
    return {tensor.name: tensor.tensor_type.name for tensor in GGUFReader(file).tensors}


def own_logits(file, ids):
    return logits(wb.load(file, dtype="float32"), ids)[0, -1]


@pytest.mark.parametrize("name", MODELS)
def test_each_family_has_its_tokens_and_logits_dense_and_quantized(family, name, tmp_path):
    source = family(name)
    dense = wb.export(source, tmp_path / "dense.gguf")
    ids, found = predicted(dense)
    assert ids[0].tolist() == tokenizer(MODELS[name][1])(AWKWARD).input_ids
    assert wb.inspect(dense).tokenizer(AWKWARD).input_ids == ids[0].tolist()
    original = logits(stock(source), ids)[0, -1]
    assert distance(found, original) < 0.006
    assert distance(own_logits(dense, ids), original) < 0.006

    file = run(source, "q3_k_m", tmp_path / "run").folder / "model.gguf"
    file = file.rename(tmp_path / "q3.gguf")

    def agrees(text):
        ids, found = predicted(file, text)
        return distance(found, own_logits(file, ids)) < min(
            0.06, distance(found, logits(stock(source), ids)[0, -1]) / 3
        )

    # llama.cpp rounds the activations to 8 bits, which our decoding does not. That can tip a router at one token.
    assert agrees(AWKWARD) or ("moe" in name and agrees(AWKWARD[:-9]) and agrees(AWKWARD[:-18]))

    llama_cpp.run("quantize", dense, theirs := tmp_path / "theirs.gguf", "Q3_K_M", 1)
    assert types_in(file) == types_in(theirs)
    assert distance(predicted(theirs)[1], own_logits(theirs, ids)) < 0.06


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_a_model_with_a_tower_gives_its_text_model(name, tmp_path):
    source = with_tower(tmp_path / "source", name)
    result = run(source, "q8_0", tmp_path / "run", evaluate=True)
    assert "text model alone" in result.warnings[0]
    assert 0 < result.quality.kl < 1e-3
    ids, found = predicted(result.folder / "model.gguf")
    assert distance(found, logits(stock(source, auto=AutoModelForImageTextToText), ids)[0, -1]) < 0.04


@pytest.mark.parametrize("kind", TYPES)
def test_each_type_gives_the_logits_of_our_decoding(family, kind, tmp_path):
    scheme = {kind: ["re:.*_proj", "Embedding"]}
    file = run(family("llama3"), {"GPTQModifier": {"scheme": scheme}}, tmp_path / "run").folder / "model.gguf"
    assert set(types_in(file).values()) == {kind, "F32"}
    ids, found = predicted(file)
    assert distance(found, own_logits(file, ids)) < 0.04


@pytest.mark.parametrize("width", [256, 96])
def test_the_mixes_are_no_larger_than_llama_quantizes_and_no_worse_without_data(width, tmp_path):
    sizes = {"num_hidden_layers": 16, "hidden_size": width, "head_dim": width // 4, "num_key_value_heads": 1}
    source = checkpoint(tmp_path / "source", "mistral", **sizes)
    dense, info = wb.export(source, tmp_path / "dense.gguf"), wb.inspect(source)
    original = torch.cat([tensor.flatten() for tensor in wb.load(dense, dtype="float32").parameters()])

    def error(file):
        return distance(torch.cat([x.flatten() for x in wb.load(file, dtype="float32").parameters()]), original)

    for mix in GGUF_MIXES:
        llama_cpp.run("quantize", dense, theirs := tmp_path / f"{mix}.gguf", mix, 1)
        ours = run(source, rounded(mix), tmp_path / mix).folder / "model.gguf"
        assert ours.stat().st_size <= theirs.stat().st_size, mix
        assert error(ours) <= error(theirs), mix
        assert wb.plan(info, mix, read_data=False).output_bytes < 1.01 * theirs.stat().st_size, mix


def test_a_split_file_is_read_whole(family, tmp_path):
    whole = wb.export(family("qwen3"), tmp_path / "whole.gguf")
    (parts := tmp_path / "parts").mkdir()
    llama_cpp.run("gguf-split", "--split-max-tensors", 10, whole, parts / "model")
    assert torch.equal(logits(wb.load(parts)), logits(wb.load(whole)))
    (parts / "model-00002-of-00003.gguf").unlink()
    assert "model-00002-of-00003.gguf" in wb.verify(parts / "model-00001-of-00003.gguf").problems[0]


@pytest.mark.hub
def test_smollm2_answers_a_chat_through_the_server_and_stops(tmp_path):
    file, log = run(SMOLLM, "q8_0", tmp_path / "run").folder / "model.gguf", tmp_path / "log"
    words = llama_cpp.command(
        "server", "--model", file, "--host", "127.0.0.1", "--port", port := free_port(), "-c", 512
    )
    messages = [{"role": "user", "content": "What is the capital of France?"}]

    def post(path, **body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode(), headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as reply:
            return json.load(reply)

    with log.open("w") as output, subprocess.Popen(words, stdout=output, stderr=output) as server:
        try:
            answer, deadline = None, time.monotonic() + 120
            while answer is None:
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                with suppress(OSError):
                    answer = post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=100)
                time.sleep(0.2)
            prompt, ids = (
                post("/apply-template", messages=messages)["prompt"],
                post("/tokenize", content=AWKWARD)["tokens"],
            )
        finally:
            server.kill()
    (choice,) = answer["choices"]
    assert "Paris" in choice["message"]["content"] and "<|" not in choice["message"]["content"]
    assert choice["finish_reason"] == "stop"
    own = AutoTokenizer.from_pretrained(SMOLLM)
    assert prompt == own.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert ids == Tokenizer.from_file(str(file.with_name("tokenizer.json"))).encode(AWKWARD).ids


@pytest.mark.parametrize(("name", "blocks"), [("llama3", 4), ("qwen3_moe", 4), ("gemma2", 4), ("smollm3", 8)])
def test_a_cut_model_is_an_ordinary_one(name, blocks, tmp_path):
    source = checkpoint(tmp_path / "source", name, num_hidden_layers=blocks, layer_types=None)
    cuts = wb.DepthPruningModifier(sparsity=0.5) + wb.WidthPruningModifier(sparsity=0.25)
    if "moe" in name:
        cuts += wb.REAPPruningModifier(sparsity=0.25)
    result = run(source, cuts + wb.Recipe.load("q8_0"), tmp_path / "run")
    ids, found = predicted((result.folder / "model.gguf").rename(tmp_path / "cut.gguf"))
    dropped = wb.DepthPruningModifier(drop=result.cuts[-2].removed)
    dense = run(source, [dropped, *cuts.modifiers[1:]], tmp_path / "dense").folder
    assert distance(found, logits(stock(dense), ids)[0, -1]) < 0.06


@pytest.mark.parametrize(("name", "setting"), [("gemma2", "layer_types"), ("smollm3", "no_rope_layers")])
def test_kinds_of_block_in_an_order_that_gguf_cannot_tell_are_refused(name, setting, tmp_path):
    source = checkpoint(tmp_path / "source", name, num_hidden_layers=4, layer_types=None)
    step = wb.DepthPruningModifier(drop=[2])
    with pytest.raises(RecipeError, match="kinds of block to recur"):
        wb.plan(source, step + wb.Recipe.load("q8_0"))
    with pytest.raises(wb.WorkbenchError, match=setting):
        wb.export(run(source, step, tmp_path / "run").folder, tmp_path / "cut.gguf")
