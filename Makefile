# Each target installs what it needs into .venv first.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal
SOURCES := capsule_zoo cli datasets plugins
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
	$(BIN)/mypy --num-workers auto
	$(BIN)/lint-imports --no-logo

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A failed build would leave the old kernels in use, and an egg-info here hides new entry points.
# pip would compile the bytecode on one core. compileall fails on files meant for other Pythons.
define install
	rm -f capsule_zoo/*/_native*.so capsule_zoo/*/*/_native*.so
	$(BIN)/python -m pip install --no-compile --editable "$(1)"
	$(BIN)/python -m compileall -qq -j 0 -x /tests/ $(VENV)/lib $(SOURCES) || true
	rm -rf capsule_zoo.egg-info
	touch $(VENV)/.installed $@
endef

$(VENV)/.installed: $(BUILT_FROM) | $(BIN)/python
	$(call install,.)

$(VENV)/.installed-dev: $(BUILT_FROM) | $(BIN)/python
	$(call install,.[dev])
