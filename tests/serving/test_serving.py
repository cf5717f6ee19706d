"""What fits a card, from Python and the command line, before a run and after it."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import workbench as wb
from tests.formats import releases
from tests.runs import logits, run, stock
from tests.tiny import tiny_checkpoint, tiny_model, token_rows
from workbench import cli
from workbench.errors import BudgetError

FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor"}
ALL = ["Turing", "Ampere", "Ada", "Hopper", "Blackwell"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "tie_word_embeddings": False}
    return tiny_checkpoint(tmp_path_factory.mktemp("served") / "model", dtype=torch.bfloat16, **sizes)


@pytest.fixture(scope="module")
def info(model):
    return wb.inspect(model)


def planned(info, scheme, **keywords):
    recipe = wb.QuantizationModifier(scheme=scheme) if isinstance(scheme, str) else scheme
    return wb.plan(info, recipe, read_data=False, **keywords)


@pytest.mark.parametrize(
    ("recipe", "keywords"),
    [
        (wb.QuantizationModifier(scheme="W4A16"), {"runtime": "sglang", "tensor_parallel_size": 2}),
        (wb.QuantizationModifier(scheme="FP8_DYNAMIC", kv_cache_scheme=FP8_CACHE), {}),
        (wb.QuantizationModifier(scheme="W8A8"), {"save_compressed": False}),
        (wb.MagnitudePruningModifier(sparsity=0.5), {"sparse_format": "bitmask"}),
        ("mlx_8bit", {}),
    ],
    ids=["int4", "fp8", "dense", "bitmask", "mlx"],
)
def test_a_plan_foretells_its_run(model, recipe, keywords, out):
    before = wb.serving(wb.plan(model, recipe, read_data=False, **keywords), "2GB", 300)
    result = run(model, recipe, out, **keywords)
    for given in (result, out):
        assert replace(wb.serving(given, "2GB", 300), model="model") == before
    assert before.tensor_parallel_size == keywords.get("tensor_parallel_size", 1)
    if before.tensor_parallel_size == 1 and before.runtime != "workbench":
        assert before.weight_bytes == pytest.approx(result.output_bytes, rel=0.04)
    assert str(out.parent) not in f"{before.facts()} {json.dumps(wb.serving(result).to_dict())}"


@pytest.mark.parametrize("family", ["mixtral", "opt"])
def test_a_loaded_model_is_judged_as_it_would_be_saved(family, out):
    result = run(loaded := tiny_model(family, torch.bfloat16), wb.QuantizationModifier(scheme="W4A16"), out)
    assert replace(wb.serving(loaded), model="out") == wb.serving(result)


def test_another_tools_release_stays_packed(out):
    releases.fp8().save(out)
    served, loaded = wb.serving(out), wb.serving(out, runtime="transformers")
    assert served.weight_bytes == loaded.weight_bytes == wb.inspect(out).stored_bytes
    assert served.native_gpus == ALL[3:]


def test_transformers_expands_the_weights(model, out):
    result = run(model, wb.QuantizationModifier(scheme="W4A16"), out)
    logits(loaded := stock(out, torch.bfloat16))
    serving = wb.serving(result, runtime="transformers")
    assert serving.weight_bytes == pytest.approx(sum(x.nbytes for x in loaded.parameters()), rel=0.02)
    assert "expands packed weights" in repr(serving) and wb.serving(result).weight_bytes < serving.weight_bytes / 2


def test_a_server_runs_float32_in_16_bits_and_holds_a_tied_pair_once():
    model = tiny_model()
    parameters = sum(parameter.numel() for parameter in model.parameters())
    served, loaded = wb.serving(model), wb.serving(model, runtime="transformers")
    assert (served.weight_bytes, loaded.weight_bytes) == (2 * parameters, 4 * parameters)
    assert loaded.kv_bytes_per_token == 2 * served.kv_bytes_per_token


def test_the_estimates_agree_at_their_edges(info):
    one = wb.serving(info, context=256)
    assert one.fits is one.sequences is one.longest_context is None
    assert one.needed_bytes == one.weight_bytes + one.cache_bytes + one.overhead_bytes
    enough, short = (wb.serving(info, one.needed_bytes - lack, 256) for lack in (0, 1))
    assert (enough.fits, enough.sequences, enough.longest_context) == (True, 1, 256)
    assert (short.fits, short.sequences, short.longest_context) == (False, 0, 240), "vLLM has blocks of 16 tokens"
    roomy = wb.serving(info, one.needed_bytes + 10 * one.cache_bytes, 256)
    assert (roomy.sequences, roomy.longest_context) == (10, 512), "vLLM leaves 8% of the memory free"
    assert wb.serving(info, "1MB").longest_context == 0
    assert "(estimate)  no, by about" in repr(short) and "fits" in short.to_dict()["estimates"]
    assert wb.serving(info).context == 512 and "allows 512 tokens" in repr(wb.serving(info, context=513))


def test_a_quantized_cache_saves_memory_only_in_a_server(info):
    plan = planned(info, wb.QuantizationModifier(scheme="FP8_DYNAMIC", kv_cache_scheme=FP8_CACHE))
    whole = wb.serving(info).kv_bytes_per_token
    assert wb.serving(plan).kv_bytes_per_token == wb.serving(info, kv_cache_dtype="FP8").kv_bytes_per_token == whole / 2
    assert wb.serving(plan, kv_cache_dtype="bfloat16").kv_bytes_per_token == whole
    assert wb.serving(plan, runtime="transformers").kv_bytes_per_token == whole


def test_ranks_share_the_weights_and_the_heads(info):
    one, two, four = (wb.serving(info, tensor_parallel_size=size) for size in (1, 2, 4))
    assert one.tensor_parallel_sizes == [1, 2, 4]
    assert one.kv_bytes_per_token / 2 == two.kv_bytes_per_token == four.kv_bytes_per_token, "there are two KV heads"
    norms, keys_and_values = 2 * 5 * 128, 2 * 4 * 64 * 128
    assert two.weight_bytes == (one.weight_bytes - norms) / 2 + norms
    assert four.weight_bytes == (one.weight_bytes - norms + keys_and_values) / 4 + norms
    with pytest.raises(wb.WorkbenchError, match=r"128 does not divide\. These sizes work: 1\."):
        wb.serving(planned(info, "W4A16"), tensor_parallel_size=2)


@pytest.mark.parametrize(
    ("scheme", "native", "weight_only"),
    [
        ("W4A16", ALL, []),
        ("W8A8", ALL[:4], []),
        ("FP8_DYNAMIC", ALL[2:], ALL[:2]),
        ("FP8_BLOCK", ALL[3:], ALL[:3]),
        ("NVFP4", ALL[4:], ALL[:4]),
        ("MXFP4", ALL[4:], ALL[1:4]),
        ({"W8A8": ["re:.*mlp.*proj"], "FP8_DYNAMIC": ["re:.*attn.*proj"]}, ALL[2:4], ALL[:2]),
    ],
)
def test_the_gpus_follow_the_schemes(info, scheme, native, weight_only):
    serving = wb.serving(planned(info, wb.QuantizationModifier(scheme=scheme)))
    assert (serving.native_gpus, serving.weight_only_gpus) == (native, weight_only)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"memory": 24}, "has no unit"),
        ({"memory": "lots"}, "is not a size"),
        ({"context": 0}, "whole number above 0"),
        ({"context": "32k"}, "whole number above 0"),
        ({"runtime": "vlm"}, "Did you mean 'vllm'"),
        ({"kv_cache_dtype": "q8_0"}, "not a type of vLLM's cache"),
        ({"runtime": "llama.cpp"}, "reads only its own format, as q4_k_m writes it"),
        ({"runtime": "transformers", "tensor_parallel_size": 2}, "is for vLLM and SGLang"),
    ],
)
def test_a_mistake_is_named(info, keywords, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.serving(planned(info, "W8A16"), **keywords)


def test_a_model_on_the_hub_is_judged_by_its_headers(model, tmp_path, monkeypatch):
    def download(repo, name, **_):
        assert not name.endswith(".safetensors")
        (folder := tmp_path / "snapshots" / "abc").mkdir(parents=True, exist_ok=True)
        return shutil.copyfile(model / name, folder / name)

    stored = load_file(model / "model.safetensors")
    header = SimpleNamespace(tensors={key: SimpleNamespace(dtype="BF16", shape=x.shape) for key, x in stored.items()})
    listing = SimpleNamespace(sha="abc", siblings=[SimpleNamespace(rfilename=file.name) for file in model.iterdir()])
    headers = SimpleNamespace(files_metadata={"model.safetensors": header})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.HfApi.model_info", lambda *_, **__: listing)
    monkeypatch.setattr("huggingface_hub.HfApi.get_safetensors_metadata", lambda *_, **__: headers)
    assert wb.serving("me/model", "2GB") == wb.serving(model, "2GB")


def test_the_command_judges_a_recipe(model, capsys):
    assert cli.main(["serving", str(model), "-r", "fp8", "--memory", "2GB", "--context", "100", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == wb.serving(wb.plan(model, "fp8"), "2GB", 100).to_dict()
    assert cli.main(["serving", str(model), "--kv-cache-dtype", "fp8"]) == 0
    assert "a token in fp8" in capsys.readouterr().out


@pytest.fixture(scope="module")
def sensitivity(model, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("notebook"))
        return wb.sensitivity(model, dataset=token_rows(4), device="cpu", on_event=[].append)


@pytest.mark.parametrize(("runtime", "cache"), [("vllm", None), ("vllm", "fp8"), ("llama.cpp", "q8_0"), ("mlx", None)])
def test_a_fit_for_a_card_fits_it_and_fills_it(info, sensitivity, runtime, cache):
    card = {"context": 400, "kv_cache_dtype": cache}
    dense = wb.serving(info, runtime=runtime, **card)
    memory = dense.needed_bytes - dense.weight_bytes // 2
    fitted = wb.serving(planned(info, wb.fit(sensitivity, memory=memory, runtime=runtime, **card)), memory, **card)
    assert fitted.fits and fitted.runtime == runtime and fitted.weight_bytes > 0.4 * dense.weight_bytes


def test_a_fit_for_too_small_a_card_says_what_would_do(model, info, sensitivity):
    least = planned(info, sensitivity.curve().at(sensitivity.curve().space.smallest).recipe)
    memory = wb.serving(least, context=256).needed_bytes
    with pytest.raises(BudgetError, match=r"A context of up to (\d+) tokens would fit") as refusal:
        wb.fit(model, memory=memory, context=512)
    longest = int(str(refusal.value).split()[-4])
    assert 200 < longest <= 256 and sensitivity.curve().at(memory=memory, context=longest)
    for keywords, message in [
        ({"memory": "2GB", "runtime": "transformers"}, "expands packed weights"),
        ({"memory": "2GB", "bits": 4}, "Give either"),
        ({"bits": 5, "context": 100}, "go with memory"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.fit(model, **keywords)
