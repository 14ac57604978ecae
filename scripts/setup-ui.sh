#!/usr/bin/env bash
# Installs what the dashboard's checks need, and says what it installs. Building needs none of it.
#     scripts/setup-ui.sh [test|lint]
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=scripts/common.sh
. scripts/common.sh
cd tests/ui
purpose=${1:-test}
readonly min_node=20.11.0

has_browser() {
    [ -n "${CHROMIUM:-}" ] || has chromium || has chromium-browser || has google-chrome
}

missing=()
has node || missing+=(nodejs)
has npm || missing+=(npm)
[ "$purpose" = lint ] || has_browser || missing+=(chromium fonts-dejavu-core)
[ ${#missing[@]} = 0 ] || install_packages --no-install-recommends "${missing[@]}"
printf '%s\n' "v$min_node" "$(node --version)" | sort --version-sort --check=quiet ||
    fail "Node.js is $(node --version), and $min_node or later is needed: install it from https://nodejs.org"

if ! cmp -s package-lock.json node_modules/installed-lock.json; then
    say "installing into tests/ui/node_modules: the packages of tests/ui/package.json"
    npm ci --ignore-scripts --no-audit --no-fund --loglevel error || fail "npm failed, for the reason above"
    cp package-lock.json node_modules/installed-lock.json
fi
