BIN := .venv/bin
# uv finds the Python in .python-version, or downloads it. Without uv, pip fetches one into .uv.
UV := $(or $(shell command -v uv),.uv/bin/uv)

.PHONY: run test lint pytest

run: .venv/installed  ## The main job, on the synthetic demo cohort.
	$(BIN)/raysod submit grid-search

test: .venv/installed
	@$(MAKE) --no-print-directory --jobs=2 lint pytest

pytest: .venv/installed
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 RAY_worker_niceness=0 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml .venv/pyvenv.cfg | $(UV)
	$(UV) pip install --quiet --python .venv --compile-bytecode --editable ".[dev]"
	$(BIN)/python -m compileall -q raysod
	touch $@

.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear .venv

.uv/bin/uv:
	python3 -m venv .uv
	.uv/bin/python -m pip install --quiet uv
