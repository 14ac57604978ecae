"""A Debian machine with a real systemd, in a network namespace and an overlay of its own."""

import os
import platform
import shutil
from pathlib import Path

from lab import TOOLS, Lab, child_of, run, succeeds, until

SUITE = os.environ.get("SANDFLEET_HOST_SUITE") or platform.freedesktop_os_release()["VERSION_CODENAME"]
# It is not root.
USER = "tester"


def make_root(lab: Lab, name: str) -> Path:
    base = TOOLS / "hosts" / SUITE
    assert base.is_dir(), f"{base} is missing: run `scripts/setup.sh hosts`"
    root, upper, work = (lab.folder / name / part for part in ("root", "upper", "work"))
    for folder in (root, upper, work):
        folder.mkdir(parents=True)
    run("mount", "--types=overlay", f"--options=lowerdir={base},upperdir={upper},workdir={work}", name, root)
    (root / "etc/hostname").write_text(f"{name}\n")
    (root / "etc/hosts").write_text(f"127.0.0.1 localhost {name}\n")
    # It is to look for no cloud, and to leave the network as it is.
    settings = "datasource_list: [NoCloud]\nnetwork: {config: disabled}\ndisable_root: false\n"
    (root / "etc/cloud/cloud.cfg.d/99-lab.cfg").write_text(settings)
    (root / "etc/cloud/cloud-init.disabled").touch()
    return root


class Host:
    def __init__(self, lab: Lab, name: str, address: str) -> None:
        self.lab, self.name, self.network, self.root = lab, name, lab.add_host(address), make_root(lab, name)
        run("chroot", self.root, "useradd", "--create-home", "--shell=/bin/bash", USER)
        self.write("/etc/sudoers.d/lab", f"{USER} ALL=(ALL) NOPASSWD: ALL\n")
        # systemd-nspawn covers parts of /proc, and a sandbox can mount its own only if one is whole.
        self.write("/etc/fstab", "proc /run/whole-proc proc defaults\n")
        self.write("/etc/systemd/journald.conf.d/lab.conf", "[Journal]\nForwardToConsole=yes\n")

    def path(self, inside: str) -> Path:
        path = self.root / inside.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def write(self, inside: str, text: str) -> None:
        self.path(inside).write_text(text)

    def give(self, file: Path) -> None:
        """Into the user's home."""
        shutil.copy(file, self.path(f"/home/{USER}/{file.name}"))

    def boot(self) -> None:
        cgroup = Path("/sys/fs/cgroup") / self.name
        cgroup.mkdir()
        words = [
            "sh",
            "-c",
            'echo 0 >"$0/cgroup.procs" && exec "$@"',
            str(cgroup),
            "systemd-nspawn",
            "--boot",
        ]
        words += "--register=no --keep-unit --resolv-conf=off --link-journal=no --console=read-only".split()
        words += [f"--directory={self.root}", f"--machine={self.name}"]
        nspawn = self.lab.start(self.name, [*words, f"--network-namespace-path={self.network}"])

        def is_up() -> bool:
            assert nspawn.poll() is None, f"{self.name} did not boot"
            self.pid = child_of(nspawn.pid)
            return succeeds(*self.words("systemctl is-active multi-user.target", "root"))

        until(f"{self.name} has booted", is_up)
        # It also makes /proc/sys read-only, and bubblewrap writes a limit of its own user namespace there.
        self.run("mount --bind /run/whole-proc/sys/user /proc/sys/user", "root")

    def words(self, script: str, user: str = USER) -> list[str]:
        enter = f"nsenter --target={self.pid} --all --root --wd env --ignore-environment".split()
        login = ["/usr/sbin/runuser", "--login", user, "--command"]
        return [*enter, *login, f"set -euo pipefail\n{script}"]

    def run(self, script: str, user: str = USER) -> str:
        return run(*self.words(script, user), timeout=600)
