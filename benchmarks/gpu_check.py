"""The GPU tests and then the GPU benchmark, on a machine that may have no network, no `make` and no pip.

Its Python needs torch, triton, numpy, pandas and transformers. Whatever else it lacks is unpacked for the length of
the check from the wheels that `--gather` has put into gpu-wheels/. Other options go to `benchmarks.gpu`.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WHEELS = ROOT / "gpu-wheels"
FOR_THE_PRODUCT = ["accelerate", "compressed-tensors", "gguf", "loguru", "psutil"]
FOR_PYDANTIC = ["pydantic", "pydantic-core", "annotated-types", "typing-inspection"]
FOR_PYTEST = ["pytest", "iniconfig", "pluggy", "pygments"]
_PLATFORMS = ["manylinux_2_28_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64"]
_REHEARSAL = ["--device", "cpu", "--shape", "tiny", "--samples", "8", "--seq-len", "64"]


def gather(python_version: str) -> None:
    shutil.rmtree(WHEELS, ignore_errors=True)
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += ["--python-version", python_version, *(f"--platform={name}" for name in _PLATFORMS)]
    command += ["--constraint", str(ROOT / "constraints.txt"), "--dest", str(WHEELS)]
    subprocess.run([*command, *FOR_THE_PRODUCT, *FOR_PYDANTIC, *FOR_PYTEST], check=True)
    print(f"{sum(wheel.stat().st_size for wheel in WHEELS.iterdir()) / 1e6:.1f} MB in {WHEELS}")


def unpack_missing(wheels: Path, site: Path) -> None:
    """What is installed wins, since the machine's other packages were chosen to go with it."""
    for wheel in sorted(wheels.glob("*.whl")):
        if not any(metadata.distributions(name=wheel.name.partition("-")[0])):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)


def check(rehearse: bool, options: list[str]) -> int:
    # Only files with GPU tests are collected, since the others import tools that the machine may lack.
    tests = [
        str(file) for file in sorted(ROOT.glob("tests/**/test_*.py")) if "@pytest.mark.gpu\n" in file.read_text("utf-8")
    ]
    commands = [
        ["pytest", "-q", "-m", "gpu", *["--collect-only", "-q"] * rehearse, *tests],
        ["benchmarks.gpu", *_REHEARSAL * rehearse, *options],
    ]
    with tempfile.TemporaryDirectory() as site:
        unpack_missing(WHEELS, Path(site))
        path = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
        done = [subprocess.run([sys.executable, "-m", *x], cwd=ROOT, env=environment, check=False) for x in commands]
    return int(any(process.returncode for process in done))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__, allow_abbrev=False)
    parser.add_argument("--gather", metavar="X.Y", help="only download the wheels, for this Python on x86-64 Linux")
    parser.add_argument("--rehearse", action="store_true", help="collect the tests, and run a tiny shape on the CPU")
    args, options = parser.parse_known_args(argv)
    if args.gather:
        gather(args.gather)
    else:
        sys.exit(check(args.rehearse, options))


if __name__ == "__main__":
    main()
