"""Drives `keel run` as a user's script would: through its flags, its output and its events."""

import json
import os
import re
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("TEST_BUILD", ROOT / "build")).resolve()
KEEL = BUILD / "bin" / "keel"
KEEL_TRAIN = BUILD / "bin" / "keel-train"
PROGRAMS = BUILD / "tests"
SCRIPTS = ROOT / "tests" / "programs"
DEADLINE = float(os.environ.get("TEST_DEADLINE", 180))


def clean_environment(extra=None):
    """The caller's environment, less anything that Keel would take for a setting."""
    setting = re.compile(r"KEEL_|TTP_|PET_|MASTER_|RANK$|WORLD_SIZE$|PYTHON_EXEC$|OMP_NUM_THREADS$")
    kept = {name: value for name, value in os.environ.items() if not setting.match(name)}
    kept["KEEL_LIBRARY"] = str(BUILD / "lib" / "libkeel.so.0")
    return kept | {name: str(value) for name, value in (extra or {}).items()}


def wait_until(condition, what, explain=lambda: ""):
    deadline = time.monotonic() + DEADLINE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"no {what} within {DEADLINE} s\n{explain()}"
        time.sleep(0.002)
    return result


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


class Job:
    def __init__(self, folder, args, env=None, **popen):
        self.folder = folder
        folder.mkdir()
        command = [KEEL, "run", "--events", "events.jsonl", *args]
        with open(folder / "stdout", "wb") as out, open(folder / "stderr", "wb") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            self.process = subprocess.Popen(
                [str(word) for word in command], cwd=folder, env=clean_environment(env), **streams | popen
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
        return self

    def close(self):
        self.process.kill()
        self.process.wait()
