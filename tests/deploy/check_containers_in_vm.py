"""On Debian's kernel, in an emulated machine: the image works under cgroup v2, and the profile loads."""

import json
from pathlib import Path

from check_apparmor import make_package
from engine import IMAGE, MADE, SETTINGS, Engine
from lab import TOOLS, Lab, run

LIMIT_SECONDS = 1800
FIRST_PROCESS = """#!/bin/bash
export PATH=/usr/sbin:/usr/bin
trap 'busybox poweroff -f' EXIT
set -euxo pipefail
mount -t proc proc /proc; mount -t sysfs sys /sys; mountpoint -q /dev || mount -t devtmpfs dev /dev
mount -t tmpfs run /run
mkdir /dev/pts /dev/shm; mount -t devpts pts /dev/pts; mount -t tmpfs shm /dev/shm
mount -t cgroup2 -o nsdelegate cgroups /sys/fs/cgroup; mount -t securityfs security /sys/kernel/security
busybox modprobe overlay; busybox modprobe tun; busybox modprobe loop max_loop=0

# Any program will do to show what a child of sandfleet's inherits.
cp /bin/dash /usr/bin/sandfleet
profile() { sandfleet -c 'cat /proc/self/attr/apparmor/current; true'; }
dpkg --install /sandfleet.deb
[ "$(profile)" = 'sandfleet (unconfined)' ]
dpkg --remove sandfleet
[ "$(profile)" = unconfined ]

# An engine gives a container a cgroup namespace of its own. Kubernetes gives a privileged one the host's.
for namespace in private host; do
    podman run --rm --privileged --read-only --network=none --cgroupns=$namespace --volume /data:/tmp \\
        --rootfs /image /usr/local/bin/sandfleet doctor --json >/doctor.json || true
    cat /doctor.json
done
"""


def make_disk(engine: Engine, kernel: Path) -> None:
    for folder in ("root", "upper", "work"):
        Path(folder).mkdir()
    layers = f"lowerdir={MADE}/engine,upperdir=upper,workdir=work"
    run("mount", "--types=overlay", f"--options={layers}", "machine", "root")
    engine.run(f"podman export --output {engine.lab.folder}/image.tar $(podman create {IMAGE})")
    run("mkdir", "root/image", "root/data")
    # gVisor and CRIU take minutes under emulation.
    run("tar", "--extract", "--file=image.tar", "--directory=root/image", "--exclude=runsc", "--exclude=criu")
    run("cp", "--archive", kernel / "lib/modules", "root/usr/lib")
    for name in ("apparmor", "systemd-standalone-sysusers"):
        run("dpkg-deb", "--extract", *(MADE / "apt/trixie").glob(f"{name}_*.deb"), "root")
    make_package("root/sandfleet.deb")
    Path("root/etc/containers/containers.conf").write_text(SETTINGS.format(files=4096))
    Path("root/first").write_text(FIRST_PROCESS)
    Path("root/first").chmod(0o755)
    run("mke2fs", "-q", "-t", "ext4", "-d", "root", "disk", "4G", timeout=LIMIT_SECONDS)


def boot(engine: Engine) -> str:
    kernel = TOOLS / "kernel"
    make_disk(engine, kernel)
    machine = """qemu-system-x86_64 -accel tcg -cpu max -m 2G -nodefaults -display none -no-reboot
        -serial file:console.log -drive file=disk,format=raw,if=none,id=disk,cache=unsafe
        -device nvme,drive=disk,serial=disk"""
    options = "root=/dev/nvme0n1 rootwait rw console=ttyS0 quiet panic=-1 init=/first"
    program = next(kernel.glob("boot/vmlinuz-*"))
    run(*machine.split(), "-kernel", program, "-append", options, timeout=LIMIT_SECONDS)
    return Path("console.log").read_text(errors="replace")


def assert_doctor_is_content(console: str) -> None:
    reports = [json.loads(line) for line in console.splitlines() if line.startswith('{"checks"')]
    assert len(reports) == 2, "the machine's script has failed"
    for report in reports:
        passed = {check["check"] for check in report["checks"] if check["verdict"] == "ok"}
        assert {"sandbox", "runc", "limits", "pause", "outbound"} <= passed, report


def check(lab: Lab) -> None:
    with Engine(lab) as engine:
        engine.build_image()
        assert_doctor_is_content(boot(engine))
