PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin

BASE ?= main

.PHONY: demo test test-slow lint docs compare benchmarks benchmark-regression peers

demo: .venv/installed-examples
	$(BIN)/python models/gdp_regimes.py

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow"

test-slow: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds output/site/docs/index.html. Autosummary never deletes the pages of removed names.
docs: .venv/installed-docs
	rm -rf docs/generated output/site output/sphinx
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs --doctree-dir output/sphinx . output/site

# Reports each seeded output of the public API that differs from that of the commit BASE.
compare: .venv/installed-dev
	$(BIN)/python -m tests.recording $(BASE) $(ARGS)

benchmarks: peers
	$(BIN)/python -m benchmarks

# Times the working tree against the commit BASE, and fails if a case is more than 10% slower.
benchmark-regression: .venv/installed-dev
	$(BIN)/python -m benchmarks.regression $(BASE) $(ARGS)

# Stan needs its own compiler, so it gets a separate environment.
peers: .venv/installed-dev
	$(BIN)/pip install --quiet dynamax
	test -d .peers || micromamba create --yes --quiet --prefix ./.peers --channel conda-forge \
		python=$(PYTHON_VERSION) cmdstan cmdstanpy

.venv/pyvenv.cfg: .python-version
	@$(PYTHON) -c 'import sys; sys.exit(not sys.version.startswith("$(PYTHON_VERSION)."))' 2>/dev/null || { \
		echo "Python $(PYTHON_VERSION) is required: run 'uv python install $(PYTHON_VERSION)' or 'pyenv install $(PYTHON_VERSION)', or pass PYTHON=/path/to/python$(PYTHON_VERSION)"; \
		exit 1; }
	$(PYTHON) -m venv --clear .venv

# The stem is the name of an extra in pyproject.toml.
.venv/installed-%: .venv/pyvenv.cfg pyproject.toml
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
