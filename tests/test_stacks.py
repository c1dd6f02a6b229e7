"""The stacks that come with a `suspect` event, and that taking them disturbs no rank."""

import os
import signal
import sys
import time

import pytest
from harness import BUILD, PROGRAMS

LINGERING = PROGRAMS / "lingering"
IMPATIENT = ("--suspect-after", "300ms")

HOLDS_THE_GIL = """
import re, signal, threading, time
from keel import _job, _lib

def backtrack():
    print("lingering", flush=True)
    re.match("(a+)+$", "a" * 64 + "b")

signal.signal(signal.SIGCHLD, lambda *_: print("disturbed", flush=True))
threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
job = _job.current()
if job.rank == 0:
    backtrack()
_lib.call("keel_barrier", _lib.library().keel_world(job.handle), None)
"""


def functions(frames):
    return [frame.partition(" (")[0] for frame in frames]


def stacks_in(job, rank, language, function):
    """On a busy machine a rank may have been suspected earlier, somewhere else."""

    def find():
        found = (event.get("stacks", {}).get(str(rank), {}) for event in job.events("suspect"))
        return next((stacks for stacks in found if function in functions(stacks.get(language, []))), None)

    return job.wait_for(find, f"a stack of rank {rank} with {function}")


@pytest.mark.parametrize("how", ["sleep", "poll", "read", "spin"])
def test_a_c_rank_shows_its_static_functions_and_is_not_disturbed(start, how):
    if how == "spin" and "KEEL_SANITIZE:STRING=thread" in (BUILD / "CMakeCache.txt").read_text():
        pytest.skip("ThreadSanitizer holds a signal back until the thread calls the C library")
    job = start("-n", 2, *IMPATIENT, "--", LINGERING, how)
    stacks = stacks_in(job, 1, "c", f"linger_{how}")
    calls = [name for name in functions(stacks["c"]) if name.startswith(("linger", "main"))]
    assert calls == [f"linger_{how}", "linger", "main"] and stacks["python"] == []
    os.kill(job.pids()[1], signal.SIGUSR1)
    assert not job.finish().events("fault")


def test_a_rank_on_another_node_than_the_controller_shows_its_stack(cluster):
    job = cluster([1, 1], *IMPATIENT, "--", LINGERING, "poll")
    stacks_in(job[0], 1, "c", "linger_poll")
    os.kill(job.pids()[1], signal.SIGUSR1)
    job.finish()


def test_a_rank_that_has_not_joined_is_read_from_outside(start):
    if os.geteuid() != 0:
        pytest.skip("whether a user may read their own processes is up to the system")
    script = f'[ "$RANK" = 1 ] && exec sleep 600; exec {LINGERING} poll'
    stacks_in(start("-n", 2, *IMPATIENT, "--", "sh", "-c", script), 1, "c", "clock_nanosleep")


def test_a_section_declared_in_c_excuses_a_rank_until_its_timeout(start):
    began = time.time()
    job = start("-n", 2, *IMPATIENT, "--", LINGERING, "poll", "evaluation", 1000)
    stacks_in(job, 1, "c", "linger_poll")
    suspect = next(event for event in job.events("suspect") if "evaluation" in event["message"])
    assert suspect["time"] >= began + 1


def test_a_python_rank_that_holds_the_gil_shows_both_stacks(start, tmp_path):
    if "KEEL_SANITIZE:STRING=\n" not in (BUILD / "CMakeCache.txt").read_text():
        pytest.skip("Python cannot load a library that is built with sanitizers")
    (tmp_path / "holder.py").write_text(HOLDS_THE_GIL)
    job = start("-n", 2, *IMPATIENT, "--", sys.executable, tmp_path / "holder.py")
    stacks = stacks_in(job, 0, "python", "match")
    assert f"backtrack ({tmp_path / 'holder.py'}:7)" in stacks["python"]
    assert "_PyEval_EvalFrameDefault" in functions(stacks["c"])
    assert "disturbed" not in job.stdout
