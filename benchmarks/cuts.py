"""What removing neurons or blocks costs against the plain ways to do so, what distillation wins back, and the speed."""

import argparse
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import workbench as wb
from benchmarks import measure, texts
from benchmarks.cases import MODEL
from benchmarks.compression import model_folder
from benchmarks.measure import ROOT, BenchmarkError, positive
from benchmarks.score import WINDOWS, Scorer

STEPS = {"width": wb.WidthPruningModifier, "depth": wb.DepthPruningModifier}
_LLAMA_BENCH = ROOT / ".venv-peers" / "llama.cpp" / "bin" / "llama-bench"
_PROMPT_TOKENS, _NEW_TOKENS = 512, 32


@torch.no_grad()
def plainly_cut(model: Any, kind: str, shape: Any, rows: torch.Tensor) -> None:
    """Gives a Llama the `shape` of our cut, by the size of its activations or by ShortGPT's block influence."""
    blocks, scores = model.model.layers, dict[int, Any]()

    def see(index: int, module: Any, args: Any, output: Any) -> None:
        if kind == "width":
            scores[index] = scores.get(index, 0) + args[0].float().square().sum((0, 1))
        else:
            scores[index] = (
                scores.get(index, 0) + (1 - torch.cosine_similarity(args[0].float(), output.float(), -1)).sum()
            )

    with ExitStack() as hooks:
        for index, block in enumerate(blocks):
            watched = block.mlp.down_proj if kind == "width" else block
            hooks.enter_context(watched.register_forward_hook(partial(see, index)))
        for batch in rows.split(2):
            model.model(batch, use_cache=False)
    if kind == "depth":
        kept = sorted(sorted(scores, key=scores.__getitem__)[len(blocks) - shape.num_hidden_layers :])
        model.model.layers = torch.nn.ModuleList(blocks[index] for index in kept)
    for index, mlp in enumerate(block.mlp for block in blocks) if kind == "width" else ():
        kept = scores[index].topk(shape.intermediate_size).indices
        for layer, axis in ((mlp.gate_proj, 0), (mlp.up_proj, 0), (mlp.down_proj, 1)):
            layer.weight.data = layer.weight.index_select(axis, kept)
    model.config.num_hidden_layers, model.config.intermediate_size = shape.num_hidden_layers, shape.intermediate_size


def arithmetic(model: Any) -> int:
    """The weights that one token is multiplied by."""
    return sum(module.weight.numel() for module in model.modules() if isinstance(module, torch.nn.Linear))


@torch.no_grad()
def speeds(models: list[Any], repeats: int) -> list[tuple[float, float]]:
    """Tokens a second in stock transformers, of a prompt and of generating. The best of the turns counts."""
    prompt, best = torch.arange(_PROMPT_TOKENS)[None] + 100, [[0.0, 0.0] for _ in models]
    for _ in range(repeats):
        for model, own in zip(models, best, strict=True):
            began = time.perf_counter()
            model(prompt)
            middle = time.perf_counter()
            model.generate(prompt[:, :1], min_new_tokens=_NEW_TOKENS, max_new_tokens=_NEW_TOKENS, do_sample=False)
            own[:] = (
                max(own[0], _PROMPT_TOKENS / (middle - began)),
                max(own[1], _NEW_TOKENS / (time.perf_counter() - middle)),
            )
    return [(prompt_speed, new_speed) for prompt_speed, new_speed in best]


def run(args: argparse.Namespace, scratch: Path) -> None:
    data, source, kept = (
        args.calibration or texts.fetch_calibration(scratch),
        model_folder(args.model),
        args.keep or scratch,
    )
    scorer = Scorer(str(source), args.text or texts.fetch_tests(scratch), args.windows)
    rows = torch.tensor(texts.first_samples(data, AutoTokenizer.from_pretrained(source), args.samples))
    quiet: dict[str, Any] = {"device": "cpu", "evaluate": False, "overwrite": True, "cache": False}

    def tell(label: str, folder: Path, base: dict[str, float] | None = None) -> dict[str, float]:
        kl = scorer.kl(folder)
        print(
            f"{label}:", *(f"{x} {kl[x]:.4f}" + (f" ({kl[x] / base[x]:.2f}x)" if base else "") for x in kl), flush=True
        )
        return kl

    for kind in args.cuts:
        result = wb.oneshot(
            source,
            STEPS[kind](sparsity=0.2),
            dataset=rows,
            output_dir=kept / kind,
            num_calibration_samples=len(rows),
            **quiet,
        )
        original, cut = (AutoModelForCausalLM.from_pretrained(x) for x in (source, result.folder))
        if args.repeats:
            predicted = arithmetic(original) / arithmetic(cut)
            (prompt, new), (cut_prompt, cut_new) = speeds([original, cut], args.repeats)
            measured = f"{cut_prompt / prompt:.3f}x for a prompt and {cut_new / new:.3f}x in generating"
            print(f"{kind}: the arithmetic predicts {predicted:.3f}x. transformers gives {measured}.")
            print(wb.bench(result, runtime="llama.cpp", program=args.llama_bench, repeats=args.repeats), flush=True)
        plainly_cut(original, kind, cut.config, rows)
        original.save_pretrained(scratch / "plain")
        plain = tell(f"{kind}, plainly", scratch / "plain")
        ours = tell(f"{kind}, {result.cuts[0].description}, in {result.seconds:.0f} s", result.folder, plain)
        if args.steps:
            step = wb.LogitDistillationModifier(max_steps=args.steps, ignore=["lm_head"])
            trained = wb.train(
                result.folder, step, dataset=data, max_seq_length=256, output_dir=kept / f"{kind}-distilled", **quiet
            )
            tell(f"{kind}, distilled for {trained.seconds:.0f} s", trained.folder, ours)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cuts", description=__doc__)
    add = parser.add_argument
    add("--model", default=MODEL, help="a Llama, as a Hub id or a folder")
    add("--cuts", nargs="+", choices=list(STEPS), default=list(STEPS))
    add("--steps", type=int, default=700, metavar="N", help="of distillation on 256 tokens; 0 leaves it out")
    add("--repeats", type=int, default=10, metavar="N", help="of each timing; 0 leaves them out")
    add("--llama-bench", default=_LLAMA_BENCH, metavar="PROGRAM")
    add("--samples", type=positive, default=64, metavar="N", help="calibration rows")
    add("--calibration", type=Path, metavar="FILE", help="a .txt file (default: WikiText-2's validation split)")
    add("--text", type=Path, nargs="+", action="extend", metavar="FILE", help="default: WikiText-2's and GSM8K's tests")
    add("--windows", type=positive, default=WINDOWS, metavar="N", help="rows scored in each text")
    add("--keep", type=Path, metavar="DIR", help="keep the checkpoints there")
    args = parser.parse_args(argv)
    print(measure.machine())
    try:
        with tempfile.TemporaryDirectory() as scratch:
            run(args, Path(scratch))
    except (BenchmarkError, OSError, wb.WorkbenchError) as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
