"""Models answer the user's own tasks. The figures are held against stock transformers, one row at a time."""

import json
import shutil
import weakref

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoModelForSequenceClassification, AutoTokenizer, LlamaForCausalLM

import workbench as wb
from tests.accuracy.sums import CHOICE_ROWS, CHOICES, ROWS, measure, measure_one, write_rows
from tests.runs import stock
from tests.tasks import models
from tests.tiny import tiny_model
from tests.tokenizer import CHAT_TEMPLATE, tiny_tokenizer
from workbench.accuracy.task import Task
from workbench.api import accuracy
from workbench.api.accuracy import require_answerable

UNEVEN = [{"prompt": "word " * count + "?", "answer": "x"} for count in (1, 7, 3, 3, 12)]


def as_chat(prompt):
    return f"<s><|user|>{prompt}</s><|assistant|>"


def stock_answers(model, texts, tokens):
    tokenizer, answers = tiny_tokenizer(), []
    for text in texts:
        ids = tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
        written = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False)[0]
        start = 1 if model.config.is_encoder_decoder else ids.shape[1]
        answers.append(tokenizer.decode(written[start:], skip_special_tokens=True).strip())
    return answers


def answers_of(model, rows, **settings):
    seen = []
    measure(Task(rows, scoring=lambda answer, expected: seen.append(answer) or 1, **settings), model, model)
    return seen


def prompts_given(model, task, monkeypatch):
    prompts, generate = [], LlamaForCausalLM.generate

    def spy(self, input_ids, **settings):
        prompts.extend(tiny_tokenizer().batch_decode(input_ids))
        return generate(self, input_ids, **settings)

    monkeypatch.setattr(LlamaForCausalLM, "generate", spy)
    measure(task, model, model)
    return prompts


def with_template(source, folder, template):
    (shutil.copytree(source, folder) / "chat_template.jinja").write_text(template)
    return folder


def test_accuracy_and_flips_are_those_of_the_saved_files(adder, damaged, tmp_path):
    result = measure_one(Task(write_rows(tmp_path / "sums.jsonl", ROWS), max_new_tokens=4), damaged, adder)
    prompts = [as_chat(row["prompt"]) for row in ROWS]
    before, after = (stock_answers(stock(folder), prompts, 4) for folder in (adder, damaged))
    assert (result.name, result.metric, result.rows) == ("sums", "numeric", len(ROWS))
    assert result.base_scores == tuple(float(x == row["answer"]) for x, row in zip(before, ROWS, strict=True))
    assert result.scores == tuple(float(x == row["answer"]) for x, row in zip(after, ROWS, strict=True))
    assert 0 < result.accuracy < result.base_accuracy < 1 and result.verdict == "worse"
    assert len(result.flips) == result.lost + result.gained
    for flip in result.flips:
        row = flip.row - 1
        assert (flip.prompt, flip.expected) == (ROWS[row]["prompt"], ROWS[row]["answer"])
        assert (flip.original, flip.compressed) == (before[row], after[row])
        assert (flip.direction == "lost") == (flip.original == flip.expected)


def test_plain_text_ends_at_a_blank_line_or_where_the_task_says(adder):
    written = stock_answers(stock(adder), [f"<s>{row['prompt']}" for row in ROWS[:3]], 5)
    assert written == [f"{row['answer']}\n\n1" for row in ROWS[:3]]
    assert measure_one(Task(ROWS[:3], chat=False), adder, adder).accuracy == 1
    assert answers_of(adder, ROWS[:3], chat=False, max_new_tokens=5) == written
    assert answers_of(adder, ROWS[:3], chat=False, stop="\n") == [row["answer"] for row in ROWS[:3]]


@pytest.mark.parametrize("family", ["llama", "gpt2", "bart"])
def test_padding_changes_no_answer(family, tmp_path):
    """BART's decoder would count the padding among its positions."""
    sizes = {"decoder_layers": 1, "decoder_ffn_dim": 64, "init_std": 0.3} if family == "bart" else {}
    model, folder = tiny_model(family, head_dim=None, tie_word_embeddings=False, **sizes), tmp_path / family
    model.get_output_embeddings().weight.data[100:] = 0  # It writes only ASCII, in which every token shows.
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    wanted = stock_answers(model, [as_chat(row["prompt"]) for row in UNEVEN], 6)
    assert answers_of(folder, UNEVEN, max_new_tokens=6) == wanted and len(set(wanted)) > 1


def test_the_checkpoints_own_sampling_is_overridden(adder, tmp_path):
    folder = shutil.copytree(adder, tmp_path / "hot")
    settings = {"do_sample": True, "temperature": 50.0, "repetition_penalty": 9.0, "min_new_tokens": 9}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    assert answers_of(folder, ROWS) == answers_of(adder, ROWS)


@pytest.mark.parametrize("chat", [True, False])
def test_choices_go_by_likelihood(adder, damaged, chat):
    result, tokenizer = measure_one(Task(CHOICE_ROWS, chat=chat), damaged, adder), tiny_tokenizer()

    def pick(model, row):
        prompt = as_chat(row["prompt"]) if chat else f"<s>{row['prompt']} "
        start, losses = len(tokenizer(prompt, add_special_tokens=False)["input_ids"]), []
        for choice in row["choices"]:
            ids = tokenizer(prompt + choice, add_special_tokens=False, return_tensors="pt")["input_ids"]
            logits = model(ids).logits[0, start - 1 : -1]
            losses.append(torch.nn.functional.cross_entropy(logits, ids[0, start:], reduction="sum").item())
        return losses.index(min(losses))

    for folder, scores in ((adder, result.base_scores), (damaged, result.scores)):
        model = stock(folder)
        assert scores == tuple(float(pick(model, row) == row["gold"]) for row in CHOICES)
    assert result.metric == "choice" and result.lost
    assert all(flip.compressed in CHOICES[flip.row - 1]["choices"] for flip in result.flips)


def test_an_encoder_decoder_writes_and_chooses(tmp_path):
    folder = models.text_model(tmp_path / "bart", "bart", "AutoModelForSeq2SeqLM", init_std=0.5)
    model, tokenizer = stock(folder, auto=AutoModelForSeq2SeqLM), AutoTokenizer.from_pretrained(folder)
    wanted = stock_answers(model, [f"<s>{row['prompt']}</s>" for row in UNEVEN], 5)
    assert answers_of(folder, UNEVEN, max_new_tokens=5) == wanted and len(set(wanted)) > 1

    def loss(prompt, choice):
        labels = tokenizer(text_target=choice, return_tensors="pt")["input_ids"]
        return model(**tokenizer(prompt, return_tensors="pt"), labels=labels).loss.item() * labels.shape[1]

    choices = ["ab", "cd", "ef", "gh", "ijk"]
    rows = [x | {"choices": choices, "answer": min(choices, key=lambda y: loss(x["prompt"], y))} for x in UNEVEN]
    assert len({row["answer"] for row in rows}) > 1 and measure_one(rows, folder, folder).accuracy == 1


def test_a_classifier_answers_with_its_label(tmp_path):
    names = {0: "no", 1: "maybe", 2: "yes"}
    settings = {"id2label": names, "initializer_range": 0.5}
    folder = models.text_model(tmp_path / "bert", "bert", "AutoModelForSequenceClassification", **settings)
    model, tokenizer = stock(folder, auto=AutoModelForSequenceClassification), AutoTokenizer.from_pretrained(folder)
    pairs = list(zip(models.sentences(12, words=(1, 3)), models.sentences(12, seed=1, words=(1, 3)), strict=True))
    labels = [int(model(**tokenizer(*pair, return_tensors="pt")).logits.argmax()) for pair in pairs]
    rows = [{"premise": first, "hypothesis": second, "label": 2} for first, second in pairs]
    by_id, by_name = measure([rows, [row | {"label": "Yes"} for row in rows]], folder, folder).values()
    assert by_id.scores == by_name.scores == tuple(float(label == 2) for label in labels)
    assert by_id.metric == "label" and 0 < by_id.accuracy < 1
    with pytest.raises(wb.WorkbenchError, match="'perhaps' is not one of the model's labels"):
        require_answerable([rows[0] | {"label": "perhaps"}], wb.inspect(folder))


def test_chats_and_examples_reach_the_model(adder, monkeypatch):
    turns = [("system", "Add."), ("user", "1+1="), ("assistant", "2"), ("user", "2+2="), ("assistant", "4")]
    wanted = "<s><|system|>Add.</s><|user|>1+1=</s><|assistant|>2</s><|user|>2+2=</s><|assistant|>"
    chat = [{"role": role, "content": text} for role, text in turns]
    assert prompts_given(adder, Task([chat], max_new_tokens=1), monkeypatch) == [wanted]
    rows = [{"system": "Add.", "question": "1+1=", "answer": 2}, {"system": "Add.", "question": "2+2=", "answer": 4}]
    assert prompts_given(adder, Task(rows, num_fewshot=1, max_new_tokens=2), monkeypatch) == [wanted]
    plain = Task(ROWS[:3], num_fewshot=2, chat=False, max_new_tokens=1)
    assert prompts_given(adder, plain, monkeypatch) == ["<s>1+1= 2\n\n1+2= 3\n\n1+3="]


def test_reasoning_that_the_template_opens_and_the_model_never_closes_is_no_answer(adder, tmp_path):
    folder = with_template(adder, tmp_path / "thinker", CHAT_TEMPLATE + "<think>")
    assert answers_of(folder, ROWS[:4], max_new_tokens=4) == [""] * 4
    assert any(stock_answers(stock(folder), [as_chat(row["prompt"]) + "<think>" for row in ROWS[:4]], 4))


def test_the_result_says_what_limits_it(adder, tmp_path):
    (note,) = measure_one(Task(ROWS[:5], max_new_tokens=1), adder, adder).notes
    assert "5 of the original's answers and 5 of the compressed model's were cut short" in note
    assert "scored nothing" in measure_one([{"prompt": "1+1=", "answer": "two"}], adder, adder).notes[0]
    other = with_template(adder, tmp_path / "other", "Hm" + CHAT_TEMPLATE)
    assert "templates differ" in measure_one(Task(ROWS[:2], max_new_tokens=4), other, adder).notes[-1]
    assert not measure_one(ROWS[:2], adder, adder).notes


def test_answers_are_computed_once_and_scores_every_time(adder, damaged, loads, answers, tmp_path):
    draft = shutil.copytree(damaged, tmp_path / "draft")
    assert measure(ROWS, draft, adder, cached_only=True) == {} and not loads
    first = measure_one(ROWS, draft, adder)
    assert loads == [adder, draft]
    final = draft.rename(tmp_path / "final")
    (tmp_path / "link").hardlink_to(final / "model.safetensors")  # A run's resume store holds such links for a while.
    assert measure([ROWS, CHOICE_ROWS], final, adder, cached_only=True) == {"task": first}
    lenient, strict = (measure_one(Task(ROWS, scoring=lambda a, b, x=x: x), final, adder) for x in (0.5, False))
    assert (lenient.accuracy, strict.accuracy) == (0.5, 0) and lenient.fingerprint != strict.fingerprint
    assert measure_one(Task(ROWS, limit=5), final, adder).scores == first.scores[:5]
    assert loads == [adder, draft]

    shutil.copy(adder / "model.safetensors", final)
    shutil.copy(adder / "config.json", final)
    assert measure_one(ROWS, final, adder).scores == first.base_scores and loads == [adder, draft, final]
    assert not any("1+1" in file.read_text() for file in answers.iterdir())


def test_an_interrupted_measurement_goes_on_where_it_was(adder, damaged, answers, monkeypatch):
    task, reports = Task(ROWS, batch_size=6, max_new_tokens=4), []

    def interrupt(done, total, detail):
        if done >= len(ROWS) + 12:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        measure(task, damaged, adder, progress=interrupt)
    for file in answers.iterdir():  # A kill may leave half a line.
        file.write_text(file.read_text() + '\n["0a1b", {"2c3d": ["7')
    resumed = measure(task, damaged, adder, progress=lambda *report: reports.append(report))
    assert [done for done, _, _ in reports] == [48, 54, 60, 66, 72, 72] and reports[0][1:] == (72, "task, compressed")
    assert measure(task, damaged, adder, cached_only=True) == resumed
    shutil.rmtree(answers)
    assert measure(task, damaged, adder) == resumed


def test_a_cache_that_cannot_be_written_is_only_a_warning(adder, answers):
    answers.write_text("")
    with pytest.warns(wb.WorkbenchWarning, match="WORKBENCH_CACHE"):
        assert measure_one(ROWS[:3], adder, adder).accuracy == 1


def test_a_batch_is_halved_until_it_fits(adder, monkeypatch):
    sizes, generate, fitting = [], LlamaForCausalLM.generate, 5

    def cramped(self, input_ids, **settings):
        sizes.append(len(input_ids))
        if len(input_ids) > fitting:
            raise torch.OutOfMemoryError
        return generate(self, input_ids, **settings)

    monkeypatch.setattr(LlamaForCausalLM, "generate", cramped)
    assert measure_one(ROWS[:18], adder, adder).accuracy > 0.7 and sizes == [16, 8, 4, 4, 4, 4, 2]
    fitting = 0
    with pytest.raises(wb.WorkbenchError, match="ran out of memory on one row"):
        measure(ROWS[18:], adder, adder)


def test_one_model_is_in_memory_at_a_time(adder, damaged, monkeypatch):
    loaded, load = [], accuracy.load

    def watched(*arguments, **keywords):
        assert not any(model() for model in loaded)
        loaded.append(weakref.ref(model := load(*arguments, **keywords)))
        return model

    monkeypatch.setattr(accuracy, "load", watched)
    measure([Task(ROWS[:2], max_new_tokens=2), CHOICE_ROWS[:2]], damaged, adder)
    assert len(loaded) == 2 and not any(model() for model in loaded)


def test_a_loaded_model_answers_as_it_is_and_is_left_so(adder, loads):
    model = LlamaForCausalLM.from_pretrained(adder, attention_dropout=0.9).train()
    model.model.norm.eval()

    def state():
        modes = [module.training for module in model.modules()]
        return modes, model.config.to_dict(), model.generation_config.to_dict(), torch.get_rng_state().tolist()

    before = state()
    assert not measure_one(ROWS, model, adder).flips and state() == before and loads == [adder]
    model.lm_head.weight.data[6:] = 0  # It can write no digit any more.
    assert measure_one(ROWS, model, adder).accuracy == 0


def test_a_model_without_files_borrows_the_others_tokenizer(adder):
    assert measure_one(Task(ROWS[:3], max_new_tokens=3), adder, tiny_model()).gained == 3


@pytest.mark.parametrize("recipe", ["q8_0", "mlx_8bit"])
def test_gguf_and_mlx_checkpoints_answer(adder, out, recipe):
    folder = wb.oneshot(adder, recipe=recipe, output_dir=out, device="cpu", evaluate=False).folder
    assert measure_one(ROWS[:3], folder, adder).accuracy == 1


def test_an_adapter_answers_from_its_files_and_loaded(adder, tmp_path):
    import peft

    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        tuned = peft.get_peft_model(stock(adder), config)
    tuned.save_pretrained(tmp_path / "lora")
    wanted = stock_answers(tuned, [as_chat(row["prompt"]) for row in ROWS[:8]], 3)
    assert wanted != answers_of(adder, ROWS[:8], max_new_tokens=3)
    assert answers_of(tmp_path / "lora", ROWS[:8], max_new_tokens=3) == wanted
    assert answers_of(tuned, ROWS[:8], max_new_tokens=3) == wanted


def test_what_a_model_cannot_answer_is_refused_without_its_weights(adder, tmp_path, loads):
    def refusal(task, model=adder, **keywords):
        with pytest.raises(wb.WorkbenchError) as caught:
            require_answerable(task, wb.inspect(model), "cpu", **keywords)
        return str(caught.value)

    require_answerable([ROWS, CHOICE_ROWS], wb.inspect(adder), "cpu")
    require_answerable(ROWS, wb.inspect(tiny_model()), "cpu", tokenizer=tiny_tokenizer())
    assert "has no tokenizer" in refusal(ROWS, tiny_model())
    assert "is for text embedding" in refusal(ROWS, models.embedder(tmp_path / "embedder"))
    assert "row 2: a prompt of 604 tokens" in refusal([ROWS[0], {"prompt": "x" * 600, "answer": "1"}])
    assert "512 positions" in refusal(Task(ROWS, max_new_tokens=510))
    assert "within max_memory" in refusal(ROWS, max_memory="100MB")
    assert "has no chat template" in refusal(Task(ROWS, chat=True), with_template(adder, tmp_path / "base", ""))
    only_users = with_template(adder, tmp_path / "users", "{{ messages[-1].content }}")
    assert "system messages, which the chat template leaves out" in refusal([ROWS[0] | {"system": "Add."}], only_users)
    assert not loads
