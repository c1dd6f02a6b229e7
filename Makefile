# The usual jobs. CMakeLists.txt describes the build itself.
BIN := .venv/bin
# The packages have been installed since pyproject.toml last changed.
INSTALLED := .venv/keel-installed
# Tests that run side by side. Many mostly wait, so there are more than processors.
TEST_JOBS ?= $(shell echo $$(($$(nproc) + 2)))
# How long `make fuzz` runs each target, and which; all by default.
FUZZ_SECONDS ?= 600
FUZZ_TARGETS ?=

# $(call build,FOLDER,CMAKE FLAGS)
build = cmake -S . -B $(1) -G Ninja --log-level=WARNING $(2) && cmake --build $(1)

# $(call build_tests,FOLDER,SANITIZERS)
build_tests = $(call build,$(1),-DKEEL_TESTS=ON -DKEEL_SANITIZE=$(2))
ASAN := address,undefined
# Of the runs under sanitizers.
LEFT_OUT := soak or torch
# All of them would take `make test` past 20 minutes on 2 cores. These have the parsers and the data paths.
SANITIZED_IN_TEST := $(wildcard $(patsubst %,tests/test_%.py,checkpoints collectives diagnose_* mpi_conf one_sided recovery))

# $(call test_build,FOLDER,SANITIZERS,PYTEST MARKERS,TEST FILES OR NONE FOR ALL)
define test_build
$(call build_tests,$(1),$(2))
ctest --test-dir $(1) --output-on-failure --no-tests=error -j $(TEST_JOBS) $(UNIT_FLAGS)
TEST_BUILD=$(1) $(BIN)/pytest -n $(TEST_JOBS) -m '$(3)' $(4)
endef

.PHONY: all demo python venv venv-examples venv-torchft build-mindspore
.PHONY: test test-builds test-plain test-asan test-tsan test-aarch64 soak chaos fuzz bench lint format clean
.NOTPARALLEL:
MAKEFLAGS += --no-print-directory

all: packages-build
	$(call build,build)

demo: all
	scripts/demo

python: all venv
	ln -sf ../../build/bin/keel ../../build/bin/keel-train $(BIN)/

# PyTorch downloads while the Debian packages are installed and the C code is built. The linters take the
# processors' time that the tests leave, and speak last.
test: packages-python
	$(MAKE) venv & $(MAKE) test-builds; status=$$?; wait $$! && exit $$status
	nice -n 19 scripts/lint >build/lint.log 2>&1 & \
	$(MAKE) test-plain test-asan LEFT_OUT="soak or torch or heavy" FILES="$(SANITIZED_IN_TEST)"; status=$$?; \
	wait $$! || status=1; cat build/lint.log; exit $$status

test-builds: packages-test+bench
	$(call build_tests,build,)
	$(call build_tests,build-asan,$(ASAN))

test-plain: packages-test python
	$(call test_build,build,,not soak)

test-asan: SANITIZERS := $(ASAN)
test-tsan: SANITIZERS := thread
# The tests of whatever has threads. The others would take long, and show nothing.
test-tsan: UNIT_FLAGS := --exclude-regex '^sim_|^replay_|^test_kernels'
test-tsan: FILES := @tests/threaded.txt
test-tsan: LEFT_OUT := soak or torch or heavy
test-asan test-tsan: test-%: packages-test venv
	$(call test_build,build-$*,$(SANITIZERS),not ($(LEFT_OUT)),$(FILES))

# Debian's libraries for aarch64 are unpacked into the build folder. QEMU keeps this machine's memory ordering.
test-aarch64: packages-cross build-aarch64/sysroot venv
	$(call build,build-aarch64,-DKEEL_TESTS=ON --toolchain tests/aarch64/toolchain.cmake)
	ctest --test-dir build-aarch64 --output-on-failure --no-tests=error -j $(TEST_JOBS) --tests-regex ^test_
	TEST_BUILD=build-aarch64 $(BIN)/pytest -n $(TEST_JOBS) tests/aarch64/jobs.py

build-aarch64/sysroot: scripts/aarch64-sysroot
	scripts/aarch64-sysroot $@

soak: packages-test python venv-examples build-mindspore
	$(call build,build,-DKEEL_TESTS=ON)
	$(BIN)/pytest -m soak

# Seeded faults on real jobs, such as `make chaos WORKLOADS=c SEED=100 SEEDS=50`.
chaos: WORKLOADS := c ddp fsdp2
chaos: SEED := 0
chaos: SEEDS := 10
chaos: packages-test python
	$(call build,build,-DKEEL_TESTS=ON)
	$(BIN)/python tests/chaos.py $(WORKLOADS) --seed $(SEED) --seeds $(SEEDS) --jobs $(TEST_JOBS) $(ROUNDS:%=--rounds %)

fuzz: packages-fuzz
	cmake -S . -B build-fuzz -G Ninja --log-level=WARNING -DCMAKE_C_COMPILER=clang -DKEEL_FUZZ=ON -DKEEL_SANITIZE=$(ASAN)
	cmake --build build-fuzz --target fuzzers
	python3 scripts/fuzz.py build-fuzz $(FUZZ_SECONDS) $(FUZZ_TARGETS)

bench: packages-bench python venv-examples venv-torchft
	$(call build,build,-DKEEL_BENCH=ON)
	$(BIN)/python bench/run.py

# The benchmarks are linted too, which takes MPI's headers.
lint: packages-test+bench venv
	scripts/lint

format: packages-test venv
	scripts/lint --format

clean:
	rm -rf build build-aarch64 build-asan build-fuzz build-tsan build-lint build-mindspore .mypy_cache .pytest_cache .ruff_cache

venv: $(INSTALLED)

$(INSTALLED): pyproject.toml | packages-python
	scripts/install-python
	touch $@

venv-examples: $(INSTALLED)-examples

$(INSTALLED)-examples: $(INSTALLED)
	scripts/install-python examples
	touch $@

# torchft has wheels for few platforms, and the benchmarks go on without it.
venv-torchft: $(INSTALLED)-torchft

$(INSTALLED)-torchft: $(INSTALLED)
	if scripts/install-python torchft; then touch $@; else echo "torchft did not install, and is skipped"; fi

# MindSpore needs an older numpy than .venv has.
build-mindspore: packages-python
	test -x $@/bin/pip || python3 -m venv $@
	$@/bin/pip install --quiet --disable-pip-version-check --editable '.[mindspore]' pytest

packages-%:
	@scripts/install-packages build $(subst +, ,$*)
