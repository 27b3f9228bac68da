PYTHON ?= python3
UV := .tools/uv/bin/uv
BIN := .venv/bin
SYNC := UV_PROJECT_ENVIRONMENT=.venv $(UV) sync --quiet --frozen --inexact --python .tools/uv/bin/python

.PHONY: run test test-model test-agents lint bench lock

run: .venv/run.ready
	$(BIN)/scallion demo

test: .venv/dev.ready
	$(BIN)/pytest -q -n 2

test-model: .venv/dev.ready
	$(SYNC) --group real-model
	$(BIN)/pytest -q -rs -m real_model

test-agents: .venv/dev.ready
	$(BIN)/pytest -q -rs -m coding_agents

lint: .venv/dev.ready
	$(UV) lock --quiet --check --offline
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev.ready
	$(SYNC) --group bench
	$(BIN)/python -m bench.proxy
	$(BIN)/python -m bench.guardrails
	$(BIN)/python -m bench.translation
	$(BIN)/python -m bench.redis_cost
	$(BIN)/python -m bench.replicas
	$(BIN)/python -m bench.turns
	$(BIN)/pytest -q bench --benchmark-columns=min,median,rounds

lock: $(UV)
	$(UV) lock

$(UV):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Scallion needs Python 3.11 or later: make PYTHON=/path/to/python")'
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/pip install --quiet --disable-pip-version-check uv==0.13.15

.venv/run.ready: uv.lock pyproject.toml | $(UV)
	$(SYNC) --no-dev
	@touch $@

.venv/dev.ready: uv.lock pyproject.toml | $(UV)
	$(SYNC)
	@touch $@
