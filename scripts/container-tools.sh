#!/usr/bin/env bash
# Makes from Debian's packages what lets `make check-containers` run with no registry and no network:
#     SUITE.tar    a small Debian, which stands in for the image debian:SUITE-slim
#     apt/SUITE/   the packages that the Dockerfile and the checks install on it
#     engine/      a Debian 13 with podman
# `scripts/setup.sh containers` runs it.
#     scripts/container-tools.sh FOLDER MIRROR
set -euo pipefail
mkdir -p "$1"
out=$(realpath "$1") mirror=$2 keyring=/usr/share/keyrings/debian-archive-keyring.gpg
cd "$(dirname "$0")/.."
# shellcheck source=scripts/common.sh
. scripts/common.sh
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# mmdebstrap reads none of this machine's settings for reaching its mirror.
apt-config dump --no-empty Acquire::Check-Date Acquire::Check-Valid-Until Acquire::http Acquire::https >"$scratch/apt.conf"

# bootstrap SUITE TARGET OPTION...
bootstrap() {
    [ ! -e "$out/$2" ] || return 0
    say "installing Debian $1 into $out/$2"
    rm -rf "$out/new-$2"
    mmdebstrap --quiet --variant=minbase --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/locale/*' \
        --aptopt="$scratch/apt.conf" "${@:3}" "$1" "$out/new-$2" "deb [signed-by=$keyring] $mirror $1 main"
    mv "$out/new-$2" "$out/$2"
}

# installed_by_dockerfile SUITE: in the stages that start from that suite's image.
installed_by_dockerfile() {
    sed -z 's/\\\n//g' deploy/Dockerfile |
        awk -v image="debian:$1-slim" '/^FROM/ { if ($2 ~ /\//) inside = index($2, image) } inside' |
        sed -n 's/.*--no-install-recommends\([^&$]*\).*/\1/p'
}

# download SUITE PACKAGE...: with whatever they need that SUITE.tar lacks.
download() {
    local suite=$1 folder=$out/apt/$1 own=$scratch/$1 options && shift
    [ "$(cat "$folder/wanted" 2>/dev/null)" != "$*" ] || return 0
    say "downloading into $folder: $*"
    mkdir -p "$folder/partial" "$own/lists/partial"
    echo "deb [signed-by=$keyring] $mirror $suite main" >"$own/sources.list"
    touch "$own/status"
    [ ! -e "$out/$suite.tar" ] || tar -xOf "$out/$suite.tar" ./var/lib/dpkg/status >"$own/status"
    options=(-qq -o APT::Sandbox::User=root -o "Dir::Etc::SourceList=$own/sources.list" -o Dir::Etc::SourceParts=/dev/null
             -o "Dir::State::Lists=$own/lists" -o "Dir::State::Status=$own/status" -o "Dir::Cache=$own"
             -o "Dir::Cache::Archives=$folder")
    apt-get "${options[@]}" update
    apt-get "${options[@]}" install --download-only --no-install-recommends "$@"
    (cd "$folder" && dpkg-scanpackages . 2>/dev/null >Packages)
    echo "$*" >"$folder/wanted"
}

bootstrap trixie trixie.tar
bootstrap forky forky.tar
bootstrap trixie engine --include=podman,crun,netavark,aardvark-dns,nftables,docker-compose \
    --include=busybox-static,dnsmasq-base,docker-registry
read -ra packages < <(installed_by_dockerfile forky | xargs)
download forky "${packages[@]}"
read -ra packages < <(installed_by_dockerfile trixie | xargs)
download trixie "${packages[@]}" gcc libc6-dev apparmor systemd-standalone-sysusers
# Its parser is too old for the package's profile.
download bookworm apparmor
