#!/usr/bin/env python3
"""The Rust libraries that sandfleet depends on.

check    Fail if one has a licence that is not allowed, or is declared and not used.
notices  Print the licences of those that are linked into sandfleet, each text once.
"""

import json
import re
import subprocess
import sys
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Each asks no more of whoever ships sandfleet than to pass on its notice.
ALLOWED = {"Apache-2.0", "BSD-2-Clause", "BSD-3-Clause", "ISC", "MIT", "Unicode-3.0", "Zlib"}
ALLOWED.add("Apache-2.0 WITH LLVM-exception")
NOTICE_FILES = ("license", "licence", "copying", "copyright", "notice")
# The kinds of target that each kind of dependency is for.
TARGETS = {None: {"lib", "bin"}, "build": {"custom-build"}, "dev": {"lib", "bin", "test", "example", "bench"}}

Json = dict[str, Any]


def cargo(*words: str) -> str:
    return subprocess.run(["cargo", *words, "--locked"], stdout=subprocess.PIPE, text=True, check=True).stdout


def is_allowed(expression: str) -> bool:
    """Whether an SPDX expression can be met with allowed licences alone.

    >>> [is_allowed(text) for text in ["MIT/Unlicense", "GPL-3.0 OR MIT", "(MIT OR GPL-3.0) AND ISC"]]
    [True, True, True]
    >>> [is_allowed(text) for text in ["", "GPL-3.0", "MIT AND GPL-3.0", "(MIT OR ISC) AND MPL-2.0"]]
    [False, False, False, False]
    """
    if inner := re.search(r"\(([^()]*)\)", expression):
        return is_allowed(expression.replace(inner[0], "MIT" if is_allowed(inner[1]) else "none"))
    choices = re.split(r" OR |/", expression)
    return any(all(name.strip() in ALLOWED for name in choice.split(" AND ")) for choice in choices)


def is_used(dependency: str, source: str) -> bool:
    """Whether Rust code names the library, outside comments.

    >>> [is_used("a-b", code) for code in ["a_b::f()", "use a_b;", '#[serde(with = "a_b")]']]
    [True, True, True]
    >>> [is_used("a-b", code) for code in ["// a_b::f()", "not_a_b::f()", "crate::a_b::f()"]]
    [False, False, False]
    """
    name = dependency.replace("-", "_")
    code = re.sub(r"^\s*//.*", "", source, flags=re.MULTILINE)
    return bool(re.search(rf'(?<!\w::)\b{name}::|\buse {name}\b|with = "{name}"', code))


def source_of(package: Json, kinds: set[str]) -> str:
    files: set[Path] = set()
    for target in package["targets"]:
        if kinds.intersection(target["kind"]):
            root = Path(target["src_path"])
            files.update([root] if root.name == "build.rs" else root.parent.rglob("*.rs"))
            for elsewhere in re.findall(r'^#\[path = "(.*)"\]', root.read_text(), flags=re.MULTILINE):
                files.update((root.parent / elsewhere).parent.rglob("*.rs"))
    return "\n".join(file.read_text() for file in files)


def faults(metadata: Json) -> Iterator[str]:
    manifest = tomllib.loads(Path(metadata["workspace_root"], "Cargo.toml").read_text())
    spare = set(manifest["workspace"]["dependencies"])
    for package in metadata["packages"]:
        name, licence = package["name"], package["license"] or "none"
        if not is_allowed(licence):
            yield f"{name} has the licence {licence}: replace it, or judge the licence and add it to ALLOWED"
        if package["id"] in metadata["workspace_members"]:
            sources = {kind: source_of(package, targets) for kind, targets in TARGETS.items()}
            for dependency in package["dependencies"]:
                wanted = dependency["rename"] or dependency["name"]
                spare.discard(wanted)
                if not is_used(wanted, sources[dependency["kind"]]):
                    yield f"{name} does not use {wanted}: remove it from {package['manifest_path']}"
    for name in sorted(spare):
        yield f"no crate depends on {name}: remove it from [workspace.dependencies]"


def print_notices(metadata: Json) -> None:
    linked = set(cargo("tree", "-p", "sandfleet", "-e", "normal", "--prefix", "none").splitlines())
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


def main() -> None:
    if sys.argv[1:] not in (["check"], ["notices"]):
        sys.exit(__doc__)
    metadata = json.loads(cargo("metadata", "--format-version", "1", "--filter-platform", "host-tuple"))
    if sys.argv[1] == "notices":
        print_notices(metadata)
    elif found := list(faults(metadata)):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
