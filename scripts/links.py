#!/usr/bin/env python3
"""Fail if a Markdown page names a file, a heading, a piece of code or a make target that does not exist."""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent


def prose(page: Path) -> str:
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchor(heading: str) -> str:
    """As GitHub makes it.

    >>> anchor("A sandbox's `own` lists, part-time")
    'a-sandboxs-own-lists-part-time'
    """
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def faults(page: Path) -> Iterator[str]:
    for label, link in re.findall(r"\[([^\[\]]*)\]\((?!https?:)([^) ]+)\)", prose(page)):
        name, _, heading = link.partition("#")
        file = page.parent / name if name else page
        if not file.exists():
            yield f"there is no {name}"
        elif heading and heading not in map(anchor, re.findall(r"^#+ (.*)", prose(file), flags=re.MULTILINE)):
            yield f"there is no heading {link}"
        # A label such as `Type::function` names something in the Rust file that it leads to.
        elif file.suffix == ".rs" and (item := re.fullmatch(r"`(?:\w+::)*(\w+)`", label)):
            if not re.search(rf"\b{item[1]}\b", f"{name} {file.read_text()}"):
                yield f"{name} has no {label}"
    targets = re.findall(r"^([\w-]+):", (REPOSITORY / "Makefile").read_text(), flags=re.MULTILINE)
    for target in re.findall(r"`make ([a-z][\w-]*)", page.read_text()):
        if target not in targets:
            yield f"the Makefile has no target {target}"


def main() -> None:
    pages = subprocess.check_output(["git", "ls-files", "*.md"], cwd=REPOSITORY, text=True).splitlines()
    if found := [f"{page}: {fault}" for page in pages for fault in faults(REPOSITORY / page)]:
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
