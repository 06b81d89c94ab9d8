# Each target installs what it needs into .venv first.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal
BUILT_FROM := pyproject.toml $(wildcard capsule_zoo/*/csrc/* capsule_zoo/*/*/csrc/*)

# Without cached bytecode, each process that the tests start would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint

demo: $(VENV)/.installed
	$(BIN)/capsule-zoo train --frontend conv3d --data indian-pines

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not exhaustive"

test-all: $(VENV)/.installed-dev
	$(PYTEST)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A failed build would leave the old kernels in use, and an egg-info here hides new entry points.
define install
	rm -f capsule_zoo/*/_native*.so capsule_zoo/*/*/_native*.so
	$(BIN)/python -m pip install --editable "$(1)"
	rm -rf capsule_zoo.egg-info
	touch $(VENV)/.installed $@
endef

$(VENV)/.installed: $(BUILT_FROM) | $(BIN)/python
	$(call install,.)

$(VENV)/.installed-dev: $(BUILT_FROM) | $(BIN)/python
	$(call install,.[dev])
