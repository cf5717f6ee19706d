"""Compress a tiny random-weight model of every causal and image-text class of transformers, and judge the results."""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
import traceback
from collections import Counter
from dataclasses import asdict
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from benchmarks.judging import Verdict, Wrong, judge, logits, stock
from benchmarks.masking import judge_cuts
from benchmarks.measure import print_table
from benchmarks.reading import AUTO_CLASSES, read_by_every_class
from benchmarks.shrinking import Unrunnable, Unshrinkable, describe, small_model
from workbench.methods.kernels.choice import kernel_for

FAULTS = ("wrong", "crashed")
OUTCOMES = ("passed", "partial", "refused", "not shrunk", "fails in transformers", *FAULTS)
_MOST_BYTES = 4 * 2**30
_MOST_SECONDS = 240


def classes() -> dict[str, str]:
    """Map each class's name to a model type, preferring its own to any other that uses the class."""
    model_types: dict[str, str] = {}
    for kind, name in (*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items(), *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.items()):
        if name not in model_types or kind == getattr(transformers, name).config_class.model_type:
            model_types[name] = kind
    unlisted = (name for name in dir(transformers) if name.endswith("ForCausalLM") and name not in model_types)
    return model_types | {
        name: getattr(transformers, name).config_class.model_type for name in unlisted if "Auto" not in name
    }


def try_class(name: str, kind: str, folder: Path, cuts: bool = False) -> Verdict:
    model_class, source = getattr(transformers, name), folder / "source"
    try:
        model = small_model(kind, model_class)
    except Unshrinkable as error:
        return Verdict("not shrunk", str(error))
    except Unrunnable as error:
        return Verdict("fails in transformers", str(error))
    try:
        model.save_pretrained(source)
        logits(stock(source, model_class))
    except Exception as error:
        return Verdict("fails in transformers", f"It does not reload what it saves. {describe(error)}")
    try:
        if cuts:
            return judge_cuts(source, model_class, folder)
        if (verdict := judge(source, model_class, folder)).outcome == "refused":
            return verdict
        dense = [f"{name} is saved dense" for name in read_by_every_class(model, folder)]
        return Verdict(verdict.outcome, "; ".join(filter(None, [verdict.detail, *dense])))
    except Wrong as error:
        return Verdict("wrong", str(error))
    except Exception as error:
        traceback.print_exc()
        return Verdict("crashed", describe(error))


def guarded(name: str, kind: str, verbose: bool = False, cuts: bool = False) -> Verdict:
    """Try a class in a child process with limited memory and time."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        child = context.Process(target=_child, args=(name, kind, Path(folder), sender, verbose, cuts))
        child.start()
        sender.close()
        try:
            return receiver.recv() if receiver.poll(_MOST_SECONDS) else Verdict("crashed", "It ran out of time.")
        except EOFError:
            return Verdict("crashed", "Its process died.")
        finally:
            child.kill()
            child.join()


def _child(name: str, kind: str, folder: Path, sender: Connection, verbose: bool, cuts: bool) -> None:
    torch.set_num_threads(1)  # After a fork torch rebuilds its pool, which fails if two threads ask for that at once.
    limit = psutil.Process().memory_info().vms + _MOST_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    if not verbose:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    sender.send(try_class(name, kind, folder, cuts))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="model types or class names; all by default")
    parser.add_argument("--cuts", action="store_true", help="remove experts, blocks and neurons, and quantize nothing")
    parser.add_argument("--json", type=Path, help="write each class's outcome to this file")
    parser.add_argument("--verbose", action="store_true", help="show tracebacks and the libraries' messages")
    arguments = parser.parse_args()
    every = classes()
    if unknown := set(arguments.only) - {*every, *every.values()}:
        parser.error(f"transformers has no causal or image-text class called {', '.join(sorted(unknown))}.")
    chosen = {name: kind for name, kind in every.items() if not arguments.only or {name, kind} & {*arguments.only}}

    torch.set_num_threads(1)  # Thread pools do not survive a fork.
    _import_once()
    verdicts = {}
    for name, kind in chosen.items():
        began = time.monotonic()
        verdicts[name] = verdict = guarded(name, kind, arguments.verbose, arguments.cuts)
        print(f"{verdict.outcome}: {kind} ({time.monotonic() - began:.0f} s) {verdict.detail}", flush=True)
    counts = Counter(verdict.outcome for verdict in verdicts.values())
    print(f"\n{len(verdicts)} classes of transformers {transformers.__version__}\n")
    print_table(["outcome", "classes", "share"], ([o, counts[o], f"{counts[o] / len(verdicts):.1%}"] for o in OUTCOMES))
    if arguments.json:
        arguments.json.write_text(json.dumps({name: asdict(v) for name, v in verdicts.items()}, indent=2) + "\n")
    return int(any(counts[fault] for fault in FAULTS))


def _import_once() -> None:
    """Import and compile before forking, or each child would spend longer on that than on its model."""
    for module in ("pandas", "compressed_tensors", "workbench.api.oneshot", "transformers.modeling_layers"):
        __import__(module)
    for module in ("integrations.compressed_tensors", "models.llama.modeling_llama", "models.auto.tokenization_auto"):
        __import__(f"transformers.{module}")
    for auto in AUTO_CLASSES:
        getattr(transformers, auto)._model_mapping.keys()
    kernel_for(torch.device("cpu"))


if __name__ == "__main__":
    sys.exit(main())
