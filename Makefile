PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export ORT_DISABLE_TELEMETRY ?= 1

.PHONY: setup demo test test-slow test-all lint check-gpu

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

check-gpu: setup
	$(BIN)/python -m tools.check_gpu

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
