"""What the benchmarks share: child processes, a scratch folder, and a report of figures beside goals."""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

# What was measured, the figure, the goal if it has one, and whether that is met.
Row = tuple[str, str, str, bool]
WAIT_TIMEOUT_S = 300


def say(message: str) -> None:
    print(f"{Path(sys.argv[0]).stem}: {message}", file=sys.stderr)


def wait_until(what: str, done: Callable[[], bool], pause: float = 0.05) -> None:
    deadline = time.monotonic() + WAIT_TIMEOUT_S
    while not done():
        if time.monotonic() > deadline:
            raise RuntimeError(f"waited {WAIT_TIMEOUT_S} s for {what}")
        time.sleep(pause)


@contextlib.contextmanager
def started(*command: object, **streams: Any) -> Iterator[subprocess.Popen[str]]:
    # In a group of its own, a child gets our one SIGINT and not the terminal's too, so it can clean up.
    words = [str(word) for word in command]
    with subprocess.Popen(words, stdin=subprocess.DEVNULL, text=True, process_group=0, **streams) as child:
        try:
            yield child
        finally:
            child.send_signal(signal.SIGINT)
            try:
                child.wait(30)
            except subprocess.TimeoutExpired:
                os.killpg(child.pid, signal.SIGKILL)


def output(*command: object, env: dict[str, str] | None = None) -> str:
    with started(*command, stdout=subprocess.PIPE, env=env) as child:
        text, _ = child.communicate()
    if child.returncode:
        raise RuntimeError(f"{command[0]} {command[1]} exited with {child.returncode}")
    return text


def memory_mib(pid: int, field: str = "VmRSS", file: str = "status") -> float:
    """VmRSS is what a process holds now, and VmHWM the most that it ever has."""
    found = re.search(rf"^{field}:\s+(\d+)", Path(f"/proc/{pid}/{file}").read_text(), re.MULTILINE)
    if not found:
        raise RuntimeError(f"process {pid} has exited")
    return int(found[1]) / 1024


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


class Report:
    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.figures: dict[str, Any] = {}

    def add(self, measure: str, result: str, goal: str = "", is_met: bool = True) -> None:
        say(f"{measure}: {result}")
        self.rows.append((measure, result, goal, is_met))

    @contextlib.contextmanager
    def part(self, name: str) -> Iterator[None]:
        """A part that breaks counts as a missed goal, and the others are still measured."""
        try:
            yield
        except (OSError, RuntimeError) as error:
            self.add(name, f"could not be measured: {error}", "a figure", False)

    def show(self) -> bool:
        """Prints a Markdown table and a line of JSON, and says whether every goal is met."""
        cells = [[*row[:3], ("yes" if row[3] else "NO") if row[2] else ""] for row in self.rows]
        print(table(["Measure", "Result", "Goal", "Met"], cells), end="\n\n")
        rows = [dict(zip(("measure", "result", "goal", "met"), row, strict=True)) for row in self.rows]
        print(json.dumps({"rows": rows, "figures": self.figures}))
        return all(is_met for *_, is_met in self.rows)


def run(sandfleet: Path, measure: Callable[[Path], bool]) -> int:
    """Gives `measure` a scratch folder. The exit status is 1 if a goal is missed, and 2 if it breaks."""
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)  # unwinds, which stops the children
    # A variable such as SANDFLEET_URL would turn the load on a real fleet.
    for name in list(os.environ):
        if name.startswith("SANDFLEET_") and name != "SANDFLEET_NATS_SERVER":
            del os.environ[name]
    try:
        # Not in /tmp, which may be in memory, where fsync costs nothing.
        with tempfile.TemporaryDirectory(prefix="bench-", dir=sandfleet.parent) as scratch:
            # Every system then writes to the same disk, and commands find only our fleets.
            os.environ.update(TMPDIR=scratch, XDG_STATE_HOME=scratch)
            return 0 if measure(Path(scratch)) else 1
    except (OSError, RuntimeError, subprocess.CalledProcessError) as error:
        say(str(error))
        return 2
    except KeyboardInterrupt:
        return 130


def program(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file: run `make build`")
    return Path(text).resolve()
