PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint soak bench test-ray bench-ray

demo: $(VENV)/has-core
	$(BIN)/python examples/review.py

test: $(VENV)/has-test
	$(BIN)/python -m pytest

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

soak: $(VENV)/has-test
	PYTHONPATH=tests $(BIN)/python -m simulator --seeds 100000
	GRAPHFOLD_KILLS=200 $(BIN)/python -m pytest -s tests/faults/test_sigkill_soak.py

bench: $(VENV)/has-bench
	$(BIN)/python -m bench

# Ray runs only inside a network namespace with nothing but loopback.
test-ray: $(VENV)/has-test $(VENV)/has-ray
	tests/cluster/isolated.sh $(BIN)/python -m pytest -m ray

bench-ray: $(VENV)/has-ray
	tests/cluster/isolated.sh $(BIN)/python -m bench.ray_cluster

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@
