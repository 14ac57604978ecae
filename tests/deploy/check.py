#!/usr/bin/env python3
"""Check the packages and the files of deploy/. It needs root. `make check-deploy` and `check-dist` run it.

Each check runs in namespaces of its own, so it reaches no network, and leaves no process or mount behind.
"""

import argparse
import importlib
import os
import sys
import tempfile
import time
from pathlib import Path

import lab

CHECKS = sorted(path.stem.removeprefix("check_") for path in Path(__file__).parent.glob("check_*.py"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="+", choices=CHECKS)
    parser.add_argument("--sandfleet", type=Path, required=True, help="the binary")
    parser.add_argument("--dist", type=Path, default=lab.REPOSITORY / "target/dist", help="the packages")
    parser.add_argument(
        "--previous", type=Path, default=Path(), help="the last release's binary, for `upgrade`"
    )
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if os.geteuid() != 0:
        parser.error("it makes network namespaces and mounts: run it as root")
    if not os.access(options.sandfleet, os.X_OK):
        parser.error(f"{options.sandfleet} is not a program: build it first")
    sandfleet, dist, previous = (
        path.resolve() for path in (options.sandfleet, options.dist, options.previous)
    )
    if options.inside:
        with lab.Lab(options.inside, sandfleet, dist, previous) as inside:
            importlib.import_module(f"check_{options.checks[0]}").check(inside)
        return 0

    # Under version 2 only the root, which may have processes too, is sure to pass on its controllers.
    root = Path("/sys/fs/cgroup")
    parent = root if (root / "cgroup.controllers").exists() else None
    failed = []
    for name in options.checks:
        began = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="sandfleet-check-") as folder:
            again = [sys.executable, __file__, name, f"--sandfleet={sandfleet}", f"--dist={dist}"]
            has_passed = lab.run_isolated([*again, f"--previous={previous}", f"--inside={folder}"], parent)
        print(f"{name}: {'ok' if has_passed else 'FAILED'} in {time.monotonic() - began:.0f} s", flush=True)
        failed += [] if has_passed else [name]
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
