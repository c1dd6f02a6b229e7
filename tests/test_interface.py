"""The public interface only grows. The harness holds the events of every test's job to frozen/events.txt."""

import ast
import re
import subprocess
import sys

import interface
import pytest
from harness import ROOT, clean_environment
from promises import FROZEN, frozen

from keel import _lib

SOURCES = "".join(path.read_text() for path in (ROOT / "src").rglob("*.[ch]"))


@pytest.mark.parametrize(
    "part",
    [pytest.param(part, marks=[pytest.mark.torch] * (part is interface.torch)) for part in interface.PARTS],
)
def test_nothing_is_lost_and_nothing_slips_in(part, tmp_path):
    found, promised = set(part(tmp_path)), frozen(part.__name__)
    lost, new = "\n".join(sorted(promised - found)), "\n".join(sorted(found - promised))
    assert not lost, f"Users rely on these. Put them back as they were, and add beside them:\n{lost}"
    assert not new, f"If these are to be kept for ever, run `.venv/bin/python tests/interface.py`:\n{new}"


def test_the_libraries_export_what_the_headers_declare():
    declared = {match[1] for line in frozen("c") if (match := re.match(r"(?!typedef).*?(\w+) \(", line))}
    assert declared == {line.split()[1] for line in frozen("symbols")}


def test_the_private_symbols_are_those_that_the_package_calls():
    private = {name.split("@")[0] for name in interface.exported("libkeel.so") if "@" in name}
    assert private == {name for name in _lib._FALLIBLE | _lib._PLAIN if name.startswith("keel_binding_")}


@pytest.mark.parametrize(
    ("release", "refusal"),
    [
        ("7.0.0", f"this package is Keel {_lib.RELEASE}, and cannot use %s, which is Keel 7.0.0"),
        (_lib.RELEASE, "%s was built from other sources"),
    ],
    ids=["another release", "a stale build"],
)
def test_the_package_refuses_another_library(tmp_path, release, refusal):
    assert interface.says("--version") == f"keel {_lib.RELEASE}\n"
    (tmp_path / "other.c").write_text(f'const char *keel_version(void) {{ return "{release}"; }}')
    interface.output("gcc", "-shared", "-fPIC", "other.c", cwd=tmp_path)
    command = [sys.executable, "-c", "import keel; keel.is_replacement()"]
    env = clean_environment({"KEEL_LIBRARY": tmp_path / "a.out"})
    said = subprocess.run(command, env=env, capture_output=True, text=True).stderr
    assert refusal % (tmp_path / "a.out") in said


@pytest.mark.parametrize("header", interface.HEADERS, ids=lambda path: path.name)
def test_a_header_stands_alone_in_c99_and_cxx(header):
    for language, standard in ("c", "c99"), ("c++", "c++11"):
        flags = f"-std={standard} -x {language} -fsyntax-only -Wall -Wextra -pedantic -Werror".split()
        interface.output("gcc", *flags, f"-I{ROOT}/include", header)


def test_every_function_of_keels_own_headers_has_a_comment():
    for header in (ROOT / "include/keel").iterdir():
        assert re.findall(r"(?<!\*/)\nKEEL_API [^(]*", header.read_text()) == []


def test_mindspores_names_are_kept():
    """It is read, not imported: only `make soak` has MindSpore."""
    trees = [ast.parse(path.read_text()) for path in (ROOT / "python/keel/mindspore").glob("*.py")]
    top = [node for tree in trees for node in tree.body]
    listed = next(ast.literal_eval(n.value) for n in top if ast.unparse(n).startswith("__all__ ="))
    found = set(listed)
    for node in (node for node in top if getattr(node, "name", None) in listed):
        for function in [node] if isinstance(node, ast.FunctionDef) else node.body:
            if isinstance(function, ast.FunctionDef):
                for argument in function.args.args + function.args.kwonlyargs:
                    argument.annotation = None
                name = node.name if function is node else f"{node.name}.{function.name}"
                found.add(f"{name}({ast.unparse(function.args)})")
    assert found == frozen("mindspore"), (
        f"{FROZEN}/mindspore.txt may only gain names, and parameters with defaults"
    )


def test_every_frozen_event_and_word_can_still_be_written():
    """The harness sees only those that are."""
    words = {word for line in frozen("events") for word in re.findall(r"\w+", line)}
    assert {word for word in words if f'"{word}"' not in SOURCES} == set()
