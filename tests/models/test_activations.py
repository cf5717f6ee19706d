import pytest
import torch

import workbench as wb
from tests.models.formats import quantized_checkpoint
from tests.models.loaded import TOKENS, logits, rewrite, stock
from tests.models.tiers import slow_except
from workbench.models.fake_quant import install_hooks


@pytest.mark.parametrize(
    "scheme", slow_except(["w8a8-static", "w8a8-dynamic", "int8-outputs", "kv-cache"], "w8a8-static", "kv-cache")
)
def test_rounding_matters_needs_no_cache_and_lets_gradients_through(scheme, tmp_path):
    model = wb.load(quantized_checkpoint(tmp_path, scheme))
    expected = logits(stock(tmp_path))
    result = model(TOKENS, labels=TOKENS, use_cache=False)
    assert torch.equal(result.logits, expected)
    result.loss.backward()
    assert model.model.layers[0].self_attn.k_proj.weight.grad.any()
    install_hooks(model, [])
    assert not torch.equal(logits(model), expected)


@pytest.mark.parametrize(("scheme", "scale"), [("fp8", "mlp.up_proj.input_scale"), ("kv-cache", "self_attn.v_scale")])
def test_a_missing_scale_is_named(scheme, scale, tmp_path):
    rewrite(quantized_checkpoint(tmp_path, scheme), {f"model.layers.1.{scale}": None})
    with pytest.raises(wb.WorkbenchError, match=f"model.layers.1.{scale} is not in the checkpoint"):
        wb.load(tmp_path)
