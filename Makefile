PYTHON ?= python3
BIN := .venv/bin
# Byte-compiling all of torch would take longer than the demo.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt

.PHONY: demo test stress lint llama chromium english installs

demo: .venv/local.installed
	$(BIN)/bbt optimize examples/tickets.csv --model hf:FacebookAI/roberta-base --out runs/demo --max-queries 600
	$(BIN)/bbt predict runs/demo examples/new_tickets.csv

test: .venv/dev.installed
	$(BIN)/pytest

# A hundred times each of the kills, full disks and damaged files, and longer fuzzing.
stress: .venv/dev.installed
	BBT_STRESS=100 $(BIN)/pytest tests/test_stress.py tests/test_fuzz.py

# From a wheel and from this repository's last commit, each into an environment of its own.
installs: .venv/dev.installed
	$(BIN)/pytest -m install --dist load tests/test_install.py

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A real server for the contract tests, which are skipped without it.
llama: .venv/llama/bin/llama-server

.venv/llama/bin/llama-server: | $(BIN)/python
	micromamba create --quiet --yes --prefix .venv/llama --channel conda-forge 'llama.cpp=9222=cpu*'

# For the report's tests, which are skipped without it. This is Debian's package, and needs root.
chromium:
	command -v chromium || (apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core)

# WordNet, which needs root, and spaCy's English model. Their tests are skipped without them.
english: .venv/dev.installed
	test -e /usr/share/wordnet/index.noun || (apt-get update -qq && apt-get install -y -qq wordnet-base)
	$(BIN)/python -c 'import en_core_web_sm' 2>/dev/null || { \
	  micromamba create --quiet --yes --no-deps --prefix .venv/english --channel conda-forge spacy-model-en_core_web_sm && \
	  cp -r .venv/english/en_core_web_sm* .venv/lib/python3*/site-packages; }

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "bbt needs Python 3.11 or later. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/local.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[local]'
	@touch $@

.venv/dev.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[local,dev]'
	@touch $@ .venv/local.installed
