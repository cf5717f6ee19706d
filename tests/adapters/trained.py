"""Adapters as peft saves them, and peft's merge of them."""

import copy
import json
import warnings

import peft
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM


def trained(model, config=None, **settings):
    """A PeftModel in which everything that can be trained has moved."""
    usual = {"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 7, "target_modules": ["q_proj", "down_proj"]}
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(1)
        model = peft.get_peft_model(model, copy.deepcopy(config or peft.LoraConfig(**usual | settings)))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.05 * torch.randn_like(parameter)
    return model.eval()


def loaded_base(base, tokens=None, auto=AutoModelForCausalLM, **keywords):
    model = auto.from_pretrained(base, **keywords)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    return model


def saved(model, folder):
    with warnings.catch_warnings(action="ignore"):
        model.save_pretrained(folder)
    return folder


def adapter_of(base, folder, **settings):
    return saved(trained(loaded_base(base), **settings), folder)


def merged_by_peft(model, adapter=None):
    """`model` is a PeftModel, or the base to load `adapter` onto."""
    with warnings.catch_warnings(action="ignore"):
        return (peft.PeftModel.from_pretrained(model, adapter) if adapter else model).merge_and_unload()


def edit_config(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(adapter, change):
    path = adapter / "adapter_model.safetensors"
    save_file(change({key: tensor.clone() for key, tensor in load_file(path).items()}), path)


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def assert_same_tensors(folder, wanted):
    found, wanted = (load_file(each / "model.safetensors") for each in (folder, wanted))
    assert found.keys() == wanted.keys()
    assert [key for key in wanted if found[key].dtype != wanted[key].dtype or not found[key].equal(wanted[key])] == []
