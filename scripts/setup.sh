#!/usr/bin/env bash
# Installs what is missing, and says what it installs. Whatever needs no root goes into .tools/.
#     scripts/setup.sh [nats|criu|qemu|test|release|lint|bench|monitoring|dist|deploy|kubernetes|containers|kubelet|hosts|regions|chaos|upgrade|images|fuzz]
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=scripts/common.sh
. scripts/common.sh
purpose=${1:-run} tools=$PWD/.tools
# The same release of NATS is in deploy/Dockerfile and bus/src/version.rs.
readonly nats_version=2.15.1 min_bwrap=0.8.0 min_criu=4.2.0 last_release=12dab12

# is_recent PROGRAM VERSION: whether it runs, and is that version or later.
is_recent() {
    local found
    found=$("$1" --version 2>/dev/null | grep -oE '[0-9]+\.[0-9]+\.[0-9]+' | sed -n 1p) || return 1
    printf '%s\n' "$2" "$found" | sort --version-sort --check=quiet
}

debian_mirror() {
    # shellcheck disable=SC2016 # apt expands it
    apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p
}

# with_suite SUITES COMMAND...: Debian 12's own builds are too old. This runs the command in an empty folder, and adds
# to its arguments the options that give apt a later suite. apt checks that against Debian's signature, and the
# system's sources are left alone.
with_suite() (
    has apt-get || return 1
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    cd "$scratch" || return 1
    [ -n "$(debian_mirror)" ] || update_package_lists || return 1
    later=(-o "APT::Sandbox::User=$(id -un)")
    if [ -n "$(debian_mirror)" ]; then
        mkdir -p lists/partial cache/archives/partial
        keyring=/usr/share/keyrings/debian-archive-keyring.gpg
        for suite in $1; do echo "deb [signed-by=$keyring] $(debian_mirror) $suite main"; done >sources.list
        later+=(-o "Dir::Etc::SourceList=$scratch/sources.list" -o Dir::Etc::SourceParts=/dev/null
                -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch/cache" -o Dir::State::Status=/dev/null)
        apt-get -qq "${later[@]}" update || return 1
    fi
    "${@:2}" "${later[@]}"
)

# unpack_program PATH TARGET APT_OPTION...: from the package of the program's name.
unpack_program() {
    apt-get -qq "${@:3}" download "${1##*/}" && dpkg-deb -x ./*.deb package && install "package$1" "$2"
}

# unpack_later SUITE PATH TARGET
unpack_later() { with_suite "$1" unpack_program "$2" "$3"; }

# unpack_criu APT_OPTION...: CRIU needs its own suite's libc, so it is started through that loader.
unpack_criu() {
    local root packages package loader
    root=$(realpath -m "$tools/criu-root")
    mapfile -t packages < <(apt-cache "$@" depends --recurse --important criu | grep -E '^lib' | sort -u)
    apt-get -qq "$@" download criu "${packages[@]}" || return 1
    rm -rf "$root"
    for package in *.deb; do dpkg-deb -x "$package" "$root" || return 1; done
    loader=$(compgen -G "$root/usr/lib/*-linux-gnu/ld-linux-*") || return 1
    printf '#!/bin/sh\nexec "%s" --library-path "%s" "%s" "$@"\n' "$loader" "${loader%/*}" "$root/usr/sbin/criu" >criu
    install criu "$tools/criu"
}

# Earlier ones fail on recent kernels. The agent finds out by a real save and restore whether this one works.
provide_criu() {
    is_recent "$tools/criu" "$min_criu" && return
    rm -f "$tools/criu"
    is_recent criu "$min_criu" && return
    say "unpacking CRIU $min_criu or later into .tools/"
    with_suite testing unpack_criu && is_recent "$tools/criu" "$min_criu"
}

provide_nats() {
    local chosen=${SANDFLEET_NATS_SERVER:-$tools/nats-server} new=$tools/nats-server.new
    is_recent "$chosen" "$nats_version" && return
    [ "$chosen" = "$tools/nats-server" ] ||
        fail "SANDFLEET_NATS_SERVER is $chosen, which is not nats-server $nats_version or later: correct or unset it"
    rm -f "$new"
    if is_recent nats-server "$nats_version"; then
        ln -s "$(command -v nats-server)" "$new"
    else
        say "unpacking nats-server $nats_version or later into .tools/"
        { unpack_later testing /usr/sbin/nats-server "$new" && is_recent "$new" "$nats_version"; } ||
            { scripts/download-nats.sh "$nats_version" "$new" && is_recent "$new" "$nats_version"; } ||
            fail "could not get nats-server $nats_version or later. Install it from https://nats.io/download/ onto your PATH"
    fi
    mv -f "$new" "$chosen"
}

# What the last release came with, and so what upgrades start from.
provide_old_nats() {
    "$tools/nats-server-2.10" --version 2>/dev/null | grep -qF v2.10. && return
    say "unpacking nats-server 2.10 into .tools/"
    unpack_later trixie /usr/sbin/nats-server "$tools/nats-server-2.10" ||
        fail "could not get NATS 2.10: run scripts/download-nats.sh 2.10.27 .tools/nats-server-2.10"
}

provide_runsc() {
    [ -x "$tools/runsc" ] && return
    say "unpacking the runsc package into .tools/"
    unpack_later trixie /usr/bin/runsc "$tools/runsc" || fail "could not get gVisor: put runsc, of July 2024 or later, in .tools/"
}

# unpack FOLDER PACKAGE...: their files alone, since installing them would start their services.
unpack() (
    folder=$1 && shift
    has apt-get || return 1
    say "unpacking into .tools/: $*"
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    cd "$scratch" || return 1
    download=(apt-get -qq -o "APT::Sandbox::User=$(id -un)" download "$@")
    "${download[@]}" 2>/dev/null || { update_package_lists && "${download[@]}"; } || return 1
    mkdir -p "$folder"
    for package in *.deb; do dpkg-deb -x "$package" "$folder" || return 1; done
)

# install_backport PACKAGE APT_OPTION...
install_backport() {
    as_root "install $1" env DEBIAN_FRONTEND=noninteractive apt-get -qq "${@:2}" -o Dir::State::Status=/var/lib/dpkg/status \
        --no-install-recommends --target-release bookworm-backports install "$1" >/dev/null
}

provide_qemu() {
    has depmod || [ -x /usr/sbin/depmod ] || install_packages kmod
    has mkfs.ext4 || [ -x /usr/sbin/mkfs.ext4 ] || install_packages e2fsprogs
    has qemu-system-x86_64 && return
    if grep -qx VERSION_CODENAME=bookworm /etc/os-release; then
        say "installing qemu-system-x86 from Debian 12's backports"
        with_suite "bookworm bookworm-backports" install_backport qemu-system-x86 && return
    fi
    install_packages --no-install-recommends qemu-system-x86
}

# What virtual machines boot. It is only unpacked, so that this machine never boots it.
provide_kernel() {
    local kernel=$tools/kernel package release
    compgen -G "$kernel/boot/vmlinuz-*" >/dev/null && return
    has apt-cache || fail "install a kernel with your package manager, or name one in SANDFLEET_QEMU_KERNEL"
    apt-cache show linux-image-cloud-amd64 >/dev/null 2>&1 || update_package_lists
    package=$(apt-cache depends linux-image-cloud-amd64 2>/dev/null | sed -n 's/.*Depends: //p' | grep -m1 '^linux-image') || {
        say "this system has no cloud kernel of Debian's, so virtual machines boot the latest in /boot"
        return
    }
    rm -rf "$kernel" "$kernel.new"
    unpack "$kernel.new" "$package" || fail "could not get $package"
    [ -d "$kernel.new/lib" ] || ln -s usr/lib "$kernel.new/lib"
    release=$(basename "$kernel.new"/lib/modules/*)
    PATH=$PATH:/usr/sbin depmod --basedir "$kernel.new" "$release"
    chmod -R a+rX "$kernel.new"
    mv "$kernel.new" "$kernel"
}

provide_monitoring() {
    local program
    for program in prometheus promtool; do
        [ ! -x "$tools/$program" ] || continue
        # Debian 12 has both in one package.
        has "$program" || [ -x "$tools/debian/usr/bin/$program" ] || unpack "$tools/debian" "$program" ||
            fail "could not get $program: install it onto your PATH"
        ln -sf "$(command -v "$program" || echo "debian/usr/bin/$program")" "$tools/$program"
    done
}

provide_python_packages() {
    cmp -s scripts/requirements.txt "$tools/venv/requirements.txt" && return
    say "installing into .tools/venv: $(xargs <scripts/requirements.txt)"
    { python3 -m venv --clear "$tools/venv" && "$tools/venv/bin/pip" install -q -r scripts/requirements.txt; } ||
        fail "pip failed, for the reason above. It needs Python 3.11 or later, and a way to PyPI"
    cp scripts/requirements.txt "$tools/venv/"
}

# The Python client of kubernetes-sigs/agent-sandbox, apart from the packages whose versions it could change.
provide_agent_sandbox() {
    local venv=$tools/agent-sandbox wanted=tests/kubernetes/requirements.txt
    cmp -s "$wanted" "$venv/requirements.txt" && return
    say "installing into .tools/agent-sandbox: $(xargs <"$wanted")"
    { python3 -m venv --clear "$venv" && "$venv/bin/pip" install -q --no-compile -r "$wanted"; } ||
        fail "pip failed, for the reason above. It needs Python 3.11 or later, and a way to PyPI"
    cp "$wanted" "$venv/"
}

# from_conda_forge FOLDER PACKAGE...
from_conda_forge() {
    local folder=$1 program && shift
    for program in micromamba mamba conda; do
        has "$program" || continue
        say "installing into .tools/$folder: $*"
        "$program" create -q -y -p "$tools/$folder" --override-channels -c conda-forge "$@"
        return
    done
    fail "these come from conda-forge: $*. Install micromamba, mamba or conda, and run this again"
}

# It has an environment of its own, since the linters and the benchmarks need none of it.
provide_moto() {
    cmp -s tests/aws/requirements.txt "$tools/moto/requirements.txt" && return
    say "installing into .tools/moto: $(xargs <tests/aws/requirements.txt)"
    { python3 -m venv --clear "$tools/moto" && "$tools/moto/bin/pip" install -q --no-compile -r tests/aws/requirements.txt; } ||
        fail "pip failed, for the reason above. It needs Python 3.11 or later, and a way to PyPI"
    cp tests/aws/requirements.txt "$tools/moto/"
}

provide_s3() {
    [ -x "$tools/s3/bin/minio" ] && return
    rm -rf "$tools/s3"
    if has minio; then
        mkdir -p "$tools/s3/bin"
        ln -s "$(command -v minio)" "$tools/s3/bin/minio"
    elif has micromamba || has mamba || has conda; then
        from_conda_forge s3 minio-server
    else
        fail "the tests of S3 need the server minio. Put it on your PATH, or install micromamba, mamba or conda," \
            "with which this script gets conda-forge's. \`make test-quick\` needs neither"
    fi
}

# The binary that upgrades start from. It is built beside this checkout's libraries, most of which it shares.
# Taken from git, its own crates are never mistaken for this checkout's, which have the same names and paths.
provide_last_release() {
    local root=$tools/release
    [ -z "${SANDFLEET_PREVIOUS:-}" ] || return 0
    [ -x "$root/bin/sandfleet" ] && [ "$(cat "$root/commit" 2>/dev/null)" = "$last_release" ] && return
    git cat-file -e "$last_release^{commit}" 2>/dev/null ||
        fail "this clone lacks commit $last_release: run git fetch --unshallow, or name its binary in SANDFLEET_PREVIOUS"
    say "building the last release, $last_release, into .tools/release"
    CARGO_BUILD_BUILD_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}") cargo install --force --locked --debug \
        --no-default-features --git "file://$PWD" --rev "$(git rev-parse "$last_release")" \
        --target-dir "$root/target" --root "$root" sandfleet
    rm -rf "$root/target"
    echo "$last_release" >"$root/commit"
}

provide_peers() {
    [ -x "$tools/peers/bin/nomad" ] || from_conda_forge peers nomad kubernetes-server etcd
}

provide_validators() {
    [ -x "$tools/debian/usr/bin/cloud-init" ] || unpack "$tools/debian" cloud-init || fail "could not get cloud-init"
    provide_kubernetes
}

provide_kubernetes() {
    [ -x "$tools/kubernetes/bin/kube-apiserver" ] ||
        from_conda_forge kubernetes kubernetes-server kubernetes-client etcd docker-compose
}

provide_helm() {
    [ -x "$tools/helm/bin/helm" ] || from_conda_forge helm kubernetes-helm
}

# The rest of a cluster. The kubelet comes with the API server.
provide_node() {
    [ -x "$tools/debian/usr/bin/containerd" ] || unpack "$tools/debian" containerd containernetworking-plugins ||
        fail "could not get containerd and its network plugins"
    [ -x "$tools/coredns/bin/coredns" ] || from_conda_forge coredns coredns
}

# A small Debian for the tests' hosts to boot, and a kernel that needs no initrd for the virtual one.
provide_host() {
    local suite=${SANDFLEET_HOST_SUITE:-$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)}
    local host=$tools/hosts/$suite
    [ -x "$host/usr/sbin/runc" ] && return
    [ -n "$(debian_mirror)" ] || fail "the tests' hosts are made from Debian's packages: run this on Debian"
    say "installing Debian $suite into .tools/hosts"
    mkdir -p "$tools/hosts" && rm -rf "$host" "$host.new"
    # shellcheck disable=SC2016 # mmdebstrap's shell expands them
    mmdebstrap --quiet --variant=minbase \
        --include=systemd-sysv,udev,dbus,bubblewrap,openssh-server,sudo,man-db,cloud-init,curl,gettext-base \
        --include=kmod,slirp4netns,runc,e2fsprogs,busybox-static \
        --customize-hook='chroot "$1" sh -ec "cd /tmp
            apt-get -qq download \$(apt-cache depends linux-image-cloud-amd64 | sed -n \"s/.*Depends: //p\")
            dpkg-deb --fsys-tarfile linux-image-*.deb | tar -x -C / --keep-directory-symlink
            mv /boot/vmlinuz-* /boot/vmlinuz && depmod \$(ls /lib/modules)
            rm linux-image-*.deb"' \
        "$suite" "$host.new" "deb $(debian_mirror) $suite main"
    mv "$host.new" "$host"
}

[ "$(uname -s)" = Linux ] || fail "sandfleet needs Linux: run it in a Linux virtual machine"
# This one is run with sudo, under which there may be no Rust.
if [ "$purpose" = images ]; then
    has mmdebstrap || install_packages mmdebstrap
    exit
fi
if [ "$purpose" = nats ]; then
    mkdir -p "$tools"
    provide_nats
    exit
fi
no_criu="could not get CRIU $min_criu or later, with which runc's sandboxes keep their memory: put it on your PATH"
if [ "$purpose" = criu ]; then
    mkdir -p "$tools"
    provide_criu || fail "$no_criu"
    exit
fi
if [ "$purpose" = qemu ]; then
    mkdir -p "$tools"
    provide_qemu
    provide_kernel
    exit
fi
min_rust=$(sed -n 's/^rust-version = "\(.*\)"/\1.0/p' Cargo.toml)
is_recent cargo "$min_rust" || fail "Rust $min_rust or later is needed: install it from https://rustup.rs, or run: rustup update"

missing=()
# need PROGRAM PACKAGE...
need() { while [ $# -gt 0 ]; do has "$1" || missing+=("$2"); shift 2; done; }
has cc || missing+=(build-essential)
is_recent bwrap "$min_bwrap" || missing+=(bubblewrap)
# Sandboxes see the host's /usr, and the demo and the tests run Python in them.
[ -x /usr/bin/python3 ] || missing+=(python3)
need slirp4netns slirp4netns
[ "$purpose" != test ] || need ip iproute2 runc runc mke2fs e2fsprogs busybox busybox-static
[ "$purpose" != chaos ] || need runc runc mke2fs e2fsprogs
case $purpose in
test | lint | bench) python3 -c 'import ensurepip' 2>/dev/null || missing+=(python3-venv) ;;
dist) ! has dpkg || need dpkg-shlibdeps dpkg-dev ;;
deploy)
    need systemd-analyze systemd ip iproute2 curl curl openssl openssl
    python3 -c 'import ensurepip' 2>/dev/null || missing+=(python3-venv)
    # They are cloud-init's.
    for module in yaml jsonschema jinja2 requests jsonpatch configobj netifaces oauthlib serial; do
        /usr/bin/python3 -c "import $module" 2>/dev/null || missing+=("python3-$module")
    done
    ;;
fuzz) [ -n "${LIBFUZZER:-}" ] || compgen -G '/usr/lib/llvm-*/lib/clang/*/lib/linux/*fuzzer*' >/dev/null || missing+=(g++ libclang-rt-dev) ;;
regions | chaos) need ip iproute2 nft nftables ;;
upgrade) need ip iproute2 ;;
kubernetes) need ip iproute2 curl curl openssl openssl h2load nghttp2-client ;;
kubelet) need ip iproute2 nft nftables runc runc curl curl openssl openssl busybox busybox-static ;;
containers) need ip iproute2 mmdebstrap mmdebstrap dpkg-scanpackages dpkg-dev openssl openssl ;;
hosts)
    need lintian lintian mmdebstrap mmdebstrap systemd-nspawn systemd-container ip iproute2
    need qemu-system-x86_64 qemu-system-x86 mke2fs e2fsprogs
    ;;
esac
[ "$purpose" != test ] || has faketime || missing+=(faketime)
[ "$purpose" != lint ] || has shellcheck || missing+=(shellcheck)
[ "$purpose" != bench ] || has h2load || missing+=(nghttp2-client)
[ "$purpose" != bench ] || has ip || missing+=(iproute2)
[ ${#missing[@]} = 0 ] || install_packages "${missing[@]}"
is_recent bwrap "$min_bwrap" ||
    fail "this system's bubblewrap is older than $min_bwrap: put a later bwrap, such as conda-forge's, on your PATH"

mkdir -p "$tools"
provide_nats
case $purpose in
run)
    ! has runc || provide_criu || say "$no_criu"
    ! has qemu-system-x86_64 || { provide_qemu && (provide_kernel); } || say "virtual machines will boot a kernel from /boot"
    ;;
dist | fuzz | regions) ;;
test)
    provide_python_packages; provide_agent_sandbox; provide_monitoring; provide_runsc; provide_old_nats; provide_kubernetes; provide_s3; provide_moto; provide_qemu; provide_kernel
    provide_criu || fail "$no_criu"
    ;;
chaos) provide_runsc; provide_criu || fail "$no_criu" ;;
release) provide_last_release ;;
upgrade) provide_old_nats; provide_last_release ;;
lint) provide_agent_sandbox; provide_python_packages ;;
bench) provide_python_packages; provide_peers; provide_runsc; provide_criu || fail "$no_criu" ;;
monitoring) provide_monitoring ;;
kubelet) provide_validators; provide_helm; provide_node ;;
kubernetes) provide_kubernetes ;;
deploy) provide_agent_sandbox; provide_helm; provide_validators ;;
containers)
    [ -n "$(debian_mirror)" ] || fail "the engine and the base images are made from Debian's packages: run this on Debian"
    scripts/container-tools.sh "$tools/containers" "$(debian_mirror)"
    ;;
hosts) provide_host ;;
*) fail "there is no step $purpose: the top of this script lists them" ;;
esac
