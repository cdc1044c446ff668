PYTHON ?= python3

.PHONY: demo test lint fuzz bench

demo: .venv/ready
	.venv/bin/tilewright run examples/matmul_bias.py

test: .venv-dev/ready
	.venv-dev/bin/pytest -n auto --dist loadfile -q

lint: .venv-dev/ready
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/lint-imports --no-cache

PROGRAMS ?= 20000
FIRST_SEED ?= 0
fuzz: .venv-dev/ready
	cd tests && ../.venv-dev/bin/python -m fuzz $(PROGRAMS) $(FIRST_SEED)

bench: .venv-dev/ready
	.venv-dev/bin/python benchmarks/compiler.py
	.venv-dev/bin/tilewright bench

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable .
	touch $@

.venv-dev/ready: pyproject.toml
	$(PYTHON) -m venv .venv-dev
	.venv-dev/bin/pip install --quiet --editable ".[test,lint]"
	touch $@
