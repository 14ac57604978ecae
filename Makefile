TOOLS := $(CURDIR)/.tools
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
SANDFLEET := $(TARGET)/release/sandfleet
SDK_PYTHON := tests/e2b/.venvs/new/bin/python
INTERPRETER_PYTHON := tests/e2b/.venvs/interpreter/bin/python
# For test-quick: the system tests that it runs, and what it leaves out since that needs root or takes long.
QUICK_SYSTEM := audit:: cli:: compat::later compat::schemas guest::the_guest http:: isolation:: pools:: rights:: simulate:: tokens::
NOT_QUICK := unpack::tests drivers:: seed planted_bug no_number_of_large_claims cli::dev_is_ready
CHECKS := units cloud_init nats compose kubernetes
CHECKS += context
CHECKS += aggregation
# The last release's binary, which is otherwise built.
PREVIOUS ?= $(SANDFLEET_PREVIOUS)
export SANDFLEET_PREVIOUS := $(abspath $(PREVIOUS))
CURRENT ?= $(TARGET)/debug/sandfleet
export SANDFLEET_NATS_SERVER ?= $(TOOLS)/nats-server

.PHONY: build dist demo test test-quick fixtures schemas check-deploy check-api fuzz check-dist check-upgrade simulation chaos lint bench bench-scale bench-churn bench-operations bench-regions bench-sandboxes bench-scaling bench-scale-out bench-tenants bench-data-plane bench-checkpoints bench-sessions bench-builds bench-notebook base-template interpreter-template check-interpreter setup

build: setup ## Build target/release/sandfleet
	cargo build --release --locked

dist: build ## Pack a tarball and a .deb into target/dist
	scripts/setup.sh dist
	rm -rf "$(TARGET)/dist"
	scripts/dist.sh "$(SANDFLEET)" "$(TARGET)/dist"

base-template: $(TARGET)/base-template ## Build the root folder that E2B's SDKs expect (needs root)

$(TARGET)/base-template: scripts/base-template.sh
	scripts/setup.sh images
	rm -rf "$@"
	scripts/base-template.sh "$@"

interpreter-template: $(TARGET)/interpreter-template ## Build the root folder of the code interpreter (needs root, pip and npm)

$(TARGET)/interpreter-template: $(TARGET)/base-template scripts/interpreter-template.sh \
		$(shell find services/interpreter -name node_modules -prune -o -name __pycache__ -prune -o -type f -print)
	rm -rf "$@"
	scripts/interpreter-template.sh "$<" "$@"
	touch "$@"

demo: build ## Start a fleet, and show what it does
	scripts/demo.sh "$(SANDFLEET)"

test-quick: ## Run the tests that need no root and take little time
	scripts/setup.sh
	cargo test --workspace --locked --lib --bins --test fleet -- --quiet $(NOT_QUICK:%=--skip %)
	cargo test --workspace --locked --test system -- --quiet --test-threads 4 $(QUICK_SYSTEM) $(NOT_QUICK:%=--skip %)

test: setup ## Run every test, and in their spare time the targets in MEANWHILE= (needs root)
	scripts/test.py $(MEANWHILE)

.PHONY: test-tools
test-tools: ## Install what the tests need
	scripts/setup.sh test
	scripts/setup-ui.sh test
	tests/e2b/setup.sh

fixtures: ## Write the stored formats' fixtures for a new revision
	scripts/setup.sh test
	cargo test --workspace --locked --test system -- --ignored compat::write

schemas: ## Write the copies of the interface, and docs/reference, anew
	scripts/setup.sh test
	UPDATE_SCHEMAS=1 cargo test --workspace --locked --test system -- compat::schemas compat::reference

check-deploy: ## Check the units, and run the NATS configs, compose and the manifests (needs root and micromamba)
	scripts/setup.sh deploy
	cargo test --workspace --locked --no-run --test system
	tests/deploy/check.py --sandfleet "$(TARGET)/debug/sandfleet" $(CHECKS)

.PHONY: check-helm
check-helm: $(if $(BINARY),,build) ## Run the chart under a real kubelet, and move the last release's manifests to it: BINARY= names a built one (needs root)
	scripts/setup.sh containers
	scripts/setup.sh kubelet
	scripts/setup.sh upgrade
	tests/deploy/check.py --sandfleet "$(or $(BINARY),$(SANDFLEET))" --previous "$(or $(SANDFLEET_PREVIOUS),$(TOOLS)/release/bin/sandfleet)" helm manifests

.PHONY: check-containers check-containers-vm
check-containers-vm: $(if $(BINARY),,build) ## Try the image on cgroup v2, and load the AppArmor profile, in an emulated machine (needs root)
	scripts/setup.sh containers
	scripts/setup.sh qemu
	tests/deploy/check.py --sandfleet "$(or $(BINARY),$(SANDFLEET))" containers_in_vm

check-containers: $(if $(BINARY),,build) ## Build the image and run compose under podman: BINARY= skips the compiler (needs root)
	scripts/setup.sh containers
	tests/deploy/check.py --sandfleet "$(or $(BINARY),$(SANDFLEET))" apparmor $(if $(BINARY),containers,containers_from_source)

.PHONY: check-qemu bench-qemu
check-qemu: ## Run the suites of drivers, checkpoints and volumes in emulated virtual machines (needs root)
	scripts/setup.sh test
	cargo test --workspace --locked --test system -- --include-ignored --test-threads 1 qemu machine:: machines::

bench-qemu: $(if $(BINARY),,build) ## Time a virtual machine's start against its boot: SANDFLEET_QEMU_ACCEL=tcg, BINARY=, THREE_NODES=1 (needs root)
	scripts/setup.sh qemu
	PATH="$(TOOLS):$$PATH" python3 tests/bench/machines.py "$(or $(BINARY),$(SANDFLEET))" $(if $(THREE_NODES),--three-nodes)

.PHONY: check-aws
check-aws: $(if $(BINARY),,build) ## Run pools on moto, with real agents: BINARY= names a built one, THREE_NODES=1 for a NATS cluster (needs root)
	scripts/setup.sh test
	scripts/setup.sh deploy
	"$(TOOLS)/moto/bin/python" tests/aws/pools.py "$(or $(BINARY),$(SANDFLEET))" --full $(if $(THREE_NODES),--three-nodes)

.PHONY: check-kubernetes bench-kubernetes
check-kubernetes: $(if $(BINARY),,build) ## Use the Sandbox API through a real kube-apiserver, with a lease of 90 s: BINARY=, THREE_NODES=1 (needs root)
	scripts/setup.sh deploy
	LEASE_SECONDS=90 tests/deploy/check.py --sandfleet "$(or $(BINARY),$(SANDFLEET))" aggregation

# /tmp may be in memory, where fsync costs nothing.
bench-kubernetes: $(if $(BINARY),,build) ## Measure creates through a kube-apiserver against its Pods: BINARY=, THREE_NODES=1 (needs root)
	scripts/setup.sh kubernetes
	TMPDIR=/var/tmp tests/deploy/check.py --sandfleet "$(or $(BINARY),$(SANDFLEET))" create_rate

check-api: ## Run schemathesis on the OpenAPI file, against a fleet of simulated workers
	scripts/setup.sh test
	cargo test --workspace --locked --no-run --test system
	tests/schemathesis/run.sh "$(TARGET)/debug/sandfleet"

check-interpreter: build interpreter-template ## Run E2B's clients against sandboxes of the code interpreter (needs root)
	scripts/setup.sh test
	tests/e2b/setup.sh
	PATH="$(TOOLS):$$PATH" $(INTERPRETER_PYTHON) tests/e2b/interpreter.py "$(SANDFLEET)" "$(TARGET)/interpreter-template"

fuzz: ## Run libFuzzer for FUZZ_SECONDS on each of FUZZ_TARGETS, or on all
	scripts/setup.sh fuzz
	tests/fuzz/run.sh $(or $(FUZZ_SECONDS),45) $(FUZZ_TARGETS)

check-dist: dist ## Install the packages and the last commit, and follow docs/deployment.md (needs root)
	scripts/setup.sh hosts
	cargo install --locked --debug --git "file://$(CURDIR)" sandfleet --root "$(TARGET)/dist/cargo"
	tests/deploy/check.py --sandfleet "$(SANDFLEET)" --dist "$(TARGET)/dist" package installs guide restarts

check-upgrade: ## Upgrade a cluster of the last release under load: PREVIOUS= and CURRENT= name built binaries (needs root)
	scripts/setup.sh upgrade
	$(if $(filter file,$(origin CURRENT)),cargo test --workspace --locked --no-run --test system)
	tests/deploy/check.py --sandfleet "$(CURRENT)" --previous "$(or $(SANDFLEET_PREVIOUS),$(TOOLS)/release/bin/sandfleet)" upgrade

simulation: ## Simulate faults: SEEDS=10000 FIRST=0, or SEED= for one with its trace, PLANT= and FAULT=
	cargo build --profile quick --locked --workspace --bin sandfleet-simulation
	"$(TARGET)/quick/sandfleet-simulation" \
		$(if $(SEED),--first $(SEED) --seeds 1 --trace,$(FIRST:%=--first %) $(SEEDS:%=--seeds %)) $(PLANT:%=--plant %) $(FAULT:%=--fault %)

chaos: build ## Put clusters through real faults: RUNS=20 JOBS=1 SEED= FAULTS= (needs root)
	scripts/setup.sh chaos
	PYTHONPATH=tests:tests/deploy $(if $(wildcard /run/systemd/system),systemd-run --quiet --scope -p Delegate=yes) \
		python3 -m chaos --sandfleet "$(SANDFLEET)" \
		$(RUNS:%=--runs %) $(JOBS:%=--jobs %) $(SEED:%=--seed %) $(FAULTS:%=--fault %)

lint: ## Check formatting, lints, types, dependencies, layers and links
	scripts/setup.sh lint
	cargo fmt --all --check
	rustfmt --check --edition 2024 services/agent/src/runtimes/qemu/first_process/main.rs # build.rs compiles it
	rustfmt --check --edition 2024 services/agent/src/runtimes/*/mod.rs # A macro declares some, which cargo misses
	python3 -B -m doctest scripts/arms.py scripts/dependencies.py scripts/layers.py scripts/links.py
	scripts/dependencies.py check
	scripts/layers.py
	scripts/arms.py
	scripts/links.py
	cargo clippy --workspace --all-targets --locked -- -D warnings
	cargo clippy -p sandfleet --no-default-features --locked -- -D warnings
	shellcheck .ci/run services/interpreter/start examples/*.sh scripts/*.sh deploy/debian/p* tests/deploy/*.sh tests/e2b/*.sh tests/fuzz/*.sh tests/schemathesis/*.sh
	"$(TOOLS)/venv/bin/ruff" check
	"$(TOOLS)/venv/bin/ruff" format --check
	scripts/setup-ui.sh lint
	tests/e2b/setup.sh
	"$(TOOLS)/venv/bin/mypy"
	"$(TOOLS)/venv/bin/mypy" --python-executable $(INTERPRETER_PYTHON) services/interpreter tests/e2b/interpreter.py tests/bench/fleet.py tests/bench/harness.py
	"$(TOOLS)/venv/bin/mypy" --python-executable $(SDK_PYTHON) $(filter-out %/interpreter.py,$(wildcard tests/e2b/*.py)) tests/system/stored_secrets.py tests/system/volumes/sdk.py tests/system/templates/builds.py tests/bench/sandboxes.py tests/bench/fleet.py tests/bench/harness.py
	"$(TOOLS)/venv/bin/mypy" --python-executable "$(TOOLS)/agent-sandbox/bin/python" tests/kubernetes/python_client.py
	npm --prefix tests/ui run lint
	npm --prefix tests/e2b run lint

bench: build ## Measure sandfleet, its peers and the bare bus in one run, and draw the chart (needs root and micromamba)
	scripts/setup.sh bench
	"$(TOOLS)/venv/bin/python" tests/bench/headline.py --sandfleet "$(SANDFLEET)" --peers "$(TOOLS)/peers/bin" --chart docs/placement.svg

bench-scale: build ## Measure a million sandboxes, also hibernated, restart, failover, mass expiry and overload
	python3 tests/bench/scale.py "$(SANDFLEET)"

bench-churn: build ## Watch the memory through 30 minutes of churn
	python3 tests/bench/churn.py "$(SANDFLEET)"

bench-operations: build ## Measure failover, start-up and audits
	python3 tests/bench/operations.py "$(SANDFLEET)"

bench-regions: build ## Cut a region off for a minute, and measure the copies' delay and cost (needs root)
	scripts/setup.sh regions
	tests/deploy/check.py --sandfleet "$(SANDFLEET)" cut fan_out

bench-sandboxes: build base-template ## Measure starts against runc's, 500 sandboxes, and a large file (needs root)
	scripts/setup.sh test
	tests/e2b/setup.sh
	PATH="$$PATH:$(TOOLS)" $(SDK_PYTHON) tests/bench/sandboxes.py "$(SANDFLEET)" "$(TARGET)/base-template"

bench-scaling: build ## Simulate several loads, beside two modelled scaling rules
	python3 tests/bench/scaling.py "$(SANDFLEET)"

bench-scale-out: build ## Measure how soon a scale-out reaches its executor, on three NATS nodes
	python3 tests/bench/scale_out.py "$(SANDFLEET)"

bench-tenants: build ## Misuse a fleet in seven ways beside a well-behaved tenant: THREE_NODES=1 for a NATS cluster
	python3 tests/bench/tenants.py "$(SANDFLEET)" $(if $(THREE_NODES),--three-nodes)

bench-data-plane: build ## Measure claims while four 1 GiB files move: THREE_NODES=1 for a NATS cluster
	python3 tests/bench/data_plane.py "$(SANDFLEET)" $(if $(THREE_NODES),--three-nodes)

bench-checkpoints: build ## Measure resumes, moves and second pauses against the bare runtimes: THREE_NODES=1 for a NATS cluster (needs root)
	scripts/setup.sh test
	PATH="$(TOOLS):$$PATH" python3 tests/bench/checkpoints.py "$(SANDFLEET)" $(if $(THREE_NODES),--three-nodes)

bench-notebook: build interpreter-template ## Measure a notebook's first result against a bare restore: THREE_NODES=1 for a NATS cluster (needs root)
	scripts/setup.sh test
	PATH="$(TOOLS):$$PATH" python3 tests/bench/notebook.py "$(SANDFLEET)" "$(TARGET)/interpreter-template" $(if $(THREE_NODES),--three-nodes)

bench-sessions: build ## Run ten times as many idle sessions as a worker has room for (needs root)
	scripts/setup.sh test
	PATH="$(TOOLS):$$PATH" python3 tests/bench/sessions.py "$(SANDFLEET)"

bench-builds: build base-template ## Build a Dockerfile, and time the same build again: THREE_NODES=1 for a NATS cluster (needs root)
	scripts/setup.sh test
	PATH="$(TOOLS):$$PATH" python3 tests/bench/builds.py "$(SANDFLEET)" "$(TARGET)/base-template" $(if $(THREE_NODES),--three-nodes)

setup: ## Install what is missing
	scripts/setup.sh
