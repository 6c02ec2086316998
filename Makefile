PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test check install

# Learn and certify a solver for the patches of a photograph, and solve them all: `make demo PHOTO=photo.jpg`.
demo: install
	$(BIN)/markov-l2o learn sparse-coding $(if $(PHOTO),--data "$(PHOTO)") --out run/
	$(BIN)/python examples/photograph.py run/ $(if $(PHOTO),"$(PHOTO)")

test: install
	$(BIN)/pytest -q -n 2 --dist loadfile

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/installed

.venv/installed: pyproject.toml .ci/constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint .ci/constraints.txt --editable ".[cluster,dev]"
	touch $@
