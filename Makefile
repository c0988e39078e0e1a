# Every target first builds .venv, if it has to. `make test BIN=/path/to/bin` uses an environment of your own instead.
PYTHON ?= python3
BIN ?= .venv/bin
READY := $(if $(filter .venv/bin,$(BIN)),.venv/.ready)
export PYTHONPATH := src

.PHONY: demo test lint bench tritons emulate

demo: $(READY)
	$(BIN)/python -m spanwise demo $(FILES)

PYTEST = $(BIN)/python -m pytest -n auto --maxprocesses 16
EMULATE = CUDA_VISIBLE_DEVICES= $(PYTEST) --emulate tests/attention tests/emulator

test: lint
	$(PYTEST) --dist loadgroup
	$(EMULATE) -k "test_stages or test_faults"

emulate: $(READY)
	$(EMULATE)

lint: $(READY)
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/python -m mypy

bench: $(READY)
	$(BIN)/python -m benchmarks

# Compiles every kernel under each supported Triton.
TRITONS ?= 3.6.0 3.7.1 3.8.0 3.9.0
tritons: $(READY)
	set -e; for version in $(TRITONS); do \
	    folder=$(CURDIR)/.tritons/$$version; \
	    [ -d $$folder ] || $(BIN)/python -m pip install --quiet --no-deps --target $$folder triton==$$version; \
	    PYTHONPATH=$$folder:src $(PYTEST) tests/attention/test_compile_targets.py tests/platform/test_launches.py; \
	done

.venv/.ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet -r requirements-dev.txt -e .
	touch $@
