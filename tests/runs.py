"""Running recipes on tiny models, and reading what they saved with an independent reader."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import workbench as wb
from tests.tiny import token_rows
from workbench.engine.events import LayerResult, Progress
from workbench.recipe.schemes import runtime_of_scheme
from workbench.recipe.sources import presets

PROMPT = torch.tensor([row["input_ids"] for row in token_rows(2, 24, seed=7)])
PACKED_PRESETS = [name for name in presets() if not runtime_of_scheme(name.upper())]
BLOCK_PRESETS = ["q8_0", "q4_k_m", "iq4_nl", "mlx_3bit"]
"""Between them, these have every kind of grid in GGUF and MLX."""


def run(source, recipe, output, **keywords):
    keywords = {"dataset": token_rows(16), "evaluate": False, "device": "cpu", "on_event": [].append, **keywords}
    return wb.oneshot(source, recipe, output_dir=output, **keywords)


def stock(folder, dtype=torch.float32, auto=AutoModelForCausalLM):
    """Loaded whole by transformers alone."""
    model, loading = auto.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"] and not loading["mismatched_keys"]
    return model


@torch.no_grad()
def logits(model, rows=PROMPT):
    return model(rows.to(model.device)).logits.float().cpu()


def stock_weights(folder):
    """The effective weights. transformers unpacks them in its first forward pass."""
    model = stock(folder)
    logits(model)
    return {name: tensor for name, tensor in model.state_dict().items() if name.endswith("weight")}


def distance(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


def has_pattern(weight, zeros, span):
    return bool(((weight.reshape(-1, span) == 0).sum(1) >= zeros).all())


def group(targets=("Linear",), **kinds):
    """`config_groups` with one group."""
    return {"group_0": {"targets": list(targets), **kinds}}


def weights_of(folder):
    """The bytes of every file but the run record, which holds its times."""
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "workbench.json"}


STATIC_RECIPE = wb.SmoothQuantModifier() + wb.GPTQModifier(
    config_groups=group(
        weights={"strategy": "channel"}, input_activations={"strategy": "tensor", "symmetric": False, "observer": "mse"}
    ),
    kv_cache_scheme={"type": "float", "strategy": "tensor"},
    ignore=["lm_head"],
)
"""Its blocks run twice, the second time for the scales of their activations."""


def train(source, recipe, output, **keywords):
    """Ten quick steps, unless told otherwise. None leaves a keyword out."""
    usual = {"dataset": token_rows(44, 24), "evaluate": False, "device": "cpu", "on_event": [].append}
    usual |= {"max_steps": 10, "learning_rate": 1e-3, "per_device_train_batch_size": 4, "mixed_precision": "no"}
    return wb.train(source, recipe, output_dir=output, **usual | keywords)


def launch(module, *words, cwd=None):
    """Run it as two ranks under torchrun, on loopback."""
    launcher = ["torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, "-m", *launcher, "--local-addr=127.0.0.1", "-m", module, *words]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    root = Path(__file__).parents[1]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd or root, env=environment, timeout=600)
    assert done.returncode == 0, done.stderr


def stock_kl(folder, base, rows=PROMPT, dtype=torch.float32):
    wanted, found = (logits(stock(source, dtype), rows).log_softmax(-1) for source in (base, folder))
    return float((wanted.exp() * (wanted - found)).sum(-1).mean())


def in_block(block):
    return lambda event: isinstance(event, LayerResult) and event.block == block


def stop(when, *arguments, **keywords):
    def interrupt(event):
        if when(event):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(*arguments, on_event=interrupt, **keywords)


def finish(*arguments, **keywords):
    """The result, and the blocks that this call worked on."""
    events = []
    result = run(*arguments, on_event=events.append, **keywords)
    return result, [event.done for event in events if isinstance(event, Progress) and event.detail]
