"""The warm spare: a rank that is forked from it must not be able to tell."""

import gzip
import json
import os
import signal
import subprocess
import sys

import pytest
from harness import clean_environment, is_alive
from launcher import PYTHON, agent_log, leaving_nothing, lines, messages, only_message, spares, write
from results import faults, starts

# A fork keeps its parent's command line, in which the spare's own name stands.
FORKED = "b'keel._spare' in open('/proc/self/cmdline', 'rb').read()"
# Each start of the ranks says how it came about, and the last one finishes.
RESTARTING = f"""
    import os, time
    import keel
    count = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    print("forked" if {FORKED} else "cold", count)
    while not os.path.exists("finish"):
        time.sleep(0.01)
    """


@pytest.fixture
def script(tmp_path):
    return lambda text, name="script.py": write(tmp_path / name, text)


@pytest.fixture
def compare(start):
    """Run Python plainly and through the spare, check that both end alike, and give the output."""

    def both(*words, env=None):
        job = start(sys.executable, *words, env=env)
        job.wait_event("finished")
        plain = subprocess.run(
            [sys.executable, *words],
            cwd=job.folder,
            env=clean_environment(env),
            capture_output=True,
            text=True,
        )
        job.finish(int(plain.returncode != 0))
        assert "no warm spare" not in agent_log(job) and spares(job)
        assert (job.stdout, job.stderr.partition("keel: rank 0")[0]) == (plain.stdout, plain.stderr)
        if plain.returncode < 0:
            assert messages(job)[0].endswith(f"killed by {signal.Signals(-plain.returncode).name}")
        elif plain.returncode:
            assert messages(job)[0].endswith(f"exited with status {plain.returncode}")
        return plain.stdout + plain.stderr

    return both


SELF_PORTRAIT = """
    import os, signal, sys, threading
    import keel
    print(sorted(globals()), __name__, __file__, __package__, __doc__, __cached__, __spec__ and __spec__.name)
    print(type(__loader__), type(__builtins__), vars(sys.modules["__main__"]) is globals())
    print(sys.argv, sys.orig_argv, sys.path, sys.flags, sys.warnoptions, sys.excepthook, os.getcwd())
    print(os.listdir("/proc/self/fd"), threading.enumerate()[0].name, threading.active_count())
    print(signal.getsignal(signal.SIGINT), signal.pthread_sigmask(signal.SIG_BLOCK, []))
    """


@pytest.mark.parametrize(
    "words",
    [
        "../pack/look.py a -m --b",
        "./../link.py",
        "-u -O -W error -X utf8 ../pack/look.py -c",
        "-m pack.look a -m",
        "-m pack",
    ],
)
def test_a_script_sees_what_plain_python_shows_it(compare, script, tmp_path, words):
    script(SELF_PORTRAIT, "pack/__main__.py")
    (tmp_path / "link.py").symlink_to(script(SELF_PORTRAIT, "pack/look.py"))
    assert "__main__" in compare(*words.split(), env={"PYTHONPATH": tmp_path})


@pytest.mark.parametrize(
    "ending",
    [
        "pass",
        "sys.exit(3)",
        "sys.exit('a reason')",
        "os._exit(4)",
        "(lambda: 1 / 0)()",
        "raise KeyboardInterrupt",
        "raise GeneratorExit",
        "sys.excepthook = lambda kind, error, frames: print(frames.tb_lineno); 1 / 0",
        "threading.Thread(target=lambda: (threading.main_thread().join(), print('thread'))).start()",
        "import broken",
    ],
)
def test_a_script_ends_as_under_plain_python(compare, script, ending):
    script("def (", "broken.py")
    text = (
        f"import atexit, os, sys, threading, keel\natexit.register(lambda: print('atexit', os.sep))\n{ending}"
    )
    assert ("atexit /" in compare(script(text))) == ("_exit" not in ending)


def test_an_exception_in_a_protected_script_skips_the_teardown_and_loses_no_output(run, script):
    script("import atexit; atexit.register(print, 'early handler')", "library.py")
    text = """
        import atexit, ctypes, gzip, keel

        class Slow:
            def __del__(self):
                print("taken apart")

        slow, loop = Slow(), lambda: keel.steps()
        files = open("plain", "w"), gzip.open("text.gz", "wt"), gzip.open("bytes.gz", "wb")
        for file in files:
            file.write(b"kept" if file is files[-1] else "kept")
        atexit.register(print, "late handler")
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b"kept", ctypes.c_void_p(libc.fopen(b"from C", b"w")))
        1 / 0
        """
    flags = "--max-restarts", 0, "--preload", "library"
    job = run(*flags, *PYTHON, script(text), status=1)
    assert job.stdout == "late handler\nearly handler\n" and "ZeroDivisionError" in job.stderr
    unpacked = [gzip.decompress((job.folder / name).read_bytes()) for name in ("text.gz", "bytes.gz")]
    assert [(job.folder / name).read_bytes() for name in ("plain", "from C")] + unpacked == [b"kept"] * 4


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_finds_the_scripts_classes(compare, script, method):
    text = f"""
        import dataclasses, multiprocessing
        import keel

        @dataclasses.dataclass
        class Square:
            area: int

        def square(side):
            return Square(side * side)

        if __name__ == "__main__":
            with multiprocessing.get_context("{method}").Pool(1) as pool:
                print(pool.map_async(square, [3]).get(60))
        """
    assert compare(script(text), env={"KEEL_PRELOAD": "multiprocessing"}) == "[Square(area=9)]\n"


def test_the_environment_and_the_parent_are_a_cold_ranks(run, script):
    text = """
        import json, os
        parent, variables = os.getppid(), dict(os.environ)
        os.environ["EARLY"] = "set"
        import keel
        print(json.dumps([variables, parent, os.getpgid(0) == os.getpid()]))
        """
    seen = []
    for flag in "--warm-spare", "--no-warm-spare":
        job = run(flag, "--master-port", 23456, "--log-dir", "../logs", *PYTHON, script(text))
        variables, *family = json.loads(job.stdout)
        assert family == [job.process.pid, True]
        own = {"KEEL_JOB_ID", "KEEL_AGENT", "KEEL_LOG_DIR", "TORCHELASTIC_RUN_ID"}
        seen.append(
            {name: name in own or name.startswith("PMI") or value for name, value in variables.items()}
        )
    assert seen[0] == seen[1]


def test_the_script_begins_only_in_ranks_which_draw_different_numbers(run, script):
    script("import os; print('beside', os.environ.get('RANK'))", "beside.py")
    text = f"""
        import os; print("begun", os.environ.get("RANK"))
        import random, numpy, beside, keel
        print("drew", random.random(), numpy.random.random(), {FORKED})
        """
    job = run("-n", 3, "--preload", "random,numpy.random", *PYTHON, script(text))
    assert lines(job.stdout)[:6] == [f"{word} {rank}" for word in ("begun", "beside") for rank in range(3)]
    assert [len(set(column)) for column in zip(*map(str.split, lines(job.stdout)[6:]), strict=True)] == [
        1,
        3,
        3,
        1,
    ]
    assert job.stdout.count("True") == 3


@pytest.mark.parametrize(
    ("imports", "flags", "forked"),
    [
        ("keel", "", True),
        ("uses_keel", "", True),
        ("keel", "--warm-spare=off", False),
        ("json", "", False),
        ("json", "--preload json", True),
    ],
)
def test_which_scripts_are_forked(run, script, imports, flags, forked):
    script("import keel", "uses_keel.py")
    job = run("-n", 2, *flags.split(), *PYTHON, script(f"import {imports}; print({FORKED})"))
    assert (job.stdout, job.stderr) == (f"{forked}\n" * 2, "")


@pytest.mark.parametrize(
    ("text", "forked"),
    [
        ("import torch", True),
        ("os.environ['OMP_NUM_THREADS'] = '2'; import torch; os.environ['LATE'] = str(1)", True),
        ("os.environ['OMP_NUM_THREADS'] = str(2)\nimport torch", False),
        ("import sets_variables\nimport torch", False),
        ("sys.path.insert(0, 'vendored')\nimport torch", False),
        ("if False: import isaacgym\nimport torch", False),
    ],
)
def test_a_stock_script_is_forked_unless_it_prepares_for_pytorch(run, script, text, forked):
    script("import types; default_generator = types.SimpleNamespace(seed=int)", "torch.py")
    script("import os; os.environ.update(A='1')", "sets_variables.py")
    job = run(*PYTHON, script(f"import os, sys\n{text.replace('; ', chr(10))}\nprint({FORKED})"))
    assert (job.stdout, job.stderr) == (f"{forked}\n", "")


def test_a_syntax_error_is_pythons_to_report(run, script):
    job = run(*PYTHON, script("import keel\ndef ("), status=1)
    assert "SyntaxError" in job.stderr and "_spare" not in job.stderr and "_survey" not in job.stderr


def test_preloaded_modules_are_imported_once_and_see_the_scripts_variables(run, script):
    script("import os; print('imported with', os.environ['THREADS'], os.environ['MODE'])", "slow.py")
    text = """
        import os
        os.environ["THREADS"] = "3"
        os.environ.setdefault("MODE", "default")
        import slow
        """
    job = run("-n", 3, "--preload", "slow", *PYTHON, script(text), env={"THREADS": 1, "MODE": "mine"})
    assert job.stdout == "imported with 3 mine\n"


def test_a_preload_that_fails_costs_only_the_spare(run, script):
    job = run("-n", 2, "--preload", "absent", *PYTHON, script(f"print({FORKED})"))
    assert job.stdout == "False\n" * 2
    assert "no warm spare" in only_message(job) and "absent" in job.stderr


def test_a_spare_that_is_killed_is_replaced_and_harms_no_rank(start, script):
    job = start("-n", 2, "--max-restarts", 1, *PYTHON, script(RESTARTING))
    job.wait_output("forked 0", 2)
    os.kill(spares(job)[0], signal.SIGKILL)
    job.wait_for(lambda: len(spares(job)) == 2, "a second spare")
    assert all(map(is_alive, job.pids().values()))
    os.kill(job.pids()[1], signal.SIGKILL)
    job.wait_output("forked 1", 2)
    (job.folder / "finish").touch()
    assert (faults(job.finish()), starts(job)) == ([("killed", [1])], [2, 2])


def test_a_spare_that_is_stopped_holds_up_no_recovery(start, script):
    job = start("-n", 2, "--max-restarts", 1, *PYTHON, script(RESTARTING))
    job.wait_output("forked 0", 2)
    os.kill(spares(job)[0], signal.SIGSTOP)
    os.kill(job.pids()[1], signal.SIGKILL)
    job.wait_output("forked 1", 2)
    (job.folder / "finish").touch()
    assert faults(job.finish()) == [("killed", [1])]
    assert "the warm spare is stopped" in job.stderr


@pytest.fixture
def importing(start, script):
    """A job whose spare will never finish its imports."""
    script("import time; print('importing'); time.sleep(1000)", "endless.py")
    job = start("-n", 2, "--preload", "endless", *PYTHON, script(RESTARTING))
    job.wait_output("importing")
    return job


def test_ranks_start_cold_if_the_spare_is_killed_in_its_imports(importing):
    os.kill(spares(importing)[0], signal.SIGKILL)
    (importing.folder / "finish").touch()
    assert (importing.finish().stdout.count("cold 0"), faults(importing)) == (2, [])


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 1), (signal.SIGKILL, -9)])
def test_a_job_can_be_ended_during_the_imports(importing, sent, status):
    with leaving_nothing(importing, at_least=1):
        importing.process.send_signal(sent)
        assert importing.finish(status).events("started") == []


@pytest.mark.torch
def test_a_stock_torch_script_is_warm_unpatched_and_seeded_apart(run, script):
    text = """
        import sys
        warm = "torch._dynamo" in sys.modules
        import torch
        torch.optim.SGD([torch.zeros(1)])
        threaded = (torch.ones(500, 500) @ torch.ones(500, 500)).min().item()
        print(warm, "keel.torch" in sys.modules, threaded, torch.rand(2).tolist())
        """
    job = run("-n", 2, *PYTHON, script(text), env={"OMP_NUM_THREADS": 2})
    first, second = lines(job.stdout)
    assert first != second and all(line.startswith("True False 500.0 [") for line in (first, second))
