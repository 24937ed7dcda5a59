PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := $(VENV)/bin

.PHONY: install serve test test-cuda lint bench bench-modelled contract gpu-check

install: $(VENV)/.installed

# uv installs vLLM's several gigabytes in a fraction of pip's time, and compiled
# bytecode takes two thirds off every later import of vLLM.
$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -e ".[dev]"
	touch $@

serve: install
	VLLM_ZERO_OVERHEAD=1 $(BIN)/vllm serve $(MODEL) --host 127.0.0.1 $(ARGS)

test: install
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

# The CUDA path, on a mock GPU. Needs gcc and g++ on x86-64.
test-cuda: install
	$(BIN)/python -m tests.mock_gpu $(BIN)/python -m pytest -m gpu -n 2 --dist loadfile $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

contract: install
	$(BIN)/python -c "from vllm_plugin_zero.cli import contract; contract.save()"

bench: install
	$(BIN)/python -m benchmarks.decode $(ARGS)

bench-modelled: install
	$(BIN)/python -m tests.mock_gpu --timed $(BIN)/python -m benchmarks.modelled $(ARGS)

# Installs nothing, so that it runs on a machine without a network.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)
