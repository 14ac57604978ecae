"""The package's scripts enable its profile only where AppArmor can read it, and a missing one is explained.

This machine's kernel need have no AppArmor, so nothing is loaded: the parser stops before that.
"""

import re
import subprocess
from pathlib import Path

from engine import MADE
from lab import DEPLOY, TIMEOUT_SECONDS, Lab, run

LINK = "/etc/apparmor.d/sandfleet"
PARSER = "/usr/sbin/apparmor_parser --skip-kernel-load --skip-cache"
CONTROL = "Package: sandfleet\nVersion: 1\nArchitecture: all\nMaintainer: A <a@b.example>\nDescription: a\n"
# Ubuntu's restriction, as far as it can be had without its kernel: the sysctl, and user namespaces that fail.
RESTRICT = """cp -r /proc/sys/kernel/random /proc/sys/kernel/overflow?id /run
mount --types=tmpfs sysctls /proc/sys/kernel && cp -r /run/random /run/overflow?id /proc/sys/kernel
echo $0 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns
mkdir -p failing && ln -sf /bin/false failing/bwrap && PATH=$PWD/failing:$PATH exec sandfleet doctor"""


def inside(script: str) -> str:
    return run(
        "chroot", "root", "env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin", "sh", "-ec", f"exec 2>&1; {script}"
    )


def make_package(file: str) -> None:
    """It has only the real one's scripts, and the files that they use."""
    for name in ("postinst", "prerm", "postrm", "triggers"):
        run("install", "-D", DEPLOY / "debian" / name, f"package/DEBIAN/{name}")
    run("install", "-D", DEPLOY / "apparmor/sandfleet", "package/usr/share/sandfleet/apparmor/sandfleet")
    run("install", "-D", DEPLOY / "systemd/sysusers.conf", "package/usr/lib/sysusers.d/sandfleet.conf")
    Path("package/DEBIAN/control").write_text(CONTROL)
    run("dpkg-deb", "--build", "package", file)


def make_debian() -> None:
    Path("root").mkdir()
    run("tar", "--extract", f"--file={MADE}/trixie.tar", "--directory=root")
    run("mount", "--bind", "--read-only", "--mkdir", MADE / "apt", "root/apt")
    run("mount", "--types=proc", "proc", "root/proc")
    make_package("root/sandfleet.deb")
    inside("dpkg --install /apt/trixie/systemd-standalone-sysusers_*.deb")


def is_enabled() -> bool:
    """As at boot, the parser reads the whole folder."""
    return "sandfleet" in inside(f"{PARSER} --names /etc/apparmor.d").split()


def check_scripts() -> None:
    inside("dpkg --install /sandfleet.deb; test ! -e /etc/apparmor.d")
    inside("dpkg --install /apt/bookworm/apparmor_*.deb /sandfleet.deb")
    assert "version 3." in inside(f"{PARSER} --version") and not is_enabled()
    inside("dpkg --install /apt/trixie/apparmor_*.deb")
    assert is_enabled(), "the upgrade of AppArmor did not trigger the package"
    rules = inside(f"{PARSER} --kernel-features /etc/apparmor.d/abi/4.0 --Werror --debug {LINK}")
    assert re.search(r"Mode:\s+Unconfined", rules, re.IGNORECASE) and "userns" in rules, rules

    # From here on AppArmor seems to be on, and the parser notes what it is asked.
    for name, script in {
        "aa-enabled": "",
        "apparmor_parser": f'echo "$@" >>/asked; exec {PARSER} "$@"',
    }.items():
        Path("root/usr/local/bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("root/usr/local/bin", name).chmod(0o755)
    path = "PATH=/usr/local/bin:$PATH:/sbin:/bin"
    said = inside(f"{path} dpkg --install /sandfleet.deb")
    assert is_enabled() and "did not load" not in said, said
    inside(f"{path} dpkg --remove sandfleet; test ! -L {LINK}")
    asked = Path("root/asked").read_text().splitlines()
    assert [(line.split()[0], line.split()[-1]) for line in asked] == [
        ("--replace", LINK),
        ("--remove", LINK),
    ], asked

    inside(f"echo '# mine' >{LINK}; dpkg --install /sandfleet.deb; dpkg --purge sandfleet; grep mine {LINK}")


def doctor(restriction: str) -> str:
    words = ["unshare", "--mount", "sh", "-ec", RESTRICT, restriction]
    done = subprocess.run(words, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    return " ".join((done.stdout + done.stderr).split())


def check_error(lab: Lab) -> None:
    said = doctor("0")
    assert "bubblewrap cannot make a sandbox" in said and "AppArmor" not in said, said
    said = doctor("1")
    profiles = re.findall(r"echo '(.*?)' \| sudo tee /etc/apparmor.d/", said)
    assert len(profiles) >= 2, f"both bubblewrap and outbound should name the fix: {said}"
    assert f" {lab.sandfleet} " in profiles[0], profiles
    Path("root/advised").write_text(profiles[0])
    assert "userns" in inside(
        f"{PARSER} --kernel-features /etc/apparmor.d/abi/4.0 --Werror --debug </advised"
    )


def check(lab: Lab) -> None:
    make_debian()
    check_scripts()
    check_error(lab)
