PYTHON ?= python3
BIN := .venv/bin
TOOLS := .venv-protoc

# The tests start many processes, each of which would otherwise compile the sources anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-sklearn test-cluster lint protos check-protos clean

demo: .venv/run.stamp
	$(BIN)/nearkin demo

# Three tests run at once, which keeps two cores busy while some wait for a server or a disk. A
# thread that spins while it waits would take another's core.
test: .venv/test.stamp
	OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 3 --dist worksteal

# scikit-learn's own tests of its neighbour classes, run against ours.
test-sklearn: .venv/test.stamp
	$(BIN)/python tests/estimators/upstream.py

# Needs Linux, and Debian's postgresql and iproute2.
test-cluster: .venv/test-cluster.stamp
	scripts/isolated.sh $(BIN)/pytest --cluster tests/storage/test_log.py tests/sdk tests/learn \
		tests/cluster/test_leases.py tests/cluster/test_model.py \
		tests/cluster/test_postgres.py tests/cluster/test_results.py \
		tests/cluster/test_survival.py tests/cluster/test_upgrade.py tests/cluster/test_workers.py

lint: .venv/lint.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos

protos: $(TOOLS)/stamp
	scripts/generate.sh $(abspath $(TOOLS)) client

check-protos: $(TOOLS)/stamp
	rm -rf $(TOOLS)/out
	scripts/generate.sh $(abspath $(TOOLS)) $(TOOLS)/out
	diff -r -x __init__.py -x __pycache__ $(TOOLS)/out/nearkin/v1 client/nearkin/v1

clean:
	rm -rf .venv $(TOOLS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/run.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/%.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

# These tools hold protobuf back, so they get an environment of their own.
$(TOOLS)/stamp:
	$(PYTHON) -m venv $(TOOLS)
	$(TOOLS)/bin/python -m pip install --quiet grpcio-tools==1.66.2 mypy-protobuf==3.7.0
	touch $@
