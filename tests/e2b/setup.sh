#!/usr/bin/env bash
# Installs the E2B SDKs that the tests drive, and says what it installs. It needs python3-venv and npm.
set -euo pipefail
cd "$(dirname "$0")"

say() { echo "setup: $*"; }
fail() { echo "setup: $*" >&2; exit 1; }

for age in old new; do
    venv=.venvs/$age wanted=requirements-$age.txt
    cmp -s "$wanted" "$venv/$wanted" && continue
    say "installing into tests/e2b/$venv: $(xargs <"$wanted")"
    { python3 -m venv --clear "$venv" && "$venv/bin/pip" install -q --disable-pip-version-check -r "$wanted"; } ||
        fail "pip failed, for the reason above. It needs Python 3.11 or later, and a way to PyPI"
    cp "$wanted" "$venv/"
done

if ! cmp -s package-lock.json node_modules/installed-lock.json; then
    say "installing into tests/e2b/node_modules: the packages of tests/e2b/package.json"
    npm ci --ignore-scripts --no-audit --no-fund --loglevel error || fail "npm failed, for the reason above"
    cp package-lock.json node_modules/installed-lock.json
fi
