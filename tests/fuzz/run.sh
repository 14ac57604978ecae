#!/usr/bin/env bash
# Runs each target under libFuzzer. The corpus stays in target/fuzz, so the next run goes on from it.
#     tests/fuzz/run.sh SECONDS [TARGET...]
set -euo pipefail
cd "$(dirname "$0")/../.."
seconds=$1 && shift
kept=$PWD/tests/fuzz/crashers built=$(realpath -m "${CARGO_TARGET_DIR:-target}")
installed=(/usr/lib/llvm-*/lib/clang/*/lib/linux/"libclang_rt.fuzzer-$(uname -m).a")
export LIBFUZZER=${LIBFUZZER:-${installed[0]}}
[ -f "$LIBFUZZER" ] || { echo "there is no libFuzzer: set LIBFUZZER to clang's libclang_rt.fuzzer archive" >&2; exit 1; }

RUSTC_WORKSPACE_WRAPPER=$PWD/tests/fuzz/instrument.sh \
    cargo build --locked --profile quick --workspace --bin libfuzzer --features sandfleet-fuzz/libfuzzer
fuzzer=$built/quick/libfuzzer failed=0
targets=("$@")
[ $# -gt 0 ] || mapfile -t targets < <("$fuzzer")
for target in "${targets[@]}"; do
    mkdir -p "$built/fuzz/$target/corpus" && cd "$built/fuzz/$target"
    [ ! -d "$kept/$target" ] || cp "$kept/$target"/* corpus/
    if FUZZ_TARGET=$target "$fuzzer" corpus -dict=dictionary -max_total_time="$seconds" -max_len=16384 -timeout=30 2>log; then
        echo "$target: $(grep DONE log)"
    else
        tail -n 25 log | cut -c 1-300
        echo "$target: FAILED. The input and the log are in $PWD"
        failed=1
    fi
done
exit "$failed"
