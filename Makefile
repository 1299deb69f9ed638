# ONNX Runtime, which the export extra needs, has no build for Python 3.15 yet.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: install demo test test-slurm lint bench

install: .venv/.installed

.venv/.installed: setup.cfg pyproject.toml .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev,clip,export,lora,stable-diffusion,tensorboard,wandb]"
	touch $@

demo: install
	$(BIN)/python -m oodbench.sweep launch sweeps/demo.toml
	$(BIN)/python -m oodbench.collect_results --input_dir results/demo --figures results/demo/figures
	$(BIN)/python -m oodbench.collect_results --input_dir results/demo --format html

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

# Starts two small private SLURM clusters; see .ci/with-slurm for what that needs.
test-slurm: install
	.ci/with-slurm $(BIN)/python -m pytest tests/jobs/launchers/test_slurm.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# make bench DOMAINBED=path/to/DomainBed DOMAINBED_PYTHON=its/bin/python DATA_DIR=folder/holding/PACS
bench: install
	$(BIN)/python -m benchmarks.against_domainbed --domainbed "$(DOMAINBED)" --python "$(DOMAINBED_PYTHON)" --data_dir "$(DATA_DIR)"
