#!/usr/bin/env bash
# Builds the root folder of the template `base`: Debian with Python, Node.js, a compiler and what E2B's SDKs expect.
# It needs root and mmdebstrap.
#     scripts/base-template.sh FOLDER
set -euo pipefail

fail() { echo "base-template: $*" >&2; exit 1; }

[ $# = 1 ] || fail "name the folder to make: scripts/base-template.sh target/base-template"
folder=${1%/}
[ ! -e "$folder" ] || fail "$folder is there already: remove it to build it again"
[ "$(id -u)" = 0 ] || fail "the folder's files belong to root and to others: run this as root"
command -v mmdebstrap >/dev/null || fail "mmdebstrap is missing: apt-get install mmdebstrap"

# shellcheck disable=SC2016 # apt expands it
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' 2>/dev/null | sed -n 1p) || true
suite=bookworm
[ -z "$mirror" ] || suite=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
sources=("${SANDFLEET_BASE_SUITE:-$suite}" "$folder.new")
# With none, mmdebstrap takes Debian's own.
[ -z "$mirror" ] || sources+=("deb $mirror ${sources[0]} main")

customize() {
    local root=$1
    chroot "$root" useradd --create-home --uid 1000 --user-group --groups sudo --shell /bin/bash user
    install -m 440 /dev/stdin "$root/etc/sudoers.d/user" <<<$'Defaults !fqdn\nDefaults !use_pty\nuser ALL=(ALL:ALL) NOPASSWD: ALL'
    # Otherwise bash tells of sudo at each login.
    chroot "$root" install -o user -g user -m 644 /dev/null /home/user/.sudo_as_admin_successful
    echo sandbox >"$root/etc/hostname"
    printf '127.0.0.1\tlocalhost sandbox\n::1\tlocalhost\n' >"$root/etc/hosts"
    : >"$root/etc/resolv.conf"
    # A sandbox is thrown away, so `pip install` needs no virtual environment.
    rm -f "$root"/usr/lib/python3*/EXTERNALLY-MANAGED
}

packages=(
    ca-certificates curl git ncurses-base ncurses-bin netbase procps sudo
    python3 python-is-python3 python3-dev python3-pip python3-venv
    gcc g++ libc6-dev make
    nodejs npm
)

mkdir -p "$(dirname "$folder")"
rm -rf --one-file-system "$folder.new"
mmdebstrap --quiet --variant=apt --include="${packages[*]}" \
    --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/info/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' --dpkgopt='path-exclude=/usr/share/doc/*' \
    --dpkgopt='path-include=/usr/share/doc/*/copyright' "${sources[@]}"
customize "$folder.new"
mv "$folder.new" "$folder"
echo "base-template: built $folder. Add it with: sandfleet template add base --image $(realpath "$folder")"
