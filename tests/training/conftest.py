import pytest

import workbench as wb
from tests.runs import run
from tests.tiny import tiny_checkpoint


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="session")
def pruned(dense, tmp_path_factory):
    return run(dense, wb.MagnitudePruningModifier(mask_structure="2:4"), tmp_path_factory.mktemp("pruned") / "x").folder
