"""However images, sound and pairs are given, the model gets the same samples."""

import base64
import csv
import io
import json
import pickle
import sys

import datasets
import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from torch.utils.data import DataLoader

import workbench as wb
from tests.tasks.models import picture_rows, sentences, sound, sound_rows, text_model
from tests.tasks.test_vision import processed

ROWS = picture_rows(3)


@pytest.fixture(scope="module")
def seeing(llava):
    return wb.inspect(llava)


def samples(model, dataset, **options):
    return wb.plan(model, "w4a16", dataset=dataset, evaluate=False, **options).samples.calibration


def contents(model, dataset, **options):
    return [sample.content for sample in samples(model, dataset, **options)]


def png(image):
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()


def chat(row, part):
    question = {"role": "user", "content": [part, {"type": "text", "text": row["question"]}]}
    return [question, {"role": "assistant", "content": row["answer"]}]


def as_data_url(row):
    url = f"data:image/png;base64,{base64.b64encode(png(row['image'])).decode()}"
    return chat(row, {"type": "image_url", "image_url": {"url": url}})


def as_llava_data(row):
    turns = [{"from": "human", "value": f"<image>\n{row['question']}"}, {"from": "gpt", "value": row["answer"]}]
    return {"id": "a", "image": row["image"], "conversations": turns}


FORMS = {
    "a part": lambda row: {"messages": chat(row, {"type": "image", "image": row["image"]})},
    "a bare chat with a data URL": as_data_url,
    "a marked place": lambda row: {"messages": chat(row, {"type": "image", "text": None}), "images": [row["image"]]},
    "LLaVA's data": as_llava_data,
    "bytes": lambda row: row | {"image": {"bytes": png(row["image"]), "path": "gone.png"}},
    "an array": lambda row: row | {"image": np.asarray(row["image"])},
    "other spellings": lambda row: {"Picture": row["image"], "Question": row["question"], "Answers": [row["answer"]]},
    "a processor's tensors": processed,
    "a processor's lists": lambda row: {name: value.tolist() for name, value in processed(row).items()},
    "those without a batch": lambda row: {name: value[0] for name, value in processed(row).items()},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_row_gives_what_the_processor_does(form, seeing):
    for sample, row in zip(samples(seeing, list(map(FORMS[form], ROWS))), ROWS, strict=True):
        wanted, extras = processed(row), sample.extras.read()
        assert sample.ids.equal(wanted["input_ids"][0])
        assert list(extras) == ["pixel_values"] and extras["pixel_values"].equal(wanted["pixel_values"])


def test_datasets_loaders_and_collators_give_the_same(seeing):
    wanted = contents(seeing, ROWS)
    assert contents(seeing, datasets.Dataset.from_list(ROWS)) == wanted
    assert contents(seeing, DataLoader(ROWS, collate_fn=lambda rows: processed(rows[0]))) == wanted
    assert contents(seeing, ROWS, data_collator=lambda rows: processed(rows[0])) == wanted


@pytest.mark.parametrize("table", ["metadata.jsonl", "train.csv"])
def test_a_table_names_its_images_from_its_own_folder(table, seeing, tmp_path):
    (tmp_path / "images").mkdir()
    rows = []
    for number, row in enumerate(ROWS):
        row["image"].save(tmp_path / "images" / f"{number}.PNG")
        rows.append({"file_name": f"images\\{number}.PNG", "question": row["question"], "answer": row["answer"]})
    with (tmp_path / table).open("w", newline="") as file:
        if table.endswith("csv"):
            csv.writer(file, delimiter=";").writerows([rows[0], *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    assert contents(seeing, tmp_path) == contents(seeing, tmp_path / table) == contents(seeing, ROWS)


def test_a_folder_of_images_takes_their_captions_from_beside_them(seeing, tmp_path):
    for number, row in enumerate(ROWS):
        row["image"].save(tmp_path / f"{number}.png")
    (tmp_path / "0.txt").write_text("A café\n", encoding="utf-16")
    wanted = contents(seeing, [{"image": ROWS[0]["image"], "caption": "A café"}, ROWS[1]["image"], ROWS[2]["image"]])
    assert contents(seeing, tmp_path) == wanted
    assert contents(seeing, [str(tmp_path / "1.png"), str(tmp_path / "2.png")]) == wanted[1:]
    example = wb.plan(seeing, "w4a16", dataset=tmp_path, evaluate=False).data.example
    assert example.endswith("<image>Describe this image.</s><|assistant|>A café</s>")


def test_a_photo_is_turned_upright_and_what_is_transparent_is_white(seeing):
    upright, exif = ROWS[0]["image"], Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(turned := io.BytesIO(), "png", exif=exif)
    given = [{"image": turned.getvalue()}, Image.new("RGBA", (32, 32), (9, 9, 9, 0))]
    assert contents(seeing, given) == contents(seeing, [upright, Image.new("RGB", (32, 32), "white")])


def test_max_seq_length_cuts_the_text_and_never_the_image(seeing):
    (sample,) = samples(seeing, ROWS[:1], max_seq_length=6)
    assert (len(sample), int((sample.ids == 262).sum()), sample.is_cut) == (22, 16, True)


def test_another_rank_gets_the_same_sample(seeing):
    (sample,) = samples(seeing, ROWS[:1])
    copy = pickle.loads(pickle.dumps(sample))
    assert copy.content == sample.content and copy.extras.read()["pixel_values"].equal(
        processed(ROWS[0])["pixel_values"]
    )


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": "gone.png", "text": "a"}, "row 1: there is no file 'gone.png'"),
        ({"image": b"no image", "text": "a"}, r"row 1: its image cannot be read \(cannot identify image file\)"),
        (chat(ROWS[0], {"type": "image", "url": "https://example.invalid/a.png"}), "by its address. Download it"),
        (chat(ROWS[0], {"type": "image"}), "marks a place for an image, but has none"),
        (chat(ROWS[0], {"type": "video", "video": "a.mp4"}), "holds a video"),
        ({"audio": np.zeros(9), "text": "a"}, "holds sound, which this model does not take"),
        ({"image": ROWS[0]["image"], "remark": "what is seen here"}, "cannot tell whether 'remark'"),
        ({"pixel_values": torch.zeros(1, 3, 32, 32), "input_ids": [[9, 9]]}, "no token for its image"),
    ],
)
def test_a_bad_row_is_refused_with_its_cause(row, cause, seeing):
    with pytest.raises(wb.WorkbenchError, match=cause):
        samples(seeing, [row])


def test_a_missing_library_is_named_with_its_command(whisper, monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(wb.WorkbenchError, match=r"need soundfile.*pip install 'compression-workbench\[media\]'"):
        samples(whisper, sound_rows(1))


def test_recordings_at_any_rate_and_with_any_channels_sound_alike(whisper, tmp_path):
    rows, info = sound_rows(2), wb.inspect(whisper)
    soundfile.write(tmp_path / "0.flac", np.stack([sound(0, 44100)] * 2, axis=1), 44100)
    soundfile.write(tmp_path / "1.wav", sound(1, 8000), 8000)
    soundfile.write(tmp_path / "2.wav", sound(2, seconds=2), 16000)
    for number, text in enumerate([*(row["text"] for row in rows), "too long"]):
        (tmp_path / f"{number}.txt").write_text(text)
    plan = wb.plan(info, "w4a16", dataset=tmp_path, evaluate=False)
    assert any("longer than the model hears" in warning for warning in plan.warnings)
    for found, wanted in zip(plan.samples.calibration, samples(info, rows), strict=True):
        first, second = (sample.extras.read()["input_features"] for sample in (found, wanted))
        assert found.ids.equal(wanted.ids) and (first - second).abs().mean() < 0.03

    files = [{"bytes": (tmp_path / name).read_bytes(), "path": name} for name in ("0.flac", "1.wav")]
    table = datasets.Dataset.from_dict({"audio": files, "sentence": [row["text"] for row in rows]})
    assert contents(info, table.cast_column("audio", datasets.Audio())) == contents(info, tmp_path)


def test_each_line_of_a_text_file_is_a_row_for_an_embedding_model(embedder, tmp_path):
    texts, info = sentences(4), wb.inspect(embedder)
    (tmp_path / "lines.txt").write_text("\r\n\r\n".join(texts), newline="")
    pairs = [{"anchor": texts[0], "positive": texts[1]}, {"question": texts[2], "answer": texts[3]}]
    assert contents(info, tmp_path / "lines.txt") == contents(info, pairs) == contents(info, texts)
    (long,) = samples(info, ["word " * 100])
    assert (len(long), long.ids[0], long.ids[-1]) == (32, 1, 2)


def test_a_reranker_s_pair_is_what_its_tokenizer_makes(tmp_path):
    info = wb.inspect(text_model(tmp_path, "bert", "AutoModelForSequenceClassification", num_labels=1))
    wanted = info.tokenizer("rain", "old roofs", return_tensors="pt")
    for row in (["rain", "old roofs"], {"Query": "rain", "Passage": "old roofs", "label": 1}, dict(wanted)):
        (sample,) = samples(info, [row])
        assert sample.ids.equal(wanted.input_ids[0])
        assert sample.extras.read()["token_type_ids"].equal(wanted.token_type_ids)
