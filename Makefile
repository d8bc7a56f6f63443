PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
# The tests' install is quicker without bytecode, so Python must be free to keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint bench check-accelerator

demo: .venv/.installed
	$(BIN)/nla demo $(ARGS)

test: lint
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: .venv/.installed-test
	$(PYTEST) -m slow $(ARGS)

lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed-test
	$(BIN)/python scripts/bench.py $(ARGS)

# It installs nothing: run it in an environment with the accelerator's JAX and the test extra.
check-accelerator:
	$(PYTHON) scripts/check_accelerator.py $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[view]'
	touch $@

.venv/.installed-test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[test]'
	touch $@ .venv/.installed
