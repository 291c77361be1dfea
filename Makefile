# Each target first builds .venv if necessary. PYTHON= selects its interpreter, GPU=1 adds JAX for CUDA, and
# ARGS= is passed on to s2l, JupyterLab or pytest.
VENV ?= .venv
BIN := $(VENV)/bin
EXTRAS := $(VENV)/.installed-test $(if $(filter 1,$(GPU)),$(VENV)/.installed-cuda)
PYTEST := $(BIN)/python -m pytest
UV_INSTALL := $(BIN)/uv pip install --quiet
PEERS_VENV := .venv-peers
BENCH_VENV := .venv-bench

SUPPORTED_VERSIONS := 3.12 3.13 3.14
get_version = $(filter $(SUPPORTED_VERSIONS),$(shell $(1) -c "import sys; print('%d.%d' % sys.version_info[:2])" 2>/dev/null))
VENV_VERSION := $(call get_version,$(BIN)/python)
ifdef PYTHON
VERSION := $(call get_version,$(PYTHON))
ifeq ($(VERSION),)
$(error PYTHON=$(PYTHON) is not one of Python $(SUPPORTED_VERSIONS). Omit PYTHON, and make provides a suitable one)
endif
else
VERSION := $(or $(VENV_VERSION),$(shell cat .python-version))
endif
# The `venv` target, if $(VENV) is missing or has another Python version.
NEW_VENV := $(if $(filter $(VERSION),$(VENV_VERSION)),,venv)
# It runs in /, because here a pyenv shim would demand the version in .python-version, which may be missing.
PROVIDE_PYTHON := cd / && python3 "$(CURDIR)/scripts/bootstrap.py" python $(VERSION) "$(abspath $(VENV))-conda"

.PHONY: figures install lab test test-all test-slurm bench bench-width lint docs code-reference land pins venv

figures: install
	$(BIN)/s2l reproduce $(ARGS)

install: $(EXTRAS)

# JupyterLab follows no link out of its root, and the notebooks link to docs/.
lab: install $(VENV)/.installed-lab
	$(BIN)/jupyter lab --ServerApp.root_dir=. notebooks/01_method.ipynb $(ARGS)

test: install
	$(PYTEST) -n 2 -m "not slow and not slurm" $(ARGS)

test-all: install $(PEERS_VENV)/.installed
	$(PYTEST) -n 2 -m "not slurm" -p tests.no_skips --durations 15 $(ARGS)

# Needs root, and Debian's slurm-wlm and iproute2.
test-slurm: install
	bash tests/one_node_slurm.sh $(PYTEST) -m slurm -p tests.no_skips tests/test_slurm.py $(ARGS)

bench: install $(BENCH_VENV)/.installed
	$(BIN)/python benchmarks/run.py $(BENCH_VENV)/bin/python $(ARGS)

bench-width: install
	$(BIN)/python benchmarks/width.py $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

docs: install
	$(BIN)/python scripts/generate_docs.py

# Declares the current training code equivalent to that of the shipped runs, if the pinned updates still hold.
code-reference: install
	$(PYTEST) tests/test_protocols.py
	$(BIN)/python scripts/renew_code_reference.py

# FROM= lists the workspaces, or single records, to ship from.
land: install
	$(BIN)/python scripts/land.py $(FROM)

# Keeps the pins that still satisfy pyproject.toml. ARGS=--upgrade upgrades them all.
pins: $(NEW_VENV) | $(BIN)/uv
	$(BIN)/uv pip compile --quiet pyproject.toml --extra test --universal \
		--python-version $(firstword $(SUPPORTED_VERSIONS)) \
		--no-annotate --custom-compile-command "make pins" --output-file constraints.txt $(ARGS)

venv:
	@python="$(or $(PYTHON),$$($(PROVIDE_PYTHON)))" && \
		"$$python" -m venv $(if $(wildcard $(VENV)/pyvenv.cfg),--clear) $(VENV)

$(BIN)/uv: $(NEW_VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt uv

$(VENV)/.installed-%: pyproject.toml constraints.txt $(NEW_VENV) | $(BIN)/uv
	@echo "Installing s2l[$*] into $(VENV)."
	$(UV_INSTALL) --python $(BIN)/python --constraint constraints.txt --editable ".[$*]"
	@touch $@

# PyTorch's Kron, which ours is tested against, has an environment of its own.
$(PEERS_VENV)/.installed: | $(BIN)/uv
	$(BIN)/python -m venv $(PEERS_VENV)
	$(UV_INSTALL) --python $(PEERS_VENV)/bin/python torch==2.16.0 kron-torch==0.3.3 numpy
	touch $@

# The peers run on our Python, with the newest JAX that they allow.
$(BENCH_VENV)/.installed: benchmarks/peers.txt
	$(BIN)/python -m venv $(BENCH_VENV)
	$(BENCH_VENV)/bin/python -m pip install --requirement $< $(if $(filter 1,$(GPU)),"jax[cuda13]")
	touch $@
