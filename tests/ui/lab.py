"""A real JupyterLab on loopback, with folders of its own, and a headless Chromium to drive it."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import nbformat
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.ui.gate import PATIENCE_SECONDS

_BROWSERS = ("chromium", "chromium-browser", "google-chrome")
_BROWSER_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_SERVER_FLAGS = [
    "--no-browser",
    "--allow-root",
    "--ip=127.0.0.1",
    "--port=0",
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
    "--LabApp.expose_app_in_browser=True",
]
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "apputils-extension/themes": {"adaptive-theme": True},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


@contextmanager
def jupyterlab(root: Path | None, home: Path, python: Path | None = None, **environment: str):
    """Have `workbench lab` serve `root` or the lessons, and yield a function from a notebook to its address."""
    for plugin, settings in _SETTINGS.items():
        file = home / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(settings))
    folders = ("CONFIG", "DATA", "RUNTIME")
    environment |= {f"JUPYTER_{name}_DIR": str(home / name.lower()) for name in folders}
    environment |= {f"JUPYTERLAB_{name}_DIR": str(home / name.lower()) for name in ("SETTINGS", "WORKSPACES")}
    environment |= {"IPYTHONDIR": str(home / "ipython"), "JUPYTER_TOKEN": (token := secrets.token_hex())}
    log = home / "server.log"
    with log.open("w") as output:
        command = [python or sys.executable, "-P", "-m", "workbench", "lab", *[str(root)] * bool(root), *_SERVER_FLAGS]
        server = psutil.Popen(command, env=os.environ | environment, stdout=output, stderr=subprocess.STDOUT)
    try:
        port = _port(server, home / "runtime", log)
        yield lambda notebook: f"http://127.0.0.1:{port}/lab/tree/{notebook}?token={token}"
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [*server.children(recursive=True), server]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        server.wait()


def _port(server, runtime: Path, log: Path) -> int:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        if "is running at" in log.read_text():
            with suppress(StopIteration, ValueError):  # The file is still being written.
                return json.loads(next(runtime.glob("jpserver-*.json")).read_text())["port"]
        time.sleep(0.1)
    pytest.fail(f"JupyterLab did not start:\n{log.read_text()}")


@contextmanager
def browser_page(width: int = 1280, height: int = 720):
    with sync_playwright() as playwright:
        chromium = next(filter(None, map(shutil.which, _BROWSERS)), playwright.chromium.executable_path)
        if not Path(chromium).exists():
            pytest.fail(
                "This test needs Chromium. Install it with `apt-get install chromium` or the like, "
                f"or with `{sys.executable} -m playwright install --with-deps chromium`."
            )
        browser = playwright.chromium.launch(executable_path=chromium, args=_BROWSER_FLAGS)
        try:
            page = browser.new_page(viewport={"width": width, "height": height})
            page.set_default_timeout(PATIENCE_SECONDS * 1000)
            expect.set_options(timeout=PATIENCE_SECONDS * 1000)
            yield page
        finally:
            browser.close()


def open_notebook(page, address: str) -> None:
    """Returns once the kernel can run a cell."""
    page.goto(address)
    page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'")


def write_notebook(path: Path, *sources: str) -> None:
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), path)


def run_cell(page, index: int) -> None:
    """Run one of the code cells, as a user does."""
    page.locator(".jp-CodeCell .cm-content").nth(index).click()
    page.keyboard.press("Control+Enter")
