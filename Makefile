PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-pretrained lint setup

demo: $(READY)
	$(BIN)/python examples/digits.py

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup

test-pretrained: .venv-pretrained/.ready
	.venv-pretrained/bin/python -m pytest -m pretrained

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: $(READY)

$(READY): pyproject.toml constraints-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints-dev.txt -e ".[examples,test,lint]"
	touch $@

.venv-pretrained/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-pretrained
	.venv-pretrained/bin/python -m pip install --quiet -e ".[test,pretrained]"
	touch $@
