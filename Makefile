# The first supported interpreter on PATH.
SUPPORTED := import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 13))
PYTHON ?= $(shell for name in python3 python3.13 python3.12 python3.11 python3.10; do \
	$$name -c '$(SUPPORTED)' 2>/dev/null && echo $$name && break; done)
BIN := .venv/bin
INSTALLED := .venv/.installed
READY := .venv/.ready
# Tests start hundreds of processes, and without a cache each compiles the source again.
export PYTHONDONTWRITEBYTECODE :=
API_TESTS := $(patsubst %,tests/server/http/test_%.py,gateway jobs_api bad_input operations access) \
	tests/server/dispatch/test_stopping.py
CORE_TESTS := tests/receipts $(patsubst %,tests/flows/%,model store api test_runtime.py engine/recovery/test_effects.py engine/memory/test_state.py service/test_approvals.py)
RECOVERY_TESTS := -q -n 2 --dist loadfile $(shell cat tests/releases/sample.txt)
STRICT_WARNINGS := 'ignore::DeprecationWarning:crewai\..*' 'error:::crewledger\..*'

.PHONY: demo test test-slow test-strict test-browser test-cluster test-crewai test-releases lint lock bench

demo: $(INSTALLED)
	$(BIN)/crewledger serve --demo $(ARGS)

# Three processes suit two cores too, as many tests wait for a server.
test: $(READY)
	$(BIN)/pytest -q -n 3 --dist loadfile $(ARGS)

test-slow: $(READY)
	$(BIN)/pytest -q -n 3 --dist worksteal -m 'slow and not browser and not cluster' $(ARGS)

# Needs chromium on PATH.
test-browser: $(READY)
	$(BIN)/pytest -q -m browser tests/console $(ARGS)

# The core of the library without its asserts, and with warnings from its own modules as errors.
test-strict: $(READY)
	PYTHONOPTIMIZE=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile \
		-o "filterwarnings=$$(printf '%s\n' $(STRICT_WARNINGS))" $(CORE_TESTS) $(ARGS)

# Needs PostgreSQL's server programs and `temporal`. Without them the tests fail; none is skipped.
test-cluster: $(READY)
	$(BIN)/pytest -q -n 3 --dist loadfile --timeout 600 -m cluster $(ARGS)
	$(BIN)/pytest -q -n 2 --dist loadfile --cluster $(API_TESTS) $(ARGS)
	$(BIN)/pytest -q --cluster -m slow tests/server/http/test_long_lived_jobs.py -k outlive
	$(BIN)/pytest -q --cluster -m slow tests/server/dispatch/test_undoing.py

# CrewAI's own tests with the seams installed, cut off from the network. Needs Linux, with `unshare` and `ip`.
test-crewai: $(READY)
	tests/crewai_suite/run -n 2 --dist loadfile $(ARGS)

# The oldest CrewAI on the oldest Python, the newest on the newest, and the locked one without the speed seams.
# uv finds the interpreters, unless OLDEST_PYTHON and NEWEST_PYTHON name them.
test-releases: $(READY) .venv/crewai-tools
	tests/releases/install
	.venv/releases/oldest/bin/pytest $(RECOVERY_TESTS) $(ARGS)
	.venv/releases/newest/bin/pytest $(RECOVERY_TESTS) $(ARGS)
	CREWLEDGER_SPEED_SEAMS=off $(BIN)/pytest $(RECOVERY_TESTS) --ignore tests/flows/seams/speed $(ARGS)
	$(BIN)/pytest -q -n 2 -m releases tests/releases tests/server/webhooks $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# docs/benchmarks.md has the method. ARGS takes row names and --quick.
bench: $(READY)
	@$(BIN)/python -m benchmarks $(ARGS)

# The locks hold versions and hashes, and no address. Both pin the same versions.
COMPILE := $(BIN)/uv pip compile --quiet --universal --python-version 3.10 --generate-hashes --no-header --no-annotate
lock:
	$(COMPILE) --extra dev pyproject.toml -o requirements-dev.lock
	$(COMPILE) --constraints requirements-dev.lock pyproject.toml -o requirements.lock

# What crewledger needs to run.
$(INSTALLED): requirements.lock pyproject.toml
	@test -x $(BIN)/pip || test -n "$(PYTHON)" || { echo "crewledger needs Python 3.10 to 3.13"; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-deps --require-hashes -r requirements.lock
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

# And what its tests and linters need.
$(READY): $(INSTALLED) requirements-dev.lock
	$(BIN)/pip install --quiet --no-deps --require-hashes -r requirements-dev.lock
	touch $@

# CrewAI's own client of the AMP API, apart from the locked packages.
.venv/crewai-tools: tests/server/webhooks/requirements.txt | $(READY)
	$(BIN)/pip install --quiet --no-deps --upgrade --target $@ -r $<
	touch $@
