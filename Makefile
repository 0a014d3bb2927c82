PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test test-quick test-docs test-launchers test-compiled test-plugins test-xla test-cuda bench bench-cuda lint reference wheel-check

train: .venv/installed
	$(BIN)/python train.py $(ARGS)

# A file stays with one worker, since its tests share their launches.
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
test: .venv/installed
	$(PYTEST) $(ARGS)

# The maths, the settings and the released behaviour, with no launcher.
QUICK := config data/test_augment.py data/test_order_and_sources.py data/test_table.py \
	end_to_end/test_released.py evaluation/test_self_training.py model runs/test_resuming.py runs/test_recorder.py \
	test_imports.py test_loss.py training/test_muon.py training/test_step.py
test-quick: .venv/installed
	$(PYTEST) $(QUICK:%=tests/%) $(ARGS)

# Every command in the manual. `make test` has the manual's other checks.
test-docs: .venv/bench-installed
	$(BIN)/python -m pytest tests/docs/test_every_command.py $(ARGS)

# Real Slurm, Open MPI and torchrun, and hosts made of network namespaces.
test-launchers: .venv/installed
	$(BIN)/python -m pytest tests/launchers $(ARGS)

test-compiled: .venv/installed
	$(BIN)/python -m pytest tests/compiled $(ARGS)

# Hydra's launchers and sweepers, and a Jupyter kernel.
test-plugins: .venv/installed
	$(BIN)/python -m pytest tests/plugins $(ARGS)

# Each dependency has its oldest allowed version here, so the quick tests run here too.
test-xla: .venv-xla/installed
	.venv-xla/bin/python -m pytest tests/xla $(QUICK:%=tests/%) $(ARGS)

test-cuda: .venv/installed
	$(BIN)/python -m pytest tests/cuda $(ARGS)

bench: .venv/bench-installed
	$(BIN)/python -m benchmarks $(ARGS)

bench-cuda: .venv/bench-installed
	$(BIN)/python -m benchmarks.cuda $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

reference: .venv/installed
	$(BIN)/python docs/make_reference.py

wheel-check: .venv/installed
	bash .ci/wheel-check

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

.venv/bench-installed: .venv/installed
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	touch $@

OLDEST = $(shell sed -En '/^dependencies/,/^]/s/ *"([^>]+)>=([^",]+).*/\1==\2/p' pyproject.toml)
.venv-xla/installed: pyproject.toml
	$(PYTHON) -m venv .venv-xla
	.venv-xla/bin/python -m pip install --quiet --editable ".[xla]" $(OLDEST) pytest
	touch $@
