"""What users may rely on, read from the product as lines. tests/frozen/ has the lines of all releases.

Run this file to add the lines that are new. It never takes one away.
"""

import enum
import importlib
import inspect
import json
import re
import subprocess
import tempfile
import typing
from pathlib import Path

from diagnosing import diagnose, keel, write
from harness import BUILD, PROGRAMS, ROOT, Job, clean_environment
from managing import Manager
from promises import FROZEN, frozen

HEADERS = sorted((ROOT / "include").rglob("*.h"))
STRUCTS = {
    "struct keel_error": "code text",
    "struct keel_shape": "size levels level level[0].count level[0].from_stride level[0].to_stride",
    "struct keel_vector": "from to count size",
    "comex_giov_t": "src dst count bytes",
}


def output(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options).stdout


def says(*words):
    return keel(*words, env=clean_environment(), text=True, check=True).stdout


def exported(library):
    """Names with their version, as in `keel_binding_log@@KEEL_PRIVATE`. Sanitizers add the ones with `_`."""
    rows = map(str.split, output("nm", "-D", "--defined-only", BUILD / "lib" / library).splitlines())
    return {name for _, kind, name in rows if kind != "A" and not name.startswith("_")}


def symbols(_folder):
    for library in "libkeel.so", "libcomex.so":
        soname = re.search(r"SONAME +(\S+)", output("objdump", "-p", BUILD / "lib" / library))[1]
        yield from (f"{soname} {name}" for name in exported(library) if not name.endswith("@@KEEL_PRIVATE"))


def c(folder):
    """Types of functions, values of constants and layouts of structs, as the compiler sees them."""
    code = re.sub(r"/\*.*?\*/", "", "".join(map(Path.read_text, HEADERS)), flags=re.DOTALL)
    assert len(re.findall(r"^(?:typedef )?struct (?:\w+ )?{", code, re.MULTILINE)) == len(STRUCTS), (
        "see STRUCTS"
    )
    constants = set(re.findall(r"\b(?:KEEL|COMEX)_[A-Z0-9_]+\b", code)) - {"KEEL_API", "COMEX_NO_MPI"}
    source = ["#define COMEX_NO_MPI", "#define MPI_VERSION", "typedef int MPI_Comm;", "#include <stdio.h>"]
    source += [f'#include "{header}"' for header in HEADERS]
    source += ["#define SIZE(type, field) sizeof(((type *)0)->field)", "int main(void) {"]
    source += [f'printf("{name} = %lld\\n", (long long){name});' for name in constants if name[-2:] != "_H"]
    for name, fields in STRUCTS.items():
        source.append(f'printf("{name}: %zu bytes\\n", sizeof({name}));')
        place = 'printf("{0}: {1}, %zu bytes at %zu\\n", SIZE({0}, {1}), offsetof({0}, {1}));'
        source += [place.format(name, field) for field in fields.split()]
    write(folder, {"facts.c": [*source, "}"]})
    output("gcc", f"-I{ROOT}/include", "-aux-info", "prototypes", "facts.c", cwd=folder)
    yield from output(folder / "a.out").splitlines()
    ours = rf"^/\* {re.escape(str(ROOT))}/include/.*? \*/ extern (.*);"
    yield from re.findall(ours, (folder / "prototypes").read_text(), re.MULTILINE)
    yield from (" ".join(text.split()) for text in re.findall(r"^typedef [^{;]*(?=;)", code, re.MULTILINE))
    yield from (f"#include <{header.relative_to(ROOT / 'include')}>" for header in HEADERS)


def parameters(name, function):
    """One line each, so that adding a parameter with a default takes no line away."""
    yield f"{name}()"
    listed = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, p in enumerate(listed):
        where = "keyword" if p.kind >= p.KEYWORD_ONLY else f"argument {place}"
        yield f"{name}() {where}: {p.replace(annotation=p.empty)}"
        if typing.get_origin(p.annotation) is typing.Literal:
            yield from (f"{name}() {p.name} = {word}" for word in typing.get_args(p.annotation))
    needed = [p.name for p in listed if p.default is p.empty and str(p)[0] != "*"]
    yield f"{name}() needs: {' '.join(needed) or 'nothing'}"


def members(name, kind):
    yield f"class {name}"
    own = [base for base in kind.__mro__ if base.__module__.startswith("keel")]
    for base in own:
        yield from (f"{name}.{field}" for field in inspect.get_annotations(base) if field[0] != "_")
        for method, value in vars(base).items():
            is_call = method in ("__init__", "__call__") and kind.__name__ != "Step"  # Only Keel makes one.
            if inspect.isfunction(value) and (method[0] != "_" or is_call):
                yield from parameters(f"{name}.{method}", value)
            elif method in ("__enter__", "__getitem__", "__setitem__", "__iter__"):
                yield f"{name}.{method}"


def names_in(*modules):
    for module in map(importlib.import_module, modules):
        for short in module.__all__:
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            if isinstance(value, enum.EnumType):
                yield from (f"{name}.{member.name} = {member.value}" for member in value)
            elif inspect.isclass(value):
                yield from members(name, value)
            else:
                yield from parameters(name, value) if callable(value) else [name]


def python(_folder):
    yield from names_in("keel", "keel.tft")
    for part in "controller_ttp", "framework_ttp", "utils":
        yield from (f"keel.tft.{part}.{name}" for name in importlib.import_module(f"keel.tft.{part}").__all__)
    package = ROOT / "python"
    for path in package.rglob("*.py"):
        parts = [part for part in path.relative_to(package).with_suffix("").parts if part != "__init__"]
        if not any(part[0] == "_" != part[1] for part in parts):
            yield f"module {'.'.join(parts)}"


def torch(_folder):
    return names_in("keel.torch")


def commands(_folder):
    for command in re.findall(r"^  (\w+)  ", says("--help"), re.MULTILINE):
        yield f"keel {command}"
        if command not in ("run", "config"):
            for head in re.findall(r"^  (\S.*?)(?:  |$)", says(command, "--help"), re.MULTILINE):
                yield from (f"keel {command} {word}" for word in re.findall(r"[a-z-]+", head))
    usage, _, rest = says("config", "--help").partition("\n\n")
    yield from (f"keel config {flag}" for flag in re.findall(r"--[a-z-]+", usage))
    ignored = re.search(r"Keel does not need:(.*?)\n\n", rest, re.DOTALL)[1]
    yield from (f"keel run {flag}" for flag in re.findall(r"--[a-z-]+", ignored))
    yield from (f"variable {name}" for name in in_source("base/settings.h", r'_VARIABLE "(\w+)"'))
    for name, setting in json.loads(says("config", "--json")).items():
        spellings = [*setting["flags"], *setting["variables"], *filter(None, [setting.get("key")])]
        yield from (f"setting {name}: {spelling}" for spelling in spellings)
        if re.fullmatch(r"(\w+, )*\w+ or \w+", setting["range"]):
            yield from (f"setting {name} = {word}" for word in re.split(r", | or ", setting["range"]))


def rules(_folder):
    """Parse files and users' rules refer to the built-in ones by name."""
    text = "".join(map(Path.read_text, (ROOT / "rules").glob("*.rules")))
    return re.findall(r"^(?!from )[a-z]+ (\S+)", text, re.MULTILINE)


def fields(name, value):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from fields(f"{name}.{key}", inner)
    elif isinstance(value, list) and value:
        yield from fields(f"{name}[]", value[0])
    else:
        yield name


def in_source(path, pattern):
    return re.findall(pattern, (ROOT / "src" / path).read_text(), re.DOTALL)


def optional_status():
    """Read from the sources, as no one job shows them all."""
    yield from (f"status.ranks[].{key}" for key in in_source("status/ranks.c", r'\(rank, "(\w+)"'))
    yield from (f"status.vacant[].{key}" for key in in_source("agent/status.c", r'"(\w+_rank)"'))
    for word in in_source("status/ranks.c", r'\[KEEL_WAIT_\w+\] = "(\w+)"'):
        yield f"status.ranks[].waits_for = {word}"
    yield from (f"status.state = {word}" for word in in_source("agent/status.c", r'(?:return|[?:]) "(\w+)"'))


def metrics(text):
    """With their labels. The counts by health and by role name every value, also of `--json`."""
    yield from re.findall(r"^# TYPE (.*)", text, re.MULTILINE)
    for name, labels in re.findall(r"^(\w+){(.*)}", text, re.MULTILINE):
        for label, value in re.findall(r'(\w+)="(.*?)"', labels):
            if label in ("job_id", "rank"):
                yield f"the metrics' label {label}"
            else:
                yield (
                    f"{name}{{{label}={value}}}"
                    if name in ("keel_ranks", "keel_nodes")
                    else f"{name}{{{label}}}"
                )


def outputs(folder):
    yield from fields("config.SETTING", json.loads(says("config", "--json"))["pmix-timeout"])
    yield from fields("diagnose", diagnose(ROOT / "tests/captures/logs/torchrun-exception.log"))
    job = Job(folder / "frozen", ["-n", 1, PROGRAMS / "faulty", 4, "0:update:2:freeze"])
    try:
        job.wait_output("freeze at")
        asking = "status", "--job", job.wait_event("started")["job"]
        status = json.loads(says(*asking, "--json"))
        status["ranks"] = [
            {key: status["ranks"][0][key] for key in ("rank", "health", "node", "pid", "step")}
        ]
        yield from fields("status", status)
        yield from optional_status()
        yield from metrics(says(*asking, "--prometheus"))
    finally:
        job.close()
    job = Job(folder / "env", ["-n", 2, "--no-serve-mpi", "--no-watch-torch", "env"]).finish()
    given = set(re.findall(r"^(\w+)=", job.stdout, re.MULTILINE))
    ours = r"KEEL_JOB_ID|\w*RANK|\w*WORLD_SIZE|ROLE_NAME|MASTER_\w+|TORCHELASTIC_\w+"
    yield from (f"a rank's ${name}" for name in given if re.fullmatch(ours, name))
    yield from (f"a hook's ${name}" for name in in_source("agent/hooks.c", r'"(KEEL_\w+)="'))


def protocol(folder):
    """The requests that an agent takes, what it reads in them, and the fields of its answers."""
    names = set(in_source("agent/inputs.c", r'{"(\w+)", keel_\w+_serve')) - {"config", "params"}  # private
    yield from (f"request {name}" for name in names)
    yield from (f"answer to events: {key}" for key in in_source("agent/manager.c", r'\(answer, "(\w+)"'))
    write(folder, {"mpi.conf": []})
    job = Job(folder / "job", ["-n", 2, "--mpi-conf", folder / "mpi.conf", PROGRAMS / "paced"])
    try:
        job.wait_event("running")
        manager = Manager(job)
        requests = {
            "records": {},
            "reconfigure": {},
            "events": {"after": 0},
            "attach": {},
            "fault": {"ranks": [1], "kind": "link", "message": "a cable"},
            "order": {"strategy": "retry", "node": 0, "incident": 0},
            "dump": {},
        }
        for name, request in requests.items():
            if name == "order":
                request["incident"] = manager.await_event("offer")["incident"]
                assert "a cable" in job.events("fault")[0]["message"]
                yield "request fault: message"
            if name == "dump":
                job.wait_event("recovered")
            for key in request.keys() - {"message"}:
                refusal = manager.ask(name, **request | {key: None})["error"]
                assert refusal.startswith(f'"{key}" must be ')
                yield f"request {name}: {key}"
                if choices := re.fullmatch(r".* be (?:one of )?(\w+(?:, \w+| or \w+)+)", refusal):
                    yield from (f"request {name}: {key} = {word}" for word in re.split(", | or ", choices[1]))
            answer = manager.ask(name, **request)
            assert "error" not in answer, answer
            yield from (f"answer to {name}: {key}" for key in answer)
    finally:
        job.close()


PARTS = symbols, c, python, torch, commands, rules, outputs, protocol

if __name__ == "__main__":
    for part in PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            lines = frozen(part.__name__) | set(part(Path(scratch)))
        write(FROZEN, {f"{part.__name__}.txt": sorted(lines)})
