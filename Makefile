PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
BIN := .venv/bin
READY := .venv/.ready
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup
# Each `-m` replaces the one in pyproject.toml, so it must leave out the tests that .venv cannot run.
ORDINARY := not pretrained and not browser and not ecosystem
BENCHMARK_PYTHON ?= .venv-pretrained/bin/python
RIVALS_PYTHON ?= .venv-rivals/bin/python
# The environment that holds an interpreter, if it is one that this file builds.
environment_of = $(patsubst %/bin/python,%/.ready,$(filter .venv-%/bin/python,$(1)))

.PHONY: benchmark benchmark-rivals demo docs test test-slow test-all test-browser test-gpu test-oldest pictures test-ecosystem test-pretrained lint setup

demo: $(READY)
	$(BIN)/python examples/digits.py

test: $(READY)
	$(PYTEST) -m "not slow and $(ORDINARY)" $(ARGS)

test-slow: $(READY)
	$(PYTEST) -m "slow and $(ORDINARY)" $(ARGS)

test-all: $(READY)
	$(PYTEST) $(ARGS)

test-oldest: .venv-oldest/.ready
	OMP_NUM_THREADS=1 .venv-oldest/bin/python -m pytest --numprocesses 2 --dist loadgroup $(ARGS)

docs: $(READY)
	$(BIN)/mkdocs build --strict

test-browser: .venv/.browser
	$(BIN)/python -m pytest -m browser

pictures: .venv/.browser
	OMP_NUM_THREADS=1 $(BIN)/python -m scripts.pictures

# It installs and downloads nothing, so PYTHON must have a CUDA build of torch, torchvision and the
# extra "test". Both parts run even if the first fails.
test-gpu:
	$(PYTHON) -c "import torch; print(torch.cuda.get_device_name())" > gpu-report.txt
	status=0; \
	timeout 300 $(PYTHON) -m pytest -q tests/device/test_cuda.py >> gpu-report.txt 2>&1 || status=1; \
	timeout 170 $(PYTHON) -m benchmarks.performance --device cuda >> gpu-report.txt 2>&1 || status=1; \
	cat gpu-report.txt; exit $$status

test-pretrained: .venv-pretrained/.ready
	.venv-pretrained/bin/python -m pytest -m pretrained

test-ecosystem: .venv-ecosystem/.ready
	.venv-ecosystem/bin/python -m pytest -m ecosystem tests/ecosystem

# For example: make benchmark ARGS="spectrum mlp", or ARGS="--device cuda"
benchmark: $(call environment_of,$(BENCHMARK_PYTHON))
	$(BENCHMARK_PYTHON) -m benchmarks.performance $(ARGS)

# It needs Debian's dataset-fashion-mnist and fortunes. For example: make benchmark-rivals ARGS=labels
benchmark-rivals: $(call environment_of,$(RIVALS_PYTHON))
	$(RIVALS_PYTHON) -m benchmarks.rivals $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: $(READY)

$(READY): pyproject.toml constraints-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints-dev.txt -e ".[examples,test,lint,docs]"
	touch $@

.venv/.browser: $(READY)
	$(BIN)/python -m pip install --quiet -c constraints-dev.txt -e ".[browser]"
	touch $@

.venv-oldest/.ready: pyproject.toml constraints-oldest.txt
	$(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet -c constraints-oldest.txt -e ".[test]"
	touch $@

.venv-pretrained/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-pretrained
	.venv-pretrained/bin/python -m pip install --quiet -e ".[test,pretrained]"
	touch $@

.venv-ecosystem/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-ecosystem
	.venv-ecosystem/bin/python -m pip install --quiet -e ".[test,ecosystem]"
	touch $@

.venv-rivals/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-rivals
	.venv-rivals/bin/python -m pip install --quiet -e ".[pretrained]" \
		"cleanlab[datalab]==2.9.0" pytorch-cka==1.1.3
	touch $@
