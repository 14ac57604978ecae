#!/usr/bin/env python3
"""Measure resumes, moves and second pauses, beside the runtime's own checkpoint and restore.

Prints a Markdown table, and exits 1 if a goal is missed. Needs root, openssl and /usr/bin/python3,
and on PATH runsc, runc and a CRIU that works.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fleet import Fleet, fleet, three_nodes, warnings
from harness import Report, program, run, say, wait_until

MIB = 1 << 20
# A virtual machine gives memory back to its host about 2 s after it is freed, and is slow to get it again.
# So each timed step waits, and neither side gains from what the last step has freed.
SETTLE_S = 3
# It holds random bytes, and answers each word in the file `ask` in the file `told`.
HOLDER = """
import mmap, os, random, sys, time, zlib
size, page = int(sys.argv[1]) << 20, 4096
memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
pages = range(0, size, page)
def change(starts, length=page):
    for start in starts:
        memory[start:start + length] = os.urandom(length)
    return zlib.crc32(memory)
actions = {
    "fill": lambda: change(range(0, size, 1 << 16), 1 << 16),
    "contiguous": lambda: change(pages[len(pages) // 2:][:len(pages) // 20]),
    "scattered": lambda: change(random.sample(pages, len(pages) // 20)),
    "sum": lambda: zlib.crc32(memory),
    "stall": lambda: stall,
}
os.chdir(sys.argv[2])
stall, last = 0, time.time()
while True:
    time.sleep(0.01)
    now = time.time()
    stall, last = max(stall, now - last), now
    if os.path.exists("ask") and (word := open("ask").read().strip()):
        os.remove("ask")
        with open("answer", "w") as answer:
            print(actions[word](), file=answer)
        os.rename("answer", "told")
        stall, last = 0, time.time()
"""
ASK = "cd /tmp; echo $0 > ask; until [ -e told ]; do sleep 0.05; done; cat told; rm told"


def timed(work: Callable[[], object]) -> float:
    time.sleep(SETTLE_S)
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def cipher_bytes_per_second() -> float:
    """Of AES-256-GCM on one core."""
    speed = ["openssl", "speed", "-mr", "-seconds", "1", "-bytes", "16384", "-evp", "aes-256-gcm"]
    lines = subprocess.run(speed, check=True, capture_output=True, text=True).stdout.splitlines()
    return float(next(line for line in lines if line.startswith("+F:")).split(":")[-1])


class Bare:
    """The holder under the runtime alone, with no user namespace, limits or disk of its own."""

    def __init__(self, driver: str, mib: int, folder: Path) -> None:
        self.driver, self.folder, self.id = driver, folder, f"bare-{os.getpid()}"
        self.images = folder / "images"
        for name in "root/usr", "root/proc", "root/dev", "root/sys", "root/out", "out":
            (folder / name).mkdir(parents=True)
        for name in "bin", "lib", "lib64":
            (folder / "root" / name).symlink_to(f"usr/{name}")
        (folder / "criu.conf").write_text("network-lock nftables\n")
        subprocess.run(["runc", "spec", "--bundle", folder], check=True)
        config = json.loads((folder / "config.json").read_text())
        config["root"] = {"path": "root"}
        config["annotations"] = {"org.criu.config": str(folder / "criu.conf")}
        config["process"] |= {"terminal": False, "args": ["/usr/bin/python3", "-c", HOLDER, str(mib), "/out"]}
        config["mounts"] = [mount for mount in config["mounts"] if mount["type"] != "cgroup"] + [
            {"destination": "/usr", "type": "bind", "source": "/usr", "options": ["bind", "ro"]},
            {"destination": "/out", "type": "bind", "source": str(folder / "out"), "options": ["bind"]},
        ]
        (folder / "config.json").write_text(json.dumps(config))

    def call(self, *words: object) -> None:
        flags = ["--network=none", "--ignore-cgroups"] if self.driver == "runsc" else []
        log = self.folder / "log"
        command = [self.driver, "--root", self.folder / "state", "--log", log, *flags, *words, self.id]
        null = subprocess.DEVNULL
        if subprocess.call(list(map(str, command)), stdin=null, stdout=null, stderr=null):
            raise RuntimeError(f"{self.driver} {words[0]} failed: {log.read_text()[-500:]}")

    def ask(self, word: str) -> str:
        told = self.folder / "out/told"
        told.with_name("ask").write_text(word)
        wait_until("the bare sandbox to answer", told.exists)
        answer = told.read_text()
        told.unlink()
        return answer

    def remove(self) -> None:
        with contextlib.suppress(RuntimeError):  # runc removes it at a checkpoint
            self.call("delete", "--force")

    def round(self, seconds: dict[str, list[float]]) -> None:
        before = self.ask("sum")
        self.images.mkdir()
        flags = ["--compression=none"] if self.driver == "runsc" else []
        seconds["checkpoint"].append(
            timed(lambda: self.call("checkpoint", "--image-path", self.images, *flags))
        )
        self.remove()
        restore = ["restore", "--detach", "--image-path", self.images, "--bundle", self.folder]
        seconds["restore"].append(timed(lambda: self.call(*restore)))
        if self.ask("sum") != before:
            raise RuntimeError("the bare runtime has not kept the memory")
        shutil.rmtree(self.images)


class Ours:
    """The holder in a sandbox of a pool that has two workers."""

    def __init__(self, region: Fleet, driver: str, mib: int) -> None:
        self.region, self.driver = region, driver
        command = ["/usr/bin/python3", "-c", HOLDER, str(mib), "/tmp"]
        claim = {"pool": driver, "command": command, "memory_mib": mib + 512, "cpu_millis": 2000}
        self.path = "sandboxes/" + region.call("POST", "sandboxes", claim | {"ttl_seconds": 900})["id"]

    def post(self, route: str, body: object) -> Any:
        return self.region.call("POST", f"{self.path}/{route}", body)

    def ask(self, word: str) -> str:
        return str(self.post("exec", {"command": ["sh", "-c", ASK, word]})["stdout"])

    def parts(self) -> dict[str, int]:
        blobs = self.region.call("GET", "blobs")["items"]
        return {blob["digest"]: blob["bytes"] for blob in blobs if blob["kind"] == "checkpoint"}

    def hibernate(self) -> int:
        """Gives the bytes that were stored."""
        before = self.parts()
        status = self.post("pause?wait=hibernated&timeout=2m", {})["status"]
        if status["saved"] != "memory":
            raise RuntimeError(f"the memory was not saved: {status}")
        return sum(size for digest, size in self.parts().items() if digest not in before)

    def resume(self) -> None:
        self.post("resume?timeout=2m", {"ttl_seconds": 900})
        if self.post("exec", {"command": ["/bin/echo", "ready"]})["stdout"] != "ready\n":
            raise RuntimeError("the command's output is wrong")

    def second_pauses(self) -> dict[str, float]:
        """What each stores, as a share of the first."""
        self.ask("fill")
        first = self.hibernate()
        shares = {}
        for change in "contiguous", "scattered":
            self.resume()
            self.ask(change)
            shares[change] = self.hibernate() / first
        self.resume()
        return shares

    def round(self, seconds: dict[str, list[float]]) -> None:
        # All is new, so that the move has no earlier checkpoint to gain from.
        before = self.ask("fill")
        seconds["whole move"].append(timed(lambda: self.post("move?timeout=2m", {})))
        seconds["move"].append(float(self.ask("stall")))
        self.hibernate()
        seconds["cached"].append(timed(self.resume))
        self.hibernate()
        for chunk in self.region.data.glob(f"{self.driver}-*/chunks/parts/*/*"):
            chunk.unlink()
        seconds["cold"].append(timed(self.resume))
        if self.ask("sum") != before:
            raise RuntimeError("the memory was not kept")


@contextlib.contextmanager
def workers(region: Fleet, driver: str) -> Iterator[None]:
    names = [f"{driver}-{number}" for number in (1, 2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            options = ["--id", name, "--pool", driver, "--driver", driver, "--data", region.data / name]
            stack.enter_context(region.daemon("agent", *options, "--cpu-millis", 4000))
        wait_until("the workers to be ready", lambda: set(names) <= region.held().keys())
        try:
            yield
        finally:
            # Sandboxes outlive their agent, so it must remove them before it stops.
            region.call("DELETE", f"sandboxes?pool={driver}")
            wait_until("the sandboxes to go", lambda: not any(region.data.glob(f"{driver}-*/sandboxes/*")))


def compare(report: Report, region: Fleet, bare: Bare, mib: int, rounds: int) -> None:
    name = f"{bare.driver}, {mib} MiB"
    ours = Ours(region, bare.driver, mib)
    seconds = defaultdict[str, list[float]](list)
    try:
        for change, share in ours.second_pauses().items():
            report.add(f"{name}: a second pause, 5% {change}", f"{share:.1%}", "at most 15%", share <= 0.15)
        bare.call("run", "--detach", "--bundle", bare.folder)
        bare.ask("fill")
        # They take turns, to share any noise.
        for _ in range(rounds):
            bare.round(seconds)
            ours.round(seconds)
    finally:
        bare.remove()
        region.call("DELETE", ours.path)
    report.figures[name] = seconds
    median = {step: statistics.median(samples) for step, samples in seconds.items()}
    cipher = mib * MIB / cipher_bytes_per_second()
    save, restore = median["checkpoint"] + cipher, median["restore"] + cipher
    report.add(f"{name}: bare, with the cipher", f"checkpoint {save:.2f} s, restore {restore:.2f} s")
    report.add(f"{name}: a whole move", f"{median['whole move']:.2f} s")
    for step, measure, base, goal in [
        ("cached", "resume, chunks cached", restore, 1.5),
        ("cold", "resume, no chunk cached", restore, 3),
        ("move", "the stall of a move", save + restore, 2),
    ]:
        times = median[step] / base
        result = f"{median[step]:.2f} s, {times:.2f} times"
        report.add(f"{name}: {measure}", result, f"at most {goal} times", times <= goal)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sandfleet", type=program)
    parser.add_argument("--three-nodes", action="store_true", help="on a NATS cluster")
    parser.add_argument("--driver", choices=["runc", "runsc"], action="append")
    parser.add_argument("--mib", type=int, action="append")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    drivers = args.driver or ["runc", "runsc"]
    if os.geteuid() != 0 or not all(map(shutil.which, ["openssl", "runc", *drivers])):
        parser.error("it needs root, and openssl and the runtimes on PATH")

    def measure(scratch: Path) -> bool:
        report = Report()
        data = scratch / "fleet"
        starting = (
            three_nodes(args.sandfleet, data) if args.three_nodes else fleet(args.sandfleet, data, "runc", 0)
        )
        with starting as region:
            for driver in drivers:
                with workers(region, driver):
                    for mib in args.mib or [64, 512]:
                        with report.part(f"{driver}, {mib} MiB"):
                            bare = Bare(driver, mib, scratch / f"bare-{driver}-{mib}")
                            compare(report, region, bare, mib, args.rounds)
            for line in warnings(region):
                say(line)
        return report.show()

    return run(args.sandfleet, measure)


if __name__ == "__main__":
    sys.exit(main())
