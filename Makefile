PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test test-all test-unit lint docs install

demo: install
	$(BIN)/defectray demo

# The unit tests use the CPU time that the integration tests leave idle. Their output follows.
test: .venv/.dev
	OMP_NUM_THREADS=1 nice $(BIN)/pytest tests/unit -m 'not slow' > .venv/unit-tests.log 2>&1 & \
	$(BIN)/pytest tests/integration -m 'not slow'; status=$$?; \
	wait $$! || status=1; cat .venv/unit-tests.log; exit $$status

test-all: .venv/.dev
	$(BIN)/pytest

test-unit: .venv/.dev
	$(BIN)/pytest tests/unit

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

docs: install
	$(BIN)/python docs/generate_commands.py

install: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: .venv/.installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
