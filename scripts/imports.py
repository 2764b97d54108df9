"""Checks that imports in src/ point down through the rooms, and make no circle inside one.

An import counts against the file that defines the name, whatever re-exports lie between. Tests
are left out. With arguments, only what concerns those rooms is reported.
"""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

# From the top down, as ARCHITECTURE.md has them.
ROOMS = [
    *("fuzz", "internal", "blocking", "verify", "fetch", "checkpoint", "loader", "warm"),
    *("download", "mirror", "report", "prometheus", "api", "index", "read", "store", "group"),
    *("disk", "source", "format", "policy", "sys", "message"),
]
SOURCE = Path(__file__).parent.parent / "src"
NOT_CODE = re.compile(r'//.*|r#"(?s:.*?)"#|b?\'(?:\\.|[^\'\\])\'|"(?:\\(?s:.)|[^"\\])*"')
USE = re.compile(r"^\s*(pub(?:\(\w+\))? )?use ([^;]+);", re.MULTILINE)

Module = tuple[str, ...]


def read(path: Path) -> str:
    code = NOT_CODE.sub("", path.read_text())
    return re.split(r"#\[cfg\(test\)\]\s+mod \w+ \{", code)[0]


def leaves(tree: str) -> Iterator[tuple[Module, str]]:
    """Each path of a `use` tree, with the name that it is given."""
    stack: list[Module] = [()]
    path: Module = ()
    for token in [*re.findall(r"\w+(?: as \w+)?|[{},]", tree), ","]:
        if token == "{":
            stack.append(stack[-1] + path)
        elif token in ",}":
            if path:
                name, _, alias = path[-1].partition(" as ")
                whole = stack[-1] + path[:-1] + (() if name == "self" else (name,))
                yield whole, alias or whole[-1]
            if token == "}":
                stack.pop()
        path = () if token in "{,}" else (*path, token)


class Crate:
    def __init__(self, root: Path) -> None:
        self.code: dict[Module, str] = {}
        for path in root.parent.rglob("*.rs"):
            parts = () if path == root else path.relative_to(root.parent).with_suffix("").parts
            if not {"bin", "tests", "seeds"} & set(parts):
                self.code[tuple(part for part in parts if part != "mod")] = read(path)
        self.names = {
            module: {name: path for _, tree in USE.findall(code) for path, name in leaves(tree)}
            for module, code in self.code.items()
        }

    def home(self, module: Module, path: Module) -> Module:
        """The module that defines what `path` names in `module`."""
        for nth, name in enumerate(path):
            if name == "crate":
                module = ()
            elif name == "super":
                module = module[:-1]
            elif (*module, name) in self.code:
                module = (*module, name)
            elif (used := self.names[module].get(name, (name,)))[0] != name:
                # A module that `#[path]` takes from another crate is checked there.
                if used == ("crate", *module, name):
                    break
                return self.home(module, used + path[nth + 1 :])
            elif name != "self":
                break
        return module

    def imports(self, module: Module) -> set[Module]:
        code = USE.sub("", self.code[module]).replace("pub(super)", "")
        words = re.findall(r"(?<![\w.:])(?<!mod )\w+(?:::\w+)*", code)
        paths = {tuple(word.split("::")) for word in words}
        # A lone lowercase name is a variable or a function, and never a module.
        homes = {(path, self.home(module, path)) for path in paths}
        used = {home for path, home in homes if len(path) > 1 or home[-1:] != path}
        # A trait is imported for its methods, and need not be named again.
        for public, tree in USE.findall(self.code[module]):
            named = [(name, self.home(module, path)) for path, name in leaves(tree)]
            used |= {home for name, home in named if not public and name[0].isupper()}
        return used - {module, ()}


def faults(root: Path, rooms: list[str]) -> Iterator[str]:
    crate = Crate(root)
    graph = {module: crate.imports(module) for module in sorted(crate.code) if module}
    for module, imports in graph.items():
        for other in sorted(imports):
            if rooms and rooms.index(other[0]) < rooms.index(module[0]):
                imports.remove(other)
                yield f"{'::'.join(module)} imports {'::'.join(other)}, which is above it"
    while True:
        try:
            return TopologicalSorter(graph).prepare()
        except CycleError as error:
            circle = error.args[1][::-1]
            graph[circle[0]].remove(circle[1])
            yield "a circle: " + " -> ".join("::".join(module) for module in circle)


def main() -> None:
    found = list(faults(SOURCE / "lib.rs", ROOMS))
    for root in (SOURCE / "bin/tailcut/main.rs", SOURCE.parent / "python/src/lib.rs"):
        found += faults(root, [])
    found = [it for it in found if any(room in it for room in sys.argv[1:] or [""])]
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main()
