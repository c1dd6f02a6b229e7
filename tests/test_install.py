"""`cmake --install` of the existing build, and what the build says when libraries are missing."""

import json
import os
import re
import shutil
import sys

import pytest
from harness import BUILD, KEEL, ROOT, SCRIPTS
from installing import RELEASE, build_with_pkg_config, call, check_c_programs

if "KEEL_SANITIZE:STRING=\n" not in (BUILD / "CMakeCache.txt").read_text():
    pytestmark = pytest.mark.skip("a build with sanitizers is not for installing")

COMMANDS = re.findall(r"^  (\w+)  ", call(KEEL, "--help").stdout, re.MULTILINE)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """It is moved after the installation, so no file in it may know where it lies."""
    folder = tmp_path_factory.mktemp("install")
    call("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "prefix")


@pytest.mark.parametrize("tool", ["pkg-config", "cmake"])
def test_c_programs_build_against_it_and_run(prefix, tmp_path, tool):
    check_c_programs(prefix, prefix / "bin/keel", tmp_path, tool)


def test_the_library_finds_its_agent_without_the_path(prefix, tmp_path):
    program = build_with_pkg_config(prefix, tmp_path, "keel", SCRIPTS / "installed.c")
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
    done = call("mpirun.openmpi", "--oversubscribe", "-n", 2, program, cwd=tmp_path, env=as_root)
    assert done.stdout == f"{RELEASE} counts 2\n" * 2


def test_a_script_runs_in_the_environment_that_holds_the_command(prefix, tmp_path):
    call(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    call(sys.executable, "-m", "venv", "--without-pip", tmp_path / "active")
    keel = shutil.copy(prefix / "bin/keel", tmp_path / "env/bin")
    (tmp_path / "where.py").write_text("import sys; print(sys.prefix)")
    assert call(keel, "run", "where.py", cwd=tmp_path).stdout == f"{tmp_path}/env\n"
    active = {"VIRTUAL_ENV": tmp_path / "active", "PATH": tmp_path / "active/bin"}
    assert call(keel, "run", "where.py", cwd=tmp_path, env=active).stdout == f"{tmp_path}/active\n"


def test_the_man_pages_hold_every_word_of_the_help(prefix):
    assert len(COMMANDS) >= 8
    for command in [], *([name] for name in COMMANDS):
        page = prefix / "share/man/man1" / f"{'-'.join(['keel', *command])}.1"
        shown = call("groff", "-man", "-ww", "-Tascii", "-P-cbou", "-rLL=9999n", page)
        said = call(KEEL, *command, "--help").stdout.removeprefix("Usage:")
        assert shown.stderr == ""
        assert set(re.findall(r"[\w-]+", said)) <= set(re.findall(r"[\w-]+", shown.stdout))


def complete_in_bash(prefix, line):
    """Words are parted as bash parts them. `default` and `dirnames` leave the work to bash itself."""
    words = [*re.findall(r"[=:]|[^\s=:]+", line), *([""] if line.endswith(" ") else [])]
    script = """source "$0"; compopt() { echo "$2"; }
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); _keel; printf '%s ' "${COMPREPLY[@]}" """
    done = call("bash", "-c", script, prefix / "share/bash-completion/completions/keel", *words)
    assert done.stderr == ""
    return done.stdout.split()


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("keel ", " ".join(COMMANDS)),
        ("keel --v", "--version"),
        ("keel run --nproc-p", "--nproc-per-node"),
        ("keel run -n 4 --on-fault ", "recover dump exit"),
        ("keel run --nnodes=2:2 --on-fault=", "recover dump exit"),
        ("keel run --rdzv-endpoint host:1024 --on-fault=d", "dump"),
        ("keel run --on-fault dump -n ", ""),
        ("keel run --checkpoint-dir ", "dirnames"),
        ("keel run --standalone -n 4 tr", "default"),
        ("keel run -n 4 train.py --on-fa", "default"),
        ("keel run -- --on-fa", "default"),
        ("keel ctl --job pause re", "resume reconfigure recover retry"),
        ("keel config --js", "--json"),
        ("keel diagnose logs --ht", "--html"),
        ("keel diagnose --html ", "default"),
        ("keel status ", ""),
        ("keel unknown -", ""),
    ],
)
def test_completion_in_bash(prefix, line, offered):
    assert complete_in_bash(prefix, line) == offered.split()


def test_bash_completes_every_setting(prefix):
    settings = json.loads(call(KEEL, "config", "--json").stdout).values()
    assert {flag for row in settings for flag in row["flags"]} <= set(complete_in_bash(prefix, "keel run -"))


@pytest.mark.soak
@pytest.mark.skipif(not shutil.which("fish"), reason="fish is not installed")
@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("keel ", " ".join(COMMANDS)),
        ("keel run -n 4 --on-fault ", "recover dump exit"),
        ("keel run -n 4 tr", "train.py"),
        ("keel ctl re", "resume reconfigure recover retry"),
        ("keel diagnose --ht", "--html"),
    ],
)
def test_completion_in_fish(prefix, tmp_path, line, offered):
    (tmp_path / "train.py").touch()
    script = "source $argv[1]; complete -C $argv[2]"
    table = prefix / "share/fish/vendor_completions.d/keel.fish"
    done = call("fish", "-c", script, table, line, cwd=tmp_path, env={"HOME": tmp_path})
    assert done.stderr == ""
    assert {row.split("\t")[0] for row in done.stdout.splitlines()} == set(offered.split())


def packages_asked_for(folder, env):
    said = call("cmake", "-S", ROOT, "-B", folder / "out", "-G", "Ninja", env=env, status=1).stderr
    assert said.count("CMake Error") == 1, said
    return re.search(r"apt-get install (.*)", said)[1].split()


def test_only_the_missing_libraries_are_named(tmp_path):
    folders = call("pkg-config", "--variable=pc_path", "pkg-config").stdout.strip().split(":")
    for folder in filter(os.path.isdir, reversed(folders)):
        shutil.copytree(folder, tmp_path / "pc", dirs_exist_ok=True, ignore_dangling_symlinks=True)
    for module in "jansson", "ucx":
        (tmp_path / "pc" / f"{module}.pc").unlink()
    env = {"PKG_CONFIG_LIBDIR": tmp_path / "pc", "PKG_CONFIG_PATH": ""}
    assert packages_asked_for(tmp_path, env) == ["libjansson-dev", "libucx-dev"]


def test_the_build_the_script_and_the_manual_name_the_same_libraries(tmp_path):
    asked = set(packages_asked_for(tmp_path, {"PKG_CONFIG_LIBDIR": tmp_path, "PKG_CONFIG_PATH": ""}))
    script = re.search(r"build\) echo (.*?);;", (ROOT / "scripts/install-packages").read_text(), re.DOTALL)[1]
    manual = re.search(r"apt-get install (.*?)```", (ROOT / "docs/quickstart.md").read_text(), re.DOTALL)[1]
    for text in script, manual:
        assert set(re.findall(r"lib\w+-dev", text)) - {"libc6-dev"} == asked
