# Every target installs what it needs; see docs/development.md.
PY := .venv/bin/python
# Tests spend much of their time waiting, so this is one more than CI has cores.
WORKERS ?= 3
# pytest's arguments.
test-slurm test-slurm-newest: TESTS ?= tests/slurm
test-kubernetes test-kubernetes-newest test-kubernetes-v2: TESTS ?= tests/kubernetes
ARM64_GUEST := tests/kernel/guest/test_arm64.py

# These would build for one machine, and then try what an earlier build left for this one.
ifneq ($(and $(filter arm64 aarch64,$(ARCH)),$(filter test-% demo-packaged bench soak,$(MAKECMDGOALS))),)
ifneq ($(shell uname -m),aarch64)
$(error ARCH is only for bundle, agent-bundle, deb, rpm and image; `make test-arm64` needs none)
endif
endif

.PHONY: demo demo-packaged test test-packaged-build test-cuda test-faults test-kernel test-arm64 test-slurm test-slurm-newest test-kubernetes test-kubernetes-newest test-kubernetes-v2 test-docker test-engines test-gpu test-packages lint bundle agent-bundle image deb rpm bench soak clean

demo: .venv/ready
	@scripts/setup demo
	@$(PY) -m tests.demo

demo-packaged: bundle
	@scripts/setup demo
	@DEVHOOK_TEST_BUILD=packaged $(PY) -m tests.demo

test: .venv/ready
	@scripts/setup containers
	$(PY) -m pytest -n $(WORKERS) tests/unit tests/containers tests/compat tests/soak

test-packaged-build: bundle
	@scripts/setup containers
	DEVHOOK_TEST_BUILD=packaged $(PY) -m pytest -n $(WORKERS) -m 'not source_only' tests/containers tests/compat

test-cuda: bundle
	@scripts/setup cuda
	DEVHOOK_TEST_BUILD=packaged $(PY) -m pytest -n $(WORKERS) tests/cuda

test-faults: bundle
	@scripts/setup containers
	DEVHOOK_TEST_BUILD=packaged DEVHOOK_TEST_EVERY_CALL=1 $(PY) -m pytest -s tests/containers/test_failing_calls.py

test-kernel: bundle
	@scripts/setup kernel
	$(PY) -m pytest tests/kernel --ignore=$(ARM64_GUEST)

test-arm64: .venv/ready
	@scripts/setup arm64
	$(MAKE) ARCH=arm64 deb rpm agent-bundle
	$(PY) -m pytest tests/arm64 $(ARM64_GUEST)

test-slurm: bundle
	@scripts/setup slurm
	DEVHOOK_TEST_BUILD=packaged $(PY) -m pytest $(TESTS)

test-slurm-newest: bundle
	@scripts/setup slurm-newest
	$(PY) -m tests.kernel.lab.whole_suite $(TESTS)

test-kubernetes: bundle agent-bundle
	@scripts/setup kubernetes
	DEVHOOK_TEST_BUILD=packaged $(PY) -m pytest $(TESTS)

test-kubernetes-newest: bundle agent-bundle
	@scripts/setup kubernetes
	@scripts/setup containerd-newest
	DEVHOOK_TEST_BUILD=packaged DEVHOOK_TEST_CONTAINERD=.tools/containerd-newest/usr/bin $(PY) -m pytest $(TESTS)

test-kubernetes-v2: bundle agent-bundle
	@scripts/setup kubernetes
	@scripts/setup kernel
	$(PY) -m tests.kernel.lab.whole_suite $(TESTS)

test-docker: bundle
	@scripts/setup docker
	$(PY) -m pytest tests/docker

test-engines: test-kubernetes-newest test-docker

# Installs and builds nothing, because a machine with a GPU may have no network.
test-gpu:
	@python3 -B -m tests.gpu $(STEPS)

test-packages: deb rpm
	@scripts/setup containers
	@scripts/setup slurm
	@scripts/setup release
	$(PY) -m pytest tests/packages

lint: .venv/ready
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	.venv/bin/lint-imports --no-cache

bundle: .venv/ready
	@scripts/setup bundle
	packaging/pyinstaller/build

agent-bundle: .venv/ready
	@scripts/setup bundle
	packaging/pyinstaller/build agent

image: agent-bundle
	packaging/container/build

deb rpm: bundle
	@scripts/setup packages
	packaging/$@/build

bench: bundle
	@scripts/setup bench
	-@scripts/setup cuda
	$(PY) -m tests.bench

soak: bundle
	@scripts/setup containers
	DEVHOOK_TEST_BUILD=packaged $(PY) -m tests.soak \
		$(SEED:%=--seed %) $(STARTS:%=--starts %) $(MINUTES:%=--minutes %) $(ONLY:%=--only %)

.venv/ready: pyproject.toml
	scripts/setup venv
	touch $@

clean:
	rm -rf build dist
