"""A tiny model that has learnt some sums, so that its accuracy is neither nothing nor all."""

import json

import torch

from tests.tiny import tiny_model
from tests.tokenizer import tiny_tokenizer
from workbench.api.accuracy import measure_tasks
from workbench.models.adapters.opening import open_source
from workbench.models.as_checkpoint import checkpoint_of

ROWS = [{"prompt": f"{a}+{b}=", "answer": str(a + b)} for a in (1, 2, 3, 4, 10, 11) for b in range(1, 7)]
CHOICES = [
    row | {"choices": [str(int(row["answer"]) + step - index % 3) for step in range(3)], "gold": index % 3}
    for index, row in enumerate(ROWS)
]
CHOICE_ROWS = [{"prompt": row["prompt"], "choices": row["choices"], "answer": "ABC"[row["gold"]]} for row in CHOICES]


def train_adder(folder):
    """It is shown five of every six sums, as chats and as plain text."""
    model, tokenizer = tiny_model(tie_word_embeddings=False), tiny_tokenizer()
    seen = [row for index, row in enumerate(ROWS) if index % 7 != 3]
    texts = [f"<s><|user|>{row['prompt']}</s><|assistant|>{row['answer']}</s>" for row in seen]
    texts += [f"<s>{row['prompt']} {row['answer']}\n\n1" for row in seen]
    batch = tokenizer(texts, add_special_tokens=False, padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    optimizer = torch.optim.Adam(model.parameters(), 4e-3)
    for _ in range(90):
        optimizer.zero_grad()
        model(input_ids=batch["input_ids"], labels=labels).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def measure(tasks, compressed, original, **keywords):
    opened = (checkpoint_of(x) if isinstance(x, torch.nn.Module) else open_source(x) for x in (compressed, original))
    return measure_tasks(tasks, *opened, device="cpu", **keywords)


def measure_one(task, compressed, original, **keywords):
    (result,) = measure(task, compressed, original, **keywords).values()
    return result
