"""The install resolves on users' machines. uv judges that from PyPI's metadata, and downloads no wheel."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.index

ROOT = Path(__file__).parents[2]
LOCK = ROOT / "constraints.txt"
LINUX, ARM_LINUX, MAC = "x86_64-manylinux_2_28", "aarch64-manylinux_2_28", "aarch64-apple-darwin"
OLDEST_MACOS = "14.0"
PURE_SOURCES = ("rouge-score", "sqlitedict", "word2number")
"""lm-eval needs these. They have no wheels, but are plain Python."""
COLAB = {
    "accelerate": "1.14.0",
    "anywidget": "0.9.21",
    "datasets": "4.0.0",
    "filelock": "3.32.3",
    "fsspec": "2025.3.0",
    "ipykernel": "6.17.1",
    "ipython": "7.34.0",
    "ipywidgets": "7.7.1",
    "jupyter-client": "7.4.9",
    "jupyter-server": "2.20.0",
    "numba": "0.61.2",
    "numpy": "2.1.3",
    "pandas": "2.2.3",
    "psutil": "5.9.5",
    "pyarrow": "18.1.0",
    "pydantic": "2.13.4",
    "pyyaml": "6.0.3",
    "regex": "2025.11.3",
    "requests": "2.32.4",
    "safetensors": "0.8.0",
    "torch": "2.11.0",
    "tornado": "6.5.7",
    "tqdm": "4.67.3",
    "traitlets": "5.7.1",
    "triton": "3.6.0",
}
"""What has to stay of Colab's packages, as googlecolab/backend-info listed them in August 2026."""


def pins(text):
    return {line.split()[0] for line in text.splitlines() if not line.startswith("#")}


def resolved(platform, python, constraints, *options):
    """Only from wheels, since a user may have no compiler."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--constraints", constraints, *options]
    command += ["--python-platform", platform, "--python-version", python, "--only-binary", ":all:", "--no-annotate"]
    command += [word for name in PURE_SOURCES for word in ("--no-binary", name)]
    command += ["--python", sys.executable, "--no-python-downloads"]
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": OLDEST_MACOS}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return pins(done.stdout)


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
@pytest.mark.parametrize("platform", [LINUX, ARM_LINUX, MAC])
def test_the_lock_resolves_and_pins_everything(platform, python):
    needed = resolved(platform, python, LOCK, "--extra", "dev", "--group", "binder")
    assert not needed - pins(LOCK.read_text()), "Run `make lock`."
    assert any(pin.startswith("nvidia-cublas") for pin in needed) == (platform != MAC)


def test_colab_keeps_its_torch_its_widgets_and_its_kernel(tmp_path):
    (kept := tmp_path / "colab.txt").write_text("".join(f"{name}=={version}\n" for name, version in COLAB.items()))
    assert pins(kept.read_text()) <= resolved(LINUX, "3.13", kept)


def test_the_lock_names_no_index_and_no_path():
    assert "/" not in LOCK.read_text()
