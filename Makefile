PYTHON ?= python3
WORKERS ?= 2
MARKS ?= not long
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup --no-loadscope-reorder

.PHONY: rehearse test test-long test-nemo quick gpu test-install test-image test-bridge sweep bench lint format golden constraints

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

rehearse: .venv/installed  # trains a small model of llama3_70b_perf on CPU ranks
	$(BIN)/nemo-overlap rehearse llama3_70b_perf

test: lint  # all tests but the long ones, or those that MARKS selects
	$(PYTEST) -m "$(MARKS)"

test-long: .venv/installed  # the tests that tests/conftest.py lists as long
	$(PYTEST) -m long

test-nemo: .venv/installed  # all tests that start no ranks
	$(PYTEST) -m "not ranks"

quick: .venv/installed  # the short tests that need neither torch nor NeMo
	$(PYTEST) -m quick tests/cli tests/node tests/plan tests/recipes tests/report tests/status tests/tuning/test_space.py \
		--ignore tests/status/test_real_failures.py  # collecting it would import NeMo

gpu:  # in the active environment; one GPU, torch, nvidia-ml-py and pytest run all but the training tests
	$(PYTHON) -m pytest -m gpu tests/gpu

test-install:
	tests/install.sh

.cache/image/installed: constraints.txt tests/image/requirements.txt tests/image/environment.py | .venv/installed
	$(BIN)/python -m tests.image.environment $(@D)
	touch $@

test-image: .cache/image/installed  # trains on the NeMo, NeMo-Run and Megatron of NVIDIA's image; needs Slurm
	$(BIN)/pytest tests/image

.cache/bridge/installed: tests/bridge/environment.sh tests/bridge/constraints.txt
	rm -rf $(@D)
	tests/bridge/environment.sh $(@D)
	touch $@

test-bridge: .cache/bridge/installed  # on Megatron-Bridge, without NeMo; needs micromamba and Slurm
	.cache/bridge/bin/pytest tests/bridge/with_te
	.cache/bridge/bin/pytest tests/bridge/on_cpu

sweep: .venv/installed  # preflights every variant and default, NeMo's own recipes and 500 drawn jobs; too long for CI
	$(BIN)/python -m benchmarks.sweep
	$(BIN)/python -m benchmarks.shapes
	$(BIN)/python -m benchmarks.stock_recipes
	$(BIN)/python -m benchmarks.agreement

bench: .venv/installed  # those on a shaped link need root, for a network namespace
	$(BIN)/python -m benchmarks.overlap
	$(BIN)/python -m benchmarks.schedule
	$(BIN)/python -m benchmarks.tuning
	$(BIN)/python -m benchmarks.tuning_simulation

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

golden: .venv/installed  # rewrites the golden plans and the generated docs; review the difference
	REWRITE_GOLDEN=1 $(BIN)/pytest --quiet tests/recipes

constraints: .venv/installed  # pins what is installed now; torch's build tag is left to pip
	(echo '# The versions that CI tests. Written by `make constraints`.'; \
	 $(BIN)/pip list --format=freeze --exclude-editable --exclude pip | sed 's/+.*//') > constraints.txt
