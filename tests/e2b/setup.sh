#!/usr/bin/env bash
# Installs the E2B SDKs that the tests drive, and says what it installs. It needs python3-venv and npm.
set -euo pipefail
cd "$(dirname "$0")"

say() { echo "setup: $*"; }
fail() { echo "setup: $*" >&2; exit 1; }

# The last also gets the packages of the code interpreter's server.
server=../../services/interpreter
for name in old new interpreter; do
    venv=.venvs/$name wanted=requirements-$name.txt lists=("requirements-$name.txt")
    [ "$name" != interpreter ] || lists+=("$server/requirements.txt")
    cat "${lists[@]}" | cmp -s - "$venv/$wanted" && continue
    say "installing into tests/e2b/$venv: $(xargs <"$wanted")"
    { python3 -m venv --clear "$venv" && "$venv/bin/pip" install -q --disable-pip-version-check --no-compile -r "$wanted"; } ||
        fail "pip failed, for the reason above. It needs Python 3.11 or later, and a way to PyPI"
    cat "${lists[@]}" >"$venv/$wanted"
done

for folder in . "$server"; do
    cmp -s "$folder/package-lock.json" "$folder/node_modules/installed-lock.json" && continue
    say "installing the packages of $(realpath --relative-to=../.. "$folder/package.json")"
    npm ci --prefix "$folder" --ignore-scripts --no-audit --no-fund --loglevel error || fail "npm failed, for the reason above"
    cp "$folder/package-lock.json" "$folder/node_modules/installed-lock.json"
done
