#!/usr/bin/env python3
"""Print the licences of the libraries that are linked into sandfleet, each text once."""

import json
import subprocess
from collections import defaultdict
from pathlib import Path

NOTICE_FILES = ("license", "licence", "copying", "copyright", "notice")


def cargo(*words: str) -> str:
    return subprocess.run(["cargo", *words, "--locked"], stdout=subprocess.PIPE, text=True, check=True).stdout


def main() -> None:
    linked = set(cargo("tree", "-p", "sandfleet", "-e", "normal", "--prefix", "none").splitlines())
    metadata = json.loads(cargo("metadata", "--format-version", "1", "--filter-platform", "host-tuple"))
    users = defaultdict(list)
    for package in metadata["packages"]:
        if (name := f"{package['name']} v{package['version']}") in linked:
            files = sorted(Path(package["manifest_path"]).parent.iterdir())
            notices = [
                file for file in files if file.is_file() and file.name.lower().startswith(NOTICE_FILES)
            ]
            for text in [file.read_text(errors="replace") for file in notices] or [package["license"]]:
                users[text.strip()].append(name)
    for text, names in users.items():
        print("=" * 79, *names, "", text, "", sep="\n")


if __name__ == "__main__":
    main()
