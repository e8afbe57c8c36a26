PYTHON ?= python3
CONFIG ?= ray_config.yaml
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup
# TORCH_INDEX names an index of CPU-only builds, which spares a machine without a GPU the CUDA download.
TORCH := $(shell grep -o 'torch==[0-9.]*' pyproject.toml)
INSTALL_TORCH = $(if $(TORCH_INDEX),$(@D)/bin/pip install --quiet --index-url $(TORCH_INDEX) $(TORCH))

.PHONY: serve install install-dev models test test-all soak bench lint

serve: install
	exec $(BIN)/leadout serve $(CONFIG)

test: models
	$(PYTEST) -m "not slow"

# The tests that drive nginx and Chromium are skipped without them. See docs/contributing.md.
test-all: install-dev .venv/clients/.installed .venv/codex/.installed .venv/wheel/.installed
	$(BIN)/python -m tests.real_models --all
	$(PYTEST)

soak: install-dev
	$(BIN)/python -m tests.soak

# PEERS is NAME=URL for each running server to compare with, that with no drafter first.
bench: install
	$(BIN)/python -m benchmarks.headline $(addprefix --peer=,$(PEERS)) $(OPTIONS)

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.installed
install-dev: .venv/.installed-dev

# The real weights that the tests compare with transformers. Once cached, this needs no network.
models: install-dev
	$(BIN)/python -m tests.real_models

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The sizes are those of the x86-64 wheels that the pinned torch requires, and of the files in them.
.venv/.installed: pyproject.toml | $(BIN)/python
	@if [ -z "$(TORCH_INDEX)" ] && [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1 \
		&& ! $(BIN)/pip show --quiet torch 2>/dev/null; then \
		echo "This machine has no NVIDIA GPU, but torch's default build brings CUDA's libraries:"; \
		echo "2.0 GB to download, and 2.9 GB on disk. To skip them, press Ctrl-C, and add TORCH_INDEX=URL to"; \
		echo "this command, with the index URL that pytorch.org/get-started/locally gives for Pip and CPU."; \
	fi
	$(INSTALL_TORCH)
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: .venv/.installed tests/oracles.txt tests/quantizers.txt
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip install --quiet --no-deps --requirement tests/oracles.txt
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/quantizers --requirement tests/quantizers.txt
	touch $@

.venv/clients/.installed: tests/api/clients.txt | $(BIN)/python
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

# Only the dependencies that the wheel declares. Its test builds the wheel anew, and serves from it here.
.venv/wheel/.installed: pyproject.toml | $(BIN)/python
	$(PYTHON) -m venv --clear $(@D)
	$(INSTALL_TORCH)
	$(@D)/bin/pip install --quiet --no-compile .
	$(@D)/bin/pip uninstall --quiet --yes leadout
	touch $@

# Codex CLI comes from npm. Without npm, its test is skipped.
.venv/codex/.installed: | $(BIN)/python
	if command -v npm >/dev/null; then npm install --silent --prefix $(@D) @openai/codex@0.177.3 && touch $@; fi
