"""The compression benchmark's results, as JSON and as tables."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.measure import Machine, mebibytes, print_table
from benchmarks.texts import WINDOW

FP32_NOTE = (
    "bf16 is slow on this CPU, so the peer had the model in fp32. That raises its memory, "
    "and doubles the bytes of what it leaves unpacked."
)


@dataclass(frozen=True)
class Run:
    """`side` is "peer" or one of `cases.SIDES`; `label` is how the tables name it."""

    case: str
    side: str
    label: str
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    weight_bytes: int
    kl: dict[str, float]


@dataclass
class Results:
    machine: Machine
    model: str
    calibration: str
    samples: int
    windows: int
    peer_dtype: str
    runs: list[Run] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        """Replace the file in one step, so that a stop at any moment leaves valid JSON."""
        draft = path.with_name(f"{path.name}.part")
        draft.write_text(json.dumps(asdict(self), indent=2) + "\n", encoding="utf-8")
        draft.replace(path)

    def show(self) -> None:
        if not self.runs:
            return
        print(f"\n{self.model}, calibrated on the first {self.samples} x {WINDOW} tokens of {self.calibration}")
        print(f"On the CPU of: {self.machine}")
        print(f"Times are of the whole process. KL is in nats per token, on {self.windows} x {WINDOW} tokens.\n")
        kl_columns = [f"KL {text}" for text in self.runs[0].kl]
        print_table(["case", "run", "time", "peak RSS", "bytes", *kl_columns], map(_figures, self.runs))
        if ratios := list(self._ratios()):
            print("\nSpeed-up is the peer's time over ours. The rest are ours over the peer's: lower is better.\n")
            print_table(["case", "run", "speed-up", "peak RSS", "bytes", *kl_columns], ratios)
        if self.peer_dtype == "float32" and any(run.side == "peer" for run in self.runs):
            print(f"\n{FP32_NOTE}")

    def _ratios(self) -> Iterator[list[str]]:
        peers = {run.case: run for run in self.runs if run.side == "peer"}
        for run in self.runs:
            if run.side != "peer" and (peer := peers.get(run.case)):
                pairs = [
                    (peer.seconds, run.seconds),
                    (run.peak_bytes, peer.peak_bytes),
                    (run.weight_bytes, peer.weight_bytes),
                    *((run.kl[text], peer.kl[text]) for text in run.kl),
                ]
                yield [run.case, run.label, *(f"{top / bottom:.2f}x" if bottom else "n/a" for top, bottom in pairs)]


def _figures(run: Run) -> list[str]:
    kl = (f"{value:.4f}" for value in run.kl.values())
    return [run.case, run.label, f"{run.seconds:.1f} s", mebibytes(run.peak_bytes), f"{run.weight_bytes:,}", *kl]
