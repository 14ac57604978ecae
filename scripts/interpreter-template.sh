#!/usr/bin/env bash
# Builds the root folder of the template `code-interpreter-v1`: the base template, with Jupyter kernels and their server.
# It needs root, and this machine's pip and npm, so that their settings for proxies and mirrors apply.
#     scripts/interpreter-template.sh BASE FOLDER
set -euo pipefail

fail() { echo "interpreter-template: $*" >&2; exit 1; }

[ $# = 2 ] || fail "name the base and the folder to make: scripts/interpreter-template.sh target/base-template target/interpreter-template"
base=${1%/} folder=${2%/}
[ -x "$base/usr/bin/node" ] || fail "$base is not the base template: run make base-template"
[ ! -e "$folder" ] || fail "$folder is there already: remove it to build it again"
[ "$(id -u)" = 0 ] || fail "the folder's files belong to root and to others: run this as root"
{ command -v npm && python3 -m pip --version; } >/dev/null || fail "pip or npm is missing: apt-get install python3-pip npm"

source=$(dirname "$0")/../services/interpreter
root=$folder.new
server=/opt/sandfleet-interpreter
inside() { chroot "$root" /usr/bin/env -i PATH=/usr/bin:/bin LANG=C.UTF-8 "$@"; }
as_user() { inside setpriv --reuid user --regid user --init-groups env HOME=/home/user "$@"; }

umask 022
mkdir -p "$(dirname "$folder")"
rm -rf --one-file-system "$root"
cp -a --reflink=auto "$base" "$root"

mkdir "$root$server"
tar -C "$source" -c --exclude=__pycache__ sandfleet_interpreter start requirements.txt package.json package-lock.json |
    tar -C "$root$server" -x --no-same-owner --no-same-permissions
chmod -R a+rX "$root$server"
npm ci --prefix "$root$server" --ignore-scripts --no-audit --no-fund --loglevel error

version=$(inside python3 -c 'import sysconfig; print(sysconfig.get_python_version())')
python3 -m pip download --quiet --disable-pip-version-check --only-binary=:all: --no-deps --python-version "$version" \
    --requirement "$source/requirements.txt" --dest "$root/tmp/wheels"
inside pip install --quiet --root-user-action=ignore --no-warn-script-location --no-cache-dir --no-index --find-links /tmp/wheels \
    --requirement "$server/requirements.txt"
rm -r "$root/tmp/wheels"
echo "$server" >"$root/usr/local/lib/python$version/dist-packages/sandfleet-interpreter.pth"
inside python3 -m compileall -q "$server/sandfleet_interpreter"

# A kernel finds what a cell installs only if the folder was there when it started.
as_user mkdir -p "/home/user/.local/lib/python$version/site-packages"
# Otherwise each sandbox's first chart would wait for the cache of fonts.
as_user python3 -c 'import matplotlib.font_manager'
# E2B's kernels run as root, so its users start contexts there.
chmod 755 "$root/root"

mkdir -p "$root/etc/sandfleet"
cp "$source/template.json" "$root/etc/sandfleet/"
mv "$root" "$folder"
echo "interpreter-template: built $folder. Add it with: sandfleet template add code-interpreter-v1 --image $(realpath "$folder")"
