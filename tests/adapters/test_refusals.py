"""Adapters that cannot be merged, and files that are damaged, are refused for their true cause."""

import peft
import pytest
import torch

import workbench as wb
from tests.adapters.trained import adapter_of, edit_config, edit_tensors, loaded_base, trained
from tests.tiny import tiny_checkpoint

LAYER = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{LAYER}.lora_A.weight", f"{LAYER}.lora_B.weight"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "kind IA3.*merge_and_unload"),
        ({"peft_type": "PROMPT_TUNING"}, "no change of the weights.*Compress its base"),
        ({"peft_type": ["LORA"]}, "has no peft_type"),
        ({"alora_invocation_tokens": [1, 2]}, "aLoRA"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "repeats blocks"),
        ({"use_something_new": True}, r"variant of LoRA \(use_something_new\)"),
        *(({"init_lora_weights": x}, "changes the base's weights.*PeftModel") for x in ("pissa_niter_4", "loftq")),
        ({"r": 0}, r"malformed \(r:"),
        ({"lora_alpha": "NaN"}, r"malformed \(lora_alpha:"),
        ({"rank_pattern": {"(": 4}}, "not a regular expression"),
        ({"alpha_pattern": {"((a{999}){999}){999}": 4}}, "past the limit"),
        ({"alpha_pattern": {r"(\D|\D\D?|.)*(\w*)*(.*)*\3\4\d": 4}}, "alpha_pattern.*took over"),
        ({"r": 8}, "the rank 8"),
        ({"use_dora": True}, "is a DoRA by its config"),
        ({"base_model_name_or_path": None}, "does not say what its base is.*base_model="),
        ({"base_model_name_or_path": "./gone/base"}, "base cannot be opened.*no folder.*base_model="),
    ],
)
def test_a_config_that_cannot_be_followed(adapter, changes, message):
    edit_config(adapter, **changes)
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.inspect(adapter)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{LAYER}.lora_E": torch.ones(4)}, "lora_E, which is no part of a known LoRA"),
        ({"base_model.model.v_head.weight": torch.ones(1, 64)}, "v_head.weight, for which the LlamaForCausalLM"),
        ({f"{LAYER}.lora_magnitude_vector": torch.ones(64)}, "is a plain LoRA by its config"),
        ({B: None}, "are not those of one"),
        ({A: torch.ones(0)}, "sharded training"),
        ({B: torch.ones(64, 3)}, r"factors of \[64, 3\] and \[4, 64\]"),
        ({f"{LAYER}.lora_B.bias": torch.ones(64)}, "has none to hold it"),
        ({"base_model.model.model.norm.weight": torch.ones(3)}, r"model.norm.weight is \[3\] instead of \[64\]"),
    ],
)
def test_tensors_that_cannot_be_used(adapter, changes, message):
    edit_tensors(adapter, lambda tensors: {key: x for key, x in (tensors | changes).items() if x is not None})
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.inspect(adapter)


def test_a_classifier_without_its_head(adapter):
    edit_config(adapter, task_type="SEQ_CLS")
    with pytest.raises(wb.WorkbenchError, match=r"has score.weight.*modules_to_save"):
        wb.load(adapter)


@pytest.mark.parametrize(
    ("sizes", "message"), [({"intermediate_size": 96}, r"which is \[64, 96\]"), ({"num_hidden_layers": 1}, "no place")]
)
def test_the_wrong_base(adapter, tmp_path, sizes, message):
    with pytest.raises(wb.WorkbenchError, match=f"{message}.*base_model="):
        wb.inspect(adapter, base_model=tiny_checkpoint(tmp_path / "other", **sizes))


def test_base_model_goes_only_with_an_adapter_and_is_none_itself(adapter, base, tmp_path):
    model = loaded_base(base)
    for source, base_model, message in [
        (base, base, "is a whole model"),
        (model, base, "not a loaded model"),
        (adapter, model, "takes a folder or a Hub id"),
        (adapter, adapter_of(base, tmp_path / "other"), "has an adapter too"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.inspect(source, base_model=base_model)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.IA3Config(task_type="CAUSAL_LM"), "kind IA3"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "kind PROMPT_TUNING"),
        (peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5]), "aLoRA"),
    ],
)
def test_a_loaded_adapter_of_another_kind(base, config, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.inspect(trained(loaded_base(base), config))


def test_a_model_with_an_adapter_is_not_filled(base):
    with pytest.raises(wb.WorkbenchError, match="cannot be filled"):
        wb.decompress(base, model=trained(loaded_base(base)))
