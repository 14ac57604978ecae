#!/usr/bin/env python3
"""Build and run every test, and keep the cores busy meanwhile. It needs root. `make test` runs it.

The system tests mostly wait, but fail if they get no core for long. The tests in virtual time are the
opposite, so they run beside those, on whatever time is left.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
CARGO_TEST = ["cargo", "test", "--workspace", "--locked"]
# The test programs that no delay can fail.
IN_VIRTUAL_TIME = {"fleet", "mutations", "sandfleet-simulation"}
SYSTEM = "system"


@dataclass(frozen=True)
class Job:
    name: str
    command: Sequence[str]
    folder: Path = REPOSITORY


def yield_to_all() -> None:
    """Linux may share the cores among sessions first, and only then among the processes of each."""
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    with contextlib.suppress(OSError):
        Path("/proc/self/autogroup").write_text("19")


class Background:
    """A job whose output is held back until it is waited for."""

    def __init__(self, job: Job, cleanup: contextlib.ExitStack, is_idle: bool) -> None:
        self.name = job.name
        self.output = cleanup.enter_context(tempfile.TemporaryFile())
        self.process = subprocess.Popen(
            job.command,
            cwd=job.folder,
            stdin=subprocess.DEVNULL,
            stdout=self.output,
            stderr=self.output,
            start_new_session=True,
            preexec_fn=yield_to_all if is_idle else None,
        )
        cleanup.callback(self.stop)

    def stop(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGTERM)

    def passes(self) -> bool:
        announce(self.name)
        self.process.wait()
        self.output.seek(0)
        shutil.copyfileobj(self.output, sys.stdout.buffer)
        return self.process.returncode == 0


def announce(what: str, began: float = time.monotonic()) -> None:
    print(f"\n[{time.monotonic() - began:.0f} s] {what}", flush=True)


def passes(job: Job) -> bool:
    announce(job.name)
    return subprocess.run(job.command, cwd=job.folder, check=False).returncode == 0


def build() -> list[Job]:
    """Gives every test program. They are run without cargo, which would wait for any other cargo to end."""
    announce("build")
    command = [*CARGO_TEST, "--no-run", "--message-format=json-render-diagnostics"]
    built = subprocess.run(command, cwd=REPOSITORY, stdout=subprocess.PIPE, check=False)
    if built.returncode != 0:
        sys.exit("the tests do not compile")
    return [
        Job(message["target"]["name"], [message["executable"]], Path(message["manifest_path"]).parent)
        for message in map(json.loads, built.stdout.splitlines())
        if message.get("executable") and message["profile"]["test"]
    ]


def run_all(meanwhile: list[str], cleanup: contextlib.ExitStack) -> list[str]:
    """Gives the names of the jobs that have failed."""
    downloads = Background(Job("downloads", ["make", "test-tools"]), cleanup, is_idle=False)
    programs = build()
    idle = [Background(job, cleanup, is_idle=True) for job in programs if job.name in IN_VIRTUAL_TIME]
    if not (downloads.passes() and passes(Job("the last release", ["scripts/setup.sh", "release"]))):
        return ["the set-up"]
    others = [Job("doc tests", [*CARGO_TEST, "--doc"]), *(Job(name, ["make", name]) for name in meanwhile)]
    idle = [Background(job, cleanup, is_idle=True) for job in others] + idle

    [system] = [job for job in programs if job.name == SYSTEM]
    threads = os.environ.get("RUST_TEST_THREADS") or len(os.sched_getaffinity(0)) + 1
    in_real_time = [
        *(job for job in programs if job.name not in {SYSTEM, *IN_VIRTUAL_TIME}),
        Job(SYSTEM, [*system.command, f"--test-threads={threads}"], system.folder),
        Job("dashboard", ["npm", "--prefix", "tests/ui", "test"]),
    ]
    failed = [job.name for job in in_real_time if not passes(job)]
    return failed + [job.name for job in idle if not job.passes()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("meanwhile", nargs="*", help="targets of make that are to use the spare time too")
    options = parser.parse_args()
    if os.geteuid() != 0:
        parser.error("it runs real sandboxes: run it as root, or run `make test-quick`")
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    with contextlib.ExitStack() as cleanup:
        failed = run_all(options.meanwhile, cleanup)
    announce(f"FAILED: {', '.join(failed)}" if failed else "all has passed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
