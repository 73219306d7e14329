# Each target installs what it needs into $(VENV) first.
PYTHON ?= $(shell for p in python3 python3.11 python3.12; do \
	$$p -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 13))' 2>/dev/null && echo $$p && break; done)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

# Tests start many processes, and each would compile the same files again.
unexport PYTHONDONTWRITEBYTECODE

# Most tests keep only one core busy. With worksteal, neighbouring tests stay together and share their fixtures, and a
# worker that has finished takes over part of the other's tests.
PYTEST := pytest --numprocesses 2 --dist worksteal

VLLM_VENV ?= .venv-vllm
PYTHON312 ?= $(firstword $(shell python3.12 -c 'import sys; print(sys.executable)' 2>/dev/null) \
	$(wildcard $(HOME)/.pyenv/versions/3.12*/bin/python))

.PHONY: quickstart studio docs install install-vllm install-newest install-trl test test-faults test-browser test-simulated test-gpu test-vllm test-newest test-kernels lint accept drill bench bench-gpu nightly

quickstart: install
	$(BIN)/rlcore train quickstart $(ARGS)

studio: $(VENV)/.studio
	$(BIN)/rlcore studio $(ARGS)

docs: $(VENV)/.docs
	$(BIN)/python -m tools.key_reference
	$(BIN)/python -m tools.api_reference
	$(BIN)/python -m tools.verl_reference
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs
	@echo "The manual is at build/docs/index.html"

install: $(VENV)/.rlcore

test: $(VENV)/.dev
	$(BIN)/$(PYTEST) $(ARGS)

# These tests share nothing, and mostly wait.
test-faults: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 3 -m faults $(ARGS)

test-browser: $(VENV)/.dev
	$(BIN)/pytest -m browser tests/studio $(ARGS)

test-simulated: $(VENV)/.dev
	$(BIN)/$(PYTEST) -m 'simulated and not accept' $(ARGS)

# It runs in vLLM's environment, because some of the GPU tests are vLLM's.
test-gpu: install-vllm
	$(VLLM_VENV)/bin/pytest -m gpu -rs $(ARGS)

# vLLM gets an environment of its own: wherever it is installed, it becomes the default engine.
# With Python 3.12, that environment also has the newest megatron-core, as a cluster's would.
IN_VLLM_VENV = $(MAKE) VENV=$(VLLM_VENV) PYTHON=$(or $(PYTHON312),$(PYTHON))
install-vllm:
	$(IN_VLLM_VENV) $(VLLM_VENV)/.vllm

test-vllm: install-vllm
	$(VLLM_VENV)/bin/$(PYTEST) -m 'vllm and not accept and not gpu' $(ARGS)

# Only Python 3.12 gets the newest megatron-core. `make accept` runs the rest of what touches it.
ON_MEGATRON := tests/weights tests/compat tests/commands/test_stored_formats.py tests/commands/test_train.py::test_run_folder \
	$(patsubst %,tests/trainer/test_%.py,parity families optimizer) \
	tests/commands/test_convert.py::test_stock_megatron_gives_the_oracles_logits
install-newest:
	$(IN_VLLM_VENV) $(VLLM_VENV)/.test
	@$(VLLM_VENV)/bin/python -c 'import sys; sys.exit(sys.version_info < (3, 12))' || \
		{ echo "this needs Python 3.12; delete $(VLLM_VENV), and name one with PYTHON312=<path>" >&2; exit 1; }

test-newest: install-newest
	$(VLLM_VENV)/bin/$(PYTEST) $(ON_MEGATRON) $(ARGS)

# Python 3.12's environment has Triton.
test-kernels: install-newest
	$(VLLM_VENV)/bin/$(PYTEST) -m triton tests/kernels $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck launch/*.sh .ci/run

# GSM8K is a folder that holds train.jsonl and test.jsonl. Without it, the checks that need it are skipped.
accept: $(VENV)/.dev $(VENV)/.bench install-vllm install-newest
	GSM8K="$(GSM8K)" $(BIN)/pytest -m 'accept and not vllm' -s -rs $(ARGS)
	$(VLLM_VENV)/bin/pytest -m 'accept and vllm' -s -rs $(ARGS)
	$(VLLM_VENV)/bin/$(PYTEST) tests/trainer tests/commands/test_train.py tests/commands/test_convert.py
	$(MAKE) drill bench

drill: install
	$(BIN)/python -m tools.kill_drill
	$(BIN)/python -m tools.soak

BENCHMARKS := activation_memory context_parallel controller_cost conversion_memory endpoint_rate episode_cost \
	exact_kl_memory long_history million_rows overlap planner_check planner_error prompt_sharing recompute_cost \
	replica_balance routing_replay scaling sharded_state studio_speed sync_plan tree_cost tree_sharing weight_sync \
	time_to_distill time_to_accuracy reference_step

# A benchmark that misses its goal fails the target, but only after the others have run.
bench:
	$(MAKE) --keep-going --jobs=1 $(addprefix bench-,$(BENCHMARKS))

bench-%: install
	$(BIN)/python -m tools.$*

bench-prompt_sharing: install
	$(BIN)/python -m tools.prompt_sharing
	$(BIN)/python -m tools.prompt_sharing --shape small_qwen3_5

bench-routing_replay: install install-vllm
	$(BIN)/python -m tools.routing_replay
	$(VLLM_VENV)/bin/python -m tools.routing_replay --engine vllm

bench-weight_sync: install-vllm
	$(VLLM_VENV)/bin/python -m tools.weight_sync $(if $(GSM8K),"$(GSM8K)/train.jsonl")

# TRL is fastest with vLLM, so it runs in vLLM's environment.
TRL := --trl-python $(VLLM_VENV)/bin/python
install-trl: install-vllm
	$(IN_VLLM_VENV) $(VLLM_VENV)/.bench

bench-time_to_accuracy: install install-trl
	$(BIN)/python -m tools.time_to_accuracy $(TRL)

bench-reference_step: install install-trl
ifdef GSM8K
	$(BIN)/python -m tools.reference_step "$(GSM8K)/train.jsonl" $(TRL)
else
	@echo "SKIPPED the reference step: add GSM8K=<the folder that holds train.jsonl>"
endif

# The attention's benchmark imports Triton, which a machine without a GPU may lack.
bench-gpu: install
	$(BIN)/python -m tools.gpu_update $(ARGS)
	$(BIN)/python -c 'import sys, torch; sys.exit(torch.cuda.is_available())' || $(BIN)/python -m tools.attention_speed
	$(BIN)/python -m tools.gpu_memory

nightly: $(VENV)/.dev
	$(BIN)/python -m tools.nightly $(ARGS)

$(VENV)/.rlcore: pyproject.toml setup.py constraints.txt
	@test -n "$(PYTHON)" || { echo "rlcore needs Python 3.11 or 3.12; name one with PYTHON=<path>" >&2; exit 1; }
	@echo "Installing rlcore into $(VENV). The first time, this takes a few minutes."
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) .
	touch $@

$(VENV)/.vllm: $(VENV)/.test tools/install_vllm.py
	$(BIN)/python -m tools.install_vllm
	touch $@

$(addprefix $(VENV)/.,dev test bench studio docs): $(VENV)/.%: $(VENV)/.rlcore
	$(INSTALL) ".[$*]"
	touch $@
