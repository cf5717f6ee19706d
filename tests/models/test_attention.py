import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from workbench.models import attention
from workbench.models.attention import TiledAttention
from workbench.models.devices import exact_products


@pytest.mark.parametrize(("groups", "length", "scale"), [(2, 128, None), (6, 150, 0.3), (1, 40, None)])
def test_tiled_attention_has_the_values_and_the_gradients_of_torchs(groups, length, scale):
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 6, length, 16), (2, groups, length, 16), (2, groups, length, 8)]
    inputs = [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]
    wanted = scaled_dot_product_attention(*inputs, is_causal=True, scale=scale, enable_gqa=True)
    with TiledAttention():
        found = scaled_dot_product_attention(*inputs, is_causal=True, scale=scale, enable_gqa=True)
    assert "Attention" not in type(found.grad_fn).__name__
    slope = torch.randn(wanted.shape, generator=generator)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs, slope) for x in (found, wanted)), atol=1e-4, rtol=1e-4)


def test_mixed_precision_does_not_round_the_scores():
    inputs = (8 * torch.randn(3, 1, 2, 128, 16, generator=torch.Generator().manual_seed(0))).bfloat16()
    with TiledAttention():
        wanted = scaled_dot_product_attention(*inputs, is_causal=True)
        with torch.autocast("cpu"):
            assert torch.equal(scaled_dot_product_attention(*inputs, is_causal=True), wanted)


@pytest.mark.parametrize(
    ("keys", "settings"), [(8, {}), (8, {"attn_mask": torch.ones(8, 8).triu() > 0}), (12, {"is_causal": True})]
)
def test_any_other_attention_is_left_to_torch(keys, settings, monkeypatch):
    monkeypatch.setattr(attention, "_causal_attention", lambda *_: pytest.fail("It is not plain causal attention."))
    query, key = torch.ones(1, 2, 8, 4), torch.ones(1, 2, keys, 4)
    with TiledAttention():
        assert scaled_dot_product_attention(query, key, key, **settings).shape == query.shape


@pytest.mark.parametrize("shape", [(32, 64, 48), (512, 1536, 576)])
def test_exact_products_are_in_fp32_whichever_library_makes_them(shape):
    generator = torch.Generator().manual_seed(0)
    left, right = torch.randn(shape[:2], generator=generator), torch.randn(shape[1:], generator=generator)
    with exact_products():
        found = left @ right
    assert (found - left.double() @ right.double()).norm() < 1e-5 * found.norm()
