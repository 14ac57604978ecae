#!/usr/bin/env python3
"""Time `template build` of a Dockerfile, and then the same command with no change and with one late change.

The Dockerfile compiles a program in one stage, makes a virtual environment in another, and starts a server.
It needs no network. Prints a Markdown table, and exits 1 if a goal is missed. Needs root, runc and CRIU.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

from fleet import Fleet, one_worker
from harness import Report, program, run

MAX_REPEAT_SHARE = 0.1
REPEATS = 5
DOCKERFILE = """\
FROM base AS compiler
WORKDIR /src
COPY hello.c .
RUN cc -O2 -o hello hello.c

FROM base
RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
COPY --from=compiler /src/hello /usr/local/bin/
WORKDIR /app
COPY index.html .
"""
PROGRAM = '#include <stdio.h>\nint main(void) { puts("hello"); }\n'
START = "python3 -m http.server 8000"
READY = "curl -fs 127.0.0.1:8000"


def build(ours: Fleet, context: Path) -> float:
    began = time.monotonic()
    ours.cli("template", "build", "app", context, "--start", START, "--ready", READY, "--json")
    return time.monotonic() - began


def served(ours: Fleet) -> str:
    """What a new sandbox of the template says."""
    name = ours.call("POST", "sandboxes", {"template": "app"})["id"]
    answer = ours.call("POST", f"sandboxes/{name}/exec", {"command": ["sh", "-c", f"hello; {READY}"]})
    ours.call("DELETE", f"sandboxes/{name}")
    return str(answer["stdout"])


def measure(sandfleet: Path, base: Path, scratch: Path, on_three_nodes: bool) -> bool:
    report, context = Report(), scratch / "context"
    context.mkdir()
    for name, text in {"Dockerfile": DOCKERFILE, "hello.c": PROGRAM, "index.html": "one"}.items():
        (context / name).write_text(text)
    with one_worker(sandfleet, scratch / "fleet", "runc", on_three_nodes) as ours:
        ours.cli("template", "add", "base", "--image", base)
        # The worker unpacks the base now, so that the first build is not charged for that.
        ours.cli("run", "--template", "base", "--", "true")
        first = build(ours, context)
        index = ours.index()
        repeats = [build(ours, context) for _ in range(REPEATS)]
        claims = len(ours.events(index, "SandboxClaimed"))
        before = served(ours)
        (context / "index.html").write_text("two")
        changed = build(ours, context)
        if [before, served(ours)] != ["hello\none", "hello\ntwo"]:
            raise RuntimeError("a sandbox of the template does not serve what was built")

    share = max(repeats) / first
    report.add("First build", f"{first:.2f} s")
    report.add("With no change", f"{statistics.median(repeats) * 1000:.0f} ms, and {claims} sandboxes")
    goal = f"under {MAX_REPEAT_SHARE:.0%}"
    report.add(f"Slowest of {REPEATS} repeats, of the first", f"{share:.1%}", goal, share < MAX_REPEAT_SHARE)
    report.add("With its last file changed", f"{changed:.2f} s")
    report.figures.update(first_s=first, repeats_s=repeats, changed_s=changed)
    return report.show()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sandfleet", type=program)
    parser.add_argument("base", type=Path, help="the root folder that `make base-template` makes")
    parser.add_argument("--three-nodes", action="store_true", help="on a NATS cluster")
    options = parser.parse_args()
    base = options.base.resolve()
    return run(
        options.sandfleet, lambda scratch: measure(options.sandfleet, base, scratch, options.three_nodes)
    )


if __name__ == "__main__":
    sys.exit(main())
