"""Which files of the checkout .dockerignore lets into the image's build."""

import re
from pathlib import PurePosixPath

from lab import REPOSITORY

WILDCARDS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def rules() -> list[tuple[bool, re.Pattern[str]]]:
    """Whether each lets in, and what it matches. A rule for a folder holds for all in it."""
    lines = [line.strip() for line in (REPOSITORY / ".dockerignore").read_text().splitlines()]
    found = []
    for line in (line for line in lines if line and not line.startswith("#")):
        assert not set(line) & set("[\\"), f"this check cannot read the rule {line}"
        parts = re.split(r"(\*\*/|\*\*|\*|\?)", line.removeprefix("!").strip("/"))
        pattern = "".join(WILDCARDS.get(part) or re.escape(part) for part in parts)
        found.append((line.startswith("!"), re.compile(f"{pattern}(/.*)?")))
    return found


def let_in(paths: set[PurePosixPath]) -> set[PurePosixPath]:
    """The last rule that matches decides."""
    last_first = rules()[::-1]
    return {
        path
        for path in paths
        if next((lets_in for lets_in, pattern in last_first if pattern.fullmatch(str(path))), True)
    }
