# The supported releases of vLLM, oldest first. Each has an environment of its own.
RELEASES := 0.35 0.36
VLLM ?= $(lastword $(RELEASES))
PYTHON ?= python3
VENV ?= .venv-$(VLLM)
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: install serve test test-slow test-all test-cuda lint doctor contract
.PHONY: bench bench-modelled gpu-check

install: $(VENV)/.installed

# uv installs vLLM's several gigabytes in a fraction of pip's time. Bytecode takes two
# thirds off an import of vLLM, so compile it now if Python may not keep any later.
$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python \
		$(if $(PYTHONDONTWRITEBYTECODE),--compile-bytecode) -e ".[dev]" "vllm==$(VLLM).*"
	touch $@

serve: install
	VLLM_ZERO_OVERHEAD=1 $(BIN)/vllm serve $(MODEL) --host 127.0.0.1 $(ARGS)

test: install
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: install
	$(PYTEST) -m slow $(ARGS)

test-all: install
	$(PYTEST) $(ARGS)

# The CUDA path, on a mock GPU. Needs gcc and g++ on x86-64.
test-cuda: install
	$(BIN)/python -m tests.mock_gpu $(PYTEST) -m gpu $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python tools/private_names.py

doctor: install
	$(BIN)/vllm-zero doctor $(ARGS)

contract: install
	$(BIN)/python tools/record_contract.py

bench: install
	$(BIN)/python -m benchmarks.decode $(ARGS)

bench-modelled: install
	$(BIN)/python -m tests.mock_gpu --timed $(BIN)/python -m benchmarks.modelled $(ARGS)

# Installs nothing, so that it runs on a machine without a network.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)
