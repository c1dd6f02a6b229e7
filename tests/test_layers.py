"""Folders use only those below them, and files form no cycle."""

import json
import subprocess
import sys

import pytest
from diagnosing import write
from harness import BUILD, ROOT


def complaints(*words):
    command = [sys.executable, ROOT / "scripts" / "check_layers.py", *words]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == bool(result.stderr)
    return result.stderr


def test_keel_keeps_to_that():
    assert complaints("--build", BUILD) == ""


@pytest.mark.parametrize(
    ("source", "header", "complaint"),
    [
        ("coll/sum.c", '"base/log.h"', ""),
        ("coll/sum.c", '"coll/sum.h"', ""),
        ("base/log.c", "<sys/stat.h>", ""),
        ("base/log.c", '"job/job.h"', "log.c, line 2: base/ (row 0) may not use job/ (row 5)"),
        ("base/log.h", "<job/job.h>", "may not use job/"),
        ("base/deep/log.c", '"../../job/job.h"', "may not use job/"),
        ("board/page.c", '"wire/message.h"', "may not use wire/"),
        ("extras/new.c", '"base/log.h"', "extras has no row"),
        ("base/b.h", '"a.h"', "base/a.h (line 1) -> base/b.h (line 2) -> base/a.h"),
    ],
)
def test_includes(tmp_path, source, header, complaint):
    write(
        tmp_path / "src",
        {source: ["/* A comment. */", f"#include {header}"], "base/a.h": '#include "base/b.h"'},
    )
    said = complaints(tmp_path)
    assert complaint in said and bool(said) == bool(complaint)


@pytest.mark.parametrize(("line", "is_cycle"), [("import os", False), ("def f(): from p.a import x", True)])
def test_imports(tmp_path, line, is_cycle):
    files = {"__init__": "from p import a", "a": "from . import b", "b": line}
    write(tmp_path, {"src/base/a.h": ""} | {f"python/p/{name}.py": text for name, text in files.items()})
    assert ("p.a (line 1) -> p.b (line 1) -> p.a" in complaints(tmp_path)) == is_cycle


@pytest.mark.parametrize(
    ("other", "body", "complaint"),
    [
        ("coll/b.c", "", ""),
        ("coll/b.c", "a();", "coll/a.c (b) -> coll/b.c (a) -> coll/a.c"),
        ("job/b.c", "", "coll/a.c, b: coll/ (row 3) may not use job/ (row 5)"),
    ],
)
def test_calls(tmp_path, other, body, complaint):
    head = "void a(void), b(void);"
    files = {"coll/a.c": [head, "void a(void) { b(); }"], other: [head, f"void b(void) {{ {body} }}"]}
    paths = [write(tmp_path / "src", files) / name for name in files]
    entries = [
        {"directory": str(tmp_path), "file": str(p), "command": f"cc -o {p.stem}.o -c {p}"} for p in paths
    ]
    for entry in entries:
        subprocess.run(entry["command"].split(), cwd=tmp_path, check=True)
    said = complaints(tmp_path, "--build", write(tmp_path, {"compile_commands.json": json.dumps(entries)}))
    assert complaint in said and bool(said) == bool(complaint)
