from functools import cache

import pytest

from tests.runtimes.families import checkpoint


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """Returns the folder of a family's small model, which no test may change."""
    return cache(lambda name: checkpoint(tmp_path_factory.mktemp("family") / name, name))
