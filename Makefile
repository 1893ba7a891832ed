# Every target sets up what it needs, in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
# With no GPU to run them, the CUDA kernels are not worth the wait.
export NUMGUARD_CUDA ?= $(shell nvidia-smi -L > /dev/null 2>&1 || echo 0)
SWITCHES := $(NUMGUARD_CUDA) $(TORCH_CUDA_ARCH_LIST)
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check
NATIVE := $(shell find csrc -type f) CMakeLists.txt setup.py
CXX_FILES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')

.PHONY: demo test build lint format kernels bench always

demo: build
	$(BIN)/python -m numguard demo

test: build .venv/test.extra
	$(BIN)/python -m tests.emulator.build
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n 2 $(ARGS)

build: .venv/built

lint: .venv/test.extra .venv/lint.extra
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/mypy

format: .venv/lint.extra
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

kernels:
	$(MAKE) build .venv/disassemble.extra NUMGUARD_CUDA=1 TORCH_CUDA_ARCH_LIST=Common
	$(BIN)/python tools/check_kernels.py

bench: build .venv/test.extra
	$(BIN)/python -m benchmarks --without tracing --without training --output benchmarks/results/cpu.json
	$(BIN)/python -m benchmarks --suite tracing --output benchmarks/results/cpu_tracing.json
	$(BIN)/python -m benchmarks --suite training --output benchmarks/results/cpu_training.json
	$(BIN)/python -m benchmarks.report

.venv/tools:
	$(PYTHON) -m venv .venv
	$(INSTALL) "$(TORCH)" numpy "setuptools>=70" pybind11 ninja cmake
	touch $@

.venv/switches: always | .venv/tools
	@echo '$(SWITCHES)' | cmp -s - $@ || echo '$(SWITCHES)' > $@

.venv/built: .venv/tools .venv/switches pyproject.toml $(NATIVE)
	@echo "Compiling the kernels. The first time, this takes two minutes, or five with CUDA."
	$(INSTALL) --no-build-isolation --editable .
	touch $@

.PRECIOUS: .venv/%.extra
.venv/%.extra: pyproject.toml | .venv/built
	$(INSTALL) --no-build-isolation --editable ".[$*]"
	touch $@
