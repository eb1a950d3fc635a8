# Every target sets up what it needs in .venv. MXNET=cu112 installs the GPU build of MXNet there.
MXNET ?= cpu
# MXNet needs NumPy 1, which stops at Python 3.12, and works unaided up to Python 3.11.
SUPPORTED = import sys; sys.exit(not (3, 8) <= sys.version_info[:2] <= (3, 12))
PYTHON ?= $(firstword $(foreach name,python3 $(addprefix python3.,11 12 10 9 8),\
    $(shell $(name) -c '$(SUPPORTED)' 2>/dev/null && echo $(name))))

# The tests start hundreds of Pythons, which would each compile every module again.
unexport PYTHONDONTWRITEBYTECODE

BIN = .venv/bin
LIBRARY = mxnet_dropblock/libdropblock.so
SOURCES = $(shell find src -name '*.h' -o -name '*.cc' -o -name '*.cu*')

INSTALLED = .venv/$(MXNET).installed
# The CPU build of MXNet cannot run CUDA code, so that is then compiled only on request.
CUDA_REQUEST = $(DROPBLOCK_CUDA)$(DROPBLOCK_CUDA_ARCHS)
CUDA = $(if $(CUDA_REQUEST),$(DROPBLOCK_CUDA),$(if $(filter cpu,$(MXNET)),0))
# Its name records the library's settings, so that a request for others builds again.
BUILT = .venv/cuda-$(CUDA)-$(DROPBLOCK_CUDA_ARCHS).built

PYTEST_ARGS = -m pytest -n auto --maxprocesses 8 --dist worksteal
PYTEST = $(BIN)/python $(PYTEST_ARGS)
FUZZ_SECONDS ?= 300
TOOLCHAIN = build/toolchain
copy_tree = rm -rf $(1) && mkdir -p $(1) && cp -r $(filter-out build,$(wildcard *)) $(1)

.PHONY: demo test test-portable test-slow test-install test-aarch64 sanitize fuzz check \
    format bench bench-calls bench-networks bench-steps zoo wheel clean rebuild

demo: $(LIBRARY)
	$(BIN)/python examples/train.py $(ARGS)

test: check $(LIBRARY)
	$(PYTEST) $(ARGS)

test-portable: $(LIBRARY)
	MXNET_DROPBLOCK_PORTABLE=1 $(PYTEST) $(ARGS)

test-slow: $(LIBRARY)
	$(PYTEST) -m slow $(ARGS)
	MXNET_DROPBLOCK_PORTABLE=1 $(PYTEST) -m slow $(ARGS)

test-install: $(LIBRARY)
	$(PYTEST) -m install --dist loadgroup $(ARGS)

# The operator's and the layer's tests on MXNet's wheel for 64-bit Arm, under emulation. Needs
# Debian 12 with qemu-user-static and g++-aarch64-linux-gnu. OpenBLAS stands in for Arm's libraries.
test-aarch64: build/aarch64/bin/python
	$(call copy_tree,build/aarch64/tree)
	cd build/aarch64/tree && DROPBLOCK_CUDA=0 ../bin/python setup.py --quiet build_ext --inplace
	cd build/aarch64/tree && ../bin/python -m mxnet_dropblock doctor
	cd build/aarch64/tree && PATH="$(CURDIR)/build/aarch64/bin:$$PATH" python $(PYTEST_ARGS) \
	    -m "not (slow or gpu)" tests/ops tests/gluon $(ARGS)

build/aarch64/bin/python: tests/support/aarch64-python | $(INSTALLED)
	$< build/aarch64 $(BIN)/pip

# In a copy of the tree, so that the library in this one stays fast. MXNet never frees some memory,
# and the long runs measure theirs, which AddressSanitizer inflates.
sanitize: SANITIZERS = -fsanitize=address,undefined -fno-sanitize-recover=all
sanitize: $(INSTALLED)
	$(call copy_tree,build/sanitize)
	cd build/sanitize && DROPBLOCK_CUDA=0 CXX="g++ $(SANITIZERS)" LDFLAGS="$(SANITIZERS)" \
	    ../../$(BIN)/python setup.py --quiet build_ext --inplace
	cd build/sanitize && ASAN_OPTIONS=detect_leaks=0 \
	    LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	    ../../$(PYTEST) -m "not (slow or install or gpu)" $(ARGS)

# Needs clang, with its fuzzer and OpenMP.
fuzz: $(LIBRARY)
	mkdir -p build/fuzz/attributes build/fuzz/states
	clang++ -std=c++17 -O1 -g -Isrc -fopenmp -fsanitize=fuzzer,address,undefined \
	    -fno-sanitize-recover=all tests/fuzz/attributes.cc \
	    $$(find src/core src/cpu src/ops -name '*.cc') \
	    -o build/fuzz/fuzz-attributes
	cd build/fuzz && ./fuzz-attributes -max_total_time=$(FUZZ_SECONDS) -timeout=5 -malloc_limit_mb=64 \
	    -dict=../../tests/fuzz/attributes.dict attributes
	$(BIN)/pip install --quiet atheris
	cd build/fuzz && ../../$(BIN)/python ../../tests/fuzz/states.py -max_total_time=$(FUZZ_SECONDS) \
	    -timeout=5 states

check: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(SOURCES) tests/fuzz/*.cc

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(SOURCES) tests/fuzz/*.cc

bench: $(LIBRARY)
	$(BIN)/python benchmarks/speed/operators.py $(ARGS)

bench-networks: $(LIBRARY)
	$(BIN)/python benchmarks/speed/networks.py $(ARGS)

bench-calls: $(LIBRARY)
	$(BIN)/python benchmarks/speed/calls.py $(ARGS)
	MXNET_DROPBLOCK_PORTABLE=1 $(BIN)/python benchmarks/speed/calls.py $(ARGS)

bench-steps: $(LIBRARY)
	$(BIN)/python benchmarks/speed/steps.py $(ARGS)

zoo: $(LIBRARY)
	$(BIN)/python benchmarks/zoo/check.py $(ARGS)

# One wheel for every x86-64 Linux from glibc 2.24 on. Python's own linker flags would name its
# folder in the library. MXNet links to the system's libgomp, whose threads the operator must share.
wheel: $(TOOLCHAIN)/complete $(INSTALLED)
	$(BIN)/pip install --quiet auditwheel patchelf
	rm -rf build/wheel
	PATH="$(CURDIR)/$(TOOLCHAIN)/bin:$$PATH" CC=gcc CXX=g++ LDSHARED="g++ -shared" \
	    LDCXXSHARED="g++ -shared" DROPBLOCK_CUDA=1 DROPBLOCK_CUDA_ARCHS=37,50,60,70,75,80,90 \
	    $(BIN)/python -m build --outdir build/wheel
	PATH="$(CURDIR)/$(BIN):$$PATH" auditwheel repair --plat manylinux_2_24_x86_64 --only-plat \
	    --exclude libgomp.so.1 --wheel-dir dist build/wheel/*.whl

$(TOOLCHAIN)/complete: tools/wheel-toolchain
	$< $(TOOLCHAIN)
	touch $@

clean:
	rm -rf .venv build *.egg-info $(LIBRARY)

# Each build of MXNet gets a fresh environment, since they all install into one folder.
$(INSTALLED): pyproject.toml setup.py
	@test -n "$(PYTHON)" || { echo "Needs Python 3.8 to 3.12: make PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv $(if $(wildcard $@),,--clear) .venv
	$(BIN)/pip install --quiet --upgrade pip setuptools
	@echo "Installing MXNet and the other packages"
	DROPBLOCK_BUILD_LATER=1 $(BIN)/pip install --quiet --no-compile --editable \
	    ".[$(MXNET),examples,dev]"
# GluonCV's own list of dependencies would pull in NumPy 2.
	$(BIN)/pip install --quiet --no-compile --no-deps gluoncv==0.10.5.post0
	touch $@

$(LIBRARY): $(SOURCES) src/mxnet/exports.map $(INSTALLED) \
    $(if $(CUDA_REQUEST),$(if $(wildcard $(BUILT)),,rebuild))
	DROPBLOCK_CUDA=$(CUDA) $(BIN)/python setup.py --quiet build_ext --inplace
	@rm -f .venv/*.built && touch $(BUILT)
