PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-bench
JAX ?= .venv-jax
BIN := $(VENV)/bin
TORCH := torch==2.13.0
C_FILES := $(shell find csrc vecenv/include -name '*.[ch]')
C_SOURCES := setup.py $(C_FILES)
PY_SOURCES := $(shell find vecenv -name '*.py')
# These four checks more than double the time to build the kernels, and slow their tests. To make
# them, run `make sanitize UNCHECKED=` after `rm -r build/sanitized`.
UNCHECKED ?= -fno-sanitize=null,object-size,pointer-overflow -fno-sanitize-address-use-after-scope
SANITIZE := -fsanitize=address,undefined $(UNCHECKED) -fno-sanitize-recover=all
# `make test MARKS=` also runs the tests that are marked slow.
MARKS ?= not slow

# The tests start hundreds of interpreters, which should not each compile what they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint pytest ray sanitize sanitize-engine sanitize-twins races fuzz portable arm bench gpu

demo: $(VENV)/.installed
	$(BIN)/python demo.py --env minigrid --mode train --vec multiprocessing

# sanitize, races and lint keep a core busy each, and ray often waits. pytest uses both cores.
test:
	$(MAKE) -j2 $(VENV)/.dev build/sanitized/.built build/thread-sanitized/.built
	$(MAKE) -j3 --output-sync lint sanitize ray races
	$(MAKE) pytest IGNORED="$(if $(MARKS),$(WHOLLY_SANITIZED))"

# Every part runs, whether or not an earlier one missed a target.
bench: $(PEERS)/.installed $(JAX)/.installed
	@status=0; for part in throughput scaling breakdown native jit dropins vector learners cores memory pixels study training commands; do \
		$(PEERS)/bin/python -m bench.$$part || status=1; \
	done; $(PEERS)/bin/python tests/loopback.py $(PEERS)/bin/python -m bench.ranks && exit $$status

# On a machine with a GPU. The benchmark runs even if a test has failed.
gpu: $(PEERS)/.installed $(JAX)/.cuda
	$(PEERS)/bin/python -c "import torch; torch.cuda.init()"
	$(PEERS)/bin/python -m pytest -n 6 tests/train/runtime/gpu tests/train/ranks -k "real or cuda"; status=$$?; \
		$(PEERS)/bin/python -m bench.gpu --jax $(JAX)/bin/python && exit $$status

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(C_FILES) $(wildcard examples/*/*.c bench/*.cpp)

# Many tests wait for processes, so a third runner keeps two cores busy.
pytest: $(VENV)/.dev $(VENV)/.compiled
	$(BIN)/pytest -m "$(MARKS)" -n 3 --dist worksteal $(IGNORED:%=--ignore=%)

# Ray runs only through the wrapper, which keeps it on this machine's loopback.
ray: $(VENV)/.dev $(VENV)/.compiled
	$(BIN)/python tests/loopback.py $(BIN)/pytest -m "$(MARKS)" --ray \
		tests/backends/ray tests/engine/test_conformance.py

# These spend their time in the Python that the C is compared with: torch, or an env's original.
TWIN_TESTS := tests/train/model/test_compiled_twin.py tests/train/model/test_compiled_images.py \
	tests/train/model/test_compiled_extras.py tests/train/model/test_compiled_conditioning.py \
	tests/train/collect/test_compiled_collector.py tests/train/collect/test_noise.py \
	tests/train/collect/test_exploration.py tests/train/learn/test_targets.py \
	tests/train/learn/test_minibatches.py
PORT_TESTS := tests/native/test_minigrid.py tests/native/test_babyai.py
STORAGE_TESTS := tests/train/collect/test_storage.py tests/train/model/test_normalize.py
KERNEL_TESTS := $(TWIN_TESTS) $(STORAGE_TESTS)
ENGINE_TESTS := tests/rows tests/adapters/test_leaks.py tests/backends/test_channel.py tests/fuzz \
	$(filter-out $(PORT_TESTS),$(wildcard tests/native/test_*.py)) \
	tests/engine/test_conformance.py tests/engine/test_data_faults.py tests/engine/test_snapshots.py
C_TESTS := $(ENGINE_TESTS) $(PORT_TESTS) $(KERNEL_TESTS)
# Long files that `sanitize` runs whole. Only `make test MARKS=` repeats them on the ordinary build.
WHOLLY_SANITIZED := tests/fuzz tests/engine/test_data_faults.py tests/native/test_babyai.py \
	tests/train/model/test_compiled_twin.py

# The extension's tests again, on a separate build under AddressSanitizer and UBSan. Workers start
# slowly there, so only the tests of the channel and of faults use them.
SANITIZED_PYTEST = LD_PRELOAD="$$($(CC) -print-file-name=libasan.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:quarantine_size_mb=32 \
	$(BIN)/pytest -m "$(MARKS)" -o pythonpath="build/sanitized/lib ." --sanitized \
	-k "not multiprocessing or test_data_faults or test_channel"
sanitize: sanitize-engine sanitize-twins

# This C handles Python's objects and uses its allocator, so the sanitizer watches that too.
sanitize-engine: $(VENV)/.dev build/sanitized/.built
	PYTHONMALLOC=malloc $(SANITIZED_PYTEST) $(ENGINE_TESTS) $(STORAGE_TESTS)

# This C works on arrays, so Python keeps its own allocator, and runs twice as fast.
sanitize-twins: $(VENV)/.dev build/sanitized/.built
	$(SANITIZED_PYTEST) $(PORT_TESTS) $(TWIN_TESTS)

# The trainer's threads under ThreadSanitizer. Torch's own are not built for it, so it gets
# none. Older sanitizers cannot start in a widely randomised address space.
races: $(VENV)/.dev build/thread-sanitized/.built
	setarch -R env LD_PRELOAD="$$($(CC) -print-file-name=libtsan.so)" OMP_NUM_THREADS=1 \
		TSAN_OPTIONS=halt_on_error=1 $(BIN)/pytest -m "$(MARKS)" --capture=sys --sanitized \
		-o pythonpath="build/thread-sanitized/lib ." tests/train/model/test_compiled_runs.py \
		$(KERNEL_TESTS) -k "no_bit or long_pass"

# The same on aarch64, under emulation, with the workers' wake-ups and the ranks' barrier.
arm:
	tests/emulate-arm.sh -n 2 --timeout 1200 $(C_TESTS) tests/train/ranks/test_parts.py

build/sanitized/.built: CHECKS := $(SANITIZE)
build/thread-sanitized/.built: CHECKS := -fsanitize=thread
build/sanitized/.built build/thread-sanitized/.built: build/tools/.installed $(C_SOURCES) $(PY_SOURCES)
	rm -rf $(@D)
	CFLAGS="-Werror -g1 $(CHECKS)" LDFLAGS="$(CHECKS)" \
		build/tools/bin/python setup.py -q build --build-base $(@D) --build-lib $(@D)/lib
	touch $@

# A small venv of their own lets those builds go on while the large one is installed.
build/tools/.installed:
	$(PYTHON) -m venv build/tools
	build/tools/bin/pip install --no-compile "setuptools>=77" "numpy>=2"
	touch $@

# Each parser of our own under libFuzzer and both sanitizers, for FUZZ_SECONDS. It needs clang.
FUZZ_SECONDS ?= 600
FUZZ ?= info_message observation row_bytes action_mask ray_rows saved_space config_file \
	command_line dotted_key search_table run_folder ray_reply snapshot level_keywords
fuzz: $(FUZZ:%=fuzz-%)
fuzz-%: build/fuzz/.built
	LD_PRELOAD="$$($(BIN)/python -c 'import atheris; print(atheris.path())')/asan_with_fuzzer.so" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 PYTHONMALLOC=malloc \
		PYTHONPATH=build/fuzz/lib:. $(BIN)/python tests/fuzz/guided.py $* \
		-max_total_time=$(FUZZ_SECONDS) -timeout=20 -rss_limit_mb=4096 -artifact_prefix=build/fuzz/

build/fuzz/.built: $(VENV)/.dev $(C_SOURCES) $(PY_SOURCES)
	$(BIN)/pip install atheris
	CC=clang LDSHARED="clang -shared" CFLAGS="-g -fsanitize=address,undefined,fuzzer-no-link \
		-fsanitize-trap=undefined" $(BIN)/python setup.py -q build --build-base build/fuzz \
		--build-lib build/fuzz/lib
	touch $@

# What a user gets: a wheel built from the sdist, tested away from the checkout's own package, and
# then an install from git. The main job and a JitEnv train with each.
# By default beside the oldest version of each dependency that pyproject.toml allows. mpe2 needs a
# newer Gymnasium, so it is installed only with `PINS=`.
PINS ?= $(shell sed -n '/^dependencies/,/^]/s/.*"\(.*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml)
SUITES ?= tests/rows tests/adapters/test_leaks.py tests/native tests/backends/test_channel.py \
	tests/backends/test_process_faults.py tests/engine tests/tools tests/config/test_settings.py \
	$(KERNEL_TESTS) tests/train/model/test_compiled_runs.py tests/train/runtime/gpu \
	tests/train/learn/test_ppo.py tests/train/run/test_runs.py
TRAIN_BOTH := venv/bin/vecenv --env minigrid --mode train --vec multiprocessing && \
	venv/bin/vecenv --env examples.jit_envs:Maze --total-timesteps 200000
portable:
	rm -rf build/portable
	$(PYTHON) -m venv build/portable/venv
	build/portable/venv/bin/pip install build numba pettingzoo pytest pytest-timeout tensorboard \
		$(or $(PINS),mpe2)
	build/portable/venv/bin/python -m build --outdir build/portable
	build/portable/venv/bin/pip install build/portable/*.whl $(PINS)
	cp -r tests examples pyproject.toml build/portable
	cd build/portable && venv/bin/pytest $(SUITES) && $(TRAIN_BOTH)
	build/portable/venv/bin/pip install --force-reinstall --no-deps git+file://$(CURDIR)
	cd build/portable && $(TRAIN_BOTH)

$(VENV)/.installed: pyproject.toml $(C_SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install $(TORCH) -e .
	touch $@

# PufferLib pins old NumPy and Gymnasium and downloads while it builds, so it is installed without
# its dependencies or its C envs. In that mode its setup.py reads a name that it never defines.
define install_pufferlib
	mkdir -p build/puffer
	echo 'import builtins; builtins.c_extension_paths = []' > build/puffer/sitecustomize.py
	NO_OCEAN=1 NO_TRAIN=1 PYTHONPATH=$(CURDIR)/build/puffer \
		$(1)/bin/pip install --no-deps --no-build-isolation pufferlib==3.0.0
endef

# Compiling every module ahead takes longer than the download, and the tests import few of them.
$(VENV)/.dev: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --no-compile $(TORCH) -e ".[dev]"
	$(call install_pufferlib,$(VENV))
	touch $@ $(VENV)/.compiled

$(PEERS)/.installed: pyproject.toml bench/requirements.txt $(C_SOURCES)
	test -x $(PEERS)/bin/python || $(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install $(TORCH) -e ".[atari,box2d,demos,jit,memory,minatar,multiagent,sweep]" -r bench/requirements.txt
	$(call install_pufferlib,$(PEERS))
	$(PEERS)/bin/python -m bench.build_pufferlib
	touch $@

$(JAX)/.installed: bench/requirements-jax.txt
	test -x $(JAX)/bin/python || $(PYTHON) -m venv $(JAX)
	$(JAX)/bin/pip install -r $<
	touch $@

$(JAX)/.cuda: bench/requirements-jax-cuda.txt $(JAX)/.installed
	$(JAX)/bin/pip install -r $<
	touch $@

$(VENV)/.compiled: $(C_SOURCES) | $(VENV)/.dev
	CFLAGS=-Werror $(BIN)/python setup.py -q build_ext --inplace --force
	touch $@
