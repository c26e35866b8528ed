PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint reference

demo: .venv/installed
	$(BIN)/mixprep mix examples/configs/main_replay.yaml --out out/demo --visualize --overwrite

test: .venv/installed
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo --no-cache
	$(BIN)/mypy

reference: .venv/installed
	$(BIN)/python docs/reference/generate.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
