PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install docs demo test lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt -e ".[examples]"
	touch $@

# The models are small: more threads gain nothing, and spin on a busy machine.
demo: install
	OMP_NUM_THREADS=1 $(BIN)/python examples/demo.py

docs: install
	$(BIN)/python docs/build_reference.py

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
