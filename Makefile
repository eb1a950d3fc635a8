# Every target sets up what it needs in .venv. MXNET=cu112 installs the GPU build of MXNet there.
MXNET ?= cpu
# MXNet needs NumPy 1, which stops at Python 3.12, and works unaided up to Python 3.11.
SUPPORTED = import sys; sys.exit(not (3, 8) <= sys.version_info[:2] <= (3, 12))
PYTHON ?= $(firstword $(foreach name,python3 $(addprefix python3.,11 12 10 9 8),\
    $(shell $(name) -c '$(SUPPORTED)' 2>/dev/null && echo $(name))))

BIN = .venv/bin
LIBRARY = mxnet_dropblock/libdropblock.so
SOURCES = $(shell find src -name '*.h' -o -name '*.cc' -o -name '*.cu*')

PYTEST = $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal
FUZZ_SECONDS ?= 300

.PHONY: demo test test-portable test-slow test-install sanitize fuzz check format bench \
    bench-networks zoo clean

demo: $(LIBRARY)
	$(BIN)/python examples/train.py $(ARGS)

test: check $(LIBRARY)
	$(PYTEST) $(ARGS)

test-portable: $(LIBRARY)
	MXNET_DROPBLOCK_PORTABLE=1 $(PYTEST) $(ARGS)

test-slow: $(LIBRARY)
	$(PYTEST) -m slow $(ARGS)
	MXNET_DROPBLOCK_PORTABLE=1 $(PYTEST) -m slow $(ARGS)

test-install: .venv/$(MXNET).installed
	$(PYTEST) -m install --dist loadgroup $(ARGS)

# In a copy of the tree, so that the library in this one stays fast. MXNet never frees some memory,
# and the long runs measure theirs, which AddressSanitizer inflates.
sanitize: SANITIZERS = -fsanitize=address,undefined -fno-sanitize-recover=all
sanitize: .venv/$(MXNET).installed
	rm -rf build/sanitize && mkdir -p build/sanitize
	cp -r $(filter-out build,$(wildcard *)) build/sanitize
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

check: .venv/$(MXNET).installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(SOURCES) tests/fuzz/*.cc

format: .venv/$(MXNET).installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(SOURCES) tests/fuzz/*.cc

bench: $(LIBRARY)
	$(BIN)/python benchmarks/speed.py $(ARGS)

bench-networks: $(LIBRARY)
	$(BIN)/python benchmarks/networks.py $(ARGS)

zoo: $(LIBRARY)
	$(BIN)/python benchmarks/zoo.py $(ARGS)

clean:
	rm -rf .venv build *.egg-info $(LIBRARY)

# Each build of MXNet gets a fresh environment, since they all install into one folder.
.venv/$(MXNET).installed: pyproject.toml setup.py
	@test -n "$(PYTHON)" || { echo "Needs Python 3.8 to 3.12: make PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv $(if $(wildcard $@),,--clear) .venv
	$(BIN)/pip install --quiet --upgrade pip setuptools
	@echo "Installing MXNet and building the operator, which takes a few minutes"
	$(BIN)/pip install --quiet --editable ".[$(MXNET),examples,dev]"
# GluonCV's own list of dependencies would pull in NumPy 2.
	$(BIN)/pip install --quiet --no-deps gluoncv==0.10.5.post0
	touch $@ $(LIBRARY)

$(LIBRARY): $(SOURCES) src/mxnet/exports.map | .venv/$(MXNET).installed
	$(BIN)/python setup.py --quiet build_ext --inplace
