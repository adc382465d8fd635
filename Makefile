PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test install lint docs

run: .venv/.core
	$(BIN)/python -m rlloop.train $(ARGS)

# Tests start many processes, and where Python may not write bytecode, each would compile the package again.
test: install
	$(BIN)/python -m compileall -q rlloop
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

install: .venv/.dev

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/mkdocs build --strict

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -c constraints.txt -e ".[dev]"
	touch $@ .venv/.core
