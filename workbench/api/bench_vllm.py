"""Times one model in vLLM. It runs as a script in the interpreter that has vLLM, which need not have Workbench.

Its arguments are the settings as JSON, and the file to which it writes the speeds.
"""

import json
import random
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import Any


def measure(settings: dict[str, Any]) -> dict[str, Any]:
    vllm = import_module("vllm")
    prompt_tokens, new_tokens = settings["prompt_tokens"], settings["new_tokens"]
    own = {"max_model_len": max(prompt_tokens, new_tokens) + 1, "max_num_seqs": 1, "skip_tokenizer_init": True}
    # With prefix caching, a prompt that came before would not be computed.
    llm = vllm.LLM(settings["model"], **{**own, **settings["options"], "enable_prefix_caching": False})
    draws = random.Random(0)

    def seconds(prompt_length: int, answer_length: int) -> float:
        prompt = {"prompt_token_ids": draws.choices(range(settings["vocabulary"]), k=prompt_length)}
        sampling = vllm.SamplingParams(temperature=0, max_tokens=answer_length, ignore_eos=True, detokenize=False)
        began = time.perf_counter()
        (output,) = llm.generate([prompt], sampling, use_tqdm=False)
        passed = time.perf_counter() - began
        if (made := len(output.outputs[0].token_ids)) != answer_length:
            raise RuntimeError(f"vLLM generated {made} tokens in place of {answer_length}.")
        return passed

    prompt, generation = [], []
    for _ in range(settings["repeats"] + 1):
        prompt.append(prompt_tokens / seconds(prompt_tokens, 1))
        generation.append(new_tokens / seconds(1, new_tokens))
        print(settings["marker"], flush=True)
    device = import_module("vllm.platforms").current_platform.get_device_name()
    # The first round only warms up.
    return {"prompt": prompt[1:], "generation": generation[1:], "version": vllm.__version__, "device": str(device)}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(measure(json.loads(sys.argv[1]))), encoding="utf-8")
