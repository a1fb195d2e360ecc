PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST ?= .venv-oldest
export ORT_DISABLE_TELEMETRY ?= 1

.PHONY: setup demo test test-slow test-all test-oldest lint check-gpu

setup: $(VENV)/.ready

$(VENV)/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/python -m tools.demo

# One thread for each worker: the models are tiny, and the workers already fill the cores.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto

test: setup
	$(PYTEST) --dist loadfile -m "not slow"

test-slow: setup
	$(PYTEST) --dist worksteal -m slow

test-all: test test-slow

# Each lower bound in pyproject.toml becomes an exact version, but for those of the build and the tensorrt extra.
$(OLDEST)/.ready: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST)
	grep -vE '^(requires|tensorrt) =' $< | grep -oE '[a-z0-9-]+>=[0-9.]+' | sed 's/>=/==/' > $(OLDEST)/constraints.txt
	$(OLDEST)/bin/pip install --quiet --constraint $(OLDEST)/constraints.txt --editable ".[dev]"
	touch $@

test-oldest: $(OLDEST)/.ready
	OMP_NUM_THREADS=1 $(OLDEST)/bin/pytest --numprocesses auto --dist loadfile -m "not slow"

check-gpu: setup
	$(BIN)/python -m tools.check_gpu

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
