#!/usr/bin/env python3
"""Check that each folder of src/ uses only itself and rows below its own, and that no files form a cycle.

Includes and Python's imports are read from the sources. Calls are read from a build's objects, with --build.
"""

import argparse
import ast
import graphlib
import itertools
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path

ROWS = [
    ["base"],
    ["board", "wire", "kernels"],
    ["watch", "fabric", "link", "state"],
    ["coll", "rma", "control", "status", "checkpoint"],
    ["replica", "pmi", "diagnose"],
    ["job"],
    ["agent", "comex"],
    ["cli"],
]
ROW_OF = {folder: row for row, folders in enumerate(ROWS) for folder in folders}
INCLUDE = re.compile(r'\s*#\s*include\s*[<"]([^>"]+)[>"]')

Uses = dict[str, dict[str, str]]
"""For each file, the files that it uses, and how."""


def includes(src: Path) -> Uses:
    uses: Uses = {}
    for path in sorted(src.rglob("*.[ch]")):
        name = path.relative_to(src)
        used = uses[str(name)] = {}
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if match := INCLUDE.match(line):
                beside = match[1].startswith(".") or (path.parent / match[1]).exists()
                used[os.path.normpath(name.parent / match[1] if beside else match[1])] = f"line {number}"
    return uses


def calls(src: Path, build: Path) -> Uses:
    objects = {
        str(Path(entry["directory"], words[words.index("-o") + 1])): os.path.relpath(entry["file"], src)
        for entry in json.loads((build / "compile_commands.json").read_text())
        if Path(entry["file"]).is_relative_to(src) and (words := entry["command"].split())
    }
    listing = subprocess.check_output(["nm", "-APg", *objects], text=True)
    rows = [(objects[path], name, kind) for path, name, kind in re.findall(r"(.*): (\S+) (\S)", listing)]
    homes = {name: file for file, name, kind in rows if kind != "U"}
    uses: Uses = {file: {} for file in objects.values()}
    for file, name, kind in rows:
        if kind == "U" and name in homes:
            uses[file][homes[name]] = name
    return uses


def imports(python: Path) -> Uses:
    """Wherever they stand, in a function too. Importing a module is no use of the package above it."""
    paths = {
        ".".join(path.relative_to(python).with_suffix("").parts).removesuffix(".__init__"): path
        for path in sorted(python.rglob("*.py"))
    }
    uses: Uses = {module: {} for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                uses[module] |= {alias.name: f"line {node.lineno}" for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                package = ".".join(path.relative_to(python).parts[:-1])
                source = resolve_name("." * node.level + (node.module or ""), package)
                for name in (f"{source}.{alias.name}" for alias in node.names):
                    uses[module][name if name in paths else source] = f"line {node.lineno}"
    return uses


def upward(uses: Uses) -> Iterator[str]:
    for file, used in uses.items():
        own = file.split("/")[0]
        if own not in ROW_OF:
            yield f"{file}: {own} has no row; give it one in {Path(__file__).name}"
            continue
        for target, how in used.items():
            other = target.split("/")[0]
            if other != own and ROW_OF.get(other, -1) >= ROW_OF[own]:
                yield f"{file}, {how}: {own}/ (row {ROW_OF[own]}) may not use {other}/ (row {ROW_OF[other]})"


def cycles(uses: Uses) -> Iterator[str]:
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as error:
        files = error.args[1][::-1]
        ring = "".join(f"{file} ({uses[file][used]}) -> " for file, used in itertools.pairwise(files))
        yield f"a cycle: {ring}{files[0]}; move what both need to a file below them, or pass a callback"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", type=Path, default=Path(__file__).parent.parent)
    parser.add_argument("--build", type=Path)
    options = parser.parse_args()
    src = options.root.resolve() / "src"
    if not src.is_dir():
        parser.error(f"{src} is not a folder")
    found = list(cycles(imports(options.root / "python")))
    for uses in includes(src), calls(src, options.build) if options.build else {}:
        found += [*upward(uses), *cycles(uses)]
    for violation in found:
        print(violation, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
