import pytest

from tests.tasks import models


@pytest.fixture(scope="session")
def llava(tmp_path_factory):
    return models.vision_model(tmp_path_factory.mktemp("llava"), "llava")


@pytest.fixture(scope="session")
def whisper(tmp_path_factory):
    return models.whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    return models.embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="session")
def t5(tmp_path_factory):
    return models.text_model(tmp_path_factory.mktemp("t5"), "t5", "AutoModelForSeq2SeqLM")
