# shellcheck shell=bash
# What the set-up scripts share.

say() { echo "setup: $*"; }
fail() { echo "setup: $*" >&2; exit 1; }
has() { command -v "$1" >/dev/null; }

# as_root PURPOSE COMMAND...: nobody is asked for a password without being told what for.
as_root() {
    local purpose=$1 && shift
    if [ "$(id -u)" = 0 ]; then
        "$@"
    else
        say "root is needed to $purpose: sudo $*" >&2
        has sudo && sudo "$@"
    fi
}

update_package_lists() { as_root "update apt's lists of packages" apt-get -qq update; }

purpose_of() {
    case $1 in
    build-essential) echo "compiles and links sandfleet" ;;
    bubblewrap) echo "isolates sandboxes" ;;
    python3) echo "runs in the sandboxes of the demo and the tests" ;;
    slirp4netns) echo "gives sandboxes their outbound network" ;;
    runc | e2fsprogs) echo "runs sandboxes from images" ;;
    mmdebstrap) echo "makes a Debian root folder" ;;
    dpkg-dev) echo "packs the .deb" ;;
    *) echo "is used by the tests and checks" ;;
    esac
}

# install_packages [APT_OPTION]... PACKAGE...
install_packages() {
    local package
    say "these system packages are missing:"
    for package in "$@"; do [[ $package = -* ]] || say "  $package, which $(purpose_of "$package")"; done
    has apt-get || fail "install them with your package manager, and run this again"
    [ "$(id -u)" = 0 ] ||
        say "installing them needs root, which compiling does not. To do it yourself, press Ctrl-C and run: sudo apt-get install $*"
    {
        update_package_lists && as_root "install them" env DEBIAN_FRONTEND=noninteractive apt-get -qq install "$@"
    } >/dev/null || fail "could not install them. As root, run: apt-get install $*"
}
