PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# PINS adds to every install, as in PINS=jax==0.10.2 or PINS='jax[cuda12]'.
INSTALL := $(BIN)/pip install -q $(PINS) -e
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal --durations 10
CORE_TESTS := tests/backend tests/buffers tests/index tests/parts
SANITIZED_TESTS := tests/backend/test_kernel*.py tests/buffers/test_laws.py -k "not of_a_gpu and not laws_with_all_optimizations"
COMPILER_TESTS := tests/backend/test_compile_report.py tests/backend/test_in_place_everywhere.py
BRIEF_LAWS := $(wildcard tests/buffers/test_*laws.py) tests/parts/test_probabilities.py
PROMISE_TESTS := tests/test_docs.py tests/buffers/test_laws.py tests/saving tests/service \
	tests/agents/cli/test_resume_and_inspect.py tests/agents/cli/test_seeds_metrics_and_run_folders.py \
	tests/agents/cli/test_episode_ends_in_logs.py \
	tests/agents/cli/test_apex.py::test_a_run_learns_at_its_replay_ratio_and_leaves_no_process
OLD_PYTHON ?= python3.10
# The newest JAX needs Python 3.12, and the newest PyArrow is allowed from 3.13 on.
NEW_PYTHON ?= python3.13
SOURCES := pyproject.toml CMakeLists.txt $(wildcard jaxreplay/_backend/native/*.cc jaxreplay/_backend/native/*.h)
# Each dependency at the lowest version that pyproject.toml allows.
FLOORS := $(shell sed -n '/^dependencies/,/^]/s/^ *"\(.*\)>=\(.*\)",/\1==\2/p' pyproject.toml)

.PHONY: demo test test-slow test-promises test-oldest test-newest test-without-kernels test-sanitized builds environments soak lint docs bench bench-service accelerators compilers h100 h100-figures gpu notebooks refresh-notebooks

demo: $(VENV)/.plain
	$(BIN)/jaxreplay train

test: $(VENV)/.dev
	$(PYTEST)

test-slow: $(VENV)/.dev
	$(PYTEST) -m slow

# The part of the slow tests for which .ci/run has time.
test-promises: $(VENV)/.dev
	$(PYTEST) -m slow $(PROMISE_TESTS)

# It installs with uv, since pip searches for a very long time when all the floors are pinned.
test-oldest: OLDEST := $(VENV)-oldest
test-oldest:
	test -d $(OLDEST) || $(OLD_PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install -q uv
	$(MAKE) test VENV=$(OLDEST) INSTALL='$(OLDEST)/bin/uv pip install -q -p $(OLDEST) $(FLOORS) -e'

test-newest:
	$(MAKE) test VENV=$(VENV)-newest PYTHON=$(NEW_PYTHON) PINS=

# The core's tests as an accelerator runs them, and a CPU where the kernels could not be built.
test-without-kernels: $(VENV)/.dev
	JAXREPLAY_KERNELS=0 $(PYTEST) $(CORE_TESTS)

# The kernels under the address and undefined-behaviour sanitizers. It needs GCC. Python itself is
# not built with them, so it preloads their library, and that of C++ for its exceptions.
test-sanitized: SANITIZED := $(abspath .cache/sanitized)
test-sanitized: $(VENV)/.dev
	rm -rf $(SANITIZED)
	$(BIN)/pip install -q --no-deps --target $(SANITIZED) --config-settings cmake.define.SANITIZE=ON .
	PYTHONPATH=$(SANITIZED) $(BIN)/python -c 'from jaxreplay._backend import library; print(library.built_file())' \
	| xargs ldd | grep libasan
	LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=$(SANITIZED) $(PYTEST) --capture sys -m "" $(SANITIZED_TESTS)

builds: $(VENV)/.dev
	tests/environments/builds $(BIN)/python

environments:
	tests/environments/run

# The figures of docs/reliability.md. SOAK takes options, as in SOAK='--seed 1 --kills 0'.
soak: $(VENV)/.dev
	PYTHONPATH=tests:tests/support $(BIN)/python -m soak $(SOAK)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# A broken link or a page that the README does not list fails the build.
docs: $(VENV)/.docs
	rm -rf site
	$(BIN)/sphinx-build -q --fail-on-warning --conf-dir docs --doctree-dir site/.doctrees . site
	cp site/README.html site/index.html
	@echo "Open site/index.html"

# In an environment of its own, since a peer may need an older gymnax than the tests do.
bench:
	$(MAKE) VENV=$(VENV)-bench $(VENV)-bench/.bench
	$(VENV)-bench/bin/python benchmarks/run.py

# Reverb 0.14 needs Python 3.11 or earlier, and TensorFlow 2.14. The peers listen on every interface,
# so all of it runs in a network namespace, which needs Linux and the command `ip`.
bench-service: export REVERB_PYTHON := $(VENV)-reverb/bin/python
bench-service: export ECHO_PYTHON := $(VENV)-echo/bin/python
bench-service: export TF_CPP_MIN_LOG_LEVEL := 3
bench-service: $(VENV)/.plain
	test -d $(VENV)-reverb || $(OLD_PYTHON) -m venv $(VENV)-reverb
	$(REVERB_PYTHON) -m pip install -q 'dm-reverb[tensorflow]==0.14.0' 'numpy<2'
	test -d $(VENV)-echo || $(PYTHON) -m venv $(VENV)-echo
	$(ECHO_PYTHON) -m pip install -q id-echo==0.2.1
	unshare --map-root-user --net sh -c 'ip link set lo up && $(BIN)/python benchmarks/run.py service'

# What the TPU and H100 compilers make of the buffers. It needs neither chip, but 3 GB for each JAX.
accelerators:
	$(MAKE) compilers VENV=$(VENV)-compilers-0.10 PINS=jax==0.10.2
	$(MAKE) compilers VENV=$(VENV)-compilers-0.12 PINS=jax==0.12.1 PYTHON=$(NEW_PYTHON)

# JAX cannot read a program for an absent chip back from its cache.
compilers h100-figures: export JAX_ENABLE_COMPILATION_CACHE := false
compilers h100-figures: export JAX_PLATFORMS := cpu
compilers: $(VENV)/.compilers
	$(BIN)/pytest -q -m "" $(COMPILER_TESTS)
	$(BIN)/python benchmarks/accelerators.py

# Fails if one of the H100 compiler's figures is worse than the recorded one. It needs no libtpu.
h100:
	$(MAKE) h100-figures VENV=$(VENV)-h100-0.12 PINS=jax==0.12.1 PYTHON=$(NEW_PYTHON)
	$(MAKE) h100-figures VENV=$(VENV)-h100-0.10 PINS=jax==0.10.2 PYTHON=$(NEW_PYTHON)

h100-figures: $(VENV)/.h100
	$(PYTEST) -m "" -k h100 $(COMPILER_TESTS)
	$(BIN)/python benchmarks/accelerators.py --check launches rounds gpu-training

# The laws in brief and the main benchmarks, on an NVIDIA GPU. It runs this tree with the packages
# that PYTHON has, and installs nothing. It fails without a GPU, unless you pass JAX_PLATFORMS=cpu.
gpu: export JAX_PLATFORMS := cuda,cpu
gpu: export PYTHONPATH := $(CURDIR)
gpu:
	$(PYTHON) -c 'import jax; print(jax.devices("$(JAX_PLATFORMS)".split(",")[0]))'
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(PYTHON) -m pytest -q -n auto --maxprocesses 8 $(BRIEF_LAWS)
	$(PYTHON) benchmarks/run.py gpu

notebooks: $(VENV)/.notebooks
	$(BIN)/python notebooks/execute.py

refresh-notebooks: $(VENV)/.notebooks
	$(BIN)/python notebooks/execute.py --write

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("jaxreplay needs Python 3.10 or later. Name one with: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.plain: $(SOURCES) | $(BIN)/python
	$(INSTALL) .
	@touch $@

# gymnax holds JAX below 0.12. So it is tested on Python 3.11 alone.
$(VENV)/.dev: $(SOURCES) | $(BIN)/python
	$(INSTALL) ".[dev$$($(BIN)/python -c 'import sys; print(",gymnax" * (sys.version_info[:2] == (3, 11)))')]"
	@touch $@

# The peers must not change the JAX that is measured.
$(VENV)/.bench: $(VENV)/.plain
	$(INSTALL) ".[bench]" $$($(BIN)/pip freeze | grep '^jax==')
	@touch $@

$(VENV)/.compilers: pyproject.toml | $(BIN)/python
	$(INSTALL) ".[accelerators,dev]" "flashbax>=0.1.3"
	@touch $@

$(VENV)/.h100: pyproject.toml | $(BIN)/python
	$(INSTALL) ".[h100,dev]"
	@touch $@

$(VENV)/.docs: pyproject.toml | $(BIN)/python
	$(INSTALL) ".[docs]"
	@touch $@

$(VENV)/.notebooks: $(SOURCES) | $(BIN)/python
	$(INSTALL) ".[notebooks]"
	@touch $@
