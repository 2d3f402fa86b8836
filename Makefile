# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALL := -m pip install --quiet --no-compile --constraint constraints.txt
ASIDE := $(BIN)/python -m pip install --quiet --no-compile --upgrade --no-deps --target
FRAMEWORKS := $(CURDIR)/.venv-frameworks/bin
PYTEST := pytest --numprocesses 2 --dist loadgroup
IN_TEST := not (in_long or in_repeats)
# Outputs are compared, so a first download must not draw bars.
NBVAL := SPARK_TORCH_MAGIC_HOME=$(CURDIR)/.venv/home \
	MLFLOW_DISABLE_TELEMETRY=true HF_HUB_DISABLE_PROGRESS_BARS=1 \
	JAVA_TOOL_OPTIONS="-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xlog:disable -XX:SharedArchiveFile=$(CURDIR)/.venv/spark.jsa" \
	pytest --nbval --nbval-current-env --nbval-sanitize-with example_notebooks/sanitize.cfg
export PATH := $(BIN):$(PATH)
# pip compiles nothing here, so without a cache every kernel and rank would compile torch again.
unexport PYTHONDONTWRITEBYTECODE
export IPYKERNEL6_PATH := $(CURDIR)/.venv/ipykernel6
export PYSPARK_CLIENT_PATH := $(CURDIR)/.venv/pyspark-client

.PHONY: demo lab docs test test-long test-repeats quick lint soak faults campaign coverage bench test-frameworks test-spark35 test-platforms test-torches test-gpu
.SECONDARY:

demo: .venv/demo.stamp
	python scripts/show_notebook.py example_notebooks/01_quickstart.ipynb

lab: .venv/demo.stamp
	jupyter lab example_notebooks

# Any warning fails the build, and a broken link is one.
docs: .venv/docs.stamp
	sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs --doctree-dir build/doctrees . build/site
	@echo "Open $(CURDIR)/build/site/index.html"

test: lint
	$(NBVAL) --numprocesses 2 --dist loadscope $(wildcard example_notebooks/0[1-59]*.ipynb example_notebooks/12*.ipynb)
	$(PYTEST) -m "$(IN_TEST)"

test-long: .venv/peers.stamp
	$(NBVAL) --numprocesses 2 --dist loadscope $(wildcard example_notebooks/1[03]*.ipynb)
	$(PYTEST) -m in_long

test-repeats: .venv/peers.stamp .venv-frameworks/stamp
	$(PYTEST) -m in_repeats
	PATH="$(FRAMEWORKS):$$PATH" $(PYTEST) tests/frameworks -m in_repeats
	PATH="$(FRAMEWORKS):$$PATH" pytest tests/frameworks/example_on_spark.py

quick: lint
	$(PYTEST) -m "$(IN_TEST) and not (slow or spark or browser)"

lint: .venv/peers.stamp
	ruff check .
	ruff format --check .
	mypy
	lint-imports

soak: .venv/peers.stamp
	pytest tests/campaigns/soak.py

test-frameworks: .venv-frameworks/stamp .venv/peers.stamp
	PATH="$(FRAMEWORKS):$$PATH" $(PYTEST) tests/frameworks -m "not in_repeats"
	PATH="$(FRAMEWORKS):$$PATH" $(NBVAL) --numprocesses 2 --dist loadscope $(wildcard example_notebooks/0[6-8]*.ipynb example_notebooks/11*.ipynb)

bench: .venv/peers.stamp
	$(ASIDE) .venv/ray ray==2.61.0 msgpack==1.2.4
	python benchmarks/launch.py
	python benchmarks/training.py
	python benchmarks/latency.py
	python benchmarks/loader.py
	python benchmarks/tables.py
	python benchmarks/kept.py
	python benchmarks/scoring.py
	python benchmarks/reruns.py
	python benchmarks/hosts.py
	python benchmarks/waiting.py
	python benchmarks/resuming.py
	python benchmarks/restarts.py
	python benchmarks/detached.py
	python benchmarks/sweeps.py

faults: .venv/peers.stamp
	$(PYTEST) --quiet tests/campaigns/faults.py

campaign: .venv/peers.stamp
	$(PYTEST) --quiet tests/campaigns/notebooks.py tests/campaigns/kills.py tests/campaigns/sweeps.py

# Tracing slows the ranks, so a test that fails here need not be at fault.
coverage: .venv/peers.stamp
	rm -rf .venv/coverage && mkdir .venv/coverage
	-COVERAGE_FILE=$(CURDIR)/.venv/coverage/data coverage run -m $(PYTEST) -m "$(IN_TEST)"
	coverage combine --quiet --data-file .venv/coverage/data .venv/coverage
	coverage report --data-file .venv/coverage/data --show-missing --skip-covered --ignore-errors

# `make test-platforms PLATFORMS=colab` tests one.
PLATFORMS ?= databricks or colab
test-platforms: .venv/test.stamp
	$(PYTEST) tests/platforms -k "$(PLATFORMS)"

test-torches: .venv/test.stamp
	$(PYTEST) tests/platforms -k torch- -m "not spark"

test-gpu: .venv/test.stamp
	pytest tests/gpu

test-spark35: .venv/peers.stamp
	$(ASIDE) .venv/pyspark35 pyspark==3.5.10 py4j==0.10.9.9 setuptools
	PYTHONPATH=$(CURDIR)/.venv/pyspark35 pytest -m "$(IN_TEST) and spark and not (connect or namespaces)"

.venv/pip.stamp:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	touch $@

.venv/%.stamp: .venv/pip.stamp pyproject.toml constraints.txt
	$(BIN)/python $(INSTALL) --editable . --group $*
	touch $@

# Packages that clash with those in .venv, so tests put them in front where they need them. Without Java
# there is no class archive, and Spark's tests are skipped.
.venv/peers.stamp: .venv/test.stamp
	$(ASIDE) $(IPYKERNEL6_PATH) ipykernel==6.31.0 nest-asyncio==1.6.0
	$(ASIDE) $(PYSPARK_CLIENT_PATH) pyspark-client==4.3.0
	-SPARK_LOCAL_IP=127.0.0.1 $(BIN)/python tests/helpers/class_archive.py $(CURDIR)/.venv/spark.jsa
	touch $@

.venv-frameworks/stamp: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-frameworks
	$(FRAMEWORKS)/python -m pip install --quiet "pip>=25.1"
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(FRAMEWORKS)/python $(INSTALL) --editable . --group frameworks
	touch $@
