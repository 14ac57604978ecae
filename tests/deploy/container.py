"""A container's command as a plain process, with the container's user, mounts, names and namespaces.

In place of the image it has this machine's /usr, with the two programs under test. It has no cgroups.
"""

import os
import signal
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from lab import DEPLOY, NATS_SERVER, TIMEOUT_SECONDS, Lab, child_of, run, until


def from_image(instruction: str) -> str:
    lines = (DEPLOY / "Dockerfile").read_text().splitlines()
    return [line.split(maxsplit=1)[1] for line in lines if line.startswith(f"{instruction} ")][-1]


@dataclass
class Container:
    lab: Lab
    name: str
    network: Path
    user: str
    command: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    # The source, the target, and whether it is read-only.
    mounts: list[tuple[Path, str, bool]] = field(default_factory=list)
    process: subprocess.Popen[bytes] = field(init=False)

    def words(self, command: list[str]) -> list[str]:
        uid, gid = self.user.split(":")
        words = f"nsenter --net={self.network} unshare --pid --fork --mount-proc".split()
        words += "bwrap --bind /proc /proc --dev /dev --dir /tmp --dir /etc --dir /var/lib".split()
        for path in ("/usr", "/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/nsswitch.conf"):
            words += ["--ro-bind-try", path, path]
        words += ["--tmpfs", "/usr/local", "--dir", "/usr/local/bin"]
        own = [
            (self.lab.sandfleet, "/usr/local/bin/sandfleet", True),
            (NATS_SERVER, "/usr/local/bin/nats-server", True),
            (self.lab.folder / "hosts", "/etc/hosts", True),
        ]
        for source, target, is_read_only in own + self.mounts:
            words += ["--dir", os.path.dirname(target)]
            words += ["--ro-bind" if is_read_only else "--bind", str(source), target]
        words += "--remount-ro / --chdir / --clearenv --setenv PATH /usr/local/bin:/usr/bin:/bin".split()
        for name, value in self.environment.items():
            words += ["--setenv", name, value]
        return [*words, "setpriv", f"--reuid={uid}", f"--regid={gid}", "--clear-groups", *command]

    def start(self) -> None:
        self.process = self.lab.start(self.name, self.words(self.command))

    def terminate(self) -> None:
        bwrap = until(f"{self.name} runs", lambda: child_of(self.process.pid))
        first = Path(f"/proc/{bwrap}/task/{bwrap}/children").read_text().split()[0]
        os.kill(int(first), signal.SIGTERM)

    def wait(self) -> int:
        return self.process.wait(TIMEOUT_SECONDS)


def assert_drains(agent: Container, sandfleet: Callable[..., list[str]]) -> None:
    """When it is stopped, a sandbox lives on until it is released, and the next agent takes claims again."""
    run(*sandfleet("sandbox", "create", "--id", "busy"))
    agent.terminate()
    until("the agent drains", lambda: "sandfleet/draining" in run(*sandfleet("worker", "list", "--json")))
    assert run(*sandfleet("sandbox", "exec", "busy", "--", "echo", "alive")) == "alive\n"
    run(*sandfleet("sandbox", "release", "busy"))
    assert agent.wait() == 0
    agent.start()
    assert run(*sandfleet("run", "--", "echo", "back")) == "back\n"
