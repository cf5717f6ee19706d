"""The programs that `wb.bench` times a model with: finding them, running them, and reading what they report."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.processes import Failure
from workbench.units import counted

_LOG_LINES = 200
_MARKER = "workbench: a round is over"
_QUIET_VLLM = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
"""Nothing leaves the machine, unless the user's own environment says otherwise."""


@dataclass(frozen=True)
class Trial:
    """What is timed: a prompt, and apart from that the generation of new tokens, so many times each."""

    prompt_tokens: int
    new_tokens: int
    repeats: int
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Timing:
    """The tokens a second of each repeat."""

    prompt: Sequence[float]
    generation: Sequence[float]
    version: str
    device: str


class Program(ABC):
    title: str

    @abstractmethod
    def steps(self, trial: Trial) -> int:
        """How often `time` calls `on_step`."""

    @abstractmethod
    def time(self, model: Path, vocabulary: int, trial: Trial, scratch: Path, on_step: Callable[[], None]) -> Timing:
        """Raises Failure, with the end of the program's log, if it cannot."""

    def _run(self, command: Sequence[object], on_line: Callable[[str], None], **settings: Any) -> None:
        """The program and its children end with this call, or with this process, even if that is killed."""
        log: deque[str] = deque(maxlen=_LOG_LINES)
        try:
            process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                start_new_session=True,
                **settings,
            )
        except OSError as error:
            raise WorkbenchError(f"Cannot run {command[0]}: {error.strerror}. Name another program.") from None
        # The guard waits for the end of its input, which the system also closes when this process dies.
        script = ["sh", "-c", 'read -r _; kill -s KILL -- "-$0" 2>/dev/null', str(process.pid)]
        with process, subprocess.Popen(script, stdin=subprocess.PIPE, start_new_session=True) as guard:
            threading.Thread(target=_release_after, args=(process, guard), daemon=True).start()
            for line in process.stdout or ():
                log.append(line)
                on_line(line)
            status = process.wait()
        if status:
            raise Failure(f"{self.title} {_how_it_ended(status, log)}", "".join(log))


def _release_after(process: "subprocess.Popen[str]", guard: "subprocess.Popen[bytes]") -> None:
    """A child that outlived the program would keep its output open for ever."""
    process.wait()
    assert guard.stdin
    guard.stdin.close()


def _how_it_ended(status: int, log: Sequence[str]) -> str:
    if status == -signal.SIGKILL:
        return "was killed, most likely because memory ran out. Free some, and try again."
    # The first error is the cause. vLLM's later ones only say that its engine did not start.
    errors = (found[0] for line in log if (found := re.search(r"\b\w*(Error|Exception): .+|\berror\b.+", line)))
    cause = next(errors, None) or "".join(list(log)[-1:]) or f"exit status {status}"
    return f"failed ({cause.strip()[:400]}). Check that it runs this model on this machine, and any options."


class LlamaBench(Program):
    title = "llama-bench"
    _OWN_FLAGS = ("m", "model", "p", "n-prompt", "n", "n-gen", "pg", "r", "repetitions", "o", "output")

    def __init__(self, program: str | None) -> None:
        in_folder = program and shutil.which(self.title, path=program)
        if not (found := in_folder or shutil.which(program or self.title)):
            where = (
                f"{program} is neither llama-bench nor a folder with it" if program else "llama-bench is not on PATH"
            )
            raise WorkbenchError(
                f"{where}. Install llama.cpp, as with `brew install llama.cpp` or `conda install -c conda-forge "
                "llama.cpp`, or name its llama-bench with program= (--program)."
            )
        self._path = Path(found).absolute()

    def steps(self, trial: Trial) -> int:
        return 2 * trial.repeats

    def time(self, model: Path, vocabulary: int, trial: Trial, scratch: Path, on_step: Callable[[], None]) -> Timing:
        tests: list[dict[str, Any]] = []

        def read(line: str) -> None:
            if line.startswith("{"):
                tests.append(json.loads(line))
            elif re.search(r"(prompt|generation) run \d+/", line):
                on_step()

        counts = ["-p", trial.prompt_tokens, "-n", trial.new_tokens, "-r", trial.repeats]
        flags = [*counts, "-o", "jsonl", "--progress", *self._flags(trial.options)]
        # It would take a comma in a folder's name for the start of another model's.
        self._run([self._path, "-m", f"./{model.name}", *flags], read, cwd=model.parent)
        if [bool(test.get("n_gen")) for test in tests] != [False, True]:
            raise WorkbenchError(
                f"{self._path} reported {len(tests)} tests in place of one prompt and one generation. Check that it is "
                "llama-bench, and give each option a single value."
            )
        prompt, generation = tests
        device = prompt["gpu_info"] if prompt["gpu_info"] and prompt["n_gpu_layers"] else None
        device = device or f"{prompt['cpu_info']}, {counted(prompt['n_threads'], 'thread')}"
        version = f"build {prompt['build_number']} ({prompt['build_commit']})"
        return Timing(prompt["samples_ts"], generation["samples_ts"], version, device)

    def _flags(self, options: Mapping[str, Any]) -> list[str]:
        words = []
        for name, value in options.items():
            flag = name.lstrip("-").replace("_", "-")
            if flag in self._OWN_FLAGS:
                raise WorkbenchError(f"The option {name!r} is set by bench itself. Leave it out.")
            words += [f"--{flag}", str(int(value) if isinstance(value, bool) else value)]
        return words


class Vllm(Program):
    title = "vLLM"

    def __init__(self, program: str | None) -> None:
        python = shutil.which(program) if program else sys.executable
        # The widget's worker has its whole import path in PYTHONPATH, which is not for another interpreter.
        self._environment = {
            **_QUIET_VLLM,
            **{x: os.environ[x] for x in os.environ if x != "PYTHONPATH" or not program},
        }
        if not python or not self._has_vllm(python):
            where = f"{program} is no Python interpreter that has vLLM" if program else "vLLM is not installed here"
            raise WorkbenchError(
                f"{where}. Install it in an environment of its own, and name that one's python with program= "
                "(--program). To measure with llama.cpp, compress with a preset such as q4_k_m."
            )
        self._python = python
        # vLLM compiles with the tools that are installed beside it.
        self._environment["PATH"] = os.pathsep.join([str(Path(python).absolute().parent), *os.get_exec_path()])

    def _has_vllm(self, python: str) -> bool:
        """It is not imported, which takes many seconds."""
        code = "import importlib.util as u; print(bool(u.find_spec('vllm')))"
        try:
            asked = subprocess.run(
                [python, "-c", code], stdin=subprocess.DEVNULL, capture_output=True, env=self._environment, timeout=60
            )
        except (OSError, subprocess.TimeoutExpired):
            return False
        return asked.stdout.split()[-1:] == [b"True"]

    def steps(self, trial: Trial) -> int:
        return trial.repeats + 1

    def time(self, model: Path, vocabulary: int, trial: Trial, scratch: Path, on_step: Callable[[], None]) -> Timing:
        # In its own folder, the script would find our modules in place of others of their names.
        script, output = scratch / "bench_vllm.py", scratch / "speeds.json"
        script.write_bytes(files("workbench.api").joinpath(script.name).read_bytes())
        settings = vars(trial) | {"model": str(model), "vocabulary": vocabulary, "marker": _MARKER}
        command = [self._python, script, json.dumps(settings), output]
        self._run(command, lambda line: on_step() if _MARKER in line else None, env=self._environment)
        return Timing(**json.loads(output.read_text(encoding="utf-8")))


PROGRAMS: dict[str, Callable[[str | None], Program]] = {"llama.cpp": LlamaBench, "vllm": Vllm}
"""By runtime. Each takes the program that the user names, and raises if there is none to run."""
