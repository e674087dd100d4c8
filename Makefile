# Every target installs what it needs; see docs/development.md.
PY := .venv/bin/python

.PHONY: demo test test-kernel test-packages lint bundle deb rpm bench clean

demo: .venv/ready
	@scripts/setup demo
	@$(PY) -m tests.demo

test: .venv/ready
	@scripts/setup containers
	$(PY) -m pytest tests/unit tests/containers

test-kernel: .venv/ready
	@scripts/setup kernel
	$(PY) -m pytest tests/kernel

test-packages: deb rpm
	@scripts/setup containers
	$(PY) -m pytest tests/packages

lint: .venv/ready
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

bundle: .venv/ready
	@scripts/setup bundle
	packaging/pyinstaller/build

deb rpm: bundle
	@scripts/setup packages
	packaging/$@/build

bench: bundle
	@scripts/setup bench
	$(PY) -m tests.bench

.venv/ready: pyproject.toml
	scripts/setup venv
	touch $@

clean:
	rm -rf build dist
