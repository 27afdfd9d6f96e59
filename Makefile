# Every target installs what it needs into .venv first. Choose the interpreter with `make PYTHON=python3.12 ...`.
PYTHON ?= python3
BIN := .venv/bin
STUBS_BIN := .venv-stubs/bin
FLOORS_BIN := .venv-floors/bin
NULL_GPU_BIN := .venv-null-gpu/bin
LEROBOT_BIN := .venv-lerobot/bin
ROS_BIN := .venv-ros/bin
# For tests that run in one of those two environments, and ask a server that runs in .venv.
GUEST_TOOLS := prometheus_client pytest pytest-timeout trustme
# The oldest torch that pyproject.toml allows. On Linux, PyPI's is a CUDA build.
NULL_GPU_TORCH := torch==2.11.0
# TensorRT-RTX, which builds engines without a GPU, is not published for macOS.
ifeq ($(shell uname -s),Darwin)
EXTRAS := dev,cluster,datasets
else
EXTRAS := dev,cluster,datasets,tensorrt-rtx
endif
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --constraint constraints.txt
# Each worker has a core, so more threads would only spin against each other. The many servers that tests start share
# their bytecode. tests/conftest.py orders the files.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
RELEASED_APIS := $(wildcard tests/data/released/*/api.binpb)

.PHONY: soak gpu-check help setup demo test test-fast test-system test-integrations test-floors test-null-gpu lint stubs
.NOTPARALLEL:

help:
	@echo "make demo    watch a simulated robot obey sentences; flags go in ARGS"
	@echo "make test-fast  the tests that start no server and build nothing; pytest's flags go in ARGS"
	@echo "make test    lint, then run every test but the system tests"
	@echo "make test-system  the tests that install, train, run Ray, run a compiler or build engines of their own"
	@echo "make test-integrations  test with LeRobot and ROS 2 themselves; installs them into .venv-lerobot and .venv-ros"
	@echo "make test-null-gpu  test the CUDA path with no GPU; installs a CUDA build of torch"
	@echo "make test-floors  serve a request at the lowest versions that pyproject.toml allows"
	@echo "make lint    ruff, mypy, import rules, buf, and whether the stubs are current"
	@echo "make stubs   regenerate the Python stubs from proto/"
	@echo "make gpu-check  test and time the GPU paths, and write gpu-check.json"
	@echo "make soak    send a server 10,000 requests with faults mixed in, and check every answer"
	@echo "make setup   install the pinned packages into .venv, with the tools for development"

setup: .venv/.installed

# The install compiles no bytecode, so the demo's processes must be able to keep and share what they compile.
demo: .venv/.runtime
	@PYTHONDONTWRITEBYTECODE= $(BIN)/evenstep demo $(ARGS)

test-fast: setup
	$(PYTEST) -m "not slow" --durations 5 $(ARGS)

test: lint
	$(PYTEST) -m "not system" $(ARGS)

test-system: setup
	$(PYTEST) -m system $(ARGS)

# The files' names keep them out of the other targets.
test-integrations: setup .venv-lerobot/.plugin .venv-ros/.installed
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest tests/integrations/*.py $(ARGS)

test-null-gpu: .venv-null-gpu/.installed
	OMP_NUM_THREADS=1 tests/null_gpu/python -m pytest -n 2 --dist loadfile tests/null_gpu tests/gpu/test_serve_on_gpu.py $(ARGS)

test-floors: .venv-floors/.installed
	OMP_NUM_THREADS=1 $(FLOORS_BIN)/pytest tests/floors/installed.py tests/client/protocol/test_colours.py \
		tests/policy/checkpoint/test_hub.py $(ARGS)

# The model is so small that more threads only get in the clients' way.
soak: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.soak $(ARGS)

# Installs nothing, so that it works without a network.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) scripts/gpu_check.py $(ARGS)

lint: setup .venv-stubs/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	for api in $(RELEASED_APIS); do $(BIN)/buf breaking --against $$api || exit; done
	$(STUBS_BIN)/python scripts/generate_stubs.py --check

stubs: .venv-stubs/.installed
	$(STUBS_BIN)/python scripts/generate_stubs.py

$(BIN)/pip $(STUBS_BIN)/pip $(NULL_GPU_BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("evenstep needs Python 3.11 or newer, but $(PYTHON) is " + sys.version.split()[0] + "; try `make PYTHON=python3.11`")'
	@$(PYTHON) -m venv $(@:/bin/pip=)

# torch goes first, so that no other package decides which of its builds is installed.
.venv/.torch: constraints.txt | $(BIN)/pip
	@echo "Installing torch into .venv, which can take a few minutes"
	@$(INSTALL) torch
	@touch $@

# evenstep as a user gets it, with no extras.
.venv/.runtime: pyproject.toml .venv/.torch
	@echo "Installing evenstep into .venv"
	@$(INSTALL) --editable .
	@touch $@

.venv/.installed: pyproject.toml .venv/.torch
	$(INSTALL) --editable ".[$(EXTRAS)]"
	@# The tests drive OpenPI's own client, which pins numpy below 2 but works beside it.
	$(INSTALL) --no-deps openpi-client
	@# pip would do this on one core. Like pip, pass over the files that are written for another version of Python.
	$(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib || true
	touch .venv/.runtime $@

# The generator needs an older protobuf than onnx allows, so it has an environment of its own.
.venv-stubs/.installed: scripts/stubs-requirements.txt | $(STUBS_BIN)/pip
	$(STUBS_BIN)/python -m pip install --quiet --requirement $<
	touch $@

# Everything is pinned as in .venv, except torch and the setuptools that this torch caps.
.venv-null-gpu/.installed: pyproject.toml constraints.txt | $(NULL_GPU_BIN)/pip
	grep -vE '^(torch|setuptools)==' constraints.txt > $(@D)/constraints.txt
	$(NULL_GPU_BIN)/python -m pip install --no-compile --constraint $(@D)/constraints.txt \
		$(NULL_GPU_TORCH) --editable . pytest pytest-timeout pytest-xdist
	touch $@

# Made afresh, because uv keeps any installed version that is still allowed.
.venv-floors/.installed: pyproject.toml clients/pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(FLOORS_BIN)/python -m pip install --quiet --constraint constraints.txt uv pytest pytest-timeout
	$(FLOORS_BIN)/uv pip install --python $(@D) --resolution lowest-direct --only-binary :all: --requirements $<
	$(FLOORS_BIN)/uv pip install --python $(@D) --no-deps --editable .
	@# A robot may have an older grpcio than the server needs.
	$(FLOORS_BIN)/uv pip install --python $(@D) --resolution lowest-direct --only-binary :all: --target $(@D)/client \
		--requirements clients/pyproject.toml
	touch $@

# LeRobot needs Python 3.12 and pins packages that we pin otherwise. Only its torch follows ours, for a fair benchmark.
# pyenv puts python3.12 on PATH, but runs it only when asked for that version.
.venv-lerobot/.installed: clients/pyproject.toml
	PYENV_VERSION=3.12 python3.12 -m venv --clear $(@D) || \
		{ rm -rf $(@D) && micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge python=3.12 pip; }
	$(LEROBOT_BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt uv
	$(LEROBOT_BIN)/uv pip install --python $(LEROBOT_BIN)/python "lerobot[dataset,cosmos3]==0.7.1" \
		$$(grep '^torch==' constraints.txt) --editable clients
	touch $@

.venv-lerobot/.plugin: clients/lerobot_policy_evenstep/pyproject.toml .venv-lerobot/.installed
	$(LEROBOT_BIN)/uv pip install --python $(LEROBOT_BIN)/python --editable $(<D) \
		$$(for name in $(GUEST_TOOLS); do grep -i "^$$name==" constraints.txt; done)
	touch $@

# For tests only: see the top of the requirements. Everything else is pinned as in .venv, but colcon caps setuptools.
.venv-ros/.installed: tests/integrations/ros-requirements.txt clients/pyproject.toml constraints.txt
	$(PYTHON) -m venv --clear $(@D)
	grep -v '^setuptools==' constraints.txt > $(@D)/constraints.txt
	$(ROS_BIN)/python -m pip install --quiet --no-compile --constraint $(@D)/constraints.txt \
		--requirement $< --editable clients gymnasium $(GUEST_TOOLS)
	touch $@
