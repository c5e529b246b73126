# Each target installs what it needs into .venv, which it makes with python3.
# `make PYTHON=path/to/python ...` uses that environment as it is, and installs nothing.

VENV := .venv
ifneq ($(origin PYTHON),command line)
PYTHON := $(VENV)/bin/python
FOR_DEMO := $(VENV)/demo.stamp
FOR_TESTS := $(VENV)/test.stamp
endif

# With this, an environment that lacks the package itself runs the checkout's.
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: demo test lit pytest lint
.NOTPARALLEL:

demo: $(FOR_DEMO)
	$(PYTHON) examples/demo.py

test: lit pytest

lit: $(FOR_TESTS)
	$(PYTHON) -c 'from lit.main import main; main()' -sv test/lit

pytest: $(FOR_TESTS)
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n auto --dist worksteal -m "not slow"

lint: $(FOR_TESTS)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command; lint_imports_command()' --no-cache

$(VENV)/bin/pip:
	@python3 -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed")'
	python3 -m venv $(VENV)

$(VENV)/demo.stamp: pyproject.toml constraints.txt | $(VENV)/bin/pip
	$(PYTHON) -m pip install -c constraints.txt -e .
	touch $@

$(VENV)/test.stamp: pyproject.toml constraints.txt | $(VENV)/bin/pip
	$(PYTHON) -m pip install -c constraints.txt -e '.[test]'
	touch $@ $(VENV)/demo.stamp
