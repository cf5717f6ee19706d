import pytest

import workbench as wb
from tests.accuracy.sums import train_adder
from workbench.api import accuracy

COARSE = """
QuantizationModifier:
  ignore: [lm_head]
  config_groups:
    all: {targets: [Linear], weights: {num_bits: 2, type: int, symmetric: true, strategy: group, group_size: 32}}
"""


@pytest.fixture(scope="session")
def adder(tmp_path_factory):
    return train_adder(tmp_path_factory.mktemp("adder"))


@pytest.fixture(scope="session")
def damaged(adder, tmp_path_factory):
    """With two bits it has forgotten some of its sums."""
    output = tmp_path_factory.mktemp("damaged") / "out"
    return wb.oneshot(adder, recipe=COARSE, output_dir=output, device="cpu", evaluate=False).folder


@pytest.fixture(autouse=True)
def answers(tmp_path, monkeypatch):
    """Each test starts with no answer in the cache."""
    monkeypatch.setenv("WORKBENCH_CACHE", str(folder := tmp_path / "cache"))
    return folder


@pytest.fixture
def loads(monkeypatch):
    """The folders that are loaded to answer tasks."""
    sources, load = [], accuracy.load
    monkeypatch.setattr(accuracy, "load", lambda source, *x, **y: sources.append(source) or load(source, *x, **y))
    return sources
