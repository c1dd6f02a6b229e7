"""Small ranks for the tests of `keel run` itself, and ways to see what a job has left behind."""

import contextlib
import os
import re
import sys
import textwrap
from pathlib import Path

from harness import KEEL_TRAIN, ROOT, is_alive, wait_until

PYTHON = ("--python", sys.executable)
TRAIN = (KEEL_TRAIN, ROOT / "LICENSE", "--steps")
ENDLESS = 10**9


def shell(text):
    """A rank in Bash. There `await FILE` waits for a file in the job's folder, and `idle` for ever."""
    helpers = 'await() { until [ -e "$1" ]; do sleep 0.01; done; }; idle() { await never; }\n'
    return "bash", "-c", helpers + textwrap.dedent(text)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def lines(text):
    return sorted(text.splitlines())


def messages(job):
    return re.findall(r"^keel: (.*)$", job.stderr, re.MULTILINE)


def only_message(job):
    assert re.fullmatch(r"keel: .+\n", job.stderr), job.report()
    return messages(job)[0]


def job_id(job):
    return re.search(r"job (\S+) starts", agent_log(job))[1] if not job.events() else job.events()[0]["job"]


def kept(job, name, log_dir="logs"):
    """A file in the job's own part of the log directory."""
    [path] = (job.folder / log_dir / job_id(job)).glob(f"*/{name}")
    return path


def agent_log(job):
    return (job.folder / "logs" / f"ttp_log.log.{job.process.pid}").read_text()


def spares(job):
    return [int(pid) for pid in re.findall(r"the warm spare is process (\d+)", agent_log(job))]


def _read_each(name):
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            yield int(folder.name), (folder / name).read_bytes()


def descendants(job):
    """The live processes that the job has started, however deep and whoever their parent is now."""
    mark = f"KEEL_JOB_ID={job_id(job)}".encode()
    return {pid for pid, variables in _read_each("environ") if mark in variables and is_alive(pid)}


def working_in(folder):
    """The processes of jobs that were started there, also of one that has failed before it had a name."""
    found = set()
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with contextlib.suppress(OSError):
            found |= {int(link.parent.name)} if link.readlink() == folder else set()
    return found


def shared_memory(pids=None):
    """The memory files and files in /dev/shm that these processes, or any, have mapped: device and inode."""
    pattern = rb" (\S+ \d+) +/(?:memfd:|dev/shm/)"
    return {
        file
        for pid, maps in _read_each("maps")
        if pids is None or pid in pids
        for file in re.findall(pattern, maps)
    }


@contextlib.contextmanager
def leaving_nothing(job, at_least):
    """The block ends the job, which now has `at_least` processes. Then those and its memory must go."""
    before = descendants(job)
    memory = shared_memory(before | {job.process.pid})
    assert len(before) >= at_least and memory
    try:
        yield
        wait_until(lambda: not descendants(job), "end of the job's processes", lambda: descendants(job))
        wait_until(lambda: not memory & shared_memory(), "end of the job's shared memory")
    finally:
        for pid in descendants(job):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, 9)
