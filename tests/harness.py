"""Drives `keel run` as a user's script would: through its flags, its output and its events."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

from promises import check_event

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("TEST_BUILD", ROOT / "build")).resolve()
KEEL = BUILD / "bin" / "keel"
KEEL_TRAIN = BUILD / "bin" / "keel-train"
# Python cannot load a sanitized library, so a test whose ranks use this one has only its agents sanitized.
PLAIN_LIBRARY = BUILD.with_name(re.sub("-.san$", "", BUILD.name)) / "lib" / "libkeel.so.0"
PROGRAMS = BUILD / "tests"
SCRIPTS = ROOT / "tests" / "programs"
DEADLINE = float(os.environ.get("TEST_DEADLINE", 180))


def clean_environment(extra=None):
    """The caller's environment, less anything that Keel would take for a setting."""
    setting = r"KEEL_|TTP_|MINDIO_|MINDX_|PET_|COMEX_|HCCL_|SLURM_|MASTER_|JOB_COMPLETION_|RANK$|WORLD_SIZE$"
    setting += r"|PYTHON_EXEC$|OMP_NUM_THREADS$|PMIX_DEBUG$|UCX_TLS$|UCX_NET_DEVICES$"
    kept = {name: value for name, value in os.environ.items() if not re.match(setting, name)}
    kept.pop("PYTHONDONTWRITEBYTECODE", None)  # Each rank would compile the parts of PyTorch that it uses.
    kept["KEEL_LIBRARY"] = str(BUILD / "lib" / "libkeel.so.0")
    return kept | {name: str(value) for name, value in (extra or {}).items()}


def wait_until(condition, what, explain=lambda: ""):
    """Looks less often as time passes, which leaves the processors to the jobs."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < DEADLINE, f"no {what} within {DEADLINE} s\n{explain()}"
        time.sleep(min(0.002 + waited / 50, 0.03))
    return result


def _stat(pid):
    """The state of a process, its parent, and so on."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return ["X", "0"]


def state(pid):
    return _stat(pid)[0]


def parent(pid):
    return int(_stat(pid)[1])


def children(*pids):
    everyone = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    return [pid for pid in everyone if parent(pid) in pids]


def is_alive(pid):
    return state(pid) not in "ZX"


def signal_each(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def freeze_tree(*roots):
    """Stop processes and all below them, parents first, so that none starts another or sees one end."""
    frozen, level = [], list(roots)
    while level:
        signal_each(level, signal.SIGSTOP)
        # A parent in vfork stays in state D until its child runs on.
        wait_until(lambda level=level: all(state(pid) in "TtDZX" for pid in level), "stop of the processes")
        frozen += level
        level = children(*level)
    return frozen


def kill_tree(*roots):
    pids = freeze_tree(*roots)
    signal_each(reversed(pids), signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, pids)), "end of the killed processes")


class Tail:
    """Reads a file as it grows, for waits that would otherwise read a long one again and again."""

    def __init__(self, path):
        self._path, self._offset = path, 0

    def new_lines(self):
        if not self._path.exists() or self._path.stat().st_size == self._offset:
            return []
        with open(self._path, "rb") as file:
            file.seek(self._offset)
            lines = file.read().split(b"\n")[:-1]
        self._offset += sum(len(line) + 1 for line in lines)
        return lines


class Job:
    """One `keel run`, with its output and events in `folder`. `through` is a command that starts it."""

    def __init__(self, folder, args, env=None, through=(), cwd=None, **popen):
        self.folder = folder
        folder.mkdir()
        cwd = cwd or folder
        command = [*through, KEEL, "run", "--events", os.path.relpath(folder / "events.jsonl", cwd), *args]
        with open(folder / "stdout", "wb") as out, open(folder / "stderr", "wb") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            self.process = subprocess.Popen(
                [str(word) for word in command], cwd=cwd, env=clean_environment(env), **streams | popen
            )

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text(errors="replace")

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text(errors="replace")

    def report(self):
        return f"--- stdout\n{self.stdout[-4000:]}\n--- stderr\n{self.stderr[-8000:]}"

    def events(self, name=None):
        path = self.folder / "events.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [event for event in map(json.loads, lines) if name in (None, event["event"])]

    def wait_for(self, condition, what):
        def met():
            ended = self.process.poll() is not None
            result = condition()
            assert result or not ended, f"the job ended without {what}\n{self.report()}"
            return result

        return wait_until(met, what, self.report)

    def wait_event(self, name, count=1):
        return self.wait_for(lambda: self.events(name)[count - 1 :], f"{name} event {count}")[0]

    def wait_output(self, text, count=1):
        self.wait_for(lambda: self.stdout.count(text) >= count, f"output {text!r}")

    def pids(self):
        """The newest process of each rank."""
        return {event["rank"]: event["pid"] for event in self.events("started")}

    def finish(self, status=0):
        wait_until(lambda: self.process.poll() is not None, "end of the job", self.report)
        assert self.process.returncode == status, self.report()
        assert "Sanitizer" not in self.stderr and "runtime error:" not in self.stderr, self.report()
        for event in self.events():
            check_event(event)
        return self

    def close(self):
        self.process.kill()
        self.process.wait()


def run_for_module(tmp_path_factory, *args, status=0, **options):
    """What the `run` fixture does, for a fixture that outlives one test."""
    job = Job(tmp_path_factory.mktemp("module") / "job", args, **options)
    try:
        return job.finish(status)
    finally:
        job.close()
