"""The machines of sessions. `runc` and `runsc` need cgroup controllers, which other hosts do without."""

import contextlib
import os
import secrets
from pathlib import Path

from lab import Lab, Words, run, until

MOUNT = Path("/sys/fs/cgroup")
# With version 2, an agent keeps itself in this child of its cgroup.
AGENT_LEAF = "sandfleet-agent"
V1_CONTROLLERS = {"cpu", "cpuacct", "memory", "pids", "freezer"}


def memberships() -> dict[str, str]:
    """This process's cgroups, by the controllers of their hierarchies. That of version 2 has none."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {controllers: path for _, controllers, path in lines}


def v1_hierarchies() -> list[str]:
    return [names for names in memberships() if V1_CONTROLLERS & set(names.split(","))]


def delegate_own_cgroup() -> Path | None:
    """With version 2, this process moves into a child, so that its cgroup can pass the controllers on."""
    if v1_hierarchies():
        return None
    own = MOUNT / memberships()[""].lstrip("/")
    (own / "chaos").mkdir(exist_ok=True)
    (own / "chaos/cgroup.procs").write_text("0")
    (own / "cgroup.subtree_control").write_text("+cpu +memory +pids")
    return own


class Machine:
    """Its mounts and cgroups outlast its agent, so a process holds its mount namespace."""

    def __init__(self, lab: Lab, worker: str) -> None:
        self.cgroup = MOUNT / worker
        (self.cgroup / AGENT_LEAF).mkdir(parents=True)
        holder = lab.start(f"machine-{worker}", ["unshare", "--mount", "sleep", "infinity"])
        self.root = Path(f"/proc/{holder.pid}/root")
        self.enter = ["nsenter", f"--mount=/proc/{holder.pid}/ns/mnt", f"--wd={lab.folder}"]
        until("the machine has its mounts", lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "sleep\n")
        # Runs share these hierarchies.
        name = f"sandfleet-chaos-{secrets.token_hex(4)}"
        self.v1_cgroups = [MOUNT / names.split(",")[0] / name for names in v1_hierarchies()]
        if self.v1_cgroups:
            self.mount_v1()

    def mount_v1(self) -> None:
        run(*self.enter, "mount", "--types=tmpfs", "cgroups", MOUNT)
        # runc looks for every hierarchy, also those that the agent does not use.
        for names in filter(None, memberships()):
            for name in names.removeprefix("name=").split(","):
                self.seen(MOUNT / name).mkdir()
                run(*self.enter, "mount", "--types=cgroup", f"--options={names}", "cgroup", MOUNT / name)
        for cgroup in self.v1_cgroups:
            self.seen(cgroup).mkdir()

    def seen(self, path: Path) -> Path:
        """A path of the machine, from outside it."""
        return self.root / path.relative_to("/")

    def words_to_join(self) -> Words:
        """They go before a command."""
        cgroups = [self.cgroup / AGENT_LEAF, *map(self.seen, self.v1_cgroups)]
        script = "".join(f"echo 0 >{cgroup}/cgroup.procs && " for cgroup in cgroups)
        return ["sh", "-c", script + 'exec "$@"', "join", *self.enter]

    def cut_power(self) -> None:
        def is_empty() -> bool:
            (self.cgroup / "cgroup.kill").write_text("1")
            # With version 1, a frozen process dies only once it is thawed.
            for cgroup in self.v1_cgroups:
                for state in self.seen(cgroup).glob("**/freezer.state"):
                    with contextlib.suppress(OSError):
                        state.write_text("THAWED")
            return "populated 0" in (self.cgroup / "cgroup.events").read_text()

        until("the machine's processes are gone", is_empty)

    def remove(self) -> None:
        self.cut_power()
        for cgroup in self.v1_cgroups:
            for folder, _, _ in os.walk(self.seen(cgroup), topdown=False):
                os.rmdir(folder)
