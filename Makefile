# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test sweep lint bench

demo: $(VENV)/.examples
	python examples/demo.py

test: $(VENV)/.test
	python -m pytest -q

sweep: $(VENV)/.test
	python -m pytest -q -m sweep

lint: $(VENV)/.lint
	ruff check .
	ruff format --check .
	mypy

bench: $(VENV)/.bench
	python -m benchmarks $(ONLY)

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml.
$(VENV)/.%: $(VENV)/pyvenv.cfg pyproject.toml constraints.txt
	$(VENV)/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
