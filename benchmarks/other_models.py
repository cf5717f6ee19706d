"""Real models that see or embed: what calibrating on images gains, and whether the reported figures are true.

Stock transformers judges the first, and sentence-transformers the second.
"""

import argparse
import random
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import workbench as wb
from benchmarks import measure, texts
from benchmarks.measure import BenchmarkError, positive
from workbench.data.media import Attachment, kind_of_value

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUESTIONS = ("Describe this image.", "What is this?", "What colours do you see?", "What could this be used for?")
_NEW_TOKENS, _BATCH, _SENTENCES = 48, 8, 256
_QUIETLY: dict[str, Any] = {"device": "cpu", "evaluate": False, "on_event": lambda _: None}


def _inputs(processor: Any, rows: list[dict[str, Any]]) -> Any:
    chats = [
        [
            {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["question"]}]},
            *([{"role": "assistant", "content": [{"type": "text", "text": row["answer"]}]}] if "answer" in row else []),
        ]
        for row in rows
    ]
    prompts = processor.apply_chat_template(chats, add_generation_prompt="answer" not in rows[0])
    images = [[row["image"]] for row in rows]
    return processor(text=prompts, images=images, padding=True, padding_side="left", return_tensors="pt")


def _answered(model: Any, processor: Any, files: list[Path]) -> list[dict[str, Any]]:
    """Rows of an image, a question and the model's own answer."""
    rows = [
        {"image": Attachment("image", file, file.name).image(), "question": QUESTIONS[place % len(QUESTIONS)]}
        for place, file in enumerate(files)
    ]
    for batch in (rows[start : start + _BATCH] for start in range(0, len(rows), _BATCH)):
        inputs = _inputs(processor, batch)
        written = model.generate(**inputs, max_new_tokens=_NEW_TOKENS, do_sample=False)[:, inputs.input_ids.shape[1] :]
        for row, answer in zip(batch, processor.batch_decode(written, skip_special_tokens=True), strict=True):
            row["answer"] = answer.strip()
    return rows


def _log_probabilities(model: Any, processor: Any, rows: list[dict[str, Any]]) -> torch.Tensor:
    """At the positions that predict text from text."""
    found = []
    for row in rows:
        inputs = _inputs(processor, [row])
        is_text = inputs.input_ids[0] != model.config.image_token_id
        found.append(model(**inputs).logits[0, :-1][is_text[:-1] & is_text[1:]].log_softmax(-1))
    return torch.cat(found)


@torch.no_grad()
def on_images(args: argparse.Namespace, scratch: Path) -> list[list[str]]:
    files = sorted(path for path in args.images.rglob("*") if kind_of_value(path) == "image")
    if len(files) < args.samples + args.held_out:
        raise BenchmarkError(f"{args.images} has {len(files)} images, of {args.samples + args.held_out} needed.")
    files = random.Random(0).sample(files, args.samples + args.held_out)
    processor = AutoProcessor.from_pretrained(args.vision_model, do_image_splitting=False)  # One tile for each image.
    original = AutoModelForImageTextToText.from_pretrained(args.vision_model, dtype=torch.float32)
    rows = _answered(original, processor, files)
    calibration, held_out = rows[: args.samples], rows[args.samples :]
    log_p = _log_probabilities(original, processor, held_out)

    cases = {
        "the images, with their questions and answers": {"dataset": calibration},
        "those questions and answers alone": {"dataset": calibration, "remove_columns": "image"},
        "the built-in text": {},
    }
    table = [["calibrated on", "tokens", "KL on held-out images", "as wb.evaluate reports it"]]
    for number, (name, data) in enumerate(cases.items()):
        result = wb.oneshot(
            args.vision_model, "w4a16", output_dir=scratch / str(number), processor=processor, **data, **_QUIETLY
        )
        compressed = AutoModelForImageTextToText.from_pretrained(result.folder, dtype=torch.float32)
        kl = float((log_p.exp() * (log_p - _log_probabilities(compressed, processor, held_out))).sum(-1).mean())
        reported = ""
        if not number:
            everything: dict[str, Any] = {"processor": processor, "evaluation_tokens": 10**6, "device": "cpu"}
            reported = f"{wb.evaluate(result.folder, args.vision_model, held_out, **everything).kl:.4f}"
        table.append([name, f"{result.data.tokens:,}", f"{kl:.4f}", reported])
    return table


def of_embeddings(args: argparse.Namespace, scratch: Path) -> list[list[str]]:
    from sentence_transformers import SentenceTransformer

    lines = (args.text or texts.fetch_calibration(scratch)).read_text(encoding="utf-8").splitlines()
    held_out = list(dict.fromkeys(line.strip() for line in lines if len(line.split()) > 12))[:_SENTENCES]

    def embedded(model: str | Path) -> torch.Tensor:
        return SentenceTransformer(str(model), device="cpu").encode(held_out, convert_to_tensor=True).double()

    table, before = [["recipe", "MB", "cosine there", "reported cosine", "same neighbours"]], embedded(args.embedder)
    for recipe in ("w8a16", "w4a16"):
        result = wb.oneshot(args.embedder, recipe, output_dir=scratch / recipe, **_QUIETLY)
        cosine = float(torch.cosine_similarity(before, embedded(result.folder)).mean())
        quality = wb.evaluate(result.folder, args.embedder, held_out, device="cpu")
        figures = f"{cosine:.6f}", f"{quality.cosine:.6f}", f"{quality.neighbour_overlap:.1%}"
        table.append([recipe, f"{result.output_bytes / 1e6:.1f}", *figures])
    return table


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.other_models", description=__doc__)
    add = parser.add_argument
    add("--images", type=Path, metavar="DIR", help="a folder of pictures (without it, only embeddings are measured)")
    add("--vision-model", default=VISION_MODEL, metavar="MODEL")
    add("--samples", type=positive, default=64, metavar="N", help="images to calibrate on")
    add("--held-out", type=positive, default=24, metavar="N", help="images to measure on")
    add("--embedder", default=EMBEDDING_MODEL, metavar="MODEL")
    add("--text", type=Path, metavar="FILE", help="paragraphs to embed (default: WikiText-2's validation split)")
    args = parser.parse_args(argv)
    print(measure.machine())
    try:
        with tempfile.TemporaryDirectory() as scratch:
            for part in [of_embeddings, on_images] if args.images else [of_embeddings]:
                header, *rows = part(args, Path(scratch))
                measure.print_table(header, rows)
    except (BenchmarkError, OSError, wb.WorkbenchError) as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
