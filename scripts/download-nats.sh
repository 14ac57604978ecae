#!/usr/bin/env bash
# Downloads a release of nats-server from its makers, and installs it if it has the SHA-256 that they publish.
# NATS_RELEASES names a mirror of their downloads.
#     scripts/download-nats.sh VERSION TARGET
set -euo pipefail
fail() { echo "download-nats: $*" >&2; exit 1; }
[ $# = 2 ] || fail "name the version, and the file to write"
command -v curl >/dev/null || fail "curl is missing: install it"
case $(uname -m) in
x86_64) architecture=amd64 ;;
aarch64) architecture=arm64 ;;
*) architecture=$(uname -m) ;;
esac
name=nats-server-v$1-linux-$architecture target=$(realpath -m "$2")
release=${NATS_RELEASES:-https://github.com/nats-io/nats-server/releases/download}/v$1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
for file in SHA256SUMS "$name.tar.gz"; do
    curl --fail --silent --show-error --location --proto-redir =https --remote-name "$release/$file" ||
        fail "could not download $release/$file"
done
grep -F " $name.tar.gz" SHA256SUMS | sha256sum --check --ignore-missing --status ||
    fail "$name.tar.gz does not have the SHA-256 that its release lists, so it is not installed: try again"
tar --extract --no-same-owner --file "$name.tar.gz" "$name/nats-server"
install "$name/nats-server" "$target"
