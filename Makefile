# Every target sets up what it needs, in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check
NATIVE := $(shell find csrc -type f) CMakeLists.txt setup.py
CXX_FILES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')

.PHONY: demo test build lint format kernels bench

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

kernels: build .venv/disassemble.extra
	$(BIN)/python tools/check_kernels.py

bench: build .venv/test.extra
	$(BIN)/python -m benchmarks --output benchmarks/results/cpu.json
	$(BIN)/python -m benchmarks.report

.venv/tools:
	$(PYTHON) -m venv .venv
	$(INSTALL) "$(TORCH)" numpy "setuptools>=70" pybind11 ninja cmake
	touch $@

.venv/built: .venv/tools pyproject.toml $(NATIVE)
	@echo "Compiling the kernels. The first time, this takes a few minutes."
	$(INSTALL) --no-build-isolation --editable .
	touch $@

.PRECIOUS: .venv/%.extra
.venv/%.extra: pyproject.toml | .venv/built
	$(INSTALL) --no-build-isolation --editable ".[$*]"
	touch $@
