PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# More requirements for pip, such as exact versions.
PINS ?=
# The tests that need no browser, server or agent library.
CORE_TESTS = tests/eventlog tests/projections tests/actors/store tests/actors/coordinator \
	tests/actors/runtime tests/actors/remote/test_every_mode.py tests/actors/test_*.py \
	tests/actors/executors/test_every_executor.py tests/cli/test_reading_commands.py \
	tests/functions tests/history tests/releases/test_format_1.py tests/releases/test_release_1.py
# More workers than cores, since many tests wait for a process or a timer.
WORKERS ?= 4
# The tests start hundreds of interpreters, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-ui demo-replica test test-core lint soak bench test-ray bench-ray

demo: $(VENV)/has-core
	$(BIN)/python examples/demo.py

demo-replica: $(VENV)/has-core
	$(BIN)/python examples/demo_replica.py

demo-ui: $(VENV)/has-examples $(VENV)/has-ui
	$(BIN)/python examples/console_demo.py

test: $(VENV)/has-test
	$(BIN)/python -m pytest --numprocesses $(WORKERS) --dist worksteal

test-core: $(VENV)/has-test-core
	$(BIN)/python -m pytest --numprocesses $(WORKERS) --dist worksteal $(wildcard $(CORE_TESTS))

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

soak: $(VENV)/has-test
	PYTHONPATH=tests $(BIN)/python -m simulator --seeds 100000
	GRAPHFOLD_MACHINE_EXAMPLES=200 $(BIN)/python -m pytest --timeout 0 \
		tests/actors/store/test_store_machine.py tests/actors/store/test_redo_machine.py
	GRAPHFOLD_AGENTS=20000 $(BIN)/python -m pytest --numprocesses $(WORKERS) \
		tests/history/test_random_agents.py tests/history/test_cancelled_saga.py
	GRAPHFOLD_KILLS=200 $(BIN)/python -m pytest -s tests/faults/test_sigkill_soak.py
	GRAPHFOLD_POWER_CUTS=1000 $(BIN)/python -m pytest -s tests/faults/test_power_loss.py
	GRAPHFOLD_COMPACTION_KILLS=all $(BIN)/python -m pytest -s tests/faults/test_killed_compaction.py
	GRAPHFOLD_LEADER_KILLS=1000 $(BIN)/python -m pytest -s --timeout 0 \
		tests/examples/test_chat_kills.py
	GRAPHFOLD_TENANT_KILLS=100 $(BIN)/python -m pytest -s --timeout 0 tests/fleet/test_many_tenants.py
	GRAPHFOLD_TAKEOVERS=1000 $(BIN)/python -m pytest -s --timeout 0 \
		tests/actors/remote/test_many_takeovers.py
	GRAPHFOLD_MESSAGES=10000 GRAPHFOLD_LOOKUPS=300 $(BIN)/python -m pytest -s tests/functions
	GRAPHFOLD_SEQUENCES=50 $(BIN)/python -m pytest tests/faults/test_random_operations.py
	GRAPHFOLD_SHARED_KILLS=300 $(BIN)/python -m pytest -s tests/faults/test_shared_soak.py
	GRAPHFOLD_CRAWL_PAGES=10000 GRAPHFOLD_WAITING_RUNS=10000 $(BIN)/python -m pytest --timeout 0 \
		tests/actors/coordinator/test_growing_graphs.py tests/actors/coordinator/test_deadlines.py
	GRAPHFOLD_REPLICA_KILLS=500 GRAPHFOLD_REPLICA_HISTORIES=100000 $(BIN)/python -m pytest -s \
		--timeout 0 tests/replica
	GRAPHFOLD_MCP_ITEMS=100000 $(BIN)/python -m pytest tests/integrations/test_mcp_server.py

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
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]' $(PINS)
	@touch $@
