"""What a user is told when the Hub refuses, against a stand-in on loopback."""

import socket
import traceback
from pathlib import Path

import pytest
from huggingface_hub import constants

import workbench as wb
from tests.stand_in_hub import running_hub
from tests.tiny import tiny_checkpoint
from workbench.processes import as_failure

SECRET = "hf_" + "x" * 34


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("hub") / "tiny")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    with running_hub() as hub:
        settings = {"ENDPOINT": hub.endpoint, "HF_HUB_CACHE": "cache", "HF_TOKEN_PATH": "none", "HF_HUB_OFFLINE": False}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        yield hub


def told(call, *arguments, **keywords):
    with pytest.raises(wb.WorkbenchError) as caught:
        call(*arguments, **keywords)
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


@pytest.mark.parametrize(
    ("status", "code", "is_signed_in", "remedy"),
    [
        (401, "GatedRepo", False, "is gated. Ask for access rights on its Hub page, then sign in"),
        (403, "GatedRepo", True, "wait until they are granted"),
        (401, "", False, "Check the"),
        (404, "RepoNotFound", True, "if it is private, sign in"),
        (401, "", True, "it has expired or is not valid"),
        (401, "GatedRepo", True, "it has expired or is not valid"),
        (403, "", True, "You have no right"),
        (418, "", True, "Client error '418 "),
    ],
)
def test_each_refusal_has_its_remedy(hub, model, monkeypatch, status, code, is_signed_in, remedy):
    hub.refusal = status, code
    if is_signed_in:
        monkeypatch.setenv("HF_TOKEN", SECRET)
    assert remedy in told(wb.plan, "owner/name", "fp8")
    assert remedy in told(wb.plan, model, "w4a16", dataset="owner/name")


@pytest.mark.parametrize("refusal", [(403, ""), (404, "RepoNotFound")])
def test_a_mistyped_id_gets_the_spelling_of_a_cached_one(hub, refusal):
    (snapshot := Path("cache/models--owner--tiny-model/snapshots/abc")).mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    hub.refusal = refusal
    message = told(wb.plan, "owner/tiny-modle", "fp8")
    assert "Check the spelling" in message and message.endswith("Did you mean 'owner/tiny-model'?")


def test_a_hub_that_cannot_be_reached_is_named_without_its_password(hub, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://me:{SECRET}@127.0.0.1:{closed.getsockname()[1]}")
        assert "the connection" in told(wb.load, "owner/name")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert "HF_HUB_OFFLINE" in told(wb.load, "owner/name")


def test_load_sends_its_token_and_honours_local_files_only(hub):
    hub.refusal = 401, ""
    assert "expired" in told(wb.load, "owner/name", token=SECRET)
    assert "local_files_only" in told(wb.load, "owner/name", local_files_only=True)


def test_a_token_is_never_shown(hub, model):
    told(wb.load, "owner/name", token=f"{SECRET}\n")
    told(wb.plan, model, "w4a16", dataset="owner/name", raw_kwargs={"token": f"{SECRET}\n"})
    assert "hf auth login" in told(wb.oneshot, model, "fp8", token=SECRET)
    assert SECRET not in as_failure(ValueError(f"Bearer {SECRET}")).details
    bench = wb.Workbench(token=SECRET, raw_kwargs={"token": SECRET})
    assert not [form for form in ("python", "magic", "shell") if SECRET in bench.code(form)]
    bench.close()


def test_an_upload_stays_private_and_leaves_notebooks_behind(hub, model, tmp_path):
    folder = wb.save(wb.load(model), tmp_path / "saved")
    (folder / "train.ipynb").write_text(SECRET)
    (folder / "notes.txt").write_text("Mine.")
    with pytest.warns(wb.WorkbenchWarning, match=r"left behind.*notes\.txt"):
        wb.push_to_hub(folder, "me/open", **hub.options)
    assert {"train.ipynb", "notes.txt"}.isdisjoint(hub.files["me/open", "main"])
    assert "exists and is public" in told(wb.push_to_hub, model, "me/open", private=True, **hub.options)
    assert len(hub.commits) == 1
