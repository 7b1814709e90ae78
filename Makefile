PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test lint benchmark

demo: .venv/runtime
	mkdir -p output
	$(BIN)/pa-sim spurious nonlinear --treatment X --outcome Y --at 1 --seed 0 --plot output/demo.png
	@echo "The plot is in output/demo.png"

test: .venv/development
	$(BIN)/pytest --numprocesses auto --maxprocesses 8

lint: .venv/development
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/rivals/installed
	.venv/rivals/bin/python -m experiments.benchmarks $(PARTS)

# The rivals bring version limits of their own, so they get an environment of their own.
.venv/rivals/installed: pyproject.toml
	$(PYTHON) -m venv .venv/rivals
	.venv/rivals/bin/python -m pip install --quiet torch==2.13.0
	.venv/rivals/bin/python -m pip install --quiet --editable ".[benchmark]"
	touch $@

# torch goes in alone and first, so that nothing else chooses its build.
.venv/runtime: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable .
	touch $@

.venv/development: .venv/runtime
	$(INSTALL) --editable ".[test,lint]"
	touch $@
