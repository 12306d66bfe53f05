PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: run test test-slow lint benchmarks install

run: install
	$(BIN)/imm run digits

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test-slow: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 -m slow --timeout 1800

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmarks: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[peers]'
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.jobs

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
