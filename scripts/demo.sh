#!/usr/bin/env bash
# Starts a throwaway fleet, and shows a program in a sandbox, a lease expiring, a worker restarting,
# a sandbox outliving its worker, and a burst growing the fleet.
#     scripts/demo.sh target/release/sandfleet
set -euo pipefail
program=$(realpath "$1") scratch=$(mktemp -d)
export XDG_STATE_HOME=$scratch
unset SANDFLEET_URL SANDFLEET_TOKEN SANDFLEET_NATS SANDFLEET_REGION SANDFLEET_TENANT SANDFLEET_JSON
data=$scratch/sandfleet/dev
# `make build` puts CRIU there.
PATH=$(realpath "$(dirname "$0")/..")/.tools:$PATH

sandfleet() { "$program" "$@"; }
heading() { printf '\n== %s\n' "$1"; }

# Prints a command as one would type it.
announce() {
    local word line=
    for word; do [[ $word == *[\ \(]* ]] && line+=" '$word'" || line+=" $word"; done
    printf '\n$%s\n' "$line"
}
show() { announce "$@"; "$@"; }
show_quietly() { announce "$@"; "$@" >/dev/null; }

# Waits up to 30 s for a command to succeed.
await() {
    for _ in $(seq 300); do
        "$@" && return
        kill -0 "$dev" 2>/dev/null || break
        sleep 0.1
    done
    echo "demo: gave up waiting for: $*. The fleet's log:" >&2
    cat "$scratch/log" >&2
    exit 1
}

field() { python3 -c "import json, sys; print(json.load(sys.stdin)$1)"; }
has_reason() { [[ $(sandfleet sandbox get "$1" --json) == *"\"reason\":\"$2\""* ]]; }
holds_nothing() { [ -z "$(find "$data"/agents/*/sandboxes "$scratch"/roaming-*/sandboxes -mindepth 1 -maxdepth 1 2>/dev/null)" ]; }
is_ready() { [[ $(sandfleet worker get "$1" --json 2>&1) == *'"ready":true'* ]]; }
worker_of() { sandfleet sandbox get "$1" --json | field '["status"]["worker"]'; }
has_written() { sandfleet sandbox exec "$1" -- test -s note; }
has_running() { [ "$(sandfleet sandbox list --pool burst --state running --json | grep -o '"state"' | wc -l)" = "$1" ]; }
has_asked() { [[ $(sandfleet pool plan burst --json) == *'"desired":3'* ]]; }
has_no_machines() { [[ $(sandfleet pool plan burst --json) == *'"machines":[]'* ]]; }

clean_up() {
    # Like real machines, the executor's agents would outlive it.
    if [ -n "${executor:-}" ]; then
        if sandfleet sandbox release --pool burst >/dev/null 2>&1; then (await has_no_machines) || true; fi
        kill "$executor" 2>/dev/null || true
    fi
    sandfleet sandbox release --pool roaming >/dev/null 2>&1 || true
    if sandfleet sandbox release --pool default >/dev/null 2>&1; then await holds_nothing; fi
    kill "${roaming[@]}" "$dev" 2>/dev/null || true
    wait "${roaming[@]}" "$dev" || true
    rm -rf "$scratch"
}

heading "A fleet: NATS, a server and one worker"
"$program" dev --listen 127.0.0.1:0 --nats-listen 127.0.0.1:0 >"$scratch/log" 2>&1 &
dev=$! roaming=()
trap clean_up EXIT
await test -f "$data/dev.json"
show sandfleet worker list

heading "A program runs in a sandbox, which sees nothing of this machine but /usr"
show sandfleet run -- python3 -c 'print(6*7)'
# shellcheck disable=SC2016 # the sandbox's shell expands it
show sandfleet run -- sh -c 'echo "$(id -un)@$(uname -n) sees in /home: $(ls /home)"'

heading "A lease expires"
show sandfleet sandbox create --id brief --ttl 2s -- sleep 600
await has_reason brief expired
show sandfleet sandbox get brief

heading "A worker restarts, and its sandboxes crash"
await holds_nothing
show sandfleet sandbox create --id doomed -- sleep 600
agent=$(field '["agent_pids"][0]' <"$data/dev.json")
printf '\nKilling the agent and its sandbox together, as a power cut would. The agent then starts again.\n'
guest=$(cat "$data"/agents/w1/sandboxes/*/bwrap.json | field '["child-pid"]')
kill -STOP "$agent"
kill -KILL "$guest"
await test ! -e "/proc/$guest"
kill -KILL "$agent"
await has_reason doomed worker_restarted
show sandfleet sandbox list --all
show sandfleet worker list

heading "The log has the whole story"
show sandfleet events --no-follow --sandbox doomed

heading "A sandbox outlives its worker"
driver=$(sandfleet doctor | awk '$2 == "memory" && $3 == "ok" && !found++ { print $1 }' || true)
for id in roaming-1 roaming-2; do
    "$program" agent --id $id --pool roaming --driver "${driver:-bubblewrap}" --data "$scratch/$id" >>"$scratch/log" 2>&1 &
    roaming+=($!)
done
await is_ready roaming-1
await is_ready roaming-2
if [ -n "$driver" ]; then
    # shellcheck disable=SC2016 # the sandbox's shell expands it
    show_quietly sandfleet sandbox create --id session --pool roaming -- \
        sh -c 'secret=$(od -An -N8 -tx8 /dev/urandom); while sleep 0.1; do [ -s note ] || echo $secret >note; done'
    await has_written session
    show sandfleet sandbox exec session -- cat note
    show_quietly sandfleet sandbox move session
    worker=$(worker_of session)
    show_quietly sandfleet sandbox pause session --wait hibernated
    show sandfleet sandbox list --pool roaming
    show_quietly sandfleet worker drain "$worker"
    show_quietly sandfleet sandbox resume session
    printf '\nThe process still has its secret, and writes it anew.\n'
    show sandfleet sandbox exec session -- sh -c 'rm note; until [ -s note ]; do sleep 0.1; done; cat note'
else
    printf '\nThis keeps only files. Run as root, with runc installed, to keep memory and to see a move.\n'
    sandfleet sandbox create --id session --pool roaming >/dev/null
    show sandfleet sandbox exec session -- sh -c 'echo "written before the pause" >note'
    worker=$(worker_of session)
    show_quietly sandfleet sandbox pause session --no-memory --wait hibernated
    show sandfleet sandbox list --pool roaming
    show_quietly sandfleet worker drain "$worker"
    show_quietly sandfleet sandbox resume session --no-memory
    show sandfleet sandbox exec session -- cat note
fi
show sandfleet sandbox list --pool roaming
show sandfleet audit explain sandbox session

heading "A burst grows a pool from no machines to three"
sandfleet pool set burst min_machines=0 plan_interval=500ms empty_grace=1s drain_grace=1s budget_percent=100 \
    groups.small.cpu_millis=1000 groups.small.memory_mib=1024 >/dev/null
printf '\nPool burst has one group, whose machines hold two sandboxes each. Claiming six.\n'
for _ in 1 2 3 4 5 6; do sandfleet sandbox create --pool burst --wait none -- sleep 600 >/dev/null; done
await has_asked
show sandfleet pool plan burst
printf '\n$ sandfleet executor --pool burst --provider local &\n'
setsid "$program" executor --pool burst --provider local >>"$scratch/log" 2>&1 &
executor=$!
await has_running 6
show sandfleet worker list --pool burst

heading "The work ends, and the pool shrinks to nothing"
show sandfleet sandbox release --pool burst
await has_no_machines
show sandfleet events --no-follow --pool burst --type PoolScaledOut,WorkerCordoned,PoolScaledIn
printf '\nFor a fleet of your own, run: %s dev\n' "$1"
