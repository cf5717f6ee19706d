"""Our GGUF and MLX files against those of llama-quantize and mlx-lm, by size, KL and time.

llama-quantize gets an importance matrix from the tokens that we calibrate on, and llama-perplexity judges both files.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from transformers import AutoTokenizer

import workbench as wb
from benchmarks import llama_cpp, measure, ours, texts
from benchmarks.cases import MODEL
from benchmarks.compression import model_folder
from benchmarks.measure import BenchmarkError, positive
from benchmarks.score import WINDOWS, Scorer, weight_bytes

CASES = ("iq4_nl", "q4_k_m", "q3_k_m", "iq4_nl:best", "q4_k_m:best", "q3_k_m:best", "q4_k_m:fit", "mlx_4bit")
_KINDS = "A preset, alone or with :best, with :fit for a fit of its size, or with :no-data."
Figures = tuple[int, float, dict[str, float]]
"""Bytes, seconds, and the KL on each text."""


class Bench:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self._args, self._folder, self._model = args, folder, model_folder(args.model)
        self._data = args.calibration or texts.fetch_calibration(folder)
        self._texts = args.text or texts.fetch_tests(folder)
        self._peers: dict[tuple[str, bool], Figures] = {}

    def compare(self, case: str) -> tuple[Figures, Figures]:
        """The peer's figures, and ours."""
        preset, _, kind = case.partition(":")
        key, output = (preset, kind != "no-data"), self._folder / case.replace(":", "-")
        if key not in self._peers:
            self._peers[key] = self._by_mlx_lm(preset) if preset.startswith("mlx") else self._by_llama_quantize(*key)
        recipe, seconds = preset, 0.0
        if kind == "no-data":
            recipe = f"QuantizationModifier: {{scheme: {preset}}}"
        elif kind == "fit":
            recipe, runtime = f"{output}.yaml", "mlx" if preset.startswith("mlx") else "llama.cpp"
            words = [
                "fit",
                self._model,
                "--size",
                self._peers[key][0],
                "--runtime",
                runtime,
                "-o",
                recipe,
                "--no-cache",
            ]
            words += [
                "--dataset",
                self._data,
                "--no-shuffle",
                "--samples",
                self._args.samples,
                "--seq-len",
                texts.WINDOW,
            ]
            seconds = measure.run([sys.executable, "-m", "workbench", *words, "--device", "cpu"]).seconds
        settings = {"samples": self._args.samples, "device": "cpu", "dataset": self._data}
        seconds += ours.compress(
            self._model, recipe, output, **settings, effort={"best": "best", "": "default"}.get(kind)
        ).seconds
        judged = (
            self._of_mlx(output, seconds) if preset.startswith("mlx") else self._of_gguf(output / "model.gguf", seconds)
        )
        return self._peers[key], judged

    @cached_property
    def _dense(self) -> tuple[Path, float]:
        """The F16 file, and the time of llama.cpp's converter. Without that, we make the file and count no time."""
        file = self._folder / "f16.gguf"
        if self._args.converter:
            words = [self._args.converter, self._model, "--outtype", "f16", "--outfile", file]
            return file, measure.run([sys.executable, *words]).seconds
        llama_cpp.run("quantize", wb.export(self._model, self._folder / "dense.gguf"), file, "F16")
        return file, 0.0

    @cached_property
    def _importance(self) -> tuple[Path, float]:
        tokenizer, text, file = (
            AutoTokenizer.from_pretrained(self._model),
            self._folder / "rows.txt",
            self._folder / "imatrix.gguf",
        )
        rows = texts.first_samples(self._data, tokenizer, self._args.samples)
        text.write_text(tokenizer.decode([token for row in rows for token in row]), encoding="utf-8")
        words = llama_cpp.command(
            "imatrix", "-m", self._dense[0], "-f", text, "-c", texts.WINDOW, "-o", file, "--no-ppl"
        )
        return file, measure.run(words).seconds

    @cached_property
    def _references(self) -> dict[str, tuple[Path, Path]]:
        """Each text as a plain file, and the F16 file's logits for it."""
        files = {
            text.stem: (self._folder / f"{text.stem}.plain", self._folder / f"{text.stem}.logits")
            for text in self._texts
        }
        for text in self._texts:
            files[text.stem][0].write_text(texts.read(text)[: 20 * texts.WINDOW * self._args.windows], encoding="utf-8")
            llama_cpp.perplexity(self._dense[0], *files[text.stem], self._args.windows)
        return files

    def _by_llama_quantize(self, preset: str, with_data: bool) -> Figures:
        file, (dense, seconds) = self._folder / f"peer-{preset}-{with_data}.gguf", self._dense
        importance = ["--imatrix", self._importance[0]] if with_data else []
        seconds += measure.run(llama_cpp.command("quantize", *importance, dense, file, preset.upper())).seconds
        return self._of_gguf(file, seconds + (self._importance[1] if with_data else 0))

    def _of_gguf(self, file: Path, seconds: float) -> Figures:
        kl = {name: llama_cpp.kl(file, *files, self._args.windows) for name, files in self._references.items()}
        return file.stat().st_size, seconds, kl

    def _by_mlx_lm(self, preset: str) -> Figures:
        folder = self._folder / f"peer-{preset}"
        bits = preset.removeprefix("mlx_").removesuffix("bit")
        return self._of_mlx(folder, _convert(self._model, folder, "-q", "--q-bits", bits))

    def _of_mlx(self, folder: Path, seconds: float) -> Figures:
        """mlx-lm decodes the weights, and stock transformers runs them."""
        _convert(folder, dense := folder.with_name(f"{folder.name}-dense"), "--dequantize")
        return weight_bytes(folder), seconds, self._scorer.kl(dense)

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(str(self._model), self._texts, self._args.windows)


def _convert(source: Path, output: Path, *flags: str) -> float:
    return measure.run(
        [sys.executable, "-m", "mlx_lm", "convert", "--hf-path", source, "--mlx-path", output, *flags]
    ).seconds


def rows(bench: Bench, cases: list[str]) -> Iterator[dict[str, str]]:
    for case in cases:
        (their_size, their_time, their_kl), (size, seconds, kl) = bench.compare(case)
        row = {
            "case": case,
            "MB": f"{size / 1e6:.2f} / {their_size / 1e6:.2f}",
            "seconds": f"{seconds:.0f} / {their_time:.0f}",
        }
        row |= {
            f"KL {name}": f"{kl[name]:.4f} / {other:.4f} ({kl[name] / other:.2f}x)" for name, other in their_kl.items()
        }
        print(json.dumps(row), file=sys.stderr, flush=True)
        yield row


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.runtimes", description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", default=CASES, metavar="CASE", help=_KINDS)
    add("--model", default=MODEL, help="a Hub id or a folder")
    add(
        "--converter", type=Path, metavar="FILE", help="llama.cpp's convert_hf_to_gguf.py, which conda-forge leaves out"
    )
    add("--samples", type=positive, default=64, metavar="N", help="calibration rows")
    add("--calibration", type=Path, metavar="FILE", help="a .txt file (default: WikiText-2's validation split)")
    add("--text", type=Path, nargs="+", action="extend", metavar="FILE", help="default: WikiText-2's and GSM8K's tests")
    add("--windows", type=positive, default=WINDOWS, metavar="N", help="rows scored in each text")
    args = parser.parse_args(argv)
    print(f"{measure.machine()}. Each figure is ours / the peer's.")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            table = list(rows(Bench(args, Path(scratch)), args.cases))
    except (BenchmarkError, OSError, wb.WorkbenchError) as error:
        parser.exit(2, f"{error}\n")
    measure.print_table(list(table[0]), (row.values() for row in table))


if __name__ == "__main__":
    main()
