PYTHON ?= python3
VENV := .venv
ORACLE := .venv-oracle
FRAMEWORKS := $(ORACLE)/frameworks
RIVAL := .venv-llm-analysis
PIP := -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# Little of PyTorch and the frameworks is ever imported, so a module is compiled when it first is, and then kept.
ORACLE_PIP := $(ORACLE)/bin/python $(PIP) --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test thorough manual browser lint oracle frameworks package downloads refit bench bench-dashboard clean

run: $(VENV)/.run
	@$(VENV)/bin/planner run composer-2.5

test: $(VENV)/.test
	$(VENV)/bin/python -m pytest -q -m 'not thorough' --numprocesses 2 --dist loadfile

# The slow tests that need no browser: accuracy on every measured run, and searches against trying everything.
thorough: $(VENV)/.test
	$(VENV)/bin/python -m pytest -q -m thorough --ignore tests/browser --numprocesses 2 --dist loadfile

# Every command and example in the README and docs/, and the output that they show.
manual: $(VENV)/.test
	$(VENV)/bin/python -m pytest -q tests/manual

# Every test of the pages, in Chromium. Here a missing browser is a failure, and not a reason to skip.
browser: $(VENV)/.test
	PLANNER_NEED_BROWSER=1 $(VENV)/bin/python -m pytest -q tests/browser

lint: $(VENV)/.lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# PyTorch and transformers as independent checks, in an environment of their own.
oracle: $(ORACLE)/.ready
	$(ORACLE)/bin/python -m pytest -q tests/oracle

# The exports, against torchtitan and Megatron-Core. They borrow the oracle's PyTorch.
frameworks: $(FRAMEWORKS)/.ready $(ORACLE)/.ready
	PYTHONPATH=tests/oracle:$(FRAMEWORKS):$(FRAMEWORKS)/py312 $(ORACLE)/bin/python -m pytest -q tests/frameworks

# A wheel of this folder, and its last commit by `pip install git+file://`, each run from a clean environment.
package: $(VENV)/.test
	$(VENV)/bin/python -m pytest -q tests/package

# The large installs. They write nothing that another install does, so they can go on beside one.
downloads: $(ORACLE)/.torch $(FRAMEWORKS)/.ready

refit: $(VENV)/.run
	$(VENV)/bin/python -m planner.studies.accuracy.refit

bench: $(VENV)/.run $(RIVAL)/.ready
	$(VENV)/bin/python benchmarks/speed.py
	$(VENV)/bin/python benchmarks/largest.py
	$(VENV)/bin/python benchmarks/programme.py
	$(VENV)/bin/python benchmarks/search.py $(RIVAL)/bin/python

bench-dashboard: $(VENV)/.test
	$(VENV)/bin/python benchmarks/dashboard.py

clean:
	rm -rf $(VENV) $(ORACLE) $(RIVAL) build *.egg-info

$(VENV)/pyvenv.cfg $(ORACLE)/pyvenv.cfg $(RIVAL)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=...")'
	$(PYTHON) -m venv $(@D)

$(VENV)/.run: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python $(PIP) --editable .
	@touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(VENV)/.run
	$(VENV)/bin/python $(PIP) --editable '.[$*]'
	@touch $@

$(ORACLE)/.torch: constraints.txt tests/oracle/requirements.txt | $(ORACLE)/pyvenv.cfg
	$(ORACLE_PIP) --requirement tests/oracle/requirements.txt hypothesis pytest
	@touch $@

$(ORACLE)/.ready: pyproject.toml $(ORACLE)/.torch
	$(ORACLE_PIP) --editable .
	@touch $@

$(RIVAL)/.ready: | $(RIVAL)/pyvenv.cfg
	$(RIVAL)/bin/python -m pip install --quiet --disable-pip-version-check llm-analysis==0.2.2
	@touch $@

$(FRAMEWORKS)/.ready: tests/frameworks/requirements.txt tests/frameworks/requirements-py312.txt | $(ORACLE)/.torch
	rm -rf $(@D)
	$(ORACLE_PIP) --no-deps --target $(@D) --requirement tests/frameworks/requirements.txt
	$(ORACLE_PIP) --no-deps --target $(@D)/py312 --python-version 3.12 \
		--ignore-requires-python --requirement tests/frameworks/requirements-py312.txt
	@touch $@
