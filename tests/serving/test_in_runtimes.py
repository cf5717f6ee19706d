"""The weights and the cache, against what llama.cpp reports and mlx-lm holds."""

import re
from importlib.util import find_spec

import pytest
import torch

import workbench as wb
from benchmarks import llama_cpp
from tests.runs import run
from tests.runtimes.families import checkpoint

pytestmark = pytest.mark.slow
CONTEXT = 2000


def reported(file, context, cache_type):
    """The bytes of the weights and of the cache, from the log of a real load."""
    cache = ["-ctk", cache_type, "-ctv", cache_type, "-fa", "on"]
    settings = ["-c", context, "-n", 1, "-t", 1, "-no-cnv", "--no-warmup", "--no-repack", "--fit", "off", "-v"]
    log = llama_cpp.run("completion", "-m", file, "-p", "a", *cache, *settings)
    sizes = (re.findall(rf"{kind} buffer size = +([\d.]+) MiB", log) for kind in ("model", "(?:KV|RS)"))
    return [sum(map(float, found)) * 2**20 for found in sizes]


@pytest.mark.parametrize(
    ("family", "changes", "cache_type"),
    [
        ("llama3", {}, "f16"),
        ("qwen3_moe", {}, "q4_0"),
        ("gemma3", {}, "q8_0"),
        ("gemma2", {}, "f16"),
        ("mistral", {"sliding_window": 64}, "f16"),
        ("qwen3_5", {}, "f16"),
    ],
)
def test_a_gguf_takes_what_llama_cpp_reports(family, changes, cache_type, tmp_path):
    source = checkpoint(tmp_path / "source", family, **changes)
    file = run(source, "q8_0", tmp_path / "out").folder / "model.gguf"
    weights, cache = reported(file, CONTEXT, cache_type)
    for given in (file, wb.plan(source, "q8_0")):
        serving = wb.serving(given, context=CONTEXT, kv_cache_dtype=cache_type)
        assert serving.weight_bytes == pytest.approx(weights, rel=0.02)
        assert serving.cache_bytes == pytest.approx(cache, rel=0.03)


def test_a_dense_model_is_judged_as_its_export(tmp_path):
    source = checkpoint(tmp_path / "source", "llama3", head_dim=16)
    exported = wb.serving(wb.export(source, tmp_path / "dense.gguf"))
    assert wb.serving(source, runtime="llama.cpp").weight_bytes == pytest.approx(exported.weight_bytes, rel=0.001)
    with pytest.raises(wb.WorkbenchError, match="32 does not divide its heads of 16"):
        wb.serving(tmp_path / "dense.gguf", kv_cache_dtype="q8_0")


@pytest.mark.skipif(not find_spec("mlx_lm"), reason="MLX is not installed")
@pytest.mark.parametrize(("family", "bits"), [("llama3", 4), ("gemma2", None), ("qwen3_5", None)])
def test_mlx_holds_as_much(family, bits, tmp_path):
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_lm.models.cache import make_prompt_cache
    from mlx_lm.utils import load_model

    folder = run(checkpoint(tmp_path / "source", family, torch.bfloat16), "mlx_8bit", tmp_path / "out").folder
    model, _ = load_model(folder)
    model(mx.ones((1, 300), mx.int32), cache=(cache := make_prompt_cache(model)))
    cache = [layer.to_quantized(bits=bits) for layer in cache] if bits else cache
    serving = wb.serving(folder, context=300, kv_cache_dtype=bits and f"int{bits}")
    assert serving.cache_bytes == pytest.approx(sum(layer.nbytes for layer in cache), rel=0.02)
    assert serving.weight_bytes == pytest.approx(sum(x.nbytes for _, x in tree_flatten(model.parameters())), rel=0.01)
