PYTHON ?= python3
NEWER_PYTHON ?= python3.12
BIN := .venv/bin
TESTS := pytest -q -n 2 --dist loadfile

.PHONY: demo test check install test-lowest test-newest

# Learn and certify a solver for the patches of a photograph, and solve them all: `make demo PHOTO=photo.jpg`.
demo: install
	$(BIN)/markov-l2o learn sparse-coding $(if $(PHOTO),--data "$(PHOTO)") --out run/
	$(BIN)/python examples/photograph.py run/ $(if $(PHOTO),"$(PHOTO)")

test: install
	$(BIN)/$(TESTS)

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The least version of each dependency that pyproject.toml admits.
test-lowest:
	$(PYTHON) -m venv build/lowest
	sed -nE 's/^ +"([a-z0-9-]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml > build/lowest/constraints.txt
	build/lowest/bin/pip install --quiet --constraint build/lowest/constraints.txt --editable ".[cluster,dev]"
	build/lowest/bin/$(TESTS)

# Python 3.12, which ArviZ 1.x needs, and the newest version of all else.
test-newest:
	$(NEWER_PYTHON) -m venv build/newest
	build/newest/bin/pip install --quiet --upgrade "arviz>=1" --editable ".[cluster,dev]"
	build/newest/bin/$(TESTS)

install: .venv/installed

.venv/installed: pyproject.toml .ci/constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint .ci/constraints.txt --editable ".[cluster,dev]"
	touch $@
