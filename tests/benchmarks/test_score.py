import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from benchmarks import texts
from benchmarks.measure import BenchmarkError
from benchmarks.score import Scorer
from tests.tokenizer import tiny_tokenizer


def test_kl_runs_from_the_base_to_the_checkpoint(write_model, prose):
    base, other = write_model("base"), write_model("other", seed=1)
    rows = torch.tensor(texts.first_samples(prose, tiny_tokenizer(), 2))
    p, q = (
        torch.distributions.Categorical(logits=AutoModelForCausalLM.from_pretrained(name, dtype="float32")(rows).logits)
        for name in (base, other)
    )
    scorer = Scorer(str(base), [prose], windows=2)
    assert scorer.kl(base) == {"prose": 0}
    assert scorer.kl(other)["prose"] == pytest.approx(torch.distributions.kl_divergence(p, q).mean().item(), rel=1e-5)


def test_a_checkpoint_that_does_not_load_whole_gets_no_score(write_model, prose):
    base, other = write_model("base"), write_model("other")
    shard = next(other.glob("model-00002-*"))
    save_file({name: tensor.clone() for name, tensor in load_file(shard).items() if "up_proj" not in name}, shard)
    with pytest.raises(BenchmarkError, match="up_proj"):
        Scorer(str(base), [prose], windows=1).kl(other)
