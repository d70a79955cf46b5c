# Needs only Python 3.15 or newer and a C compiler. Everything else goes into .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL_MARKER := .venv/.installed

.PHONY: install install-inspect demo test test-slow test-all lint bench bench-all gpu-check

install: $(INSTALL_MARKER)

$(INSTALL_MARKER): envs/requirements.txt pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@$(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 15) and "Needs Python 3.15 or newer. Delete .venv, and run make with PYTHON=python3.15.")'
	$(BIN)/pip install --quiet $(PIP_OPTIONS) -r envs/requirements.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

# Inspect is needed to read its logs, and by the test that does so.
install-inspect: $(INSTALL_MARKER)
	$(BIN)/pip install --quiet $(PIP_OPTIONS) --no-build-isolation --constraint envs/requirements.txt --editable '.[inspect]'

demo: $(INSTALL_MARKER)
	$(BIN)/cnli-study run demo
	@echo "Open results/demo/report.html. Its data is synthetic."

# Three workers share 2 cores, because the SLURM tests mostly wait.
test: MARKER_FILTER = -m "not slow"
test-slow: MARKER_FILTER = -m slow
test test-slow test-all: $(INSTALL_MARKER)
	$(BIN)/python -m compileall -q workflow/scripts
	$(BIN)/pytest --numprocesses 3 --dist loadgroup $(MARKER_FILTER)

lint: $(INSTALL_MARKER)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	PATH="$(CURDIR)/$(BIN):$$PATH" snakefmt --check Snakefile workflow/rules
	$(BIN)/snakemake --lint

# A GPU image has torch and no network, so a Python that has torch is used as it is.
HAS_TORCH := $(shell $(PYTHON) -c 'from importlib.util import find_spec as f; print("yes" if f("torch") and f("accelerate") and f("transformers") else "")')
BENCH_PYTHON := $(if $(HAS_TORCH),$(PYTHON),$(BIN)/python)

bench: $(if $(HAS_TORCH),,$(INSTALL_MARKER))
	$(BENCH_PYTHON) -m benchmarks.speed

bench-all: bench $(INSTALL_MARKER)
	$(BIN)/python -m benchmarks.models
	$(BIN)/python -m benchmarks.analysis
	$(BIN)/python -m benchmarks.analysis --metrics
	$(BIN)/python -m benchmarks.reading
	$(BIN)/python -m benchmarks.coverage
	$(BIN)/python -m benchmarks.metric_coverage
	$(BIN)/python -m benchmarks.any_score
	$(BIN)/python -m benchmarks.evaluation_logs
	$(BIN)/python -m benchmarks.lean
	$(BIN)/python -m benchmarks.long_run
	$(BIN)/python -m benchmarks.overhead --demo

gpu-check: $(if $(HAS_TORCH),,$(INSTALL_MARKER))
	$(BENCH_PYTHON) -m benchmarks.parity
	$(BENCH_PYTHON) -m benchmarks.speed
