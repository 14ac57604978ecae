"""A Debian 13 with podman, in a lab, and stand-ins for the images that the Dockerfile starts from.

No registry can be reached, so the stand-ins are made of Debian's packages and this machine's own programs.
"""

import contextlib
import os
import re
import secrets
import shlex
import subprocess
from pathlib import Path
from typing import Self

from lab import (
    DEPLOY,
    NATS_SERVER,
    OUTER_ENVIRONMENT,
    OWN_ADDRESS,
    REPOSITORY,
    TOOLS,
    Lab,
    child_of,
    run,
    succeeds,
    until,
)

MADE = (TOOLS / "containers").resolve()
IMAGE = "sandfleet:0.1.0"
APT_PORT = 8099
# It is long enough to compile everything.
SCRIPT_TIMEOUT_SECONDS = 3600
# There is no systemd, and this machine may not let root raise its limits.
SETTINGS = """[containers]
default_ulimits = ["nofile={files}:{files}", "nproc=4096:4096"]
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
compose_warning_logs = false
"""
# As on a machine that has not used a loop device yet, there is no /dev/loopN for a container to copy.
BOOT = """
mount --types=proc proc proc; mount --types=sysfs sys sys; mount --types=tmpfs run run
mount --types=tmpfs --options=mode=755 dev dev; mkdir dev/pts dev/shm dev/net; mount --types=tmpfs shm dev/shm
mount --types=devpts --options=newinstance,ptmxmode=666 pts dev/pts
ln -s pts/ptmx dev/ptmx; ln -s /proc/self/fd dev/fd
cp --archive /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /dev/std* dev
mknod --mode=666 dev/net/tun c 10 200; mknod --mode=660 dev/loop-control c 10 237
{mounts}
mkdir old; pivot_root . old; cd /; umount --lazy old; mount --make-rshared /
mkdir /run/podman; podman system service --time=0 unix:///run/podman/podman.sock & wait
"""


def v1_hierarchies() -> list[str]:
    names = (line.split(":")[1] for line in Path("/proc/self/cgroup").read_text().splitlines())
    return [name for name in names if name]


def cgroup_mounts(top: Path) -> str:
    """Commands that mount the hierarchies there, as this machine has them."""
    if not v1_hierarchies():
        return f"mount --types=cgroup2 cgroups {top}\n"
    script = f"mount --types=tmpfs cgroups {top}\n"
    for names in v1_hierarchies():
        folder = top / names.removeprefix("name=")
        script += f"mkdir {folder}; mount --types=cgroup --options={names} cgroup {folder}\n"
        script += "".join(f"ln -s {names} {top / name}\n" for name in names.split(",") if name != names)
    return script


def base_image(name: str) -> str:
    """The whole name of the Dockerfile's image that starts so, such as `nats:`."""
    return str(re.findall(rf"docker\.io/library/{name}\S*", (DEPLOY / "Dockerfile").read_text())[0])


def toolchain() -> list[Path]:
    """This machine's Rust, and cargo's home."""
    sysroot = run("rustc", "--print=sysroot", env=OUTER_ENVIRONMENT, cwd=REPOSITORY).strip()
    home = OUTER_ENVIRONMENT.get("CARGO_HOME") or f"{OUTER_ENVIRONMENT['HOME']}/.cargo"
    return [Path(sysroot).resolve(), Path(home)]


class Engine:
    """It has the lab's network, and sees the lab's folder, the checkout and `shown` at their own paths."""

    def __init__(self, lab: Lab, shown: tuple[Path, ...] = ()) -> None:
        assert (MADE / "engine").is_dir(), f"{MADE} is missing: run `scripts/setup.sh containers`"
        self.lab, self.root, self.shown = lab, lab.folder / "engine/root", (REPOSITORY, MADE, *shown)
        self.groups: list[Path] = []

    def __enter__(self) -> Self:
        upper, work, store = (self.root.with_name(name) for name in ("upper", "work", "store"))
        for folder in (self.root, upper, work, store):
            folder.mkdir(parents=True)
        layers = f"lowerdir={MADE}/engine,upperdir={upper},workdir={work},volatile"
        run("mount", "--types=overlay", f"--options={layers}", "engine", self.root)
        files = run("sh", "-c", "ulimit -Hn").strip()
        (self.root / "etc/containers/containers.conf").write_text(SETTINGS.format(files=files))
        (self.root / "etc/resolv.conf").write_text(f"nameserver {OWN_ADDRESS}\n")
        (self.root / "etc/hosts").write_text("127.0.0.1 localhost\n")
        binds = [(store, Path("/var/lib/containers"), "rw"), (self.lab.folder, self.lab.folder, "rw")]
        binds += [(folder, folder, "ro") for folder in self.shown]
        mounts = cgroup_mounts(Path("sys/fs/cgroup"))
        for source, target, mode in binds:
            mounts += (
                shlex.join(["mount", "--bind", "--mkdir", f"--options={mode}", str(source), f".{target}"])
                + "\n"
            )
        self.make_cgroups()
        unshare = "unshare --mount --cgroup --pid --fork --kill-child sh -ec".split()
        self.holder = self.lab.start(
            "engine", [*self.join(), *unshare, BOOT.format(mounts=mounts)], cwd=self.root
        )

        def is_up() -> bool:
            assert self.holder.poll() is None, "the engine did not start"
            self.pid = child_of(self.holder.pid)
            return Path(f"/proc/{self.pid}/root/run/podman/podman.sock").exists()

        until("the engine is up", is_up)
        if not v1_hierarchies():
            self.groups = [self.delegate(self.groups[0])]
        self.lab.start("apt", ["python3", "-m", "http.server", str(APT_PORT)], cwd=MADE / "apt")
        return self

    def __exit__(self, *_: object) -> None:
        """Version 1's groups are outside the lab's, so nothing else would remove them."""
        self.holder.kill()

        def are_gone() -> bool:
            for group in self.groups:
                for folder, _, files in os.walk(group, topdown=False):
                    with contextlib.suppress(OSError):
                        if "freezer.state" in files:
                            Path(folder, "freezer.state").write_text("THAWED")
                        os.rmdir(folder)
            return not any(group.exists() for group in self.groups)

        until("the engine's cgroups are gone", are_gone)

    def make_cgroups(self) -> None:
        top, name = self.root.with_name("cgroups"), f"sandfleet-engine-{secrets.token_hex(4)}"
        top.mkdir()
        run("sh", "-ec", cgroup_mounts(top))
        if not v1_hierarchies():
            self.delegate(top)
        self.groups = [top / names.removeprefix("name=") / name for names in v1_hierarchies() or [""]]
        for group in self.groups:
            group.mkdir()
            for file in ("cpuset.cpus", "cpuset.mems") if v1_hierarchies() else ():
                if (group / file).exists():
                    (group / file).write_text(group.with_name(file).read_text())

    @staticmethod
    def delegate(group: Path) -> Path:
        """Under version 2, a group passes its controllers on only once its processes are in this child."""
        (group / "own").mkdir()
        for pid in (group / "cgroup.procs").read_text().split():
            (group / "own/cgroup.procs").write_text(pid)
        (group / "cgroup.subtree_control").write_text("+cpu +memory +pids")
        return group / "own"

    def join(self) -> list[str]:
        script = "".join(f"echo 0 >{group}/cgroup.procs; " for group in self.groups)
        return ["sh", "-ec", script + 'exec "$@"', "join"]

    def words(self, script: str) -> list[str]:
        enter = ["nsenter", f"--target={self.pid}", "--mount", "--cgroup", "--pid", f"--wdns={REPOSITORY}"]
        shell = [
            "env",
            "PATH=/usr/sbin:/usr/bin",
            "PODMAN_IGNORE_CGROUPSV1_WARNING=1",
            "bash",
            "-euo",
            "pipefail",
            "-c",
            script,
        ]
        return [*self.join(), *enter, *shell]

    def run(self, script: str, text: str = "") -> str:
        """In the checkout, with `text` as its input."""
        return run(*self.words(script), input=text, timeout=SCRIPT_TIMEOUT_SECONDS)

    def succeeds(self, script: str) -> bool:
        return succeeds(*self.words(script))

    def start(self, name: str, script: str) -> subprocess.Popen[bytes]:
        return self.lab.start(name, self.words(f"exec {script}"))

    def make_image(self, name: str, dockerfile: str, context: Path) -> None:
        self.run(f"podman build --tag {name} --file - {shlex.quote(str(context))}", dockerfile)

    def make_stand_ins(self, trusted: str = "") -> None:
        """`trusted` is a certificate that they trust too."""
        for suite in ("trixie", "forky"):
            name, folder = base_image(f"debian:{suite}"), self.lab.folder / suite
            (folder / "etc/apt").mkdir(parents=True)
            source = f"deb [trusted=yes] http://{OWN_ADDRESS}:{APT_PORT}/{suite} ./\n"
            (folder / "etc/apt/sources.list").write_text(source)
            if trusted:
                (folder / "usr/local/share/ca-certificates").mkdir(parents=True)
                (folder / "usr/local/share/ca-certificates/lab.crt").write_text(trusted)
            self.run(f"podman import {MADE}/{suite}.tar {name}")
            path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
            self.make_image(name, f"FROM {name}\nENV PATH={path}\nCOPY . /\n", folder)
        run("install", "-D", NATS_SERVER, "nats/usr/local/bin/nats-server")
        self.make_image(base_image("nats:"), "FROM scratch\nCOPY . /\n", self.lab.folder / "nats")
        print("Stand-ins from Debian's packages and this machine's programs replace the base images.")

    def options_for_own_binary(self) -> str:
        """For `podman build`, which then skips the compiler."""
        run("install", "-D", "--strip", self.lab.sandfleet, "binary/sandfleet")
        return f"--build-context binary={self.lab.folder}/binary"

    def options_for_compiler(self, target: Path) -> str:
        """For `podman build`, which then compiles what is stale in `target`, and leaves that as it was.

        The engine must be shown `target` and the `toolchain`. They keep their paths, which cargo compares.
        """
        rust, home = toolchain()
        dockerfile = f"""FROM {base_image("debian:trixie")}
            RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
            ENV PATH={rust}/bin:$PATH CARGO_HOME={home} CARGO_TARGET_DIR={target} CARGO_NET_OFFLINE=true
            """
        self.make_image(base_image("rust:"), dockerfile, self.lab.folder / "nats")
        # cargo knows a file that a crate includes from outside its own folder by its whole path.
        modes = {rust: "ro", REPOSITORY: "ro", home: "O", target: "O"}
        return " ".join(f"--volume {folder}:{folder}:{mode}" for folder, mode in modes.items())

    def build_image(self, archive: Path | None = None) -> None:
        """With the lab's binary. It is also saved as an OCI `archive`, which must be in the lab's folder."""
        self.make_stand_ins()
        self.run(f"podman build --file deploy/Dockerfile --tag {IMAGE} {self.options_for_own_binary()} .")
        if archive:
            self.run(f"podman save --format oci-archive --output {archive} {IMAGE}")
