PYTHON ?= python3
VENV := .venv
ORACLE := .venv-oracle
FRAMEWORKS := $(ORACLE)/frameworks
RIVAL := .venv-llm-analysis
PIP := -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: run test browser lint oracle frameworks refit bench bench-dashboard clean

run: $(VENV)/.run
	@$(VENV)/bin/planner run composer-2.5

test: $(VENV)/.test
	$(VENV)/bin/python -m pytest -q -m 'not thorough' --numprocesses 2 --dist loadfile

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
frameworks: $(FRAMEWORKS)/.ready
	PYTHONPATH=tests/oracle:$(FRAMEWORKS):$(FRAMEWORKS)/py312 $(ORACLE)/bin/python -m pytest -q tests/frameworks

refit: $(VENV)/.run
	$(VENV)/bin/python -m planner.studies.refit

bench: $(VENV)/.run $(RIVAL)/.ready
	$(VENV)/bin/python benchmarks/speed.py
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

$(ORACLE)/.ready: pyproject.toml constraints.txt tests/oracle/requirements.txt | $(ORACLE)/pyvenv.cfg
	$(ORACLE)/bin/python $(PIP) --editable '.[test]' --requirement tests/oracle/requirements.txt
	@touch $@

$(RIVAL)/.ready: | $(RIVAL)/pyvenv.cfg
	$(RIVAL)/bin/python -m pip install --quiet --disable-pip-version-check llm-analysis==0.2.2
	@touch $@

$(FRAMEWORKS)/.ready: tests/frameworks/requirements.txt tests/frameworks/requirements-py312.txt | $(ORACLE)/.ready
	rm -rf $(@D)
	$(ORACLE)/bin/python $(PIP) --no-deps --no-compile --target $(@D) --requirement tests/frameworks/requirements.txt
	$(ORACLE)/bin/python $(PIP) --no-deps --no-compile --target $(@D)/py312 --python-version 3.12 \
		--ignore-requires-python --requirement tests/frameworks/requirements-py312.txt
	@touch $@
