PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo quick test lint benchmark

demo: $(VENV)/.base
	$(BIN)/optihost demo

test: $(VENV)/.test tests/tfjs/node_modules
	$(BIN)/python -m compileall -q optihost optimizers
	$(BIN)/optihost warmup
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile --durations 10

quick: $(VENV)/.test
	$(BIN)/pytest -q tests/test_layout.py tests/host/kernels/test_shipped.py tests/released tests/optimizers/test_every_rule.py tests/docs/test_reference.py

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.test
	$(BIN)/python benchmarks/run.py

# Without npm, the tests that run models in TensorFlow.js are skipped.
tests/tfjs/node_modules: tests/tfjs/package.json
	if command -v npm >/dev/null; then npm install --prefix tests/tfjs --silent --no-package-lock --ignore-scripts; fi

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.test: $(VENV)/.base
	$(BIN)/pip install --quiet --editable ".[test,lint]"
	$(BIN)/pip install --quiet --no-deps tf-keras  # its dependency would bring a second TensorFlow
	touch $@
