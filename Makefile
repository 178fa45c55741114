PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install
JOBS ?= $(shell nproc 2>/dev/null || echo auto)
# Where there is a GPU, add the TensorRT flavour that runs on all of them.
GPU_EXTRA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,tensorrt)
OLDEST_LEAN := $(if $(findstring Linux x86_64,$(shell uname -sm)),$(VENV)/oldest-lean/.done)
# The tests start hundreds of Python processes, and each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install test test-models test-cluster test-gpu test-image test-runtime gpu-report lint oracle bench docs

demo: $(VENV)/.test
	@$(BIN)/python -m examples.demo $(if $(WEIGHTS),--weights "$$WEIGHTS") $(if $(IMAGE),--image "$$IMAGE")

install: $(VENV)/.test $(VENV)/.models $(VENV)/.lint $(VENV)/.cluster $(OLDEST_LEAN)

test: $(VENV)/.test $(OLDEST_LEAN)
	$(BIN)/python -m pytest -n $(JOBS) --maxprocesses 8 -m 'not models' $(PYTEST_ARGS)

# Whole models against their own libraries. Without `make oracle`, the comparisons with Ultralytics skip.
test-models: $(VENV)/.test $(VENV)/.models
	$(BIN)/python -m pytest -n $(JOBS) --maxprocesses 8 -m models $(PYTEST_ARGS)

# Starts PostgreSQL, Valkey, MinIO, SeaweedFS and Caddy from PATH, or from the folder TRTBUILD_TEST_SERVICES.
test-cluster: $(VENV)/.test $(VENV)/.cluster
	$(BIN)/python -m pytest --cluster tests/cluster tests/deploy tests/store $(PYTEST_ARGS)

test-gpu: $(VENV)/.test
	$(BIN)/python -m pytest --gpu $(PYTEST_ARGS)

# Builds the image and starts compose.yaml, on Docker or Podman. It fetches several GB.
test-image: $(VENV)/.test
	$(BIN)/python -m pytest --image tests/image $(PYTEST_ARGS)

# Installs ./runtime with pip in a new environment, and serves from it.
test-runtime: $(VENV)/.test
	$(BIN)/python -m pytest --install tests/install $(PYTEST_ARGS)

gpu-report: $(VENV)/.test $(VENV)/.oracle $(VENV)/.sahi
	$(BIN)/python -m benchmarks.gpu_report $(REPORT_ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=client $(BIN)/lint-imports

# Installs Ultralytics (AGPL), which turns on the tests that compare with it.
oracle: $(VENV)/.oracle

bench: $(VENV)/.test $(VENV)/.oracle $(VENV)/.sahi
	$(BIN)/python -m benchmarks $(BENCH_ARGS)

# The reference pages and the schema that come from the code.
docs: $(VENV)/.test
	$(BIN)/python -m docs.generate

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit("trtbuild needs Python 3.11 or later: set PYTHON=" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.test $(VENV)/.lint $(VENV)/.oracle $(VENV)/.bench $(VENV)/.models $(VENV)/.cluster: $(VENV)/.%: pyproject.toml | $(VENV)/.base
	$(INSTALL) --quiet --editable '.[$*$(GPU_EXTRA)]'
	@touch $@

# The product alone comes first. Resolved together with the tests' packages, uv settles on an old torch.
$(VENV)/.base: | $(BIN)/python
	$(INSTALL) --quiet --editable .
	@touch $@

$(VENV)/.sahi: $(VENV)/.bench
	$(INSTALL) --quiet --no-deps sahi==0.12.8
	@touch $@

# The oldest bindings that the plugins support, on the oldest library that PyPI has as a wheel.
$(VENV)/oldest-lean/.done: | $(BIN)/python
	$(INSTALL) --quiet --no-deps --upgrade --target $(@D) tensorrt-lean-cu12-bindings==10.8.0.43 tensorrt-lean-cu12-libs==10.15.1.29
	@touch $@
