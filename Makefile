# make demo   Runs a mixture-of-experts layer over several ranks.
# make test   Runs every test that this machine can.
# make lint   Checks formatting, style and types.
# make wheels Builds both distributions for PYTHON, into dist/.
#
# Each installs what it needs: missing Debian or Ubuntu packages, and a Python environment in .venv.
# With OFFLINE=1 nothing is fetched: PYTHON's own environment is used as it is, and Expertway goes under build/.
# CUDAARCHS=90 builds for one kind of GPU, which is quicker. EXPERTWAY_CUDA=ON or OFF overrides the search for CUDA.

PYTHON ?= python3
BUILD ?= build
VENV ?= .venv
JOBS ?= $(shell nproc)
CMAKE_ARGS ?=

export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
export PIP_DISABLE_PIP_VERSION_CHECK := 1
export CMAKE_ARGS
export TEST_BUILD := $(abspath $(BUILD)/main)

ifdef OFFLINE
python := $(PYTHON)
export PATH := $(shell $(python) -c 'import sysconfig; print(sysconfig.get_path("scripts"))'):$(PATH)
export PYTHONPATH := $(abspath $(BUILD)/site)$(if $(PYTHONPATH),:$(PYTHONPATH))
pip_target := --no-index --upgrade --target $(BUILD)/site
else
python := $(abspath $(VENV))/bin/python
export PATH := $(abspath $(VENV))/bin:$(PATH)
endif

pip_install := $(python) -m pip install --no-deps --no-build-isolation $(pip_target)
pip_wheel := $(python) -m pip wheel --no-deps --no-build-isolation --wheel-dir
configure := cmake $(CMAKE_ARGS)
ctest := ctest --output-on-failure --no-tests=error
# Older ThreadSanitizers cannot start under the address randomisation of newer kernels. Some containers forbid this.
fixed_addresses = $(shell setarch -R true 2>/dev/null && echo setarch -R)
sources = $(shell find include src python tests examples benchmarks -regex '.*\.\(cpp\|hpp\|cu\|cuh\)')

MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.PHONY: demo test test-cpp test-threads test-example test-python test-model test-arm wheels lint format install install-with-tests tools dev-tools

demo: install
	$(python) examples/moe_layer.py

test: test-cpp test-threads test-example test-python test-model

test-cpp: install-with-tests
	$(ctest) --test-dir $(BUILD)/main

test-threads: dev-tools
	$(configure) -B $(BUILD)/threads -DEXPERTWAY_TESTS=ON -DEXPERTWAY_CUDA=OFF -DEXPERTWAY_SANITIZE=thread
	cmake --build $(BUILD)/threads
	$(fixed_addresses) $(ctest) --test-dir $(BUILD)/threads

test-example: install-with-tests
	cmake --install $(BUILD)/main --prefix $(abspath $(BUILD)/prefix)
	cmake -S examples/cpp -B $(BUILD)/example -DCMAKE_PREFIX_PATH=$(abspath $(BUILD)/prefix)
	cmake --build $(BUILD)/example
	mpirun --allow-run-as-root --oversubscribe -n 3 $(BUILD)/example/round_trip

test-python: install-with-tests
	$(pip_install) ./compat
	$(python) -m pytest tests/python
	$(python) -m pytest compat/tests

test-model: dev-tools
	$(python) -m pytest tests/model

test-arm: arm := --toolchain $(abspath cmake/aarch64.cmake) -DCMAKE_BUILD_TYPE=Release
test-arm: tools
	scripts/apt-install.sh g++-aarch64-linux-gnu googletest qemu-user
	cmake -S /usr/src/googletest -B $(BUILD)/arm-gtest $(arm) -DBUILD_GMOCK=OFF --install-prefix $(abspath $(BUILD)/arm-prefix)
	cmake --build $(BUILD)/arm-gtest --target install
	$(configure) -B $(BUILD)/arm $(arm) -DEXPERTWAY_TESTS=ON -DEXPERTWAY_CUDA=OFF -DEXPERTWAY_NETWORK=OFF \
	    -DCMAKE_PREFIX_PATH=$(abspath $(BUILD)/arm-prefix)
	cmake --build $(BUILD)/arm
	$(ctest) --test-dir $(BUILD)/arm

# auditwheel puts hwloc into the wheel, and tags it with the oldest C library that it runs on.
wheels: tools
	$(python) -m pip install --quiet auditwheel patchelf
	rm -rf $(BUILD)/wheel
	$(pip_wheel) $(BUILD)/wheel . --config-settings build-dir=$(BUILD)/main --config-settings cmake.define.EXPERTWAY_TESTS=OFF
	auditwheel repair --wheel-dir dist $(BUILD)/wheel/*.whl
	$(pip_wheel) dist ./compat

lint: dev-tools
	$(python) -m ruff check
	$(python) -m ruff format --check
	$(python) -m mypy python/expertway compat/deep_ep compat/deep_ep_cpp benchmarks examples
	@clang-format --dry-run --Werror $(sources)
	$(configure) -B $(BUILD)/lint -DEXPERTWAY_TESTS=ON -DEXPERTWAY_PYTHON=ON -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
	    -DPython_EXECUTABLE=$$(command -v $(python))
	scripts/clang-tidy.sh $(BUILD)/lint $(JOBS)

format: dev-tools
	$(python) -m ruff format
	@clang-format -i $(sources)

# The wheel and the C++ tests share one build, so that the kernels are compiled once.
install: tools
install-with-tests: dev-tools
install install-with-tests:
	$(pip_install) --verbose . --config-settings build-dir=$(BUILD)/main \
	    --config-settings cmake.define.EXPERTWAY_TESTS=$(if $(filter install,$@),OFF,ON)
	$(python) -m expertway

tools:
ifndef OFFLINE
	scripts/apt-install.sh g++ libfabric-dev libfmt-dev libhwloc-dev python3-dev python3-venv
	test -x $(python) || $(PYTHON) -m venv $(VENV)
	$(python) -m pip install --quiet cmake ninja setuptools tomli
	$(python) scripts/install_requirements.py
endif

dev-tools: tools
ifndef OFFLINE
	scripts/apt-install.sh iproute2 libgtest-dev libopenmpi-dev openmpi-bin spin
	$(python) scripts/install_requirements.py test lint transformers
endif
