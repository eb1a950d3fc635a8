# Every target sets up what it needs in .venv. MXNET=cu112 installs the GPU build of MXNet there.
MXNET ?= cpu
# MXNet needs NumPy 1, which stops at Python 3.12, and works unaided up to Python 3.11.
SUPPORTED = import sys; sys.exit(not (3, 8) <= sys.version_info[:2] <= (3, 12))
PYTHON ?= $(firstword $(foreach name,python3 $(addprefix python3.,11 12 10 9 8),\
    $(shell $(name) -c '$(SUPPORTED)' 2>/dev/null && echo $(name))))

BIN = .venv/bin
LIBRARY = mxnet_dropblock/libdropblock.so
SOURCES = $(wildcard src/*/*.h src/*/*.cc src/*/*.cuh src/*/*.cu)

.PHONY: demo test check format bench clean

demo: $(LIBRARY)
	$(BIN)/python examples/train.py $(ARGS)

test: check $(LIBRARY)
	$(BIN)/python -m pytest $(ARGS)

check: .venv/$(MXNET).installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(SOURCES)

format: .venv/$(MXNET).installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(SOURCES)

bench: $(LIBRARY)
	$(BIN)/python benchmarks/speed.py $(ARGS)

clean:
	rm -rf .venv build *.egg-info $(LIBRARY)

# Each build of MXNet gets a fresh environment, since they all install into one folder.
.venv/$(MXNET).installed: pyproject.toml setup.py
	@test -n "$(PYTHON)" || { echo "Needs Python 3.8 to 3.12: make PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv $(if $(wildcard $@),,--clear) .venv
	$(BIN)/pip install --quiet --upgrade pip setuptools
	@echo "Installing MXNet and building the operator, which takes a few minutes"
	$(BIN)/pip install --quiet --editable ".[$(MXNET),examples,dev]"
# GluonCV's models need none of that package's dependencies, which would pull in NumPy 2.
	$(BIN)/pip install --quiet --no-deps gluoncv==0.10.5.post0
	touch $@ $(LIBRARY)

$(LIBRARY): $(SOURCES) src/plugin/exports.map | .venv/$(MXNET).installed
	$(BIN)/python setup.py --quiet build_ext --inplace
