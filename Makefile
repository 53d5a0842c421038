# `make demo` and `make test` set up a virtual environment in .venv first.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST ?= .venv-oldest
SOURCES := setup.cfg setup.py $(wildcard kneron_mdl/native/src/*)

.PHONY: demo test test-oldest lint docs sanitize benchmarks clean

demo: $(VENV)/base-installed
	$(BIN)/kneron-mdl demo

test: $(VENV)/dev-installed
	PATH="$(abspath $(BIN)):$$PATH" OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 \
		$(BIN)/pytest -n auto --dist worksteal -q -rs $(ARGS)

# The tests again, with each package at the lowest version that setup.cfg allows.
test-oldest: $(OLDEST)/installed
	$(MAKE) test VENV=$(OLDEST) -o $(OLDEST)/dev-installed

lint: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/dev-installed
	$(BIN)/mkdocs build --strict

sanitize: $(VENV)/dev-installed
	$(BIN)/python -m tests.engines.sanitize

benchmarks: $(VENV)/dev-installed
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[benchmarks]"
	@status=0; for script in benchmarks/[a-z]*.py; do \
		echo "== $$script"; $(BIN)/python $$script || status=1; \
	done; exit $$status

clean:
	rm -rf $(VENV) $(OLDEST) .tools build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/base-installed: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/dev-installed: $(SOURCES) constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@ $(VENV)/base-installed

$(OLDEST)/installed: $(SOURCES)
	$(PYTHON) -m venv $(OLDEST)
	sed -nE '/^test =/q; s/^ +([A-Za-z0-9_-]+)(\[.*\])?>=([0-9.]+).*/\1==\3/p' setup.cfg \
		> $(OLDEST)/pins.txt
	$(OLDEST)/bin/python -m pip install -q -c $(OLDEST)/pins.txt -e ".[test]"
	touch $@
