# `make demo` and `make test` set up all that they need. CONTRIBUTING.md describes the rest.
PYTHON ?= python3
VENV := .venv
BUILD := build/python
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
WERROR := $(if $(CI),ON,OFF)

SOURCES := $(shell find include src python cmake tests/cpp -type f -not -name '*.pyc' -not -path "python/*.pyi") CMakeLists.txt pyproject.toml
C_FILES := $(shell find include src tests examples benchmarks -name '*.cpp' -o -name '*.c' -o -name '*.h')
INSTALL := pip install --quiet --no-build-isolation --no-deps -Cbuild-dir=$(BUILD) \
	-Ccmake.define.HCCL4PY_WERROR=$(WERROR)

.PHONY: demo prepare test newest-ucx dispatching-torch lint format sanitize bench release-check clean

demo: $(VENV)/.demo
	hccl4py run -n 4 examples/hello.py

prepare: $(VENV)/.tested $(VENV)/.group-lint $(VENV)/torch_npu

test: $(VENV)/.tested $(VENV)/torch_npu
	$(BUILD)/tests/cpp/engine_tests --gtest_brief=1
	pytest -q -n 2

newest-ucx: $(VENV)/.tested
	tools/newest-ucx

# From 2.14 the back end is behind torch's dispatcher. It is a large build, so it has its own folder.
# The release check runs the tests of how ranks meet as well, on the newest release.
dispatching-torch: $(VENV)/.tested build/torch-2.14
	PYTHONPATH=$(CURDIR)/build/torch-2.14 python -c 'import torch; assert torch.__version__ >= "2.14"'
	PYTHONPATH=$(CURDIR)/build/torch-2.14 pytest -q -n 2 tests/torch \
		--ignore tests/torch/test_process_groups.py -k 'not machines and not on_request'

lint: $(VENV)/.tested $(VENV)/.group-lint
	clang-format --dry-run --Werror $(C_FILES)
	ruff check .
	ruff format --check .
	cp $(BUILD)/src/binding/*.pyi python/hccl4py
	mypy
	tools/tidy $(BUILD)

format: $(VENV)/.group-lint
	clang-format -i $(C_FILES)
	ruff format .

sanitize: $(VENV)/.tested
	CXXFLAGS='-O0 -g1' tools/engine-tests asan -DHCCL4PY_SANITIZE=address,undefined -DHCCL4PY_UCX=ON
	tools/engine-tests tsan -DHCCL4PY_SANITIZE=thread

bench: $(VENV)/.tested $(VENV)/.group-bench $(VENV)/torch_npu
	python benchmarks/report.py

release-check: $(VENV)/.tested $(VENV)/torch_npu
	tools/release-check

clean:
	rm -rf build dist $(VENV)

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	pip install --quiet 'pip>=25.1'
	touch $@

.PRECIOUS: $(VENV)/.group-%
$(VENV)/.group-%: pyproject.toml $(VENV)/.created
	pip install --quiet --group $*
	touch $@

# In a folder of its own, since it would load with every `import torch`. The tests that need it skip
# where it does not install.
$(VENV)/torch_npu: $(VENV)/.created
	pip install --quiet --no-deps --target $@ "torch-npu==2.13.0; python_version < '3.15'" pyyaml \
		$(if $(CI),,|| mkdir -p $@)
	touch $@

build/torch-2.14: $(VENV)/.created
	rm -rf $@
	pip install --quiet --no-compile --target $@ torch==2.14.1
	touch $@

$(VENV)/.debian: Makefile $(VENV)/.created
	tools/debian-packages libgtest-dev libucx-dev libssl-dev openmpi-bin mpich iproute2
	touch $@

$(VENV)/.demo: $(SOURCES) $(VENV)/.group-build
	@echo "Building hccl4py; the first time takes about a minute"
	$(INSTALL) . numpy
	touch $@

$(VENV)/.tested: $(SOURCES) $(VENV)/.group-build $(VENV)/.group-test $(VENV)/.debian
	$(INSTALL) -Ccmake.define.HCCL4PY_TESTS=ON .
	touch $@ $(VENV)/.demo
