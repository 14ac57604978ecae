TOOLS := $(CURDIR)/.tools
SANDFLEET := $(abspath $(or $(CARGO_TARGET_DIR),target))/release/sandfleet
export SANDFLEET_NATS_SERVER ?= $(TOOLS)/nats-server

.PHONY: build demo test lint bench bench-operations bench-scaling setup

build: setup ## Build target/release/sandfleet
	cargo build --release --locked

demo: build ## Start a fleet, and show what it does
	scripts/demo.sh "$(SANDFLEET)"

test: ## Run every test
	scripts/setup.sh test
	cargo test --workspace --locked

lint: ## Check formatting, lints and types
	scripts/setup.sh lint
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	cargo clippy -p sandfleet --no-default-features --locked -- -D warnings
	shellcheck .ci/run scripts/*.sh
	"$(TOOLS)/venv/bin/ruff" check
	"$(TOOLS)/venv/bin/ruff" format --check
	"$(TOOLS)/venv/bin/mypy"

bench: build ## Measure sandfleet and its peers in one run (needs root and micromamba)
	scripts/setup.sh bench
	"$(TOOLS)/venv/bin/python" tests/bench/headline.py --sandfleet "$(SANDFLEET)" --peers "$(TOOLS)/peers/bin"

bench-operations: build ## Measure failover, start-up and audits
	python3 tests/bench/operations.py "$(SANDFLEET)"

bench-scaling: build ## Simulate several loads, beside two modelled scaling rules
	python3 tests/bench/scaling.py "$(SANDFLEET)"

setup: ## Install what is missing
	scripts/setup.sh
