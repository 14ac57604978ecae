#!/usr/bin/env bash
# Installs what the dashboard's checks need, and says what it installs. Building needs none of it.
#     scripts/setup-ui.sh [test|lint]
set -euo pipefail
cd "$(dirname "$0")/../tests/ui"
purpose=${1:-test}
readonly min_node=20.11.0

say() { echo "setup: $*"; }
fail() { echo "setup: $*" >&2; exit 1; }
has() { command -v "$1" >/dev/null; }

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else has sudo && sudo "$@"; fi
}

has_browser() {
    [ -n "${CHROMIUM:-}" ] || has chromium || has chromium-browser || has google-chrome
}

missing=()
has node || missing+=(nodejs)
has npm || missing+=(npm)
[ "$purpose" = lint ] || has_browser || missing+=(chromium fonts-dejavu-core)
if [ ${#missing[@]} != 0 ]; then
    has apt-get || fail "these are missing: ${missing[*]}. Install them with your package manager, and run this again"
    say "installing with apt: ${missing[*]}"
    {
        as_root apt-get -qq update &&
            as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "${missing[@]}"
    } >/dev/null || fail "could not install them. As root, run: apt-get install ${missing[*]}"
fi
printf '%s\n' "v$min_node" "$(node --version)" | sort --version-sort --check=quiet ||
    fail "Node.js is $(node --version), and $min_node or later is needed: install it from https://nodejs.org"

if ! cmp -s package-lock.json node_modules/installed-lock.json; then
    say "installing into tests/ui/node_modules: the packages of tests/ui/package.json"
    npm ci --ignore-scripts --no-audit --no-fund --loglevel error || fail "npm failed, for the reason above"
    cp package-lock.json node_modules/installed-lock.json
fi
