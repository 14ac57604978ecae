#!/usr/bin/env python3
"""Refuses a catch-all arm in a match on events or phases, so that the compiler asks for each new one."""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SUBJECT = re.compile(
    r"\b((Region|Operator|Pool|Worker|Sandbox)Change|\w*Phase)::[A-Z]|\bEvent::(Region|Operator|Pool|Worker|Sandbox)\b"
)
CATCH_ALL = re.compile(r"\(?(_|\.\.)(, (_|\.\.))*\)? =>")


def depth(line: str) -> int:
    return len(line) - len(line.lstrip())


def catch_alls(source: str) -> Iterator[int]:
    """The numbers of their lines. The source must be as rustfmt leaves it.

    >>> list(catch_alls("match change {\\n    PoolChange::RollStarted {} => 1,\\n    _ => 2,\\n}"))
    [3]
    >>> list(catch_alls("match count {\\n    0 => PoolChange::RollStarted {},\\n    _ => other,\\n}"))
    []
    """
    lines = source.partition("#[cfg(test)]\nmod tests")[0].splitlines()
    for number, line in enumerate(lines):
        if not CATCH_ALL.match(line.lstrip()):
            continue
        for earlier in reversed(lines[:number]):
            if earlier.strip() and depth(earlier) < depth(line):
                break
            is_pattern = depth(earlier) == depth(line) or earlier.lstrip().startswith("|")
            if is_pattern and SUBJECT.search(earlier.partition("=>")[0]):
                yield number + 1
                break


def main() -> None:
    listing = ["git", "ls-files", "actors/*.rs", "bus/*.rs", "events/*.rs", "services/*.rs", ":!actors/tests"]
    paths = subprocess.check_output(listing, cwd=ROOT, text=True).splitlines()
    found = [f"{path}:{line}" for path in paths for line in catch_alls((ROOT / path).read_text())]
    if found:
        sys.exit("name each event or phase in place of the `_` arm at:\n" + "\n".join(found))


if __name__ == "__main__":
    main()
