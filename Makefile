# Each target sets up what it needs in .venv. Choose the interpreter with `make PYTHON=...`.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
# A file stays with one worker, so that its tests share their fits.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

.PHONY: demo docs figures test test-slow test-all test-gpu test-versions test-lowest test-newest lint

demo: .venv/.installed
	$(BIN)/zoo demo

docs: .venv/.installed-dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

figures: .venv/.installed-dev
	$(BIN)/python docs/tools/figures.py

test: .venv/.installed-dev
	$(PYTEST) -m "not slow"

test-slow: .venv/.installed-dev
	$(PYTEST) -m slow

test-all: .venv/.installed-dev
	$(PYTEST)

test-gpu: .venv/.installed-dev
	$(BIN)/pytest tests/training/on_a_gpu.py

test-versions: test-lowest test-newest

test-lowest:
	bash .ci/versions lowest

test-newest: .venv/.installed-dev
	bash .ci/versions newest

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]'
	touch $@ .venv/.installed
