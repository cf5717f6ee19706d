"""As much of vLLM as `wb.bench` uses, at a known speed."""

import json
import sys

import psutil

STAND_IN = '''
import json, os, subprocess, sys, time
from types import SimpleNamespace as SamplingParams

__version__, _now = "0.0.1", [0.0]
time.perf_counter = lambda: _now[0]


class LLM:
    """On its own clock, it takes 1 ms for each token of a quantized model, and 4 ms for one of a dense model."""

    def __init__(self, model, *, enable_prefix_caching, max_model_len, hang=None, most_cost=1, **others):
        assert not enable_prefix_caching and os.environ["VLLM_NO_USAGE_STATS"] == "1"
        self.limit, self.is_cold = max_model_len, True
        self.cost = 0.001 if "quantization_config" in json.load(open(model + "/config.json")) else 0.004
        if self.cost > most_cost:
            raise MemoryError("the card is full")
        if hang:
            child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
            with open(hang + ".partial", "w") as file:
                json.dump([os.getpid(), child.pid], file)
            os.rename(hang + ".partial", hang)
            print("workbench: a round is over", flush=True)
            time.sleep(100)

    def generate(self, prompts, sampling, use_tqdm):
        (tokens,) = (len(prompt["prompt_token_ids"]) for prompt in prompts)
        assert sampling.ignore_eos and tokens + sampling.max_tokens <= self.limit
        _now[0] += self.cost * (tokens + sampling.max_tokens - 1) + self.is_cold
        self.is_cold = False
        return [SamplingParams(outputs=[SamplingParams(token_ids=[0] * sampling.max_tokens)])]
'''


def interpreter(root):
    """Make an interpreter that has the stand-in."""
    (root / "vllm").mkdir()
    (root / "vllm/__init__.py").write_text(STAND_IN)
    (root / "vllm/platforms.py").write_text("class current_platform:\n    get_device_name = lambda: 'a card'\n")
    (python := root / "python").write_text(f'#!/bin/sh\nPYTHONPATH="{root}" exec "{sys.executable}" -S "$@"\n')
    python.chmod(0o755)
    return python


def have_ended(file):
    """Whether the processes are gone whose ids a hanging stand-in has written there."""

    def is_over(process_id):
        try:
            return psutil.Process(process_id).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_over, json.loads(file.read_text())))
