PYTHON ?= python3
CONFIG ?= ray_config.yaml
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup

.PHONY: serve install install-dev models test test-all soak bench lint

serve: install
	exec $(BIN)/leadout serve $(CONFIG)

test: models
	$(PYTEST) -m "not slow"

# The tests that drive nginx and Chromium are skipped without them. See docs/contributing.md.
test-all: install-dev .venv/clients/.installed .venv/codex/.installed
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

# TORCH_INDEX names an index of CPU-only builds, which spares a machine without a GPU the CUDA download.
.venv/.installed: pyproject.toml | $(BIN)/python
	@if [ -z "$(TORCH_INDEX)" ] && [ "$$(uname)" = Linux ] && ! command -v nvidia-smi >/dev/null \
		&& ! $(BIN)/pip show --quiet torch 2>/dev/null; then \
		echo "This machine has no NVIDIA GPU, but torch's default build brings several GB of CUDA libraries."; \
		echo "To skip them, press Ctrl-C, and add TORCH_INDEX=URL to this command, as README.md explains."; \
	fi
	$(if $(TORCH_INDEX),$(BIN)/pip install --quiet --index-url $(TORCH_INDEX) "$$(grep -o 'torch==[0-9.]*' $<)")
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

# Codex CLI comes from npm. Without npm, its test is skipped.
.venv/codex/.installed: | $(BIN)/python
	if command -v npm >/dev/null; then npm install --silent --prefix $(@D) @openai/codex@0.177.3 && touch $@; fi
