PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

# The tests start many processes, and each would otherwise compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint format install wheel-check bench docs

demo: $(READY)
	@$(BIN)/decisiontool demo

test: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

wheel-check: $(READY)
	bash .ci/wheel-check $(abspath $(BIN))/python

bench: $(READY)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python benchmarks/peers.py

docs: $(READY)
	$(BIN)/python docs/generate_reference.py

install: $(READY)

# Entry points are read at install time, so a change to pyproject.toml installs again.
$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "decisiontool needs Python 3.11 or newer. Try: make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@echo "Installing into $(VENV). The first time takes a few minutes."
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@
