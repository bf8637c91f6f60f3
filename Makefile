PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
OLD_TRITON := .venv/triton-3.6

.PHONY: setup demo test test-all lint bench

setup: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@

# The tests compile the kernels with the oldest supported Triton too.
$(OLD_TRITON): | $(READY)
	$(BIN)/pip install --quiet --no-compile --no-deps --target $@ triton==3.6.0

demo: setup
	$(BIN)/actfuse compare

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

PYTEST := -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(PYTEST_OPTIONS)

# A process either interprets Triton or compiles it, so the tests take several passes: in the
# interpreter, in the emulator under two versions of Triton, and on a GPU if there is one.
test: lint $(OLD_TRITON)
	TRITON_INTERPRET=1 $(BIN)/python $(PYTEST) -m "not emulator"
	$(BIN)/python tests/emulator $(PYTEST) -m emulator
	PYTHONPATH=$(OLD_TRITON) $(BIN)/python tests/emulator $(PYTEST) -m oldest_triton tests/emulator
	if $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then \
		TRITON_INTERPRET=0 $(BIN)/pytest -m cuda $(PYTEST_OPTIONS); fi

test-all:
	$(MAKE) test PYTEST_OPTIONS=--slow

bench: setup
	$(BIN)/pytest benchmarks --benchmark-only
