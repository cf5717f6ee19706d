"""The benchmark's texts: fetching the public ones, and cutting a file into rows of tokens."""

import json
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from benchmarks.measure import BenchmarkError

WINDOW = 512


def fetch_calibration(folder: Path) -> Path:
    """WikiText-2's validation split (Merity et al., CC BY-SA), as a file in `folder`."""
    return _wikitext("validation", folder, "--calibration FILE.txt")


def fetch_tests(folder: Path) -> list[Path]:
    """The test splits of WikiText-2 and of GSM8K (Cobbe et al., MIT), as files in `folder`."""
    flag = "--text FILE [FILE ...]"
    wikitext = _wikitext("test", folder, flag)
    gsm8k = folder / "gsm8k-test.jsonl"
    rows = _download("openai/gsm8k", "main", "test", flag)
    lines = (json.dumps({"question": row["question"], "answer": row["answer"]}) + "\n" for row in rows)
    gsm8k.write_text("".join(lines), encoding="utf-8")
    return [wikitext, gsm8k]


def _wikitext(split: str, folder: Path, flag: str) -> Path:
    path = folder / f"wikitext2-{split}.txt"
    rows = _download("Salesforce/wikitext", "wikitext-2-v1", split, flag)
    # The Hub's copy has an empty row wherever the original file has a line of one space.
    path.write_text("".join(row["text"] or " \n" for row in rows), encoding="utf-8")
    return path


def _download(name: str, config: str, split: str, flag: str) -> list[dict[str, str]]:
    import datasets

    try:
        return datasets.load_dataset(name, config, split=split).to_list()
    except Exception as error:  # The Hub's client, its HTTP library and datasets each raise their own kinds.
        raise BenchmarkError(f"Cannot get {name} from the Hub ({error}).\nPass local text with {flag}.") from error


def read(path: Path) -> str:
    """A text file as it is; a .jsonl file as a paragraph for each row, with a line for each field."""
    try:
        text = path.read_text(encoding="utf-8")
        if path.suffix == ".jsonl":
            return "\n\n".join("\n".join(json.loads(line).values()) for line in text.split("\n") if line.strip())
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise BenchmarkError(f"{path} must be UTF-8 text, or JSON lines whose fields are text: {error}") from error
    return text


def first_samples(path: Path, tokenizer: PreTrainedTokenizerBase, count: int) -> list[list[int]]:
    """The file's first `count` x WINDOW tokens, in order."""
    ids = tokenizer(read(path), verbose=False)["input_ids"]
    if len(ids) < count * WINDOW:
        raise BenchmarkError(f"{path} has {len(ids):,} tokens, too few for {count} rows of {WINDOW}.")
    return [ids[start : start + WINDOW] for start in range(0, count * WINDOW, WINDOW)]
