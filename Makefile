# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALL := -m pip install --quiet --constraint constraints.txt
export PATH := $(BIN):$(PATH)
export IPYKERNEL6_PATH := $(CURDIR)/.venv/ipykernel6

.PHONY: demo lab test quick lint notebooks soak

demo: .venv/demo.stamp
	python scripts/show_notebook.py example_notebooks/01_quickstart.ipynb

lab: .venv/demo.stamp
	jupyter lab example_notebooks

test: lint notebooks
	pytest

quick: lint
	pytest -m "not (slow or spark or browser)"

lint: .venv/test.stamp
	ruff check .
	ruff format --check .
	mypy
	lint-imports

notebooks: .venv/test.stamp
	pytest --nbval --nbval-current-env --nbval-sanitize-with example_notebooks/sanitize.cfg \
		$(wildcard example_notebooks/0[1-5]*.ipynb)

soak: .venv/test.stamp
	pytest tests/soak.py

.venv/pip.stamp:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	touch $@

.venv/%.stamp: .venv/pip.stamp pyproject.toml constraints.txt
	$(BIN)/python $(INSTALL) --editable . --group $*
	$(if $(filter test,$*),$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(IPYKERNEL6_PATH) ipykernel==6.31.0 nest-asyncio==1.6.0)
	touch $@
