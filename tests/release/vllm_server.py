"""vLLM's OpenAI server on loopback, from an interpreter of its own."""

import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from functools import partial
from urllib.request import ProxyHandler, Request, build_opener

import psutil

_START_SECONDS = 600
_ENVIRONMENT = {
    **dict.fromkeys(("HF_HUB_OFFLINE", "VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "VLLM_CPU_KVCACHE_SPACE"), "1"),
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


class NotServed(Exception):
    """The message is the server's log."""


@contextmanager
def serving(python, folder, log):
    """Yields a function from a text to the log-probability of each of its tokens but the first."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [python, "-m", "vllm.entrypoints.openai.api_server", "--model", folder, "--enforce-eager"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--max-model-len", "512"]
    with log.open("w") as output:
        server = psutil.Popen(command, env=os.environ | _ENVIRONMENT, stdout=output, stderr=subprocess.STDOUT)
    try:
        deadline = time.monotonic() + _START_SECONDS
        while "startup complete" not in log.read_text():
            if server.poll() is not None or time.monotonic() > deadline:
                raise NotServed(log.read_text())
            time.sleep(0.5)
        yield partial(_log_probabilities, port)
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [*server.children(recursive=True), server]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        server.wait()


def _log_probabilities(port, text):
    body = json.dumps({"prompt": text, "max_tokens": 1, "prompt_logprobs": 0}).encode()
    request = Request(f"http://127.0.0.1:{port}/v1/completions", body, {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request, timeout=300) as answer:
        _, *positions = json.load(answer)["choices"][0]["prompt_logprobs"]
    return [token["logprob"] for position in positions for token in position.values()]
