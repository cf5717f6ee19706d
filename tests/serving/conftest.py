import pytest

from tests.serving.stand_in_vllm import interpreter


@pytest.fixture(scope="session")
def python(tmp_path_factory):
    return interpreter(tmp_path_factory.mktemp("vllm"))
