PYTHON ?= python3
VENV ?= .venv
JAX_TESTS ?= tests/layers
BIN = $(VENV)/bin

# Without stored bytecode, each process that a test starts would compile TensorFlow again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test test-all test-jax lint

train: $(VENV)/installed
	$(BIN)/python -m train.mnist_vae --capacity 2

test: $(VENV)/installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow"

test-all: test
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow $(SLOW_TESTS)

test-jax: $(VENV)/installed
	KERAS_BACKEND=jax $(BIN)/python -m pytest -q -n 2 --dist worksteal $(JAX_TESTS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/installed: requirements.txt setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile -r requirements.txt -e .
	touch $@
