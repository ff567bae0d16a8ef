PYTHON ?= python3
BIN := .venv/bin
PIP := -m pip install --quiet --disable-pip-version-check
RIG := $(CURDIR)/.cache/cluster
KERNELS := .cache/kernels
VLLM_ROUTER := .cache/vllm-router-0.1.17
SMG := .cache/smg-1.13.0
PEERS := --vllm-router $(VLLM_ROUTER)/bin/python --smg $(SMG)/bin/python
REGISTRY ?= localhost
DIST ?= dist

.PHONY: up test test-slow test-cluster test-vllm test-sglang test-clients chaos test-kernels test-kernels-gpu images release lint lint-kernels bench bench-router bench-simulator bench-limits bench-overload bench-vllm bench-sglang bench-full-cache constraints crds

up: .venv/local
	@exec $(BIN)/cairn up examples/local.yaml $(ARGS)

test: .venv/dev
	$(BIN)/pytest -m "not slow" $(ARGS)

test-slow: .venv/dev
	$(BIN)/pytest -m slow $(ARGS)

test-cluster: export CAIRN_TEST_RIG := $(RIG)
test-cluster: .venv/dev
	tests/rigs/cluster/install.sh "$(RIG)" programs
	PATH="$(RIG)/env/bin:$$PATH" $(BIN)/pytest tests/chart tests/api_server $(ARGS)
	$(BIN)/python -m tests.rigs.scripted_model >/dev/null
	$(BIN)/python -m tests.rigs.smollm2 >/dev/null
	$(BIN)/python -m tests.rigs.encoders >/dev/null
	$(BIN)/python -m tests.rigs.s3 >/dev/null
	tests/rigs/sglang/install.sh
	tests/rigs/vllm/install.sh
	tests/rigs/cluster/run.sh $(BIN)/pytest tests/e2e $(ARGS)

test-vllm: .venv/dev
	tests/rigs/vllm/install.sh
	$(BIN)/pytest tests/vllm $(ARGS)

test-sglang: .venv/dev
	tests/rigs/sglang/install.sh
	$(BIN)/pytest tests/sglang $(ARGS)

test-clients: .venv/dev
	tests/rigs/clients/install.sh
	$(BIN)/python -m tests.rigs.clients.offline $(BIN)/pytest tests/clients $(ARGS)

test-kernels: $(KERNELS)/dev
	$(KERNELS)/bin/pytest kernels/tests $(ARGS)

# It installs nothing: PYTHON must have torch, Triton and pytest.
test-kernels-gpu:
	cd kernels && $(PYTHON) -m pytest --gpu $(ARGS) && $(PYTHON) -m cairn_kernels bench

chaos: .venv/dev
	$(BIN)/python -m tests.chaos $(ARGS)

# IMAGES="control-plane llamacpp" picks some. Without Docker, the rig's builder needs .venv to install itself.
images: export CAIRN_TEST_RIG := $(RIG)
images:
	@docker info >/dev/null 2>&1 || $(MAKE) --silent .venv/dev
	REGISTRY=$(REGISTRY) images/build.sh $(IMAGES)

# The default REGISTRY is not passed on: a release is for one that the user names.
release: .venv/dev
	PYTHON=$(BIN)/python images/release.sh "$(if $(filter file,$(origin REGISTRY)),,$(REGISTRY))" "$(DIST)" $(IMAGES)

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

lint-kernels: $(KERNELS)/dev
	cd kernels && ../$(KERNELS)/bin/mypy --cache-dir ../$(KERNELS)/mypy

bench: .venv/dev $(VLLM_ROUTER)/installed $(SMG)/installed
	$(BIN)/python -m tests.benchmarks.peers $(PEERS) $(ARGS)

bench-router: .venv/dev $(VLLM_ROUTER)/installed $(SMG)/installed
	$(BIN)/cairn bench router $(PEERS) $(ARGS)

bench-simulator: .venv/dev
	$(BIN)/python -m tests.benchmarks.simulator $(ARGS)

bench-limits: .venv/dev
	$(BIN)/python -m tests.benchmarks.limits $(ARGS)

bench-overload: .venv/dev
	tests/rigs/vllm/install.sh
	tests/rigs/sglang/install.sh
	$(BIN)/python -m tests.benchmarks.overload $(ARGS)

bench-vllm: .venv/dev $(VLLM_ROUTER)/installed
	tests/rigs/vllm/install.sh
	$(BIN)/python -m tests.benchmarks.vllm_peers --vllm-router $(VLLM_ROUTER)/bin/python

bench-sglang: .venv/dev $(SMG)/installed
	tests/rigs/sglang/install.sh
	$(BIN)/python -m tests.benchmarks.sglang_peers --smg $(SMG)/bin/python

bench-full-cache: .venv/dev $(VLLM_ROUTER)/installed
	tests/rigs/vllm/install.sh
	$(BIN)/python -m tests.benchmarks.full_cache --vllm-router $(VLLM_ROUTER)/bin/python $(ARGS)

crds: .venv/dev
	$(BIN)/python -m cairn_crds.definition > charts/cairn/templates/crds.yaml
	for kind in modeldeployments teams servednames; do $(BIN)/python -m cairn_crds.definition $$kind > crds/$$kind.yaml; done

# Pins the newest versions that pyproject.toml allows.
constraints:
	$(PYTHON) -m venv --clear .cache/constraints
	.cache/constraints/bin/python $(PIP) --editable ".[dev]"
	.cache/constraints/bin/pip freeze --exclude-editable > constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Cairn needs Python 3.11 or later: set PYTHON.")'
	$(PYTHON) -m venv .venv

.venv/local .venv/dev: .venv/%: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Cairn into .venv"
	@$(BIN)/python $(PIP) --constraint constraints.txt --editable ".[$*]"
	@touch $@

$(KERNELS)/dev: kernels/pyproject.toml kernels/constraints.txt
	$(PYTHON) -m venv $(KERNELS)
	$(KERNELS)/bin/python $(PIP) --constraint kernels/constraints.txt --editable "kernels[dev]"
	@touch $@

# Each peer router has an environment of its own, named NAME-VERSION.
.cache/%/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) $(shell echo $* | sed -E 's/-([0-9.]+)$$/==\1/')
	@touch $@
