"""Compare peak memory and time with the plan's forecast at real sizes, and check resuming after random kills.

The large models have random weights. They are written once into --models, and need 30 GB there.
"""

import argparse
import hashlib
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import workbench as wb
from benchmarks import measure, synthetic, texts
from benchmarks.cases import MODEL
from workbench.cli.flags import flags_for

ROUNDED_TO_4_BITS = "QuantizationModifier: {scheme: W4A16, ignore: [lm_head]}"


@dataclass(frozen=True)
class Case:
    model: str
    """A shape, with its number of blocks if that is not the usual one, or with +fp8 or +lora; or a Hub id."""
    recipe: str
    rows: int | None = None
    max_memory: str | None = None
    evaluation_tokens: int | None = None


CASES = {
    "fp8-8b": Case("8b", "fp8"),
    "rtn-8b": Case("8b", ROUNDED_TO_4_BITS),
    "rtn-of-fp8-8b": Case("8b+fp8", ROUNDED_TO_4_BITS),
    "rtn-of-lora-8b": Case("8b+lora", ROUNDED_TO_4_BITS),
    "measured-8b-2": Case("8b-2", "fp8", evaluation_tokens=1024),
    "gptq-1b-4": Case("1b-4", "w4a16", 8),
    "gptq-1b": Case("1b", "w4a16", 8),
    "gptq-8b-2": Case("8b-2", "w4a16", 8),
    "blocks-8b-2": Case(
        "8b-2", f"{ROUNDED_TO_4_BITS}\nLogitDistillationModifier: {{max_steps: 2, blockwise: true}}", 2
    ),
    "standard": Case(MODEL, "w4a16", 64, "1GiB"),
    "tenfold": Case(MODEL, "w4a16", 640, "1GiB"),
}


def model_of(name: str, models: Path) -> str:
    plain, _, kind = name.partition("+")
    shape, _, blocks = plain.partition("-")
    if shape not in synthetic.SHAPES:
        return name
    if kind == "lora" and not (models / name).exists():
        synthetic.write_adapter(Path(model_of(plain, models)), models / name)
    elif not (models / name).exists():
        synthetic.write(shape, models / name, blocks=int(blocks) if blocks else None, fp8=kind == "fp8")
    return str(models / name)


def keywords_of(case: Case, calibration: Path | None) -> dict[str, object]:
    keywords = {"device": "cpu", "max_memory": case.max_memory, "evaluation_tokens": case.evaluation_tokens}
    keywords |= {"evaluate": bool(case.evaluation_tokens)}
    if case.rows:
        keywords |= {"dataset": calibration, "num_calibration_samples": case.rows, "max_seq_length": 512}
        keywords["shuffle_calibration_samples"] = False
    return {name: value for name, value in keywords.items() if value is not None}


def command_of(model: str, recipe: str, keywords: dict[str, object], output: Path) -> list[str]:
    flags, _ = flags_for({**keywords, "output_dir": output})
    return [sys.executable, "-m", "workbench", "compress", model, "-r", recipe, *flags]


def measured(name: str, models: Path, calibration: Path | None, output: Path) -> list[str]:
    case = CASES[name]
    model, keywords = model_of(case.model, models), keywords_of(case, calibration)
    plan = wb.plan(model, case.recipe, **keywords)
    seconds = plan.seconds
    used = measure.run(command_of(model, case.recipe, keywords, output), env={"TQDM_DISABLE": "1"})
    size = wb.Result(output).output_bytes
    shutil.rmtree(output)
    peak = [measure.mebibytes(used.peak_bytes), f"{plan.peak_bytes / used.peak_bytes - 1:+.0%}"]
    times = [f"{used.seconds:.0f} s", f"{seconds / used.seconds - 1:+.0%}"]
    return [name, f"{plan.data.tokens:,}", *peak, f"{plan.output_bytes / size - 1:+.2%}", *times]


def digest(folder: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.safetensors")))).hexdigest()


def kills(count: int, models: Path, scratch: Path) -> None:
    """Kill `count` runs at random moments, resume each, and compare its weights with an unbroken run's."""
    model, keywords = model_of("tiny-24", models), {"num_calibration_samples": 4, "evaluation_tokens": 512}
    subprocess.run(command_of(model, "w4a16", keywords, scratch / "whole"), check=True, capture_output=True)
    record = json.loads((scratch / "whole" / "workbench.json").read_text())
    span = sum(seconds for phase, seconds in record["phase_seconds"].items() if phase != "prepare")
    moments, same, resumed_after = random.Random(0), 0, []
    while len(resumed_after) < count:
        command = command_of(model, "w4a16", keywords, output := scratch / "killed")
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and not any(scratch.glob(".killed*/weights/*")):
                time.sleep(0.01)
            time.sleep(moments.uniform(0, span))
            process.kill()
        if not output.exists():
            subprocess.run(command, check=True, capture_output=True)
            notes = [notice.message.split() for notice in wb.Result(output).notices]
            resumed_after.append(next((int(words[2]) for words in notes if words[0] == "Resumed"), 0))
            same += digest(output) == digest(scratch / "whole")
        shutil.rmtree(output)
    print(f"{same} of {count} killed runs ended with the same bytes. Of 24 blocks, they kept {sorted(resumed_after)}.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--models", type=Path, help="keeps the models, by shape, such as 8b, 8b+fp8 or 1b-4")
    parser.add_argument("--calibration", type=Path, help="a .txt file (default: WikiText-2's validation split)")
    args = parser.parse_args()
    print(measure.machine())
    if args.models:
        args.models.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.models) as folder:
        scratch, rows, calibration = Path(folder), [], None
        if any(CASES[name].rows for name in args.cases):
            # Twice over, since the split is a little short of the tenfold case.
            text = (args.calibration or texts.fetch_calibration(scratch)).read_text(encoding="utf-8")
            (calibration := scratch / "calibration.txt").write_text(2 * text, encoding="utf-8")
        for name in args.cases:
            rows.append(measured(name, args.models or scratch, calibration, scratch / "output"))
            print(*rows[-1], sep="  ", file=sys.stderr, flush=True)
        measure.print_table(
            ["case", "tokens", "peak RSS", "its forecast", "size forecast", "time", "its forecast"], rows
        )
        if args.kills:
            kills(args.kills, args.models or scratch, scratch)


if __name__ == "__main__":
    main()
