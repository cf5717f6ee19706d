import gc
import socket
import tempfile

import huggingface_hub
import pytest

from tests.stand_in_hub import running_hub
from tests.tiny import tiny_checkpoint
from workbench.processes import collect_garbage_seldom

collect_garbage_seldom()
_LONGEST = ("in_jupyterlab", "test_stand_in.py", "test_real_model.py", "test_ranks.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A worker takes a whole file, or all that needs JupyterLab. The longest go first, so that all end together."""
    for item in items:
        group = item.path.parent if item.path.parent.name == "in_jupyterlab" else item.path
        item.add_marker(pytest.mark.xdist_group(f"{group.parent.name}-{group.stem}"))
    items.sort(key=lambda item: set(_LONGEST).isdisjoint(item.path.parts[-2:]))
    gc.freeze()  # Otherwise each collection goes through all that the libraries have imported.


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """No test reads or fills the user's own. Tensors are kept only where a test asks, so that each run is real."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORKBENCH_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        patch.setenv("WORKBENCH_CACHE_SIZE", "0")
        yield folder


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def mixtral(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("mixtral"), "mixtral")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The stand-in is the only address that these tests can reach, and nothing is left among the temporary files."""
    with running_hub() as hub:
        look_up = socket.getaddrinfo

        def only_the_stand_in(host, port, *args, **kwargs):
            if (host, port) != hub.server_address:
                pytest.fail(f"{host}:{port} was asked for")
            return look_up(host, port, *args, **kwargs)

        monkeypatch.setattr(socket, "getaddrinfo", only_the_stand_in)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", hub.endpoint)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        huggingface_hub.close_session()
        yield hub
        huggingface_hub.close_session()
    assert not list(tmp_path.glob("workbench-upload-*"))
