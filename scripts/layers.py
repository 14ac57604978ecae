#!/usr/bin/env python3
"""Check that imports run one way: between the crates, and between the modules of each.

    scripts/layers.py [CRATE | FOLDER | FILE]...

With arguments, it reports only what involves one of them.

A file imports another if it names an item that the other defines, by `use` or by a path in its code, through
any number of re-exports. `mod x;`, a re-export that the file does not use, and `#[cfg(test)]` code import
nothing. A method call names no path, so it is not seen.
"""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# The crates that each crate may depend on, without the prefix `sandfleet-`. Tests may use any.
LAYERS = {
    "events": "",
    "model": "events",
    "actors": "events model",
    "bus": "events",
    # The data plane, and the formats that both of its ends read.
    "blobs": "events bus",
    "checkpoints": "events",
    "guest-protocol": "events",
    "images": "events",
    "telemetry": "events",
    # The edges, none of which knows another.
    "server": "events model actors bus blobs checkpoints guest-protocol images telemetry",
    "agent": "events bus blobs checkpoints guest-protocol images telemetry",
    "guest": "events guest-protocol",
    "executor": "events bus",
    "kubernetes": "events bus guest-protocol",
    "expander": "events model actors",
    "replay": "events model actors",
    # The command line joins them all, as do the fuzzer and the simulation.
    "sandfleet": "*",
    "fuzz": "*",
    "simulation": "*",
}
NETWORK = {"async-nats", "axum", "h2", "http", "hyper", "object_store", "reqwest", "tonic", "ureq"}
# The libraries that a crate may not reach, even through others.
BANNED = {"events": NETWORK | {"actix", "tokio"}, "model": NETWORK | {"actix"}, "actors": NETWORK}
# The only features that a crate may ask of a library. The model has channels, and no clock or task.
FEATURES = {("model", "tokio"): {"sync"}}

TOKEN = re.compile(
    r"""//[^\n]* | /\*.*?\*/
    | [bc]?r(\#*)".*?"\1 | [bc]?"(?:\\.|[^"\\])*" | b?'(?:\\.[^']*|[^'\\])' | '\w+
    | (?:r\#)?\w+ | :: | \.\.=? | \S""",
    re.VERBOSE | re.DOTALL,
)
DEFINERS = {"const", "enum", "fn", "static", "struct", "trait", "type", "union"}
DEPTH = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}
NAMES_SHOWN = 6

Json = dict[str, Any]
RustPath = tuple[str, ...]
# For each importer and each thing that it imports, the names that make the import.
Graph = dict[Path, dict[Path, set[str]]]


def path_to(goal: Callable[[Any], bool], start: Any, edges: Callable[[Any], Any]) -> list[Any]:
    """The shortest way of at least one step from `start` to a goal, or an empty list.

    >>> edges = {1: [2, 3], 2: [3], 3: [1], 4: [1]}
    >>> path_to(lambda node: node == 1, 1, edges.get), path_to(lambda node: node == 4, 4, edges.get)
    ([1, 3, 1], [])
    """
    ways, seen = deque([[start]]), {start}
    while ways:
        way = ways.popleft()
        for node in sorted(edges(way[-1])):
            if goal(node):
                return [*way, node]
            if node not in seen:
                seen.add(node)
                ways.append([*way, node])
    return []


def layer_faults(crate: str, dependencies: dict[str, set[str]]) -> Iterator[str]:
    """What is wrong with the dependencies of one crate.

    >>> uses = {"sandfleet-model": {"sandfleet-bus", "x"}, "sandfleet-bus": set(), "x": {"actix"}}
    >>> for fault in layer_faults("sandfleet-model", uses | {"actix": set()}): print(fault)
    sandfleet-model may not depend on sandfleet-bus: move what they share to a lower layer
    sandfleet-model may not reach actix: sandfleet-model -> x -> actix
    >>> list(layer_faults("sandfleet-bus", uses))
    []
    >>> list(layer_faults("sandfleet-new", uses))
    ['sandfleet-new has no layer: add it to LAYERS in scripts/layers.py']
    """
    name = crate.removeprefix("sandfleet-")
    if name not in LAYERS:
        yield f"{crate} has no layer: add it to LAYERS in scripts/layers.py"
        return
    allowed = LAYERS[name].split()
    for other in sorted(dependencies[crate]):
        if other.startswith("sandfleet") and not {"*", other.removeprefix("sandfleet-")} & set(allowed):
            yield f"{crate} may not depend on {other}: move what they share to a lower layer"
    for library in sorted(BANNED.get(name, ())):
        if way := path_to(library.__eq__, crate, dependencies.__getitem__):
            yield f"{crate} may not reach {library}: {' -> '.join(way)}"


def feature_faults(crate: Json) -> Iterator[str]:
    """The features that a crate asks for, and may not.

    >>> tokio = {"name": "tokio", "kind": None, "features": ["sync", "time"]}
    >>> list(feature_faults({"name": "sandfleet-model", "dependencies": [tokio, tokio | {"kind": "dev"}]}))
    ["sandfleet-model may not use tokio's feature time"]
    """
    for library in crate["dependencies"]:
        allowed = FEATURES.get((crate["name"].removeprefix("sandfleet-"), library["name"]))
        if allowed is not None and library["kind"] != "dev":
            for feature in sorted(set(library["features"]) - allowed):
                yield f"{crate['name']} may not use {library['name']}'s feature {feature}"


def tokens_of(source: str) -> list[str]:
    r"""The tokens of Rust code, without its comments and its test code.

    >>> print(*tokens_of('''a::b('"', "// c") /* d */ // e'''))
    a :: b ( '"' , "// c" )
    >>> print(*tokens_of("#[cfg(test)] impl<A, B> C { d; } e { #[cfg(test)] f: G, h } #[cfg(test)] mod i;"))
    e { h }
    """
    tokens = deque(match[0] for match in TOKEN.finditer(source) if not match[0].startswith(("//", "/*")))
    kept: list[str] = []
    while tokens:
        kept.append(tokens.popleft())
        if kept[-1] == "]" and "".join(kept[-7:]) == "#[cfg(test)]":
            del kept[-7:]
            depth, ends = 0, {";", "}", ","}
            while tokens and depth + DEPTH.get(tokens[0], 0) >= 0:
                token = tokens.popleft()
                depth += DEPTH.get(token, 0)
                if token in DEFINERS or token == "impl":
                    ends.discard(",")
                if depth == 0 and token in ends:
                    break
    return kept


def use_leaves(tokens: deque[str], path: RustPath = ()) -> Iterator[tuple[str, RustPath]]:
    """Takes a `use` tree off the tokens, and gives each name that it binds, with its path.

    >>> dict(use_leaves(deque(tokens_of("a::{self, b::{C as D, e::*}, F,};"))))
    {'a': ('a',), 'D': ('a', 'b', 'C'), '*': ('a', 'b', 'e'), 'F': ('a', 'F')}
    """
    token = tokens.popleft()
    if token == "{":
        while tokens[0] != "}":
            yield from use_leaves(tokens, path)
            if tokens[0] == ",":
                tokens.popleft()
        tokens.popleft()
    elif token == "*":
        yield token, path
    elif token == "::":
        yield from use_leaves(tokens, path or ("::",))
    elif tokens[0] == "::":
        yield from use_leaves(tokens, (*path, token))
    else:
        path = path if token == "self" and path else (*path, token)
        name = path[-1]
        if tokens[0] == "as":
            tokens.popleft()
            name = tokens.popleft()
        yield name, path


@dataclass(eq=False)
class Module:
    file: Path
    # Where the files of its children are.
    folder: Path
    parent: "Module | None" = None
    children: dict[str, "Module"] = field(default_factory=dict)
    defined: set[str] = field(default_factory=set)
    bound: dict[str, RustPath] = field(default_factory=dict)
    globs: list[RustPath] = field(default_factory=list)
    named: set[RustPath] = field(default_factory=set)

    def parse(self, tokens: deque[str], read: Callable[[Path], str | None]) -> None:
        """Takes the tokens up to the brace that closes this module."""
        depth, previous = 0, ""
        while tokens and depth >= 0:
            token = tokens.popleft()
            depth += DEPTH.get(token, 0)
            following = tokens[0] if tokens else ""
            if token == "pub" and following == "(" and tokens[1] in ("crate", "super", "self", "in"):
                while tokens.popleft() != ")":
                    pass
            elif token == "use" and following != "<":
                for name, path in use_leaves(tokens):
                    if name == "*":
                        self.globs.append(path)
                    else:
                        self.bound[name] = path
                    if previous != "pub":
                        self.named.add(path)
            elif token == "mod":
                self.parse_child(tokens, read)
            elif previous in DEFINERS and token not in DEFINERS and following != "::":
                if depth == 0:
                    self.defined.add(token)
            elif previous == "=" and re.fullmatch(r'"\w+(::\w+)+"', token):
                # As in #[serde(with = "crate::duration")].
                self.named.add(tuple(token.strip('"').split("::")))
            elif token.isidentifier() and previous not in (".", "::") and following != ":":
                path = (token,)
                while len(tokens) > 1 and tokens[0] == "::" and tokens[1].isidentifier():
                    tokens.popleft()
                    path = (*path, tokens.popleft())
                if len(path) > 1 or token not in ("crate", "self", "super"):
                    self.named.add(path)
            previous = token

    def parse_child(self, tokens: deque[str], read: Callable[[Path], str | None]) -> None:
        name = tokens.popleft()
        if name == "$":
            # A macro declares a module for each further folder.
            for file in sorted(self.folder.glob("*/mod.rs")):
                if file.parent.name not in self.children:
                    self.parse_child(deque([file.parent.name, ";"]), read)
            return None
        child = self.children[name] = Module(self.file, self.folder / name, self)
        if tokens.popleft() == "{":
            return child.parse(tokens, read)
        for file in (self.folder / f"{name}.rs", child.folder / "mod.rs"):
            if (source := read(file)) is not None:
                child.file = file
                return child.parse(deque(tokens_of(source)), read)
        sys.exit(f"{self.file} declares the module {name}, which has no file")

    def resolve(self, path: RustPath, seen: frozenset[Any] = frozenset()) -> "tuple[Module, str] | None":
        """The module that defines what the path names, and the item's name, which is empty for a module.

        It is None for what is outside the crate, or is no item.
        """
        module = self
        for index, name in enumerate(path):
            if name == "crate":
                while module.parent:
                    module = module.parent
            elif name == "super":
                module = module.parent or module
            elif name != "self":
                found = module.look_up(name, index + 1 < len(path), seen)
                if not found and index > 0 and name not in module.bound:
                    # A macro defines the item.
                    return module, name
                if not found or found[1]:
                    return found
                module = found[0]
        return module, ""

    def look_up(self, name: str, has_members: bool, seen: frozenset[Any]) -> "tuple[Module, str] | None":
        # A module and a function may share a name, as in `mod run; pub use run::run;`.
        if name in self.children and (has_members or name not in self.bound.keys() | self.defined):
            return self.children[name], ""
        if name in self.defined and not (has_members and name in self.bound):
            return self, name
        if (self, name) in seen:
            return None
        seen |= {(self, name)}
        if name in self.bound:
            # `pub(crate) use name;` exports a macro of this module.
            return (self, name) if self.bound[name] == (name,) else self.resolve(self.bound[name], seen)
        for glob in self.globs:
            source = self.resolve(glob, seen)
            if source and not source[1] and (found := source[0].look_up(name, has_members, seen)):
                return found
        return None

    def family(self) -> Iterator["Module"]:
        yield self
        for child in self.children.values():
            yield from child.family()


def imports_of(root: Path, read: Callable[[Path], str | None]) -> Graph:
    """Which files of a crate import which.

    >>> files = {
    ...     "lib.rs": "mod a; mod b; mod run; pub use a::A; pub use b::*; pub use run::run; fn f() { run() }",
    ...     "a.rs": "use crate::{b, B}; use std::fmt; pub struct A(b::Deep); #[cfg(test)] use crate::run;",
    ...     "b/mod.rs": "mod c; pub(crate) use c::Deep; pub struct B;",
    ...     "b/c.rs": "pub struct Deep; mod inner { fn f() { super::super::B; crate::A::new(); } }",
    ...     "run.rs": "pub fn run() {}",
    ... }
    >>> graph = imports_of(Path("lib.rs"), lambda file: files.get(str(file)))
    >>> for file, others in sorted(graph.items()):
    ...     print(file, *(f"{other}:{','.join(names)}" for other, names in sorted(others.items())))
    a.rs b/c.rs:Deep b/mod.rs:B
    b/c.rs a.rs:A b/mod.rs:B
    lib.rs run.rs:run
    """
    crate = Module(root, root.parent)
    crate.parse(deque(tokens_of(read(root) or "")), read)
    graph: Graph = {}
    for module in crate.family():
        for path in module.named:
            found = module.resolve(path)
            if found and found[1] and found[0].file != module.file:
                graph.setdefault(module.file, {}).setdefault(found[0].file, set()).add(found[1])
    return graph


def between_children(folder: Path, files: Graph) -> Graph:
    """The imports between the modules right below a folder, where a module stands for all of its files.

    >>> files = {Path("s/a/x.rs"): {Path("s/b.rs"): {"B"}, Path("s/a.rs"): {"A"}, Path("t.rs"): {"T"}}}
    >>> between_children(Path("s"), files)
    {PosixPath('s/a'): {PosixPath('s/b'): {'B (x.rs)'}}}
    """

    def child(file: Path) -> Path | None:
        if file == folder.with_suffix(".rs"):
            return folder / "mod"
        return folder / Path(file.relative_to(folder).parts[0]).stem if folder in file.parents else None

    graph: Graph = {}
    for file, others in files.items():
        for other, names in others.items():
            if (start := child(file)) and (end := child(other)) and start != end:
                where = f" ({file.relative_to(start)})" if start in file.parents else ""
                graph.setdefault(start, {}).setdefault(end, set()).update(name + where for name in names)
    return graph


def circles(graph: Graph) -> list[list[Path]]:
    """The shortest circle through each node that is on one, each circle once.

    >>> a, b, c, d = map(Path, "abcd")
    >>> [[str(node) for node in circle] for circle in circles({a: {b: {}}, b: {c: {}, d: {}}, c: {a: {}}})]
    [['a', 'b', 'c', 'a']]
    >>> circles({a: {b: {}, c: {}}, b: {c: {}}})
    []
    """
    found: dict[frozenset[Path], list[Path]] = {}
    for start in sorted(graph):
        if circle := path_to(start.__eq__, start, lambda node: graph.get(node, ())):
            found.setdefault(frozenset(circle), circle)
    return sorted(found.values(), key=len)


def describe(kind: str, circle: list[Path], graph: Graph) -> str:
    lines = [f"a circle of {kind}:"]
    for start, end in zip(circle, circle[1:], strict=False):
        names = sorted(graph[start][end])
        more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
        lines.append(
            f"  {start} -> {os.path.relpath(end, start.parent)}: {', '.join(names[:NAMES_SHOWN])}{more}"
        )
    return "\n".join(lines)


def circle_faults(files: Graph, is_wanted: Callable[[Path], bool]) -> Iterator[str]:
    """The circles of files, and those of sibling modules, which can exist where no file is on a circle.

    >>> files = {Path("s/a/x.rs"): {Path("s/b/y.rs"): {"Y"}}, Path("s/b/z.rs"): {Path("s/a/w.rs"): {"W"}}}
    >>> print(*circle_faults(files, lambda path: True))
    a circle of modules:
      s/a -> b: Y (x.rs)
      s/b -> a: W (z.rs)
    """
    for circle in circles(files):
        if any(map(is_wanted, circle)):
            yield describe("files", circle, files)
    named = {*files, *(other for others in files.values() for other in others)}
    folders = {folder for file in named for folder in file.parents if folder.name}
    for folder in sorted(folders):
        modules = between_children(folder, files)
        for circle in circles(modules):
            if folders.intersection(circle) and any(map(is_wanted, circle)):
                yield describe("modules", circle, modules)


def dependencies_of(metadata: Json) -> dict[str, set[str]]:
    """What each package depends on, apart from what only its tests do."""
    names = {package["id"]: package["name"] for package in metadata["packages"]}
    dependencies: dict[str, set[str]] = defaultdict(set)
    for node in metadata["resolve"]["nodes"]:
        for other in node["deps"]:
            if any(kind["kind"] != "dev" for kind in other["dep_kinds"]):
                dependencies[names[node["id"]]].add(names[other["pkg"]])
    return dependencies


def read_file(file: Path) -> str | None:
    return file.read_text() if file.is_file() else None


def main() -> None:
    if any(word.startswith("-") for word in sys.argv[1:]):
        sys.exit(__doc__)
    command = [
        "cargo",
        "metadata",
        "--format-version",
        "1",
        "--filter-platform",
        "host-tuple",
        "--all-features",
    ]
    metadata = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    crates = [package for package in metadata["packages"] if package["id"] in metadata["workspace_members"]]
    manifests = {crate["name"]: Path(crate["manifest_path"]) for crate in crates}

    wanted = []
    for word in sys.argv[1:] or [metadata["workspace_root"]]:
        if manifest := manifests.get(word) or manifests.get(f"sandfleet-{word}"):
            wanted += [manifest.with_suffix(""), manifest.with_name("src")]
        elif Path(word).exists():
            wanted.append(
                Path(word).resolve().with_suffix("") if Path(word).is_file() else Path(word).resolve()
            )
        else:
            sys.exit(f"{word} is no crate, folder or file. The crates are {', '.join(sorted(manifests))}")

    def is_wanted(path: Path) -> bool:
        module = path.resolve().with_suffix("")
        return any(module.is_relative_to(other) or other.is_relative_to(module) for other in wanted)

    os.chdir(metadata["workspace_root"])
    dependencies = dependencies_of(metadata)
    faults: list[str] = []
    for crate in crates:
        if is_wanted(manifests[crate["name"]]):
            faults += [*layer_faults(crate["name"], dependencies), *feature_faults(crate)]
        for target in crate["targets"]:
            if {"lib", "bin"} & set(target["kind"]):
                root = Path(target["src_path"]).relative_to(metadata["workspace_root"])
                faults += circle_faults(imports_of(root, read_file), is_wanted)
    if faults:
        sys.exit("\n".join([*faults, f"{len(faults)} in all. Move what both sides need beneath them."]))


if __name__ == "__main__":
    main()
