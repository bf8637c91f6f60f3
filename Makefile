PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
OLD_TRITON := .venv/triton-3.6

.PHONY: setup demo test lint bench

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

# A process either interprets Triton or compiles it, so a machine with a GPU makes a second pass.
test: lint $(OLD_TRITON)
	TRITON_INTERPRET=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal
	if $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then \
		TRITON_INTERPRET=0 $(BIN)/pytest -m cuda; fi

bench: setup
	$(BIN)/pytest benchmarks --benchmark-only
