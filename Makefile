# The usual jobs. CMakeLists.txt describes the build itself.
BIN := .venv/bin
# pip has run since pyproject.toml last changed.
INSTALLED := .venv/keel-installed

# $(call build,FOLDER,CMAKE FLAGS)
build = cmake -S . -B $(1) -G Ninja --log-level=WARNING $(2) && cmake --build $(1)

# $(call test_build,FOLDER,SANITIZERS,PYTEST MARKERS)
define test_build
$(call build,$(1),-DKEEL_TESTS=ON -DKEEL_SANITIZE=$(2))
ctest --test-dir $(1) --output-on-failure --no-tests=error
TEST_BUILD=$(1) $(BIN)/pytest -m '$(3)'
endef

.PHONY: all demo python venv test test-plain test-asan test-tsan soak bench lint format clean
.NOTPARALLEL:

all: packages-build
	$(call build,build)

demo: all
	scripts/demo

python: all venv
	ln -sf ../../build/bin/keel ../../build/bin/keel-train $(BIN)/

test: packages-test python lint test-plain test-asan

test-plain: packages-test python
	$(call test_build,build,,not soak)

test-asan: SANITIZERS := address,undefined
test-tsan: SANITIZERS := thread
test-asan test-tsan: test-%: packages-test venv
	$(call test_build,build-$*,$(SANITIZERS),not soak and not torch)

soak: packages-test python
	$(call build,build,-DKEEL_TESTS=ON)
	$(BIN)/pytest -m soak

bench: packages-bench python
	$(call build,build,-DKEEL_BENCH=ON)
	$(BIN)/python bench/run.py

# The benchmarks are linted too, which takes MPI's headers.
lint: packages-test packages-bench venv
	scripts/lint

format: packages-test venv
	scripts/lint --format

clean:
	rm -rf build build-asan build-tsan build-lint .mypy_cache .pytest_cache .ruff_cache

venv: $(INSTALLED)

$(INSTALLED): pyproject.toml | packages-python
	test -x $(BIN)/pip || python3 -m venv .venv
	$(BIN)/pip install --disable-pip-version-check -e '.[torch,dev]'
	touch $@

packages-%:
	@scripts/install-packages build $*
