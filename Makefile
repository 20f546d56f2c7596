# Every target sets up what it needs in $(VENV). With TORCH=2.11.0, say, it uses that torch, in a folder of its own.
PYTHON ?= python3
VENV ?= .venv$(if $(TORCH),-$(TORCH))
FROM ?= wheel
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test test-gpu sweep test-install lint bench docs
.PRECIOUS: $(VENV)/.%

demo: $(VENV)/.examples
	python examples/demo.py

# Two workers of one thread each, as the tests are many and small.
PYTEST = OMP_NUM_THREADS=1 python -m pytest -q --numprocesses=2 --dist=loadfile

test: $(VENV)/.test
	$(PYTEST)

sweep: $(VENV)/.test
	$(PYTEST) -m sweep

test-gpu: $(VENV)/.test
	ABREAST_REAL_DEVICES=1 python -m pytest -q tests/devices
	ABREAST_REAL_DEVICES=1 python -m pytest -q tests/kernels/test_gpu.py::TestArithmetic

# FROM is any of wheel, sdist and git.
test-install: $(VENV)/constraints.txt
	python tools/check_install.py --constraint $< $(FROM)

lint: $(VENV)/.lint
	ruff check .
	ruff format --check .
	mypy

bench: $(VENV)/.bench
	python -m benchmarks $(ONLY)

# The pages and the chart that are made from the code and the saved results.
docs: $(VENV)/.examples
	python tools/write_docs.py
	python -m benchmarks.chart

$(VENV)/constraints.txt: constraints.txt
	$(PYTHON) -m venv $(VENV)
	sed '$(if $(TORCH),s/^torch==.*/torch==$(TORCH)$(if $(word 3,$(subst ., ,$(TORCH))),,.*)/)' $< > $@

# One stamp for each extra of pyproject.toml. Installing builds the CPU kernels.
$(VENV)/.%: $(VENV)/constraints.txt pyproject.toml $(wildcard src/abreast/_kernels/csrc/*)
	$(VENV)/bin/python -m pip install --quiet --constraint $< --editable ".[$*]"
	touch $@
