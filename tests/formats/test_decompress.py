import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
from transformers import AutoModelForCausalLM

import workbench as wb
from tests.formats.samples import (
    DOWN_PROJ,
    FORMATS,
    Q_PROJ,
    TABLE,
    assert_same,
    config_of,
    linears,
    plain,
    pruned,
    quantized,
    quick_only,
    scheme_named,
    shards_of,
    stored,
    with_bitmasks,
)
from tests.tiny import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:This checkpoint also quantizes activations")


@pytest.fixture
def dense(tmp_path):
    """A sample's tensors after `wb.decompress`."""
    return lambda sample, shards=3: stored(wb.decompress(sample.save(tmp_path / "in", shards), tmp_path / "out"))


@pytest.mark.parametrize("dtype", quick_only([torch.bfloat16, torch.float16, torch.float32], torch.bfloat16), ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_effective_weights_with_scales_in_other_shards(dense, name, dtype):
    sample = quantized(name, plain(dtype=dtype))
    assert_same(dense(sample), sample.effective)


@pytest.mark.parametrize("name", ["int4", "int3-asymmetric", "fp8-dynamic", "nvfp4a16", "mxfp4"])
def test_the_weights_are_those_that_transformers_runs_with(tmp_path, name):
    source = quantized(name).save(tmp_path / "in")
    model = AutoModelForCausalLM.from_pretrained(source)
    model(torch.tensor([[1, 7, 9]]))
    found, state = stored(wb.decompress(source, tmp_path / "out")), model.state_dict()
    assert_same(found, {key: state[key] for key in found})


def test_the_result_is_a_plain_checkpoint_with_the_tokenizer_and_the_base_card(tmp_path):
    source = quantized("int4").save(tmp_path / "in")
    side = {"tokenizer.json": "{}", "workbench.json": "{}", "recipe.yaml": "", "README.md": "4-bit"}
    for name, text in {**side, "README.base.md": (base := "---\nlicense: mit\n---\nbase")}.items():
        (source / name).write_text(text)
    output = wb.decompress(source, tmp_path / "out")
    assert {path.name for path in output.glob("[!.]*")} == {
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "README.md",
    }
    assert (output / "README.md").read_text() == base
    assert config_of(output) == plain().config
    _, report = AutoModelForCausalLM.from_pretrained(output, output_loading_info=True)
    assert not any(report.values())


@pytest.mark.parametrize("name", ["int4", "int4-asymmetric"])
def test_reordered_groups_follow_g_idx(dense, name):
    """Shuffling a layer's columns, and g_idx with them, must shuffle its effective weights in the same way."""
    sample = quantized(name)
    sample.quantization["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    for seed, key in enumerate(linears(sample)):
        weight = sample.effective[f"{key}.weight"]
        order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(seed))
        codes = unpack_from_int32(sample.tensors[f"{key}.weight_packed"], 4, weight.shape)
        sample.tensors[f"{key}.weight_packed"] = pack_to_int32(codes[:, order], 4)
        sample.tensors[f"{key}.weight_g_idx"] = (order // 32).int()
        sample.effective[f"{key}.weight"] = weight[:, order]
    assert_same(dense(sample), sample.effective)


def test_a_g_idx_that_was_never_set_means_groups_in_order(dense):
    sample = quantized("int4")
    sample.tensors[f"{Q_PROJ}.weight_g_idx"] = torch.full((64,), -1, dtype=torch.int32)
    assert_same(dense(sample), sample.effective)


def test_negative_scales(dense):
    sample = quantized("int4")
    sample.tensors[f"{Q_PROJ}.weight_scale"][:, 0] *= -1
    sample.effective[f"{Q_PROJ}.weight"][:, :32] *= -1
    assert_same(dense(sample), sample.effective)


@pytest.mark.parametrize("preset", ["LUTB", "LUTB_BLOCK32"])
def test_codebooks(dense, preset):
    sample, scheme = plain(), preset_name_to_scheme(preset, [DOWN_PROJ])
    generator = torch.Generator().manual_seed(0)
    tiles = (8, 2) if preset == "LUTB" else (8, 2, 16)
    parts = {
        "weight": sample.tensors.pop(f"{DOWN_PROJ}.weight"),
        "weight_codebook": torch.randn(8, 2, 8, generator=generator).sort().values.to(torch.float8_e4m3fn),
        "weight_scale": torch.randint(122, 125, tiles, generator=generator, dtype=torch.uint8),
    }
    compressor = BaseCompressor.get_value_from_registry("lut-b")
    packed = compressor.compress(parts, scheme)
    sample.tensors |= {f"{DOWN_PROJ}.{part}": tensor for part, tensor in packed.items()}
    sample.effective[f"{DOWN_PROJ}.weight"] = compressor.decompress(packed, scheme)["weight"]
    sample.config["quantization_config"] = {"config_groups": {"group_0": scheme.model_dump(mode="json")}}
    assert_same(dense(sample), sample.effective)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts(dense, family):
    sample = quantized("int4", plain(family))
    assert any(".experts.3." in name and name.endswith("weight_packed") for name in sample.tensors)
    assert_same(dense(sample), sample.effective)


@pytest.mark.parametrize("tied", [False, True])
def test_a_table_and_two_kinds_of_layer_with_a_scheme_each(dense, tied):
    sample = plain(tied=tied)
    mlp, attention = ([key for key in linears(sample) if part in key] for part in ("mlp", "self_attn"))
    quantized("fp8-dynamic", sample, keys=attention)
    quantized("int4-asymmetric", sample, keys=mlp, targets=["re:.*mlp.*"])
    quantized("int8", sample, keys=[TABLE], targets=["Embedding"])
    assert_same(dense(sample), sample.effective)


@pytest.mark.parametrize("name", ["int4", "int8-asymmetric", "fp8-dynamic", "fp8-ragged-block", "nvfp4a16", "mxfp8"])
def test_a_frozen_checkpoint_is_rounded_as_its_forward_pass_would(dense, name):
    sample, args = quantized(name, packed=False), scheme_named(name).weights
    sample.quantization["quantization_status"] = "frozen"
    for key in linears(sample):
        weight = sample.tensors[f"{key}.weight"] = plain().tensors[f"{key}.weight"]
        scale, zero, outer = (sample.tensors.get(f"{key}.weight_{p}") for p in ("scale", "zero_point", "global_scale"))
        sample.effective[f"{key}.weight"] = fake_quantize(weight, scale, zero, args, global_scale=outer)
    assert_same(dense(sample), sample.effective)


@pytest.mark.parametrize("name", [None, "fp8-dynamic", "fp8-static", "w8a8"])
@pytest.mark.parametrize(("structure", "layout"), [("2:4", "sparse-24-bitmask"), (0.6, "sparse-bitmask")])
def test_bitmasks_alone_and_over_codes(dense, structure, layout, name):
    sample = quantized(name, pruned(structure)) if name else pruned(structure)
    assert_same(dense(with_bitmasks(sample, layout)), sample.effective)


@pytest.mark.parametrize("layout", ["sparse-24-bitmask", "sparse-bitmask"])
def test_bitmasks_have_targets_and_ignore_of_their_own(dense, layout):
    """Some layers are only sparse, some only quantized, some both and some neither."""
    keys = linears(plain())
    sparse = [key for key in keys if "mlp" in key and key != DOWN_PROJ]
    sample = quantized("w8a8", pruned("2:4", sparse), keys=keys[:7], targets=[r"re:model\.layers\.0\."])
    with_bitmasks(sample, layout, sparse, targets=["re:.*mlp.*"], ignore=[DOWN_PROJ])
    assert_same(dense(sample), sample.effective)


def test_the_earliest_spelling_of_the_config(dense):
    sample = with_bitmasks(quantized("w8a8", pruned(0.5)), "sparse-bitmask")
    section = sample.config.pop("quantization_config")
    sample.config["compression_config"] = {"sparsity_config": section.pop("sparsity_config")}
    sample.config["compression_config"]["quantization_config"] = section | {"quant_method": "sparseml"}
    assert_same(dense(sample), sample.effective)


def test_tensors_that_the_class_does_not_load_are_carried(dense):
    sample = quantized("int4")
    extras = {"value_head.weight": torch.randn(1, 64), "mtp.steps": torch.tensor(3)}
    sample.tensors |= extras
    assert_same(dense(sample), sample.effective | extras)


def test_dropped_activation_rounding_is_said(tmp_path):
    with pytest.warns(wb.WorkbenchWarning, match="also quantizes activations"):
        wb.decompress(quantized("fp8-static").save(tmp_path / "in"), tmp_path / "out")


def test_shards_keep_to_the_limit(tmp_path):
    sample = quantized("int4")
    output = wb.decompress(sample.save(tmp_path / "in"), tmp_path / "out", max_shard_size="40kB")
    assert max(path.stat().st_size for path in shards_of(output)) <= 40_000
    assert_same(stored(output), sample.effective)


def test_into_a_base_model(tmp_path):
    sample = with_bitmasks(quantized("fp8-dynamic", pruned("2:4")), "sparse-24-bitmask")
    base = tiny_model(dtype=torch.bfloat16, seed=1, tie_word_embeddings=False)
    assert wb.decompress(sample.save(tmp_path / "in", 3), model=base) is base
    assert_same(base.state_dict(), sample.effective)


@pytest.mark.parametrize("options", [{}, {"output_dir": "out", "model": object()}])
def test_one_destination_is_needed(options):
    with pytest.raises(wb.WorkbenchError, match="either output_dir"):
        wb.decompress("in", **options)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_scale_that_is_not_finite_is_refused_by_layer(tmp_path, value):
    sample = quantized("int4")
    sample.tensors[f"{DOWN_PROJ}.weight_scale"][5, 1] = value
    with pytest.raises(wb.WorkbenchError, match=rf"{DOWN_PROJ}\.weight holds"):
        wb.decompress(sample.save(tmp_path / "in"), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quant_method": "hqq"}, "quantized with hqq"),
        ({"format": "marlin-24"}, "marlin-24"),
        ({"transform_config": {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}}, "online transform"),
        ({"config_groups": {"group_0": {"targets": "Linear"}}}, "malformed"),
    ],
)
def test_what_cannot_be_made_dense_is_refused(tmp_path, change, message):
    sample = quantized("int4")
    sample.quantization.update(change)
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.decompress(sample.save(tmp_path / "in"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_command_decodes_integers_without_importing_transformers(tmp_path):
    sample = quantized("int4")
    arguments = ["decompress", str(sample.save(tmp_path / "in")), "-o", str(tmp_path / "out")]
    script = (
        f"import sys, workbench.cli; status = workbench.cli.main({json.dumps(arguments)});"
        "assert not {'transformers', 'compressed_tensors'} & sys.modules.keys(); sys.exit(status)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert_same(stored(tmp_path / "out"), sample.effective)


def test_torch_keeps_its_threads(dense):
    def in_a_new_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.get_num_threads).result()

    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        dense(quantized("int4"))
        assert torch.get_num_threads() == in_a_new_thread() == 3
    finally:
        torch.set_num_threads(before)
