# Each target installs what it needs into $(VENV) first.
PYTHON ?= $(shell for p in python3 python3.11 python3.12; do \
	$$p -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 13))' 2>/dev/null && echo $$p && break; done)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: quickstart install test test-gpu lint accept bench

quickstart: install
	$(BIN)/rlcore train quickstart $(ARGS)

install: $(VENV)/.rlcore

test: $(VENV)/.dev
	$(BIN)/pytest $(ARGS)

test-gpu: $(VENV)/.dev
	$(BIN)/pytest -m gpu $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# GSM8K is a folder that holds train.jsonl and test.jsonl. Without it, the checks that need it are skipped.
accept: $(VENV)/.dev
	GSM8K="$(GSM8K)" $(BIN)/pytest -m accept -s -rs $(ARGS)
	$(MAKE) bench

bench: $(VENV)/.bench
	$(BIN)/python -m tools.activation_memory
ifdef GSM8K
	$(BIN)/python -m tools.reference_step "$(GSM8K)/train.jsonl"
else
	@echo "SKIPPED the reference step: add GSM8K=<the folder that holds train.jsonl>"
endif

$(VENV)/.rlcore: pyproject.toml setup.py constraints.txt
	@test -n "$(PYTHON)" || { echo "rlcore needs Python 3.11 or 3.12; name one with PYTHON=<path>" >&2; exit 1; }
	@echo "Installing rlcore into $(VENV). The first time, this takes a few minutes."
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: $(VENV)/.rlcore
	$(INSTALL) ".[$*]"
	touch $@
