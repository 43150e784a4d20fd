# Needs only Python 3.15 or newer. Everything else goes into .venv; Redis, if the machine has none, into ~/.cache.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= 3
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

# An existing virtual environment keeps the interpreter that created it, so that is the one to check.
ifneq ($(wildcard $(VENV)/pyvenv.cfg),)
INTERPRETER := $(VENV)/bin/python
REMEDY := Delete $(VENV); `make clean` does that for .venv
else
INTERPRETER := $(PYTHON)
REMEDY := Name another interpreter, as in `make PYTHON=python3.15`
endif
ifeq ($(filter clean,$(MAKECMDGOALS)),)
ifneq ($(shell $(INTERPRETER) -c 'import sys; print(sys.version_info >= (3, 15))' 2>/dev/null),True)
$(error gridgate needs Python 3.15 or newer, and $(INTERPRETER) is older or missing. $(REMEDY))
endif
endif

RELEASED_COMMIT := d90e640
RELEASED_PYTHON ?= python3.11
RELEASED ?= build/released

.PHONY: demo test test-upgrade lint chaos bench clean

demo: $(VENV)/.installed
	@sh examples/demo/run.sh

test: $(VENV)/.installed-dev
	"$(BIN)/python" -m pytest -n $(JOBS) --dist loadscope $(ARGS)

# The upgrade tests that need the release itself are skipped by `make test`, unless GRIDGATE_RELEASED_CLI is set.
test-upgrade: $(VENV)/.installed-dev $(RELEASED)/.installed
	GRIDGATE_RELEASED_CLI="$(abspath $(RELEASED))/venv/bin/gridgate" "$(BIN)/python" -m pytest tests/upgrade/test_live_upgrade.py $(ARGS)

lint: $(VENV)/.installed-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy" --strict src tasks filters
	"$(BIN)/lint-imports"
	luacheck --quiet src/gridgate/store/lua

chaos: $(VENV)/.installed-dev
	"$(BIN)/python" -m tests.chaos $(ARGS)

bench: $(VENV)/.installed-dev
	"$(BIN)/python" -m benchmarks $(ARGS)

clean:
	rm -rf .venv build dist

$(RELEASED)/.installed:
	rm -rf $(RELEASED) && mkdir -p $(RELEASED)/source
	git archive -o $(RELEASED)/source.tar $(RELEASED_COMMIT)
	tar -xf $(RELEASED)/source.tar -C $(RELEASED)/source
	$(RELEASED_PYTHON) -m venv $(RELEASED)/venv
	$(RELEASED)/venv/bin/python -m pip install --quiet --disable-pip-version-check -c $(RELEASED)/source/constraints.txt $(RELEASED)/source
	touch $@

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

# Redis is found or fetched here, so that no test's time limit has to cover a download.
$(VENV)/.installed: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	"$(BIN)/python" -m pip install --quiet --disable-pip-version-check -c constraints.txt -e .
	"$(BIN)/python" -c "from gridgate.embedded.redis_server import find_redis_server; find_redis_server()"
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	"$(BIN)/python" -m pip install --quiet --disable-pip-version-check -c constraints.txt -e ".[dev]"
	touch $@
