PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test parity lint wheel bench clean

demo: $(VENV)/.library
	$(BIN)/python examples/classify.py --threads 2

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto --dist worksteal -m "not parity"

parity: $(VENV)/.parity
	$(BIN)/python -m pytest -q -n auto --dist worksteal -m parity

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel:
	PYTHON=$(PYTHON) tests/wheel/check newest
	PYTHON=$(PYTHON) tests/wheel/check lowest

# `make bench ONLY="chain bag"` runs the named workloads. `cold` needs fio from the system's packages.
bench: $(VENV)/.peers
	$(BIN)/python -m benchmarks $(ONLY)

clean:
	rm -rf $(VENV) build dist *.egg-info

$(VENV)/.library: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.dev: $(VENV)/.library
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

$(VENV)/.parity: $(VENV)/.dev tests/requirements-parity.txt
	$(BIN)/pip install -q --no-compile -r tests/requirements-parity.txt
	touch $@

$(VENV)/.peers: $(VENV)/.library benchmarks/requirements.txt
	$(BIN)/pip install -q -r benchmarks/requirements.txt
	$(BIN)/pip install -q --no-deps openvino  # Its one further dependency is telemetry.
	touch $@
