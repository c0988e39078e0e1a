# Every target first builds .venv, if it has to. `make test BIN=/path/to/bin` uses an environment of your own instead.
PYTHON ?= python3
BIN ?= .venv/bin
READY := $(if $(filter .venv/bin,$(BIN)),.venv/.ready)
VLLM := $(if $(READY),.venv-vllm/.ready)
TORCHTITAN := $(if $(READY),.venv-torchtitan/.ready)
export PYTHONPATH := src

.PHONY: demo test test-slow test-all lint bench tritons emulate

demo: $(READY)
	$(BIN)/python -m spanwise demo $(FILES)

PYTEST = $(BIN)/python -m pytest -n auto --maxprocesses 16
EMULATE = CUDA_VISIBLE_DEVICES= $(PYTEST) --emulate
UNDER_OLDEST_TRANSFORMERS = .venv-vllm/bin/python -m pytest
EMULATED_IN_TESTS = tests/attention/test_stages.py tests/emulator tests/paged/test_attention.py tests/mla/test_ragged.py
EMULATED_IN_TESTS += $(addprefix tests/indexer/test_, \
    selection.py::test_the_best_keys_are_found_exactly \
    ranking.py::test_scores_are_ranked_exactly_and_ties_go_to_the_lower_key \
    slots.py::test_each_new_token_selects_among_itself_and_what_came_before \
    loss_edges.py::test_a_row_that_sees_no_key_gives_zero)
EMULATED_MLA = $(addprefix tests/mla/test_,decode.py plain_fp8.py ragged.py)

# Every operation and back end, in a few minutes.
test: lint
	$(PYTEST) --dist loadgroup -m "not slow"
	$(EMULATE) $(EMULATED_IN_TESTS) -m "not slow"

# What `test` leaves out: the compile matrix, most runs on several processes or the emulator, vLLM, torchtitan and downloaded models.
test-slow: $(READY) $(VLLM) $(TORCHTITAN)
	$(PYTEST) --dist loadgroup -m slow
	$(EMULATE) $(EMULATED_IN_TESTS) -m slow
	$(if $(VLLM),$(UNDER_OLDEST_TRANSFORMERS) tests/integrations/test_transformers_batching.py)
	$(if $(TORCHTITAN),.venv-torchtitan/bin/python -m pytest tests/integrations/test_torchtitan.py)

test-all: test test-slow

emulate: $(READY)
	$(EMULATE) tests/attention tests/paged $(EMULATED_MLA) tests/indexer tests/emulator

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
	    PYTHONPATH=$$folder:src $(PYTEST) tests/attention/test_compile_targets.py tests/runtime/test_launches.py; \
	done

.venv/.ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet -r requirements-dev.txt -e .
	touch $@

.venv-vllm/.ready: pyproject.toml tests/integrations/vllm_environment.py
	$(PYTHON) tests/integrations/vllm_environment.py $(@D)
	touch $@

# torchtitan needs an older `datasets` than TRL does. Its GPU libraries and wandb are left out.
.venv-torchtitan/.ready: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet torch==2.13.0 triton==3.7.1 pytest pytest-xdist hypothesis -e . \
	    'datasets<4.8' 'pyarrow<26' grain==0.2.18 renderers==0.1.12 tensorboard tokenizers einops \
	    attn-gym==0.0.17 spmd_types==0.3.1 torch_remat==0.2.2 torch_checkpointing==0.1.1
	$(@D)/bin/python -m pip install --quiet --no-deps torchtitan==0.4.0
	touch $@
