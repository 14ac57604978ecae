#!/usr/bin/env bash
# Cargo runs rustc through this for the workspace's crates alone, so that no dependency is built again.
set -euo pipefail
coverage=(level=4 inline-8bit-counters pc-table trace-compares)
flags=(--codegen=passes=sancov-module "${coverage[@]/#/--codegen=llvm-args=-sanitizer-coverage-}")
flags+=(--codegen=opt-level=1 --codegen=overflow-checks=on --codegen=debug-assertions=on)
case ${CARGO_CRATE_NAME:-} in
libfuzzer) exec "$@" "${flags[@]}" "--codegen=link-arg=$LIBFUZZER" --codegen=link-args="-lstdc++ -lm -lc" ;;
sandfleet_*) exec "$@" "${flags[@]}" ;;
*) exec "$@" ;;
esac
