PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin
INSTALL := pip install --quiet --disable-pip-version-check --prefer-binary
DEV_PACKAGES := --constraint constraints.txt --editable ".[dev]"
PYTEST := pytest -q -n 2 --dist loadfile --no-loadscope-reorder

# Container images often set this, and each process would then compile PyTorch and Transformers again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-newest test-oldest constraints system-packages browser-packages .venv-newest .venv-oldest

demo: .venv/.installed
	$(BIN)/cascade-hqp demo

test:
	@$(MAKE) --no-print-directory --jobs 3 system-packages browser-packages lint .venv/.compiled
	$(BIN)/$(PYTEST)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-newest test-oldest: test-%: system-packages browser-packages .venv-%
	.venv-$*/bin/$(PYTEST)

# Pin the newest versions, once the tests have passed on them. PyTorch pins its own GPU libraries, and
# OpenCV's newest wheels need the newest macOS.
constraints: test-newest
	.venv-newest/bin/pip freeze --exclude-editable > .venv-newest/frozen.txt
	echo "# Written by 'make constraints'." > constraints.txt
	sed -E '/^(nvidia-|cuda-|triton=)/d; /^opencv/s/$$/; sys_platform != "darwin"/' .venv-newest/frozen.txt >> constraints.txt

system-packages:
	@scripts/tools/install_system_packages.sh

# onnxruntime-web, for the test of examples/browser, which is skipped without it.
browser-packages:
	@if command -v npm >/dev/null; then \
		npm install --prefix examples/browser --silent --no-package-lock --ignore-scripts --no-audit; fi

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 12) or sys.exit("Python 3.12 or later is needed. Name it, as in: make PYTHON=python3.14")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/$(INSTALL) --constraint constraints.txt --editable ".[onnx]"
	touch $@

# uv installs several times faster, but ignores pip's configuration, such as a mirror. pip is the fallback.
.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/$(INSTALL) uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python $(DEV_PACKAGES) || $(BIN)/$(INSTALL) $(DEV_PACKAGES)
	touch $@ .venv/.installed

# uv writes no bytecode. This compiles the modules that the tests import, while mypy runs.
.venv/.compiled: .venv/.installed-dev | system-packages
	$(BIN)/pytest --collect-only -qqq
	touch $@

.venv-newest:
	$(PYTHON) -m venv --clear $@
	$@/bin/$(INSTALL) --editable ".[dev]"

# Every lower bound in pyproject.toml, as an exact version.
.venv-oldest:
	$(PYTHON) -m venv --clear $@
	grep -oE '"[a-z0-9-]+>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/' > $@/constraints.txt
	$@/bin/$(INSTALL) --constraint $@/constraints.txt --editable ".[dev]"
