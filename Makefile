PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
# Without cached bytecode, every process that a test starts would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow gpu-check docs lint check

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable ".[tables,wandb,onnx,dev,docs]"
	touch $@

# The tests' outside oracle. Its published C sources no longer compile, and build_ext writes them anew.
.venv/.learn2learn: | .venv/.installed
	$(PIP) --no-cache-dir --no-deps --use-pep517 --config-settings=--build-option=build_ext learn2learn==0.2.0 \
		&& touch $@ || echo "learn2learn did not build (it needs a C compiler), so its tests will be skipped."

demo: install
	$(BIN)/python examples/demo.py

test: install .venv/.learn2learn
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow"

# The longest tests come early. Dealt one by one, they leave neither process idle at the end.
test-slow: install
	$(BIN)/pytest --numprocesses 2 --dist load --maxschedchunk 1 -m slow

# It uses the active environment, where torch has CUDA, and needs pytest there.
gpu-check:
	$(PYTHON) -c "import torch; print(torch.cuda.get_device_name(), 'with torch', torch.__version__)"
	$(PYTHON) -m pytest -m gpu --quiet --disable-warnings tests/test_gpu.py tests/devices; tested=$$?; \
		$(PYTHON) -m benchmarks.speed --device cuda step && exit $$tested

# Without --strict, or with --quiet, a broken link would not fail the build.
docs: install
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint docs test test-slow
	.ci/installed --all
	.ci/lowest
