"""Every call that takes a checkpoint takes a GGUF file, and `wb.export` moves weights between formats unchanged."""

import random
import shutil

import gguf
import pytest
import torch
from huggingface_hub import HfApi
from safetensors.torch import load_file
from transformers import AutoTokenizer

import workbench as wb
from tests.runs import distance, group, logits, run, stock, token_rows
from tests.runtimes.families import AWKWARD, checkpoint, rounded, tokenizer
from tests.stand_in_hub import TOKEN
from workbench.cli import main


@pytest.fixture(scope="module")
def lone(family, tmp_path_factory):
    """A file with nothing beside it, as from another tool."""
    folder = run(family("llama2"), rounded("Q4_K_M"), tmp_path_factory.mktemp("run") / "run").folder
    return (folder / "model.gguf").rename(tmp_path_factory.mktemp("lone") / "Theirs.Q4_K_M.GGUF")


def test_every_call_takes_a_lone_file(family, lone, out, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, rows = family("llama2"), token_rows(4)
    assert wb.inspect(lone).compression == ["13 layers: Q4_K", "3 layers: Q6_K"]
    assert wb.inspect(lone.parent).parameters == wb.inspect(source).parameters
    assert wb.verify(lone).ok

    model, dense = wb.load(lone), wb.decompress(lone, out)
    assert torch.equal(logits(stock(dense)), logits(model))
    assert 0 < distance(logits(model), logits(stock(source))) < 0.4
    for folder in (dense, wb.save(model, tmp_path / "saved")):
        own = AutoTokenizer.from_pretrained(folder)
        assert own(AWKWARD).input_ids == tokenizer("llama2")(AWKWARD).input_ids
        assert own.chat_template == tokenizer("llama2").chat_template
        assert stock(folder).generation_config.eos_token_id == [2, 6]

    kl = wb.evaluate(lone, source, rows).kl
    assert kl == pytest.approx(wb.evaluate(dense, source, rows).kl)
    table = wb.compare([lone, run(source, "q8_0", tmp_path / "ours")], dataset=rows, on_event=[].append)
    theirs = table.set_index("name").loc[lone.name]
    assert (theirs.bytes, theirs.kl) == (lone.stat().st_size, pytest.approx(kl))
    assert main(["inspect", str(lone)]) == main(["verify", str(lone)]) == 0
    assert "Q6_K" in capsys.readouterr().out


def test_a_damaged_file_is_named_with_its_fault(lone, tmp_path):
    content, file = lone.read_bytes(), tmp_path / "x.gguf"
    last = max(
        gguf.GGUFReader(lone).tensors, key=lambda tensor: (tensor.tensor_type.name == "Q4_K", tensor.data_offset)
    )
    faults = {
        "not a GGUF": b"version https://git-lfs.github.com/spec/v1",
        "header of .* cannot be read": content[:900],
        "is not a GGUF": b"",
        "ends early": content[:-500],
        "version 1": content[:4] + b"\1\0\0\0" + content[8:],
        "holds a mamba model": content.replace(b"\5\0\0\0\0\0\0\0llama", b"\5\0\0\0\0\0\0\0mamba", 1),
        "lacks 'block_count'": content.replace(b"block_count", b"block_cxunt"),
        "has no place": content.replace(b"blk.0.ffn_up.bias", b"blk.0.ffn_xx.bias"),
        "NaN": content[: last.data_offset] + b"\xff\xff" + content[last.data_offset + 2 :],
    }
    for message, damaged in faults.items():
        file.write_bytes(damaged)
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.verify(file).require()


def test_one_of_several_files_must_be_named(lone, tmp_path):
    for name in ("a.gguf", "b.gguf"):
        shutil.copy(lone, tmp_path / name)
    with pytest.raises(wb.WorkbenchError, match=r"several GGUF files: a\.gguf"):
        wb.load(tmp_path)
    with pytest.raises(wb.WorkbenchError, match="There is no file"):
        wb.load(tmp_path / "c.gguf")


def integers(bits, **more):
    weights = {"num_bits": bits, "strategy": "group", "group_size": 64} | more
    return wb.GPTQModifier(config_groups=group(weights=weights), ignore=["lm_head"], runtime="workbench")


def exact(source):
    return wb.load(source, dtype="float32").state_dict()


@pytest.mark.parametrize(
    ("name", "recipe", "to", "kind"),
    [
        ("llama3", integers(4), "gguf", "Q4_0"),
        ("qwen3_5_moe", integers(3), "gguf", "Q4_0"),
        ("gpt2", integers(5), "gguf", "Q5_0"),
        ("llama3", integers(8, strategy="channel", group_size=None), "gguf", "Q8_0"),
        ("llama3", "mlx_4bit", "gguf", "Q4_1"),
        ("mixtral", integers(3), "mlx", "MLX_3BIT"),
        ("gpt2", integers(7, group_size=256), "mlx", "MLX_8BIT_G128"),
    ],
)
def test_an_export_keeps_every_weight(name, recipe, to, kind, out, tmp_path):
    result = run(checkpoint(tmp_path / "source", name, torch.bfloat16), recipe, tmp_path / "run")
    assert main(["export", str(result.folder), "-o", str(out), "--format", to]) == 0
    assert wb.inspect(out).compression == [f"{len(result.layers)} layers: {kind}"]
    found, wanted = exact(out), exact(result.folder)
    assert found.keys() == wanted.keys()
    for key in found:  # GGUF holds some vectors with 1 added, or as their exponentials, in float32.
        torch.testing.assert_close(found[key], wanted[key], rtol=0, atol=1e-6 * (found[key].dim() == 1))


@pytest.mark.parametrize(("dtype", "kind"), [(torch.bfloat16, "BF16"), (torch.float16, "F16"), (torch.float32, "F16")])
def test_a_dense_model_becomes_16_bits(dtype, kind, tmp_path):
    file = wb.export(checkpoint(tmp_path / "source", "qwen3", dtype), tmp_path / "x.gguf")
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors} == {kind, "F32"}
    assert wb.load(file).dtype == dtype
    assert {path.name for path in tmp_path.iterdir()} == {"source", "x.gguf"}


@pytest.mark.parametrize(
    ("recipe", "to", "preset"),
    [
        ("fp8", "gguf", "q8_0"),
        ("nvfp4", "mlx", "mlx_4bit"),
        (integers(4, symmetric=False), "gguf", "q4_k_m"),
        (integers(3, group_size=16), "mlx", "mlx_3bit"),
        (integers(4), "gguf", "q4_k_m"),  # Its scales are float32, like the model.
        (rounded("Q4_K_M"), "mlx", "mlx_4bit"),
    ],
)
def test_an_export_that_would_round_again_names_the_preset(family, recipe, to, preset, out, tmp_path):
    result = run(family("llama3"), recipe, tmp_path / "run")
    with pytest.raises(wb.WorkbenchError, match=f"Run the preset {preset} on the original"):
        wb.export(result, out, to)
    assert not out.exists()


@pytest.mark.parametrize(("name", "to", "message"), [("x", None, "Pass 'gguf' or"), ("x.gguf", "mlx", "Name a folder")])
def test_an_export_needs_a_format_that_suits_its_name(llama, name, to, message, tmp_path):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.export(llama, tmp_path / name, to)


def test_a_run_is_published_beside_other_weights(llama, hub, out):
    wb.push_to_hub(llama, "owner/both", token=TOKEN)
    wb.push_to_hub(run(llama, "q8_0", out).folder, "owner/both", "1kB", token=TOKEN)
    assert {"model.safetensors", "model.gguf", "Modelfile"} <= set(HfApi(token=TOKEN).list_repo_files("owner/both"))


def test_a_file_on_the_hub_is_named_after_its_repository(lone, monkeypatch):
    asked = []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *names, **_: asked.append(names) or str(lone))
    assert wb.inspect("owner/name-GGUF/small/name.Q4_K_M.gguf").compression == wb.inspect(lone).compression
    assert asked == [("owner/name-GGUF", "small/name.Q4_K_M.gguf")]


def test_any_damage_to_the_header_raises_only_our_error(llama, tmp_path):
    file, chance = wb.export(llama, tmp_path / "x.gguf"), random.Random(0)
    content, reader = file.read_bytes(), gguf.GGUFReader(file)
    places = [
        *range(reader.fields["tokenizer.ggml.tokens"].offset + 50),
        *range(reader.data_offset - 1800, reader.data_offset),
    ]
    refused = 0
    for number in range(200):
        damaged = bytearray(content)
        damaged[chance.choice(places)] = chance.choice([0, 1, 9, 127, 255])
        (file := tmp_path / f"{number}.gguf").write_bytes(damaged)
        try:
            wb.verify(file).require()
            _ = wb.inspect(file).tokenizer
        except wb.WorkbenchError:
            refused += 1
        file.unlink()
    assert refused > 40


def test_a_loaded_model_is_exported_as_its_folder_is(tmp_path):
    result = run(checkpoint(tmp_path / "source", "qwen3", torch.bfloat16), "w4a16", tmp_path / "run")
    of_folder, of_model = (exact(wb.export(x, tmp_path / f"{n}.gguf")) for n, x in enumerate((result, result.model)))
    assert all(torch.equal(of_model[key], tensor) for key, tensor in of_folder.items())


@pytest.mark.parametrize("to", ["gguf", "mlx"])
def test_experts_that_the_source_has_stacked_give_the_same_files(family, to, tmp_path):
    stacked = shutil.copytree(family("qwen3_5_moe"), tmp_path / "qwen3_5_moe")
    stock(stacked).save_pretrained(stacked, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(stacked / "model.safetensors")
    preset = "q8_0" if to == "gguf" else "mlx_8bit"
    first, second = (run(x, preset, tmp_path / str(n)).folder for n, x in enumerate((stacked, family("qwen3_5_moe"))))
    assert torch.equal(logits(wb.load(first)), logits(wb.load(second)))
