import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import workbench as wb
from tests.formats.samples import DOWN_PROJ, Q_PROJ, TABLE, linears, plain, pruned, quantized, with_bitmasks
from tests.tiny import tiny_checkpoint
from workbench.cli import main

FIRST, SECOND = (f"model-0000{number}-of-00003.safetensors" for number in (1, 2))
INDEX = "model.safetensors.index.json"


@pytest.fixture
def problems(tmp_path):
    return lambda sample, **options: "\n".join(wb.verify(sample.save(tmp_path / "model"), **options).problems)


def edit_bytes(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def edit_index(change):
    def damage(folder):
        index = json.loads((folder / INDEX).read_text())
        change(index)
        (folder / INDEX).write_text(json.dumps(index))

    return damage


def edit_header(change):
    def rewrite(content):
        end = 8 + int.from_bytes(content[:8], "little")
        header = change(content[8:end])
        return len(header).to_bytes(8, "little") + header + content[end:]

    return edit_bytes(FIRST, rewrite)


def store_twice(folder):
    save_file(load_file(folder / FIRST) | load_file(folder / SECOND), folder / "both")
    (folder / "both").replace(folder / SECOND)


UNREADABLE = {
    "a shard is missing": (lambda folder: (folder / SECOND).unlink(), f"{SECOND} is missing"),
    "the index is missing": (lambda folder: (folder / INDEX).unlink(), "not their index"),
    "the last byte is cut": (edit_bytes(SECOND, lambda content: content[:-1]), f"{SECOND} is truncated"),
    "the header is cut": (edit_bytes(SECOND, lambda content: content[:50]), "truncated inside its header"),
    "bytes are appended": (edit_bytes(SECOND, lambda content: content + b"\0"), "too long"),
    "the header is garbled": (edit_header(lambda header: header[1:]), "not a JSON object"),
    "a dtype is wrong": (edit_header(lambda header: header.replace(b"BF16", b"F32", 1)), "its shape needs"),
    "a name is doubled": (edit_header(lambda header: header.replace(b"layers.1", b"layers.0")), "twice"),
    "the index is cut": (edit_bytes(INDEX, lambda content: content[:-9]), "not valid JSON"),
    "the config is cut": (edit_bytes("config.json", lambda content: content[:-9]), "not valid JSON"),
    "a tensor is in two shards": (store_twice, "is stored twice"),
    "a tensor is only listed": (edit_index(lambda index: index["weight_map"].update(ghost=FIRST)), "lack: ghost"),
    "a tensor is not listed": (edit_index(lambda index: index["weight_map"].pop("lm_head.weight")), "hold: lm_head"),
    "a tensor is elsewhere": (
        edit_index(lambda index: index["weight_map"].update({"lm_head.weight": SECOND})),
        "lack: lm_head",
    ),
}
READABLE = {
    "total_size is wrong": (edit_index(lambda index: index["metadata"].update(total_size=7)), "total_size as 7"),
    "a shard is stale": (lambda folder: (folder / "model-00001-of-00002.safetensors").touch(), "another save"),
    "the config is missing": (lambda folder: (folder / "config.json").unlink(), "config.json is missing"),
    "the record is garbled": (lambda folder: (folder / "workbench.json").write_text('{"plan": 3}'), "no readable"),
}


@pytest.mark.parametrize("kind", [*UNREADABLE, *READABLE])
def test_damaged_files(tmp_path, kind):
    folder, (damage, message) = plain().save(tmp_path / "model", shards=3), (UNREADABLE | READABLE)[kind]
    assert wb.verify(folder).ok
    damage(folder)
    (problem,) = wb.verify(folder).problems
    assert message in problem
    if kind in UNREADABLE:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.decompress(folder, tmp_path / "out")
        assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt", "mixtral", "qwen3_moe", "gemma2", "gpt_neox"])
def test_what_transformers_saves_is_sound(tmp_path, family):
    result = wb.verify(tiny_checkpoint(tmp_path, family))
    assert (result.problems, result.notices) == ([], [])


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_quantized_experts_are_sound(problems, family):
    assert problems(quantized("int4", plain(family))) == ""


@pytest.mark.parametrize(
    ("name", "key", "change", "message"),
    [
        (None, "model.norm.weight", None, "lacks model.norm.weight"),
        (None, "lm_head.weight", None, "lacks lm_head.weight"),
        (None, f"{Q_PROJ}.weight", lambda tensor: tensor[:32], "has shape [32, 64]"),
        (None, f"{Q_PROJ}.weight", lambda tensor: tensor / 0, f"{Q_PROJ}.weight holds"),
        ("int4", f"{Q_PROJ}.weight_scale", lambda tensor: tensor * torch.nan, f"{Q_PROJ}.weight_scale holds NaN"),
        ("int4", f"{Q_PROJ}.weight_scale", None, "weight_scale is missing"),
        ("int4", f"{Q_PROJ}.weight_scale", lambda tensor: tensor[:, :1], "weight_scale should be [64, 2]"),
        ("int4", f"{Q_PROJ}.weight_packed", None, "but no weights"),
        ("int4", f"{Q_PROJ}.weight_shape", None, "weight_shape is missing"),
        ("int4-asymmetric", f"{Q_PROJ}.weight_zero_point", None, "weight_zero_point is missing"),
        ("nvfp4", f"{Q_PROJ}.weight_global_scale", None, "weight_global_scale is missing"),
        ("nvfp4", f"{Q_PROJ}.input_global_scale", None, "input_global_scale are missing"),
        ("fp8-static", f"{Q_PROJ}.input_scale", None, "input_scale are missing"),
        ("mxfp4", f"{Q_PROJ}.weight_scale", lambda tensor: torch.full_like(tensor, 255), "weight_scale holds NaN"),
    ],
)
def test_a_tensor_that_is_missing_misshapen_or_not_finite(problems, name, key, change, message):
    sample = quantized(name) if name else plain()
    tensor = sample.tensors.pop(key)
    sample.tensors |= {key: change(tensor)} if change else {}
    assert message in problems(sample)


def set_in(*path, **values):
    def change(config):
        for key in ("quantization_config", *path):
            config = config[key]
        config.update(values)

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (set_in("config_groups", "group_0", "weights", num_bits=8), "at 8 bits"),
        (set_in("config_groups", "group_0", "weights", group_size=64), "weight_scale should be"),
        (set_in("config_groups", "group_0", "weights", group_size="32"), "malformed"),
        (set_in("config_groups", "group_0", format="int-quantized"), "not stored in the format"),
        (set_in("config_groups", "group_0", targets=["re:.*mlp.*"]), "config.json does not quantize them"),
        (set_in("config_groups", "group_0", targets=["re:("]), "regular expression"),
        (set_in(ignore=[]), "quantizes lm_head, which have no weight_scale"),
        (set_in(ignore=["lm_head", Q_PROJ]), f"ignores {Q_PROJ}"),
        (set_in(kv_cache_scheme={"num_bits": 8, "type": "float"}), "no k_scale"),
        (lambda config: config.pop("quantization_config"), "has no quantization_config"),
        (lambda config: config.update(num_hidden_layers=3), "lacks model.layers.2"),
    ],
)
def test_a_config_that_is_not_that_of_the_tensors(problems, change, message):
    sample = quantized("int4")
    change(sample.config)
    assert message in problems(sample)


def test_plain_weights_under_a_quantized_config(problems):
    sample = plain()
    sample.config = quantized("int4").config
    assert "no layer has a weight_scale" in problems(sample)


def test_a_layer_stored_both_packed_and_dense(problems):
    sample = quantized("int4")
    sample.tensors[f"{Q_PROJ}.weight"] = sample.effective[f"{Q_PROJ}.weight"]
    assert f"{Q_PROJ} is stored twice" in problems(sample)


def test_a_g_idx_beyond_the_groups(problems):
    sample = quantized("int4")
    sample.tensors[f"{Q_PROJ}.weight_g_idx"] = torch.arange(64, dtype=torch.int32)
    assert "names groups that have no scale" in problems(sample)


@pytest.mark.parametrize("architecture", [True, False])
@pytest.mark.parametrize("is_equal", [True, False])
def test_a_tie_holds_only_between_equal_tensors(problems, architecture, is_equal):
    sample = plain(tied=True)
    sample.tensors["lm_head.weight"] = sample.tensors[f"{TABLE}.weight"].clone()
    sample.tensors["lm_head.weight"][-1, -1] += 0 if is_equal else 1
    expected = f"config.json ties lm_head.weight to {TABLE}.weight, but they differ. Set tie_word_embeddings to false."
    assert problems(sample, architecture=architecture) == ("" if is_equal else expected)


def test_extra_tensors_and_a_tied_quantized_table_are_notices(tmp_path):
    sample = quantized("int8", plain(tied=True), keys=[TABLE], targets=["Embedding"])
    sample.tensors["value_head.weight"] = torch.ones(1, 64)
    result = wb.verify(sample.save(tmp_path / "model"))
    assert result.ok
    assert [notice.level for notice in result.notices] == ["note", "warning"]
    assert "value_head.weight" in result.notices[0].message


def test_an_unknown_architecture_is_checked_as_far_as_it_can_be(tmp_path):
    sample = plain()
    sample.config["model_type"] = "from_the_future"
    result = wb.verify(sample.save(tmp_path / "model"))
    assert result.ok
    assert "not checked against the model class" in result.notices[0].message


@pytest.mark.parametrize("name", [None, "int4", "fp8-dynamic"])
def test_one_weight_that_breaks_the_pattern_in_the_config(problems, name):
    sample = pruned("2:4")
    sample.tensors[f"{DOWN_PROJ}.weight"][63, 124:127] = 0.2
    sample = quantized(name, sample) if name else sample
    sparsity = {"format": "dense", "sparsity_structure": "2:4", "targets": ["Linear"], "ignore": ["lm_head"]}
    sample.config.setdefault("quantization_config", {})["sparsity_config"] = sparsity
    assert problems(sample) == f"{DOWN_PROJ} breaks the 2:4 pattern that config.json states."


def test_the_sparsity_in_a_runs_record(tmp_path):
    folder = pruned(0.5).save(tmp_path / "model")
    honest, *false = [
        {"key": Q_PROJ, "sparsity": 0.5},
        {"key": DOWN_PROJ, "sparsity": 0.6},
        {"key": Q_PROJ, "pattern": "2:4"},
        {"key": "gone", "sparsity": 0.5},
    ]
    (folder / "workbench.json").write_text(json.dumps({"plan": {"layers": [honest, *false]}}))
    assert wb.verify(folder).problems == [
        f"{DOWN_PROJ} has 50.00% of zeros, but workbench.json states 60.00%.",
        f"{Q_PROJ} breaks the 2:4 pattern that workbench.json states.",
        "workbench.json says that gone is sparse, but there is no such layer.",
    ]
    assert wb.verify(folder, values=False).ok


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (set_in("sparsity_config", format="sparse-bitmask"), "are stored as sparse-24-bitmask"),
        (set_in("sparsity_config", ignore=["lm_head", DOWN_PROJ]), f"ignores {DOWN_PROJ}"),
        (set_in("sparsity_config", ignore=[], targets=["re:.*"]), "gives bitmasks to lm_head"),
    ],
)
def test_a_sparsity_config_that_is_not_that_of_the_bitmasks(problems, change, message):
    sample = with_bitmasks(pruned("2:4"), "sparse-24-bitmask")
    change(sample.config)
    assert message in problems(sample)


def test_a_flipped_bit_in_a_bitmask(problems):
    sample = with_bitmasks(pruned("2:4"), "sparse-24-bitmask")
    sample.tensors[f"{DOWN_PROJ}.bitmask"][9, 3] ^= 4
    assert f"{DOWN_PROJ} has a bitmask that does not keep two of every four" in problems(sample)


def test_many_problems_are_all_kept_and_the_first_are_shown(tmp_path):
    sample = plain()
    for key in linears(sample):
        sample.tensors[f"{key}.weight"][0, 0] = torch.nan
    result = wb.verify(sample.save(tmp_path / "<b>"))
    assert len(result.problems) == 14
    assert "14 problems" in repr(result) and "and 4 more" in repr(result)
    assert "&lt;b&gt;" in result._repr_html_()
    with pytest.raises(wb.WorkbenchError, match="did not pass verification"):
        result.require()


def test_the_commands_exit_status(tmp_path, capsys):
    folder = plain().save(tmp_path / "model", shards=3)
    assert main(["verify", str(folder)]) == 0
    (folder / SECOND).unlink()
    assert main(["verify", str(folder)]) == 1
    assert SECOND in capsys.readouterr().out
    assert main(["verify", str(tmp_path / "nowhere")]) == 2
