"""Runs a small job with one call failed (programs/failing/), and judges how it ends."""

import contextlib
import errno
import itertools
import json
import os
import re
import select
import shutil
import signal
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from cluster import Cluster
from harness import DEADLINE, PROGRAMS, Job, signal_each, wait_until
from launcher import PYTHON, working_in
from saving import IN_DIR, SAVED, checkpoints, preloading, steps_of

STEPS = 5
JOB = PROGRAMS / "faulty_small", STEPS
RANKS = 3
NEVER = 0
SIDE_BY_SIDE = 8  # Trials mostly wait.
EIO, ENOMEM, ENOSPC = map(os.strerror, (errno.EIO, errno.ENOMEM, errno.ENOSPC))


@dataclass(frozen=True)
class Scene:
    """Calls count from `strike`, which is a fault of programs/faulty, or else from the start."""

    flags: tuple = ()
    strike: str = ""
    status: int = 0
    earlier: int = 0
    """How many checkpoints it finds, of steps 1, 2 and so on."""
    nodes: tuple = (RANKS,)
    spares: int = 0
    """With one, the last working node is lost at the strike."""
    warm: bool = False


@dataclass(frozen=True)
class Victim:
    process: str
    calls: str
    node: int = 0
    skips_repeats: bool = False
    lasting: bool = False
    """Every later call fails too."""


class Trial:
    """One run in `folder`, in which the victim's call number `at` fails."""

    def __init__(self, folder, stage, scene, victim, at):
        self.folder, self.stage, self.scene, self.victim, self.at = folder, stage, scene, victim, at
        self.agents = []
        self.complaint, self.announced = None, set()
        self._record = folder.with_suffix(".record")
        self._record.touch()
        in_shm = set(os.listdir("/dev/shm"))
        try:
            with contextlib.ExitStack() as stack:
                self._run(stack)
            self._judge(set(os.listdir("/dev/shm")) - in_shm)
        except AssertionError as complaint:
            self.complaint = str(complaint).partition("\n")[0]
        self._read_record()
        self._record.unlink()

    def outcome(self):
        statuses = sorted({job.process.returncode for job in self.agents})
        return f"status {'/'.join(map(str, statuses))}" if self.call else "not reached"

    def report(self):
        where = subprocess.run(
            ["sh", "-c", 'while read -r file at; do addr2line -fipse "$file" "$at"; done'],
            input="\n".join([*self.stack, ""]),
            capture_output=True,
            text=True,
        )
        head = f"{self.victim} at {self.at}: {self.complaint}\n{self.call} {self.file}: {self.cause}"
        return "\n".join([head, where.stdout, str(self.folder), *(job.report() for job in self.agents)])

    def _read_record(self):
        record = self._record.read_bytes()[:4096] or bytes(8)
        [self.count] = struct.unpack_from("Q", record)
        lines = record[8:].rstrip(b"\0").decode().splitlines()
        self.call, self.cause, self.file, *self.stack = lines or ["", "", ""]

    def _variables(self, node):
        failing = {
            "FAILING_PROCESS": self.victim.process,
            "FAILING_CALLS": self.victim.calls,
            "FAILING_AT": f"{self.at}{'+' * self.victim.lasting}",
            "FAILING_RECORD": self._record,
        }
        if self.victim.skips_repeats:
            failing["FAILING_SKIPS_REPEATS"] = 1
        if self.scene.strike:
            failing["FAILING_AFTER"] = self._struck()
        # What has been freed, or never set, is then no longer zero.
        return (
            preloading("failing") | {"MALLOC_PERTURB_": 165} | (failing if node == self.victim.node else {})
        )

    def _struck(self):
        return self.folder / f"struck-0-{self.scene.strike.partition(':')[0]}-0"

    def _start(self, stack, **popen):
        scene = self.scene
        command = (*PYTHON, self.stage.script) if scene.warm else ()
        args = (*scene.flags, *command, *JOB, *filter(None, [scene.strike]))
        if len(scene.nodes) > 1:
            flags = "--replace-timeout", 0, "--node-timeout", "10s"
            self.cluster = Cluster(self.folder, scene.nodes, *flags, *args, spares=scene.spares)
            stack.enter_context(self.cluster)
        else:
            self.folder.mkdir()
        # A job that starts over before its first step may draw a new seed. Any other must find the first.
        if scene.earlier or not scene.strike:
            (self.folder / ("seeded" if scene.earlier else "same-seed")).touch()
        for path in self.stage.earlier[: scene.earlier]:
            shutil.copytree(path, self.folder / "saved" / path.name)
        for node in range(len(scene.nodes)):
            options = {"env": self._variables(node), **popen}
            if len(scene.nodes) > 1:
                self.agents.append(self.cluster.start(node, **options))
            else:
                self.agents.append(
                    Job(self.folder / "agent", ["-n", RANKS, *args], cwd=self.folder, **options)
                )
                stack.callback(self.agents[0].close)

    def _run(self, stack):
        """Every process of the job inherits one end of a pipe, so the other tells when all are gone."""
        gone, held = os.pipe()
        stack.callback(os.close, gone)
        try:
            self._start(stack, pass_fds=[held])
        finally:
            os.close(held)
        if self.scene.spares:
            wait_until(self._struck().exists, "strike")
            lost = len(self.scene.nodes) - 2
            self.cluster.kill(lost)
            del self.agents[lost]
        elif len(self.agents) > 1:
            self._dismiss_those_who_wait_in_vain()
        if not select.select([gone], [], [], DEADLINE)[0]:
            hangs = any(job.process.poll() is None for job in self.agents)
            signal_each(working_in(self.folder), signal.SIGKILL)
            raise AssertionError("the job hangs" if hangs else "a process is left")
        for job in self.agents:
            job.process.wait()

    def _dismiss_those_who_wait_in_vain(self):
        """Nodes rightly wait for minutes for one that has failed before it joined."""
        victim = self.agents[self.victim.node]
        wait_until(lambda: victim.process.poll() is not None, "end of the job")
        for node, job in enumerate(self.agents):
            began = any(event["event"] != "finished" for each in (victim, job) for event in events_of(each))
            if job is not victim and not began:
                self.cluster.kill(node)
        self.agents = [self.cluster[node] for node in self.cluster.nodes()]

    def _judge(self, new_in_shm):
        self._read_record()
        said, events = told(self.folder), [event for job in self.agents for event in events_of(job)]
        statuses = {job.process.returncode for job in self.agents}
        assert statuses <= {0, 1, 2, SAVED}, f"the status is {statuses}"
        assert not re.search(r"SIG(SEGV|ABRT|BUS|FPE|ILL)|Sanitizer|runtime error:", said), (
            "a process crashed"
        )
        pids = "|".join(str(event["pid"]) for event in events if event["event"] == "started")
        assert not [name for name in new_in_shm if re.search(rf"keel|\b({pids or 'keel'})\b", name)], (
            "/dev/shm"
        )

        assert set(results_in(said)) <= self.stage.results, "the result is wrong"
        assert 0 not in statuses or set(results_in(said)) == self.stage.results, "the result is missing"
        announced = self.announced = {
            Path(event["path"]) for event in events if event["event"] == "checkpoint"
        }
        assert SAVED not in statuses or announced or self.scene.earlier, "the status is 75 with no checkpoint"
        may_have_left_loop = f"step {STEPS - 1}\n" in said
        if statuses == {1} and self.scene.strike and not (self.victim.lasting or may_have_left_loop):
            assert announced or re.search("cannot write a checkpoint|no checkpoint is written", said), (
                "nothing is saved"
            )
        if statuses != {self.scene.status}:
            assert self.call, f"the status is {statuses} though no call failed"
            assert self._names_cause(), "no message names the cause"
        assert 2 not in statuses or self._may_be_usage(), "a shortage is taken for bad usage"
        assert "damaged" not in said or (self.cause, self.call) == (EIO, "pread"), (
            "sound files are called damaged"
        )
        if self.scene.earlier and statuses == {0} and "damaged" not in said:
            loaded = {event["step"] for event in events if event["event"] == "loaded"}
            assert loaded == {self.scene.earlier}, "the newest checkpoint is passed over"
        self._judge_checkpoints(set(announced))

    def _names_cause(self):
        """On the console, unless writing there was what failed."""
        said = (
            told(self.folder)
            if self.call == "write"
            else "".join(job.stderr + job.stdout for job in self.agents)
        )
        return self.cause in said or (
            self.cause == ENOMEM and re.search("(out of|no) memory", said, re.IGNORECASE)
        )

    def _may_be_usage(self):
        """A path or a port that the user has chosen cannot be used."""
        return self.cause in (EIO, ENOSPC) or self.call == "listen"

    def _judge_checkpoints(self, announced):
        found = {manifest.parent for manifest in self.folder.glob("**/[0-9]*-step-*/manifest.json")}
        newest = max(steps_of(found), default=0)
        for path in self.stage.earlier[: self.scene.earlier]:
            copy = self.folder / "saved" / path.name
            pruned = "--checkpoint-keep" in self.scene.flags and newest > self.scene.earlier
            assert pruned or contents(copy) == contents(path), "an earlier checkpoint is harmed"
            found.discard(copy)
            announced.discard(copy)
        assert all(path in found or steps_of([path])[0] < newest for path in announced), (
            "a checkpoint is gone"
        )
        for path in found:
            assert self.stage.resumes(path), "a checkpoint does not resume to the right bytes"


def events_of(job):
    """From either of the agent's files, as a write to one may have failed."""
    node = job.folder.name.rpartition("-node")[2]
    kept = job.folder.parent.glob(f"logs/*/*/{f'node-{node}/' if node.isdigit() else ''}events.jsonl")
    return job.events() + [json.loads(line) for path in kept for line in path.read_text().split("\n")[:-1]]


def told(folder):
    files = (Path(top, name) for top, _, names in os.walk(folder) for name in names)
    return "".join(path.read_text(errors="replace") for path in files if re.search(r"std|\.log", path.name))


def results_in(text):
    return re.findall(r"^rank \d+ step \d+ state \w+$", text, re.MULTILINE)


def contents(checkpoint):
    return {path.name: path.read_bytes() for path in checkpoint.glob("*")}


class Stage:
    """What all trials share: the unbroken run's results, and checkpoints to start from."""

    def __init__(self, folder):
        self._folder, self._numbers = folder, itertools.count()
        job = Job(folder / "unbroken", ["-n", RANKS, *JOB]).finish()
        self.results = set(results_in(job.stdout))
        assert len(self.results) == RANKS
        for step in 1, 2:
            flags = "-n", RANKS, *IN_DIR, "--on-fault", "dump"
            strikes = ["9:step:0:kill"] * step + [f"1:step:{step}:kill"]
            Job(folder / f"saving{step}", [*flags, *JOB, *strikes], cwd=folder).finish(SAVED)
        self.earlier = checkpoints(folder)
        self.script = folder / "warm.py"
        self.script.write_text("import os, sys\nimport keel\nos.execv(sys.argv[1], sys.argv[1:])\n")

    def run(self, scene, victim, at):
        trial = Trial(self._folder / f"trial{next(self._numbers)}", self, scene, victim, at)
        if not trial.complaint:
            shutil.rmtree(trial.folder)
        return trial

    def count(self, scene, victim):
        trial = self.run(scene, victim, NEVER)
        assert not trial.complaint, trial.report()
        return trial.count

    def sweep(self, scene, victim):
        """Fail each call in turn. Timing changes their number, so this goes on until one is not reached."""
        numbers = range(1, self.count(scene, victim) + 1)
        with ThreadPoolExecutor(SIDE_BY_SIDE) as pool:
            trials = list(pool.map(lambda at: self.run(scene, victim, at), numbers))
        while trials and trials[-1].call:
            trials.append(self.run(scene, victim, len(trials) + 1))
        return trials

    @staticmethod
    def _resume(path):
        folder = path.parent / f"from-{path.name}"
        folder.mkdir()
        (folder / "seeded").touch()  # The seed must come from the checkpoint's record.
        job = Job(folder / "agent", ["-n", RANKS, "--resume", path, *JOB], cwd=folder)
        try:
            job.process.wait(DEADLINE)
        finally:
            job.close()
        return job

    def resumes(self, path):
        job = self._resume(path)
        return job.process.returncode == 0 and set(results_in(job.stdout)) == self.results
