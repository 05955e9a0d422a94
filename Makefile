# Each target sets up what it needs in a local virtual environment.

PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin
OLDEST := .venv-oldest/bin
KERNELS := setup.py pyproject.toml registry/core/dtypes.py \
	$(wildcard build_support/*.py registry/setup_helpers/*.py pyx/*.pxd pyx/*/* cuda/formulas/*)
EDITABLE := -W ignore -m pip install --quiet --no-build-isolation --editable

PLATFORM_TESTS := test-linux test-arm test-windows test-free-threaded

.PHONY: demo test test-peers test-oldest test-nvrtc test-sanitizers test-wheel $(PLATFORM_TESTS) \
	wheels lint lint-workflow bench gpu-report docs clean

demo: .venv/built-native
	$(BIN)/opdeck demo

# Many tests start an interpreter, which would compile the package again wherever Python is told to
# write no bytecode. Work stealing keeps together the tests that share a reference's answers.
test: .venv/built .venv/with-test
	$(BIN)/python -m compileall -q registry
	$(BIN)/pytest --numprocesses auto --dist worksteal --ignore tests/gpu/test_nvrtc.py

# PyTorch's wheels make this environment about 6 GB.
test-peers: .venv-peers/built .venv-oldest/built
	$(OLDEST)/pytest tests/brainstorm
	$(PEERS)/pytest --numprocesses auto tests/peers

# Kernels do not depend on NumPy's version, so the baseline build and the emulator are left out.
test-oldest: .venv-oldest/built
	$(OLDEST)/pytest --numprocesses auto --ignore tests/gpu -k "not baseline and not emulated"

bench: .venv-peers/built .venv-peers/with-openvino
	$(PEERS)/python -m benchmarks $(ARGS)

test-nvrtc: .venv/built .venv/with-test .venv/with-nvrtc
	$(BIN)/pytest --numprocesses auto tests/gpu/test_nvrtc.py

# Offline if $(PYTHON) has CuPy, torchvision and opdeck's own dependencies; otherwise it gets them.
CUDA ?= cuda13
gpu-report:
	@if $(PYTHON) -c "import cupy, Cython, torchvision, tqdm" 2> /dev/null; then \
		OPDECK_BUILDS=baseline $(PYTHON) -m pip install --quiet --no-index --no-build-isolation \
			--no-deps --upgrade --target build/gpu-report . && \
		PYTHONPATH=build/gpu-report $(PYTHON) -m benchmarks.gpu_report $(ARGS); \
	else \
		$(MAKE) .venv-peers/built && $(PEERS)/python $(EDITABLE) ".[$(CUDA)]" && \
		$(PEERS)/python -m benchmarks.gpu_report $(ARGS); \
	fi

# The suites that reach every kernel, on a build with AddressSanitizer and UBSan.
test-sanitizers: .venv/built .venv/with-test
	rm -rf build/sanitized
	OPDECK_SANITIZE=1 $(BIN)/pip install --quiet --no-build-isolation --no-deps \
		--target build/sanitized .
	PYTHONPATH=build/sanitized \
		LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		$(BIN)/pytest --numprocesses auto --capture=sys --ignore tests/gpu \
		-m kernels -k "not [reference and not -reference"

# A wheel built from the sdist, used from outside the checkout with the oldest NumPy and a new plugin.
test-wheel: .venv/with-lint
	rm -rf dist
	$(BIN)/python -m build --quiet
	set -e; folder=$$(mktemp -d); trap 'rm -rf "$$folder"' EXIT; \
	$(PYTHON) -m venv "$$folder"; \
	"$$folder/bin/pip" install --quiet "$$(echo dist/*.whl)[demo,plugins]" "numpy==1.26.*"; \
	cd "$$folder"; bin/opdeck doctor; bin/opdeck check; bin/opdeck demo; \
	bin/opdeck new softcap; "$(CURDIR)/$(BIN)/ruff" check --config "$(CURDIR)/pyproject.toml" softcap/src; \
	bin/pip install --quiet --no-build-isolation ./softcap; bin/pytest -q softcap/tests; bin/opdeck check softcap

wheels: .venv/with-wheels
	$(BIN)/python -m build_support.wheels $(ARGS)

$(PLATFORM_TESTS): test-%: .venv/with-wheels
	$(BIN)/python -m tests.platforms $* $(ARGS)

lint-workflow: build/actionlint/bin/actionlint
	$< .github/workflows/*.yml

build/actionlint/bin/actionlint:
	micromamba create --quiet --yes --channel conda-forge --prefix "$(CURDIR)/build/actionlint" actionlint

# cython-lint looks for pycodestyle on the path.
lint: .venv/built-native .venv/with-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	PATH="$(BIN):$$PATH" cython-lint pyx/*.pxd pyx/*/*.pyx pyx/*/*.pxd examples/plugin/*/*/*.pyx
	$(BIN)/mypy --strict registry build_support
	$(BIN)/lint-imports --no-logo

docs: .venv/built-native
	$(BIN)/python docs/write_reference.py

clean:
	rm -rf .venv .venv-peers .venv-oldest build dist *.egg-info registry/core/*.so registry/cpu/_native/*.so

.venv/created .venv-peers/created .venv-oldest/created:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --upgrade "pip>=25.1"
	touch $@

.PRECIOUS: .venv/with-%
.venv/with-%: .venv/created pyproject.toml
	$(BIN)/pip install --quiet --group $*
	touch $@

.venv/built-native: .venv/with-build $(KERNELS)
	@echo "Compiling the kernels for this machine; the first time takes a minute or two."
	OPDECK_BUILDS=native $(BIN)/python $(EDITABLE) ".[demo]"
	touch $@

.venv/built: .venv/with-build $(KERNELS)
	@echo "Compiling the kernels for every instruction set; the first time takes a few minutes."
	$(BIN)/python $(EDITABLE) ".[demo]"
	touch $@ .venv/built-native

# Chainer builds only with a setuptools older than PyTorch accepts, so it goes in first.
.venv-peers/with-chainer: .venv-peers/created
	$(PEERS)/pip install --quiet "setuptools<70" wheel
	$(PEERS)/pip install --quiet --no-build-isolation chainer==7.8.1
	touch $@

# Only RapidOCR's models are used, so it needs none of its dependencies.
.venv-peers/with-packages: .venv-peers/with-chainer pyproject.toml
	$(PEERS)/pip install --quiet --no-compile --group build --group test --group peers
	$(PEERS)/pip install --quiet --no-compile --no-deps rapidocr-onnxruntime==1.4.4
	touch $@

# OpenVINO's only other dependency is its telemetry.
.venv-peers/with-openvino: .venv-peers/with-packages
	$(PEERS)/pip install --quiet --no-compile --no-deps openvino
	touch $@

.venv-peers/built: .venv-peers/with-packages $(KERNELS)
	$(PEERS)/python $(EDITABLE) ".[examples]"
	touch $@

# Brainstorm builds only with old tools, and runs only on the oldest NumPy that opdeck supports.
.venv-oldest/with-brainstorm: .venv-oldest/created
	$(OLDEST)/pip install --quiet "pip==25.2" "numpy==1.26.*" "cython<3" "setuptools<70" wheel six h5py
	$(OLDEST)/pip install --quiet --no-build-isolation brainstorm==0.5
	touch $@

.venv-oldest/built: .venv-oldest/with-brainstorm $(KERNELS)
	$(OLDEST)/python -W ignore -m pip install --quiet --group test --editable ".[demo]" "numpy==1.26.*"
	touch $@
