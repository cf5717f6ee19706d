# Each target sets up what it needs, once. With PYTHON=... it uses that interpreter as it is, and makes no .venv.

BASE_PYTHON ?= python3
ARGS ?=

VENV := .venv
CURRENT_PEER := .venv-peers/current
PRUNING_PEER := .venv-peers/pruning
LOWEST := .venv-peers/lowest
LLAMA_CPP := .venv-peers/llama.cpp
CONDA ?= $(shell for name in micromamba mamba conda; do command -v $$name && break; done)
LOCKER := .venv-peers/uv
# The models are too small to gain from threads, so the tests share the cores, in groups that tests/conftest.py makes.
PARALLEL := OMP_NUM_THREADS=1
WORKERS := --numprocesses auto --maxprocesses 4 --dist loadgroup --no-loadscope-reorder
TORCH := $(shell grep '^torch==' constraints.txt)

ifneq ($(origin PYTHON),command line)
PYTHON := $(VENV)/bin/python
READY := $(VENV)/.installed
MLX := $(VENV)/.mlx
endif

.PHONY: help lab lint test test-quick bench bench-architectures bench-checkpoints bench-cuts bench-distillation bench-fitting \
	bench-intervals bench-notebook bench-other-models bench-runtimes bench-scale peer-check gpu-wheels gpu-check serve-check install-check lowest-check fuzz

help:
	@echo "make lab                open JupyterLab on the quickstart"
	@echo "make test               lint, check types and run the tests"
	@echo "make test-quick         run the tests that are not marked slow"
	@echo "make lock               write constraints.txt from pyproject.toml (ARGS=--upgrade moves the pins)"
	@echo "make bench              compare compression with llmcompressor's (ARGS=--help lists the options)"
	@echo "make bench-checkpoints  measure saving and decompressing (takes ARGS too)"
	@echo "make bench-cuts         measure what removing neurons and blocks costs and gains (takes ARGS too)"
	@echo "make bench-distillation measure what distillation wins back for a 2:4 model (takes ARGS too)"
	@echo "make bench-fitting      hold fitted recipes against a uniform one (takes ARGS too)"
	@echo "make bench-intervals    count how often the error bars cover, and take noise for a difference (takes ARGS too)"
	@echo "make bench-other-models measure an embedding model and, with ARGS='--images DIR', a vision-language model"
	@echo "make bench-runtimes     compare GGUF and MLX files with llama-quantize's and mlx-lm's (takes ARGS too)"
	@echo "make bench-notebook     measure the widget and the Binder demo in JupyterLab; needs Chromium"
	@echo "make bench-architectures  compress a tiny model of every causal and image-text class in transformers (takes ARGS too)"
	@echo "make bench-scale        measure memory at real sizes, the forecasts and resuming (takes ARGS too)"
	@echo "make peer-check         test bitmask checkpoints against compressed-tensors 0.14.0.1"
	@echo "make serve-check VLLM_PYTHON=...  have the vLLM of that interpreter serve each preset's output"
	@echo "make install-check      install a wheel and a git URL, each in a new environment, and try them"
	@echo "make lowest-check       run the tests with the lowest versions that pyproject.toml allows"
	@echo "make fuzz               feed the parsers damaged input for a minute each (takes ARGS too)"
	@echo "make gpu-wheels         gather what gpu-check needs on a machine without a network"
	@echo "make gpu-check          run the GPU tests and benchmark; PYTHON=python3 skips the set-up"

lab: $(READY)
	$(PYTHON) -m workbench lab $(ARGS)

lint: $(READY)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command as lint_imports; lint_imports()'

test: lint $(MLX) $(LLAMA_CPP)/.installed
	$(PARALLEL) $(PYTHON) -m pytest $(WORKERS) $(ARGS)

test-quick: $(READY)
	$(PARALLEL) $(PYTHON) -m pytest $(WORKERS) -m 'not (slow or hub or index or gpu or peer or serve or install)' $(ARGS)

# uv has an environment of its own, since .venv cannot be installed while the lock is out of date.
.PHONY: lock
lock: $(LOCKER)/.installed
	$(LOCKER)/bin/uv pip compile pyproject.toml --extra dev --group binder --group mlx --universal --python-version 3.11 \
		--no-python-downloads --quiet --no-annotate --custom-compile-command 'make lock' --output-file constraints.txt $(ARGS)

bench: $(READY) $(CURRENT_PEER)/.installed $(PRUNING_PEER)/.installed
	$(PYTHON) -m benchmarks.compression $(ARGS)

bench-architectures: $(READY)
	$(PYTHON) -m benchmarks.architectures $(ARGS)

bench-checkpoints: $(READY) $(PRUNING_PEER)/.installed
	$(PYTHON) -m benchmarks.checkpoints $(ARGS)

bench-cuts: $(READY) $(LLAMA_CPP)/.installed
	$(PYTHON) -m benchmarks.cuts $(ARGS)

bench-distillation: $(READY)
	$(PYTHON) -m benchmarks.distillation $(ARGS)

bench-fitting: $(READY)
	$(PYTHON) -m benchmarks.fitting $(ARGS)

bench-intervals: $(READY)
	$(PYTHON) -m benchmarks.intervals $(ARGS)

bench-runtimes: $(READY) $(MLX) $(LLAMA_CPP)/.installed
	$(PYTHON) -m benchmarks.runtimes $(ARGS)

bench-other-models: $(READY)
	$(PYTHON) -m benchmarks.other_models $(ARGS)

bench-notebook: $(READY)
	$(PYTHON) -m benchmarks.notebook $(ARGS)
	$(PYTHON) -m benchmarks.demo

bench-scale: $(READY)
	$(PYTHON) -m benchmarks.scale $(ARGS)

peer-check: $(READY) $(PRUNING_PEER)/.installed
	$(PYTHON) -m pytest -m peer

serve-check: $(READY)
	VLLM_PYTHON=$(VLLM_PYTHON) $(PYTHON) -m pytest -m serve -rs tests/release/test_serving.py $(ARGS)

install-check: $(READY)
	$(PYTHON) -m pytest -m install tests/release/test_installing.py

lowest-check: $(LOWEST)/.installed $(LLAMA_CPP)/.installed
	$(PARALLEL) $(LOWEST)/bin/python -m pytest $(WORKERS) $(ARGS)

fuzz: $(READY)
	$(PYTHON) -m tests.release.fuzz $(ARGS)

gpu-wheels: GPU_PYTHON_VERSION ?= 3.12
gpu-wheels: $(READY)
	$(PYTHON) -m benchmarks.gpu_check --gather $(GPU_PYTHON_VERSION)

gpu-check: $(READY)
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

# torch goes in first and alone, so that no other package's requirement chooses its build.
define new_venv
	@$(BASE_PYTHON) -c 'import sys; sys.exit("Python 3.11 or later is needed: set BASE_PYTHON." if sys.version_info < (3, 11) else 0)'
	test -x $(@D)/bin/pip || $(BASE_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install $(TORCH)
endef

$(VENV)/.installed: pyproject.toml constraints.txt
	$(new_venv)
	$(@D)/bin/python -m pip install -c constraints.txt -e '.[dev]'
	touch $@

$(VENV)/.mlx: $(VENV)/.installed
	$(@D)/bin/python -m pip install -c constraints.txt mlx-lm $(if $(filter Linux,$(shell uname)),'mlx[cpu]')
	touch $@

# It judges our GGUF files in the tests and the benchmarks. Workbench itself never needs it.
$(LLAMA_CPP)/.installed:
	@test -n "$(CONDA)" || { echo "llama.cpp comes from conda-forge. Install micromamba, mamba or conda."; exit 1; }
	rm -rf $(@D)
	$(CONDA) create --yes --quiet --prefix $(abspath $(@D)) --override-channels --channel conda-forge 'llama.cpp=9222=cpu*'
	touch $@

$(LOCKER)/.installed:
	$(BASE_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install uv
	touch $@

$(LOWEST)/.installed: TORCH := $(shell sed -n 's/^ *"torch>=\([^,"]*\).*/torch==\1/p' pyproject.toml)
# Only release 1 of jupyterlab_widgets draws ipywidgets 7 in JupyterLab.
$(LOWEST)/.installed: pyproject.toml
	$(new_venv)
	sed -n '/^dependencies/,/^]/s/^ *"\([^>]*\)>=\([^,"]*\).*/\1==\2/p' pyproject.toml > $(@D)/lowest.txt
	$(@D)/bin/python -m pip install -c $(@D)/lowest.txt -e '.[dev]' 'jupyterlab_widgets<2'
	touch $@

$(CURRENT_PEER)/.installed:
	$(new_venv)
	$(@D)/bin/python -m pip install $(TORCH) llmcompressor==0.15.0
	touch $@

# The last release that prunes declares an older torch than ours, so its requirements are installed by name.
$(PRUNING_PEER)/.installed:
	$(new_venv)
	$(@D)/bin/python -m pip install $(TORCH) 'transformers==4.57.*' 'datasets<4.7' 'accelerate<1.13' \
		auto-round==0.10.2 loguru nvidia-ml-py pillow pydantic
	$(@D)/bin/python -m pip install --no-deps 'llmcompressor==0.10.0.*' compressed-tensors==0.14.0.1
	touch $@
