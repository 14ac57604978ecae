#!/usr/bin/env bash
# Runs schemathesis on a fleet of its own, with the simulated driver, in namespaces that have only loopback.
#     tests/schemathesis/run.sh SANDFLEET [SCHEMATHESIS'S OPTIONS...]
set -euo pipefail
here=$(realpath "$(dirname "$0")")
if [ $$ != 1 ]; then
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    # No proxy, and nothing of the developer's own fleet. Whatever it starts ends with it.
    env -i PATH="$PATH" HOME="$scratch" LANG=C.UTF-8 \
        SANDFLEET_NATS_SERVER="${SANDFLEET_NATS_SERVER:-$here/../../.tools/nats-server}" \
        SCHEMATHESIS="${SCHEMATHESIS:-$here/../../.tools/venv/bin/schemathesis}" \
        unshare --map-root-user --net --pid --fork --kill-child --mount-proc "$here/run.sh" "$(realpath "$1")" "${@:2}"
    exit
fi

cd "$HOME"
ip link set lo up
"$1" dev --driver simulated --workers 3 --data fleet >fleet.log 2>&1 &
until grep -qs 'is ready at' fleet.log; do
    kill -0 $! || { cat fleet.log; exit 1; }
    sleep 0.1
done
TOKEN=$(python3 -c 'import json; print(json.load(open("fleet/dev.json"))["token"])')
export TOKEN SCHEMATHESIS_HOOKS=$here/hooks.py PYTHONHASHSEED=0 PYTHONDONTWRITEBYTECODE=1
status=0
"$SCHEMATHESIS" --config-file "$here/schemathesis.toml" run http://127.0.0.1:7420/openapi.json "${@:2}" || status=$?
# The fleet starts a server again after a crash, so a later request need not show it.
! grep -A 3 -E 'panicked|has stopped' fleet.log || status=1
exit "$status"
