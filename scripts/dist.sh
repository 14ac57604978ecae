#!/usr/bin/env bash
# Packs a built sandfleet, and the nats-server of SANDFLEET_NATS_SERVER, as a tarball and a .deb.
#     scripts/dist.sh BINARY FOLDER
set -euo pipefail
fail() { echo "dist: $*" >&2; exit 1; }
[ $# = 2 ] || fail "name the binary, and the folder to write to"
[ -x "$1" ] || fail "$1 is not a program: run \`make build\`"
mkdir -p "$2"
binary=$(realpath "$1") out=$(realpath "$2")
cd "$(dirname "$0")/.."
nats=$(command -v "${SANDFLEET_NATS_SERVER:-.tools/nats-server}") || fail "there is no nats-server to pack: run \`make setup\`"
SANDFLEET_NATS_SERVER=$nats scripts/setup.sh nats
version=$("$binary" --version | cut -d' ' -f2)
# With this, the same inputs give the same bytes.
export SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}
umask 022
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
root=$scratch/debian/sandfleet
prefix=$root/usr
doc=$prefix/share/doc/sandfleet

put() { install -D -m 644 "$1" "$2"; }

stage() {
    install -D --strip "$binary" "$prefix/bin/sandfleet"
    install -D "$nats" "$prefix/libexec/sandfleet/nats-server"
    install -D -m 644 -t "$prefix/lib/systemd/system" deploy/systemd/*.service
    put deploy/systemd/sysusers.conf "$prefix/lib/sysusers.d/sandfleet.conf"
    install -D -m 644 -t "$prefix/share/sandfleet" deploy/{cloud-init.yaml,nats*.conf,sandfleet.toml,systemd/{defaults.env,images.conf,volumes.conf}}
    put deploy/apparmor/sandfleet "$prefix/share/sandfleet/apparmor/sandfleet"
    install -D -m 644 -t "$prefix/share/sandfleet/monitoring" deploy/monitoring/*
    "$binary" manual "$prefix/share/man/man1"
    gzip -9n "$prefix"/share/man/man1/*
    "$binary" completions bash | put /dev/stdin "$prefix/share/bash-completion/completions/sandfleet"
    "$binary" completions zsh | put /dev/stdin "$prefix/share/zsh/vendor-completions/_sandfleet"
    "$binary" completions fish | put /dev/stdin "$prefix/share/fish/vendor_completions.d/sandfleet.fish"

    install -D -m 644 -t "$doc/docs" docs/*.md
    install -D -m 644 -t "$doc/docs/reference" docs/reference/*.md
    install -m 644 -t "$doc" README.md deploy/debian/copyright
    scripts/dependencies.py notices | gzip -9n >"$doc/third-party-notices.gz"
}

pack_tarball() {
    local name
    name=sandfleet-$version-linux-$(uname -m)
    cp -al "$prefix" "$scratch/$name"
    put LICENSE "$scratch/$name/share/doc/sandfleet/LICENSE"
    tar -C "$scratch" --sort=name --owner=0 --group=0 --mtime="@$SOURCE_DATE_EPOCH" -czf "$out/$name.tar.gz" "$name"
    packed+=("$name.tar.gz")
}

pack_deb() {
    local architecture libraries name
    architecture=$(dpkg --print-architecture) name=sandfleet_${version}_$architecture.deb
    put deploy/sandfleet.toml "$root/etc/sandfleet/sandfleet.toml"
    put deploy/systemd/defaults.env "$root/etc/default/sandfleet"
    put deploy/debian/lintian-overrides "$prefix/share/lintian/overrides/sandfleet"
    printf 'sandfleet (%s) unstable; urgency=medium\n\n  * Version %s.\n\n -- %s  %s\n' "$version" "$version" \
        "$(sed -n 's/^Maintainer: //p' deploy/debian/control)" "$(date -uRd "@$SOURCE_DATE_EPOCH")" |
        gzip -9n >"$doc/changelog.gz"

    install -D -t "$root/DEBIAN" deploy/debian/{postinst,prerm,postrm}
    put deploy/debian/triggers "$root/DEBIAN/triggers"
    # dpkg-shlibdeps wants to be in a source package.
    touch "$scratch/debian/control"
    libraries=$(cd "$scratch" && dpkg-shlibdeps -O "$prefix/bin/sandfleet" "$prefix/libexec/sandfleet/nats-server")
    sed -e "s/@VERSION@/$version/; s/@ARCHITECTURE@/$architecture/; s/@LIBRARIES@/${libraries#*=}/" \
        -e "s/@SIZE@/$(du -sk --apparent-size "$root" | cut -f1)/" deploy/debian/control >"$root/DEBIAN/control"
    (cd "$root" && find etc -type f -printf '/%p\n' | sort >DEBIAN/conffiles)
    (cd "$root" && find usr -type f -print0 | sort -z | xargs -0 md5sum >DEBIAN/md5sums)
    dpkg-deb --root-owner-group --build "$root" "$out/$name" >/dev/null
    packed+=("$name")
}

packed=()
stage
pack_tarball
if command -v dpkg-shlibdeps >/dev/null; then pack_deb; else echo "dist: no .deb is made without dpkg-dev" >&2; fi
cd "$out"
sha256sum "${packed[@]}" >SHA256SUMS
printf '%s\n' "${packed[@]/#/$out/}"
