# Every target first builds .venv, if it has to. `make test BIN=/path/to/bin` uses an environment of your own instead.
PYTHON ?= python3
BIN ?= .venv/bin
READY := $(if $(filter .venv/bin,$(BIN)),.venv/.ready)
export PYTHONPATH := src

.PHONY: demo test lint bench

demo: $(READY)
	$(BIN)/python -m spanwise demo $(FILES)

test: lint
	$(BIN)/python -m pytest -n auto --maxprocesses 16 --dist loadgroup

lint: $(READY)
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy

bench: $(READY)
	$(BIN)/python -m benchmarks

.venv/.ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet -r requirements-dev.txt -e .
	touch $@
