import shutil

import pytest

from tests.adapters.trained import adapter_of, loaded_base, merged_by_peft, saved
from tests.tiny import tiny_checkpoint
from tests.tokenizer import tiny_tokenizer


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    base = tiny_checkpoint(folder / "base")
    adapter = adapter_of(base, folder / "adapter")
    tiny_tokenizer().save_pretrained(saved(merged_by_peft(loaded_base(base), adapter), folder / "merged"))
    return folder


@pytest.fixture
def merged(originals):
    return originals / "merged"


@pytest.fixture
def base(originals, tmp_path):
    return shutil.copytree(originals / "base", tmp_path / "base")


@pytest.fixture
def adapter(originals, base, tmp_path):
    folder = shutil.copytree(originals / "adapter", tmp_path / "adapter")
    config = folder / "adapter_config.json"
    config.write_text(config.read_text().replace(str(originals / "base"), str(base)))
    return folder


@pytest.fixture
def moved(adapter, base, tmp_path):
    """The base, where its adapter does not look for it."""
    return base.rename(tmp_path / "moved")
