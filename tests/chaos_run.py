"""Plays a plan on real processes, as a scheduler that starts an ended job again would, and judges the job."""

import contextlib
import json
import random
import re
import shutil
import subprocess
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from chaos_mishaps import MISHAPS, NODE_TIMEOUT
from chaos_plan import ENV, FOREVER
from cluster import Cluster
from harness import Job, Tail, children, is_alive, wait_until
from hosts import Network
from results import results
from saving import SAVED

REPLACE_TIMEOUT = 15
# A pause in which the job only runs ends after so many steps.
IDLE_STEPS = 40
OWN_MAKING = "exited", "mismatch", "memory"


@dataclass
class Harm:
    """What a round has done to the job."""

    nodes: set = field(default_factory=set)
    pids: set = field(default_factory=set)
    blows: int = 0
    ends_job: bool = False
    disk: bool = False
    outside_loop: bool = False
    overlong: bool = False


class Starvation:
    """The kernel's count of how long processes have waited for a processor."""

    def __init__(self):
        self._samples, self._children = {}, []
        self._sampled_at = self._listed_at = 0

    def sample(self, agents):
        if time.time() - self._sampled_at < 0.25:
            return
        self._sampled_at = time.time()
        # Finding them takes a look at every process.
        if self._sampled_at - self._listed_at > 5:
            self._children, self._listed_at = children(*agents), self._sampled_at
        for pid in agents + self._children:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                waited = int(Path(f"/proc/{pid}/schedstat").read_text().split()[1]) / 1e9
                self._samples.setdefault(pid, [(0, 0)]).append((time.time(), waited))

    def explains(self, pid, when, seconds):
        """Whether the process, or any for None, waited for half of the seconds before `when`."""
        if pid is None:
            return any(self.explains(pid, when, seconds) for pid in self._samples)
        samples = self._samples.get(pid, [(0, 0)])
        before = max(waited for at, waited in samples if at <= when - seconds)
        after = min((waited for at, waited in samples if at >= when + 0.2), default=samples[-1][1])
        return after - before >= seconds / 2


class Run(contextlib.ExitStack):
    """Mounts its disks, so it belongs in a mount namespace of its own."""

    def __init__(self, folder, plan):
        super().__init__()
        self.folder, self.plan = folder, plan
        self.tally, self.diary, self.delayed = Counter(), [], set()
        self._harm, self._earlier = Harm(), Harm()
        self._step, self._resumes_from = -1, None
        self._events, self._agents, self._tails = [], {}, {}
        self._starvation = Starvation()
        # The newest snapshot may have no copy yet.
        self._most_repeated = 2 * plan.snapshot_every

    def play(self):
        self._start()
        for number, blows in enumerate(self.plan.rounds):
            self._earlier, self._harm = self._harm, Harm()
            if number == 0 and self.plan.strikes_the_start:
                self.harm(outside_loop=True)
            elif number == 0:
                self._settle()
            if number == len(self.plan.rounds) - 1 and self.plan.strikes_the_end:
                self.harm(outside_loop=True)
                (self.job.folder / "enough").touch()
            self._play_round(blows)
            self._settle()
        (self.job.folder / "enough").touch()
        self._settle()
        self._compare_with_unbroken_run()

    def harm(self, nodes=(), pids=(), **kinds):
        """A mishap says what it is about to do."""
        self._harm.nodes.update(nodes)
        self._harm.pids.update(pids)
        self._harm.blows += 1
        vars(self._harm).update(kinds)
        # A job that begins anew draws its seed anew.
        if self._may_lose_steps():
            (self.job.folder / "same-seed").touch()

    def note(self, text):
        self.diary.append(f"{time.time():.3f} {text}")

    def _may_lose_steps(self):
        harm = self._harm
        unsaved = harm.disk and (harm.ends_job or (harm.nodes and self.plan.workers == 2))
        return len(harm.nodes) >= min(2, self.plan.workers) or unsaved or harm.outside_loop

    def _may_end(self):
        harm = self._harm
        too_much = 2 * len(harm.nodes) >= self.plan.workers or (harm.nodes and harm.overlong)
        return harm.ends_job or harm.outside_loop or too_much

    def _mount(self, name, size):
        (disk := self.folder / name).mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", name, disk], check=True)
        self.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
        self.callback(shutil.copytree, disk, self.folder / f"{name}-kept")
        return disk

    def _start(self):
        plan = self.plan
        self.checkpoint_disk, self.log_disk = self._mount("saved", "32m"), self._mount("logs", "8m")
        flags = ["--max-restarts", 1000, "--checkpoint-dir", self.checkpoint_disk, "--log-dir", self.log_disk]
        flags += ["--node-timeout", NODE_TIMEOUT, "--replace-timeout", REPLACE_TIMEOUT, "--retry-times", 5]
        flags += ["--stuck-after", plan.workload.stuck_after, "--snapshot-every", plan.snapshot_every]
        flags += ["--ofi-provider", plan.provider]
        flags += ["--checkpoint-every", plan.checkpoint_every] * bool(plan.checkpoint_every)
        network = self.enter_context(Network(self.folder, len(plan.ranks)))
        options = {"spares": plan.spares, "network": network, "env": ENV}
        command = *flags, *plan.workload.command, FOREVER
        self.job = self.enter_context(Cluster(self.folder / "job", plan.ranks, *command, **options))
        for node in range(len(plan.ranks)):
            self.job.start(node)

    def _new_lines(self, path):
        return self._tails.setdefault(path, Tail(path)).new_lines()

    def _look(self):
        for node in self.job.nodes():
            self._agents[node] = self.job[node].process.pid
        for agent in self.job.agents:
            for line in self._new_lines(agent.folder / "stdout"):
                if line.startswith(b"step "):
                    self._step = max(self._step, int(line.split()[1]))
            for event in map(json.loads, self._new_lines(agent.folder / "events.jsonl")):
                if event["event"] == "fault":
                    assert event["kind"] not in OWN_MAKING, (
                        f"nothing was done to cause this: {event['message']}"
                    )
                self._events.append((event, dict(self._agents)))
        self._starvation.sample(list(self._agents.values()))

    def _play_round(self, blows):
        """The pauses only choose the instants."""
        turns = [(blow.begins, 0, blow) for blow in blows] + [(blow.ends, 1, blow) for blow in blows]
        under_way, began, now = {}, {}, 0
        for at, is_end, blow in sorted(turns, key=lambda turn: turn[:2]):
            self._pause(at - now)
            now = at
            if is_end:
                self.note(f"{blow.mishap} ends")
                next(under_way.pop(blow), None)
                # An overloaded machine can keep a node away for longer than the job is to wait for it.
                if blow.ends - blow.begins < REPLACE_TIMEOUT < time.monotonic() - began[blow]:
                    self._harm.overlong = True
                    self.tally["outcome", "faults that the machine drew out past the timeout"] += 1
                continue
            began[blow] = time.monotonic()
            under_way[blow] = MISHAPS[blow.mishap].strike(self, random.Random(blow.seed))
            self.callback(under_way[blow].close)
            victim = next(under_way[blow], None)
            self.note(f"{blow.mishap} hits {victim} at step {self._step}")
            self.tally["fault", blow.mishap] += victim is not None
        self.tally["round", "with one fault" if len(blows) == 1 else "with several faults"] += 1

    def _pause(self, seconds):
        until, step = time.monotonic() + seconds, self._step + IDLE_STEPS
        while (left := until - time.monotonic()) > 0 and self._step < step:
            time.sleep(min(left, 0.05))
            self._look()

    def _ended(self):
        return [node for node in self.job.nodes() if self.job[node].process.poll() is not None]

    def _settle(self):
        """Wait until the job is past every step that it had begun, or has finished. Requeue it if it ends."""
        finishing = (self.job.folder / "enough").exists()
        while self.job.nodes():
            self._look()
            goal = FOREVER if finishing else self._step + self._most_repeated + 2
            wait_until(
                lambda goal=goal: self._look() or self._step >= goal or self._ended(),
                "progress",
                self.job.report,
            )
            if not self._ended():
                self._judge_events()
                (self.job.folder / "same-seed").unlink(missing_ok=True)
                for node in set(range(len(self.plan.ranks))) - set(self.job.nodes()):
                    self.job.start_again(node)
                return
            statuses = self._await_end()
            self._judge_events()
            if 0 not in statuses.values():
                self._start_again(statuses)
            assert finishing or 0 not in statuses.values(), f"status 0 before the end: {statuses}"

    def _await_end(self):
        """Every member must exit by itself. An agent that has not joined would wait for minutes."""
        job = self.job

        def is_member(node):
            return (job[node].folder / "events.jsonl").exists() and job[node].events()

        def is_over():
            self._look()
            return all(node in self._ended() or not is_member(node) for node in job.nodes())

        # A spare that is asked to end leaves alone.
        goal = self._step + IDLE_STEPS
        wait_until(lambda: is_over() or self._step >= goal, "end of the job", job.report)
        statuses = {node: job.leave(node).process.returncode for node in self._ended()}
        self.note(f"agents have exited: {statuses}")
        assert set(statuses.values()) <= {0, 1, SAVED, -15}, f"an agent has crashed: {statuses}"
        if self._step >= goal and job.nodes():
            assert self._may_end(), f"agents have left a job that goes on: {statuses}"
            return {}
        if job.nodes():
            job.kill(*job.nodes())
        pids = [event["pid"] for agent in job.agents for event in agent.events("started")]
        wait_until(lambda: not any(map(is_alive, pids)), "end of the ranks", job.report)
        return statuses

    def _start_again(self, statuses):
        if statuses:
            self._judge_end(statuses)
            self._step = -1
        for node in set(range(len(self.plan.ranks))) - set(self.job.nodes()):
            self.job.start_again(node)

    def _judge_end(self, statuses):
        harm, saved = self._harm, SAVED in statuses.values()
        keeps_failing = harm.blows >= 3 and "has failed 3 times" in self.job.stderr
        assert self._may_end() or keeps_failing, f"the job could have gone on: {statuses}"
        assert saved or self._may_lose_steps() or keeps_failing, f"the job is not saved: {statuses}"
        unharmed = {status for node, status in statuses.items() if node not in harm.nodes}
        assert len(unharmed) <= 1 or self._may_lose_steps(), f"the agents do not exit alike: {statuses}"
        self._resumes_from = None if self._may_lose_steps() else self._step - self._most_repeated
        self.tally["outcome", "was saved, and resumed" if saved else "ended unsaved, and started again"] += 1
        harm.ends_job = False

    def _judge_events(self):
        events, self._events = self._events, []
        told = set()
        for event, agents in events:
            if event["event"] == "fault" and event["message"] not in told:
                told.add(event["message"])
                self._judge_fault(event, agents)
        losses = set()
        for event, _ in events:
            if event["event"] == "recovered":
                assert event["exact"], f"an inexact recovery: {event}"
                if event["steps_repeated"] > self._most_repeated:
                    assert self._may_lose_steps(), f"steps are lost: {event}"
                    losses.add((event["job"], event["step"]))
            if event["event"] == "running" and self._resumes_from is not None:
                assert event["step"] >= self._resumes_from, f"not resumed from {self._resumes_from}: {event}"
                self._resumes_from = None
        told = {(e["job"], e["step"], e["seconds"]) for e, _ in events if e["event"] == "recovered"}
        self.tally["outcome", "recovered"] += len(told)
        self.tally["outcome", "of these, after the loss of every copy"] += len(losses)

    def _judge_fault(self, fault, agents):
        """A fault may be found only after its round. One without a cause needs the kernel's word for it."""
        kind, message = fault["kind"], fault["message"]
        nodes, harmed = self._harm.nodes | self._earlier.nodes, self._harm.pids | self._earlier.pids
        if kind == "killed":
            pid = int(re.search(r"pid (\d+)", message)[1])
            assert "SIGKILL" in message or self._harm.outside_loop, f"a rank has crashed: {message}"
            assert pid in harmed or nodes, f"nobody has killed it: {message}"
        elif kind == "node" and (lost := re.match(r"node (\d+) on .* is lost", message)):
            # Of two nodes that lose touch, either may go.
            if int(lost[1]) not in nodes and not (nodes and (self.plan.workers == 2 or len(nodes) > 1)):
                self._excuse(fault, agents[int(lost[1])])
            self._harm.nodes.add(int(lost[1]))
        elif not self._harm.blows + self._earlier.blows:
            self._excuse(fault, None)

    def _excuse(self, fault, pid):
        starved = self._starvation.explains(pid, fault["time"], NODE_TIMEOUT)
        assert starved, f"it was neither harmed nor starved: {fault['message']}"
        self.tally["outcome", "faults of a process that the machine had starved"] += 1

    def _compare_with_unbroken_run(self):
        """A fault at the end makes the ranks end again, perhaps after another step."""
        ends = re.findall(r"^rank (\d+) (step (\d+) .*)$", self.job.stdout, re.MULTILINE)
        assert {int(rank) for rank, *_ in ends} == set(range(self.plan.world)), "not all ranks have finished"
        for steps in {steps for *_, steps in ends}:
            command = "-n", self.plan.world, *self.plan.workload.command, steps
            with contextlib.closing(Job(self.folder / f"unbroken-{steps}", command, ENV)) as unbroken:
                wanted = results(unbroken.finish(), self.plan.world)
            for rank, line, its_steps in ends:
                assert its_steps != steps or line == wanted[int(rank)], f"rank {rank} has other bytes: {line}"
        assert "Sanitizer" not in self.job.stderr and "runtime error:" not in self.job.stderr
