"""The image's build gets every file that cargo reads, and no secret."""

import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from context import let_in
from lab import REPOSITORY, Lab

CARGOS_OWN = ["Cargo.toml", "Cargo.lock", ".cargo/config.toml", "rust-toolchain", "rust-toolchain.toml"]
# Where a path is put together, this is its start, and so a folder.
NAMED_FILE = re.compile(r'(?:include(?:_str|_bytes)?!\(\s*(?:concat!\(\s*)?|#\[path = )"([^"]+)"')
PRIVATE = [
    "cluster/authority.json",
    "deploy/cluster/admin.env",
    ".env",
    ".git/config",
    "target/debug/sandfleet",
]


def paths_in(table: Any) -> Iterator[str]:
    """Of a manifest's targets and dependencies."""
    for key, value in table.items() if isinstance(table, dict) else enumerate(table):
        if key in ("path", "build") and isinstance(value, str):
            yield value
        elif isinstance(value, dict | list):
            yield from paths_in(value)


def files_at(path: Path) -> set[Path]:
    path = Path(os.path.normpath(path))
    return {file for file in [path, *path.rglob("*")] if file.is_file()}


def needed() -> set[Path]:
    workspace = tomllib.loads((REPOSITORY / "Cargo.toml").read_text())["workspace"]

    def folders(key: str) -> set[Path]:
        return {
            folder for pattern in workspace[key] for folder in REPOSITORY.glob(pattern) if folder.is_dir()
        }

    files = {file for name in CARGOS_OWN for file in files_at(REPOSITORY / name)}
    built = folders("default-members") - folders("exclude")
    for crate in (folders("members") - folders("exclude")) | {REPOSITORY}:
        manifest = crate / "Cargo.toml"
        for path in (crate / path for path in paths_in(tomllib.loads(manifest.read_text()))):
            files |= files_at(path / "Cargo.toml" if path.is_dir() else path)
        files |= {manifest} | files_at(crate / "src")
        if crate in built:
            # A build script may read any file beside it.
            files |= {file for file in crate.iterdir() if file.is_file()}
            for source in crate.glob("src/**/*.rs"):
                for name in NAMED_FILE.findall(source.read_text()):
                    files |= files_at(source.parent / name)
    return files


def check(_: Lab) -> None:
    wanted = {PurePosixPath(file.relative_to(REPOSITORY)) for file in needed()}
    assert PurePosixPath("deploy/nats.conf") in wanted, "the search for included files finds none"
    missing = sorted(map(str, wanted - let_in(wanted)))
    assert not missing, f"cargo reads these, so add them to .dockerignore with a `!`: {missing}"
    assert not let_in(set(map(PurePosixPath, PRIVATE))), ".dockerignore lets secrets or builds in"
