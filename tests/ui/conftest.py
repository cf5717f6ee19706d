import sys

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import workbench as wb
from tests.tiny import tiny_checkpoint
from tests.ui.gate import Gate
from tests.ui.warm import stop_server, warm_workers
from workbench.ui import tasks


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Untied, since a random model with tied embeddings answers by repeating the last token."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    return str(tiny_checkpoint(folder, num_hidden_layers=3, tie_word_embeddings=False))


@pytest.fixture(scope="session")
def fork_server():
    yield
    stop_server()


@pytest.fixture(scope="module", autouse=True)
def warm(fork_server):
    """Only the tests that start a kernel or a script of their own get their workers from a fresh interpreter."""
    with warm_workers():
        yield


@pytest.fixture
def here(tmp_path, monkeypatch):
    """The notebook's folder, empty."""
    (folder := tmp_path / "notebook").mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def new_bench(here):
    made = []

    def new(*arguments, **keywords):
        small = {"num_calibration_samples": 8, "max_seq_length": 64, "evaluation_tokens": 128}
        made.append(wb.Workbench(*arguments, **small | keywords))
        return made[-1]

    yield new
    for bench in made:
        bench.close()


@pytest.fixture
def gate(tmp_path, monkeypatch):
    gate = Gate(tmp_path / "gate")
    monkeypatch.setattr(tasks, "compress", gate.task)
    return gate


@pytest.fixture
def shell(here, tmp_path):
    config = Config({"HistoryManager": {"enabled": False}})
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it.
        shell = InteractiveShell(config=config, ipython_dir=str(tmp_path))
    shell.run_line_magic("load_ext", "workbench")
    return shell
