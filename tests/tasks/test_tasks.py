"""Embedding models, rerankers, classifiers and encoder-decoders. Each one's usual loader is the judge."""

import pytest
import torch
import transformers
from transformers import AutoFeatureExtractor, AutoTokenizer

import workbench as wb
from tests.runs import finish, in_block, run, stock, stop, train, weights_of
from tests.tasks import models
from tests.tasks.models import sentences, sound_rows, text_model
from workbench.engine.backward import Backward
from workbench.engine.reporter import Reporter
from workbench.models.runner import runner_for
from workbench.models.tasks import Task
from workbench.units import with_interval

TEXTS, HELD_OUT = sentences(48), sentences(24, seed=5)
PAIRS = [{"query": query, "passage": passage} for query, passage in zip(HELD_OUT, sentences(24, seed=6), strict=True)]
BEST = wb.GPTQModifier(scheme="W4A16", ignore=["lm_head"], effort="best")


def kl(wanted, found):
    log_p, log_q = wanted.log_softmax(-1), found.log_softmax(-1)
    return float((log_p.exp() * (log_p - log_q)).sum(-1).mean())


def embeddings(folder, texts):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").encode(
        texts, convert_to_tensor=True, normalize_embeddings=True
    )


@pytest.mark.parametrize(
    ("family", "pooling", "projected", "recipe"),
    [
        ("bert", "mean_tokens", False, "w4a16"),
        ("roberta", "cls_token", True, "w8a8"),
        ("qwen3", "lasttoken", False, "w4a16"),
    ],
)
def test_the_cosine_and_the_neighbours_are_those_of_sentence_transformers(
    family, pooling, projected, recipe, tmp_path, out
):
    source = models.embedder(tmp_path / "source", family, pooling, projected)
    result = run(source, recipe, out, dataset=TEXTS)
    assert bool(result.warnings) == (result.output_bytes > result.source_bytes / 2) == (recipe == "w8a8")
    quality = wb.evaluate(out, source, HELD_OUT)
    before, after = embeddings(source, HELD_OUT), embeddings(out, HELD_OUT)
    noise = 0.1 if recipe == "w8a8" else 0.005  # Padding moves the last bits, and so some activations' codes.
    assert 1 - quality.cosine == pytest.approx(1 - float((before * after).sum(-1).mean()), rel=noise)
    nearest = [[set(row[1:11].tolist()) for row in (x @ x.T).argsort(descending=True)] for x in (before, after)]
    overlap = sum(len(first & second) for first, second in zip(*nearest, strict=True)) / 240
    assert quality.neighbour_overlap == pytest.approx(overlap, abs=0.01) and quality.kl is None


@pytest.mark.hub
@pytest.mark.slow
def test_a_real_embedding_model_loads_in_sentence_transformers(out):
    source = "sentence-transformers/all-MiniLM-L6-v2"
    run(source, "w8a16", out)
    cosine = float((embeddings(source, HELD_OUT) * embeddings(out, HELD_OUT)).sum(-1).mean())
    assert 1 - wb.evaluate(out, source, HELD_OUT).cosine == pytest.approx(1 - cosine, rel=0.02) and cosine > 0.999


def test_embedding_runs_are_recorded_ranked_and_previewed_by_their_cosine(embedder, tmp_path):
    coarse, fine = (run(embedder, x, tmp_path / x, dataset=None, evaluate=True) for x in ("w4a16", "w8a16"))
    assert wb.Result(coarse.folder).quality == coarse.quality and coarse.quality.rows > 100
    assert (
        f"Cosine: {with_interval(coarse.quality.cosine, coarse.quality.cosine_interval)}"
        in (coarse.folder / "README.md").read_text()
    )
    assert "perhaps vLLM" in str(wb.plan(embedder, "w8a16"))
    table = wb.compare([coarse, fine])
    assert list(table.name) == ["original", "w8a16", "w4a16"]
    assert list(table.cosine) == [1, fine.quality.cosine, coarse.quality.cosine]
    assert "Cosine" in table.text() and "Perplexity" not in table.text()
    (answers,) = wb.preview(coarse.folder, embedder, HELD_OUT[0])
    cosine = float((embeddings(embedder, HELD_OUT[0]) * embeddings(coarse.folder, HELD_OUT[0])).sum())
    assert answers.agreement == f"Cosine {cosine:.4f}"


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_a_reranker_keeps_the_order_that_its_cross_encoder_gives(family, tmp_path, out):
    from sentence_transformers import CrossEncoder

    source = text_model(tmp_path / "source", family, "AutoModelForSequenceClassification", num_labels=1)
    result = run(source, "w4a16", out, dataset=TEXTS)
    assert not result.warnings and result.layers.block.notna().all()
    pairs = [tuple(row.values()) for row in PAIRS]
    before, after = (
        CrossEncoder(str(x), device="cpu", max_length=64).predict(
            pairs, activation_fn=torch.nn.Identity(), convert_to_tensor=True
        )
        for x in (source, out)
    )
    quality = wb.evaluate(out, source, PAIRS, max_seq_length=64)
    same = [
        (a > b) == (c > d)
        for i, (a, c) in enumerate(zip(before, after, strict=True))
        for b, d in zip(before[:i], after, strict=False)
    ]
    assert quality.order_agreement == pytest.approx(float(torch.stack(same).float().mean()), abs=0.005)
    assert quality.kl == pytest.approx(kl(*(torch.stack([0 * x, x], -1) for x in (before, after))), rel=0.02)
    shortest = min(range(len(pairs)), key=lambda index: len("".join(pairs[index])))
    assert result.generate(" | ".join(pairs[shortest])) == f"score {after[shortest]:.4g}"


@pytest.mark.parametrize(
    ("family", "auto"),
    [
        ("bert", "AutoModelForSequenceClassification"),
        ("bart", "AutoModelForSequenceClassification"),
        ("roberta", "AutoModelForTokenClassification"),
    ],
)
@torch.no_grad()
def test_a_classifier_s_label_agreement_is_that_of_stock_transformers(family, auto, tmp_path, out):
    source = text_model(tmp_path / "source", family, auto, num_labels=5)
    run(source, "w4a16", out, dataset=[{"text": text, "label": 1} for text in TEXTS])
    tokenizer, loaded = (
        AutoTokenizer.from_pretrained(out),
        [stock(x, auto=getattr(transformers, auto)) for x in (source, out)],
    )
    rows = [tokenizer(text, return_tensors="pt") for text in HELD_OUT]
    before, after = (torch.cat([model(**row).logits.reshape(-1, 5) for row in rows]) for model in loaded)
    quality = wb.evaluate(out, source, HELD_OUT)
    assert quality.top1 == pytest.approx(float((before.argmax(-1) == after.argmax(-1)).float().mean()))
    assert quality.kl == pytest.approx(kl(before, after), rel=0.01) and quality.perplexity is None


@pytest.mark.parametrize("auto", ["AutoModelForMaskedLM", "AutoModelForQuestionAnswering"])
def test_the_other_heads_of_an_encoder_are_measured_and_load(auto, tmp_path, out):
    source = text_model(tmp_path / "source", "bert", auto)
    coarse, fine = (run(source, x, tmp_path / x, dataset=TEXTS, evaluate=True) for x in ("w4a16", "w8a16"))
    assert 0 < 10 * fine.quality.kl < coarse.quality.kl
    stock(coarse.folder, auto=getattr(transformers, auto))


@pytest.mark.parametrize("family", ["t5", "bart"])
@torch.no_grad()
def test_an_encoder_decoder_is_measured_by_its_decoder_and_generates_in_stock_transformers(family, tmp_path, out):
    source = text_model(tmp_path / "source", family, "AutoModelForSeq2SeqLM")
    result = run(source, "w4a16", out, dataset=TEXTS)
    assert set(result.layers.block) == {0, 1, 2, 3} and set(result.layers.method) == {"gptq"}
    tokenizer = AutoTokenizer.from_pretrained(out)
    loaded = [stock(x, auto=transformers.AutoModelForSeq2SeqLM) for x in (source, out)]
    written = loaded[1].generate(**tokenizer(HELD_OUT[0], return_tensors="pt"), max_new_tokens=5, do_sample=False)
    (answers,) = wb.preview(out, source, HELD_OUT[0], max_new_tokens=5)
    assert answers.compressed == tokenizer.decode(written[0], skip_special_tokens=True) and answers.tokens

    rows = [{"source": row["query"], "target": row["passage"]} for row in PAIRS]
    inputs = [tokenizer(row["source"], text_target=row["target"], return_tensors="pt") for row in rows]
    before, after = (torch.cat([model(**row).logits[0] for row in inputs]) for model in loaded)
    assert wb.evaluate(out, source, rows).kl == pytest.approx(kl(before, after), rel=2e-3)


@torch.no_grad()
def test_whisper_is_calibrated_and_measured_on_sound(whisper, tmp_path, out):
    result, held_out = run(whisper, "w4a16", out, dataset=sound_rows(24)), sound_rows(6, seed=3)
    assert set(result.layers.block) == {0, 1, 2, 3}
    features, tokenizer = AutoFeatureExtractor.from_pretrained(out), result.tokenizer
    loaded = [stock(x, auto=transformers.AutoModelForSpeechSeq2Seq) for x in (whisper, out)]
    inputs = [
        features(row["audio"]["array"], sampling_rate=16000, return_tensors="pt")
        | {"decoder_input_ids": tokenizer(f" {row['text']}", return_tensors="pt").input_ids}
        for row in held_out
    ]
    encoded = loaded[1].get_encoder()(inputs[0]["input_features"])  # As `generate` does, before any whole forward.
    before, after = (torch.cat([model(**row).logits[0, :-1] for row in inputs]) for model in loaded)
    quality = wb.evaluate(out, whisper, held_out)
    assert quality.kl == pytest.approx(kl(before, after), rel=2e-3) and encoded[0].isfinite().all()
    assert wb.evaluate(out, whisper, inputs).kl == pytest.approx(quality.kl, rel=2e-4)

    rounded = run(whisper, wb.QuantizationModifier(scheme="W4A16"), tmp_path / "rounded", dataset=None, evaluate=True)
    assert rounded.quality is None and "without speech" in str(rounded)
    assert quality.kl < 0.8 * wb.evaluate(rounded.folder, whisper, held_out).kl
    (answers,) = wb.preview(out, whisper, audio=held_out[0]["audio"], max_new_tokens=4)
    assert len(answers.tokens) == 4


@pytest.mark.parametrize("recipe", ["w4a16", BEST])
@pytest.mark.parametrize("block", [2, 3])
def test_an_encoder_decoder_resumes_in_its_decoder(recipe, block, t5, tmp_path, out):
    whole = run(t5, recipe, tmp_path / "whole", dataset=TEXTS[:6])
    stop(in_block(block), t5, recipe, out, dataset=TEXTS[:6])
    result, blocks = finish(t5, recipe, out, dataset=TEXTS[:6])
    assert blocks[0] == block and weights_of(result.folder) == weights_of(whole.folder)


def test_a_fit_predicts_an_embedding_model_s_cosine_and_loads(embedder, out):
    rows = sentences(96)
    curve = wb.sensitivity(embedder, dataset=rows, on_event=[].append).curve(
        "transformers", widths=[4], effort="default"
    )
    fit = curve.at(curve.space.smallest)
    assert run(embedder, fit.recipe, out, dataset=rows).output_bytes <= fit.bytes and "Predicted 1 – cosine" in str(fit)
    cosine = float((embeddings(embedder, HELD_OUT) * embeddings(out, HELD_OUT)).sum(-1).mean())
    assert 0.5 < (1 - cosine) / fit.kl < 2


def test_gradients_reach_an_encoder_from_every_block_of_its_decoder(t5, tmp_path, monkeypatch):
    """They are what a fit and the best effort weigh its layers by."""
    layer, slope, found = "encoder.block.0.layer.1.DenseReluDense.wo", torch.linspace(-1, 1, 272), []
    monkeypatch.setattr(Task, "random_gradient", lambda _, outputs, draws: slope.expand_as(outputs).clone())
    plan, cpu = wb.plan(t5, "w4a16", dataset=TEXTS[:1]), torch.device("cpu")
    (sample,) = plan.samples.calibration
    with Reporter(None, cpu) as reporter, torch.no_grad():
        backward = Backward(runner_for(plan.skeleton, cpu), [sample], tmp_path / "rows", reporter, range(8))
        backward.to_head()
        for index in (3, 2, 1, 0):
            backward.through(index, {} if index else {layer: lambda *seen: found.append(seen[-1])})

    model, outputs = stock(t5, auto=transformers.AutoModelForSeq2SeqLM), []
    model.get_submodule(layer).register_forward_hook(lambda *seen: outputs.append(seen[-1]))
    logits = model(**sample.extras.read(), decoder_input_ids=sample.ids[None]).logits
    torch.testing.assert_close(tuple(found), torch.autograd.grad((logits * slope).sum(), outputs), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("kind", "blockwise"), [("embedder", False), ("whisper", False), ("t5", True)])
def test_distillation_wins_back_some_damage(kind, blockwise, request, out):
    source, rows = request.getfixturevalue(kind), sound_rows(40) if kind == "whisper" else TEXTS
    recipe = wb.MagnitudePruningModifier(sparsity=0.5) + wb.LogitDistillationModifier(orig_scale=0)
    result = train(source, recipe, out, dataset=rows, blockwise=blockwise, max_steps=5, evaluate=True)
    pruned, trained = (stage.quality.damage for stage in result._record.stages)
    assert trained < 0.95 * pruned


def test_what_cannot_be_done_is_refused_for_its_true_cause(embedder, whisper, tmp_path):
    with pytest.raises(wb.WorkbenchError, match=r"only for models that generate text.* is for text embedding"):
        wb.plan(embedder, "q4_k_m")
    with pytest.raises(wb.WorkbenchError, match="learns only from a teacher"):
        wb.plan(embedder, wb.FineTuningModifier(), dataset=TEXTS)
    with pytest.raises(wb.WorkbenchError, match="hears speech, and the built-in set is text"):
        wb.plan(whisper, "w4a16")
    with pytest.raises(wb.WorkbenchError, match="row 1 has no transcript"):
        wb.plan(whisper, "w4a16", dataset=[{"audio": models.sound(0)}])
    config = transformers.ViTConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    with pytest.raises(wb.WorkbenchError, match="ViTForImageClassification is for a task that cannot be compressed"):
        wb.inspect(tmp_path / "vit")


def test_a_body_without_a_head_is_an_embedding_model(tmp_path):
    source = text_model(tmp_path / "source", "qwen3", "AutoModel")
    assert "text embedding" in str(wb.inspect(source)) and "text embedding" in str(wb.inspect(wb.load(source)))


def test_a_bart_that_was_saved_without_its_head_is_compressed_with_one(tmp_path, out):
    source = text_model(tmp_path / "source", "bart", "AutoModel")
    assert run(source, "w4a16", out, dataset=TEXTS[:8], evaluate=True, evaluation_tokens=64).quality.kl < 0.05
    ids = torch.arange(10, 30)[None]
    wanted, found = (stock(x, auto=transformers.AutoModelForSeq2SeqLM)(ids).logits.detach() for x in (source, out))
    assert 0 < kl(wanted, found) < 0.05


def test_a_checkpoint_from_pretraining_is_compressed_as_its_body(tmp_path, out):
    source = text_model(tmp_path / "source", "bert", "AutoModelForPreTraining")
    run(source, "w8a16", out)
    assert 0.999 < float((embeddings(source, HELD_OUT) * embeddings(out, HELD_OUT)).sum(-1).mean()) < 1
    ids = torch.arange(10, 30)[None]
    wanted, found = (stock(x, auto=transformers.AutoModelForPreTraining)(ids)[0].detach() for x in (source, out))
    assert kl(wanted, found) < 1e-3
