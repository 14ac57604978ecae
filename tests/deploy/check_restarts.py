"""Runs restarts.sh on a virtual machine, where systemd has cgroup v2 and its controllers to itself."""

import shutil
from pathlib import Path

from host import make_root
from lab import Lab, run

UNIT = """[Unit]
After=multi-user.target
SuccessAction=poweroff-force
FailureAction=poweroff-force
[Service]
Type=oneshot
WorkingDirectory=/root
ExecStart=/bin/bash restarts.sh
StandardOutput=tty
TTYPath=/dev/ttyS0
"""
LIMIT_SECONDS = 1200


def check(lab: Lab) -> None:
    root = make_root(lab, "machine")
    shutil.copy(lab.package("*.deb"), root / "root/sandfleet.deb")
    shutil.copy(Path(__file__).with_name("restarts.sh"), root / "root")
    (root / "etc/systemd/system/restarts.service").write_text(UNIT)
    run("mke2fs", "-q", "-t", "ext4", "-d", root, "disk", "3G")
    kernel = "root=/dev/nvme0n1 rootwait rw console=ttyS0 quiet panic=-1"
    kernel += " systemd.wants=restarts.service systemd.mask=serial-getty@ttyS0.service"
    machine = """qemu-system-x86_64 -accel tcg -cpu max -m 2G -nodefaults -display none -no-reboot
        -serial file:console.log -drive file=disk,format=raw,if=none,id=disk,cache=unsafe
        -device nvme,drive=disk,serial=disk"""
    run(*machine.split(), "-kernel", root / "boot/vmlinuz", "-append", kernel, timeout=LIMIT_SECONDS)
    assert "restarts.sh has passed" in Path("console.log").read_text(errors="replace")
