"""What agents, couriers and surviving ranks hold must not grow with the number of recoveries."""

import contextlib
import dataclasses
import json
import os
import re
import signal
from collections import Counter
from pathlib import Path

import conda_forge
import pytest
from harness import PROGRAMS, SCRIPTS, Tail, children, wait_until
from results import results

pytestmark = pytest.mark.soak

OWN_SHM = "sh", "-c", 'mount -t tmpfs shm /dev/shm && exec "$@"', "sh"
# A figure is the least of so many samples, as a process may be caught with something in hand.
SAMPLES = 10
RECOVERIES = int(os.environ.get("TEST_RECOVERIES", 1000))
# By then an agent's list of its latest events is full.
WARM_UP = 150
# malloc opens an arena, of two mappings, when two threads happen to meet. Heaps settle slowly.
SLACK = {"mappings": 4, "private KiB": 256}
PYTHON_SLACK_KIB = 2048
# An agent's heap may come to keep the pages of a checkpoint's copy.
AGENT_SLACK_KIB = 1024
# Its connection to the node that keeps being lost comes and goes, and may overlap the one before.
AGENT_SLACK_LINKS = 2
# On libfabric 2, a rank grows once by some 300 KiB, which may be at any recovery.
LIBFABRIC_2_SLACK_KIB = 256
# libfabric 1.17 leaks a description of each endpoint and each connection.
LIBFABRIC_KIB_A_RECOVERY = 6


def holdings(pid):
    proc = Path(f"/proc/{pid}")
    status = {name: int(n) for name, n in re.findall(r"(\w+):\s+(\d+)", (proc / "status").read_text())}
    descriptors, shared = list((proc / "fd").iterdir()), 0
    for descriptor in descriptors:
        with contextlib.suppress(FileNotFoundError):
            shared += descriptor.stat().st_blocks // 2 if "memfd:" in os.readlink(descriptor) else 0
    return {
        "private KiB": status["RssAnon"],
        "memfd KiB": shared,
        "mappings": len((proc / "maps").read_text().splitlines()),
        "descriptors": len(descriptors),
        "threads": status["Threads"],
        "children": len(children(pid)),
        "files in /dev/shm": len(os.listdir(proc / "root/dev/shm")),
    }


class Endurance:
    """Rank 1 is killed again and again. With several nodes, the last is lost in every 20th recovery."""

    def __init__(self, job):
        self.job, self.counts, self._pids = job, Counter(), {}
        self._events, self._output = Tail(job[0].folder / "events.jsonl"), Tail(job[0].folder / "stdout")
        self._await("running")

    def _await(self, name):
        def look():
            assert self.job[0].process.poll() is None, self.job.report()
            for event in map(json.loads, self._events.new_lines()):
                self.counts[event["event"]] += 1
                assert event.get("exact", True), self.job.report()
                if event["event"] == "started":
                    self._pids[event["rank"]] = event["pid"]
            return self.counts[name] > before

        before = self.counts[name]
        wait_until(look, name, self.job.report)
        # Three deaths at one step would end the job.
        self._output.new_lines()
        for _ in range(2):
            wait_until(self._output.new_lines, "another step", self.job.report)

    def recover(self):
        last = len(self.job.ranks) - 1
        if last and self.counts["recovered"] % 20 == 5:
            self.job.kill(last)
            self.job.start_again(last)
        else:
            os.kill(self._pids[1], signal.SIGKILL)
        self._await("recovered")

    def survivors(self):
        found = {}
        for node in self.job.nodes()[:-1] or [0]:
            found[f"agent {node}"] = agent = self.job[node].process.pid
            ranks = {pid: rank for rank, pid in self._pids.items()}
            for pid in children(agent):
                command = Path(f"/proc/{pid}/cmdline").read_text()
                role = next((word for word in ("courier", "pmi") if f"\0{word}\0" in command), "warm spare")
                found[f"rank {ranks[pid]}" if pid in ranks else f"{role} {node}"] = pid
        del found["rank 1"]
        return found

    def measure_at(self, recoveries):
        samples = []
        while self.counts["recovered"] < recoveries or not samples:
            self.recover()
            if self.counts["recovered"] > recoveries - SAMPLES:
                samples.append({(name, pid): holdings(pid) for name, pid in self.survivors().items()})
        return {
            (who, what): min(sample[who][what] for sample in samples if who in sample)
            for who, held in samples[-1].items()
            for what in held
        }


def endure(cluster, start, ranks, command, rank_slack_kib, more_flags=()):
    # An overloaded machine must not evict a survivor.
    flags = "--max-restarts", 2 * RECOVERIES, "--node-timeout", "30s", "--checkpoint-every", 50
    job = cluster(
        ranks, *flags, *more_flags, *command, 10**9, namespaces=True, order=[], env={"SAME_SEED": 1}
    )
    job.hosts = [dataclasses.replace(host, enter=(*host.enter, *OWN_SHM)) for host in job.hosts]
    for node in range(len(ranks)):
        job.start(node)
    endurance = Endurance(job)
    early, late = endurance.measure_at(WARM_UP), endurance.measure_at(RECOVERIES)
    assert early.keys() == late.keys(), "a survivor has not survived"
    agent_slack = {"private KiB": AGENT_SLACK_KIB, "descriptors": AGENT_SLACK_LINKS * (len(ranks) > 1)}
    grown = []
    for ((name, _), what), before, after in ((key, early[key], late[key]) for key in late):
        print(line := f"{name:14}{what:20}{before:10}{after:10}")
        further = agent_slack if name.startswith("agent") else {"private KiB": rank_slack_kib}
        grown += [line] * (after > before + SLACK.get(what, 0) + further.get(what, 0))
    assert not grown
    (job.folder / "enough").touch()
    got = results(job.finish(), job.world)
    steps = int(got[0].split()[1])
    unbroken = start("-n", job.world, *command, steps)
    # The deadline is for a stretch, as the whole takes minutes.
    for step in range(0, steps, 200):
        unbroken.wait_output(f"step {step}\n")
    assert got == results(unbroken.finish(), job.world)


def test_nothing_grows_on_one_node(cluster, start):
    endure(cluster, start, [3], [PROGRAMS / "faulty"], 0)


def test_nothing_grows_on_three_nodes_with_libfabric_2(cluster, start, tmp_path):
    library = conda_forge.installation("TEST_LIBFABRIC_2", "libfabric1=2", tmp_path) / "lib/libfabric.so.1"
    endure(
        cluster, start, [1, 2, 1], [PROGRAMS / "faulty"], LIBFABRIC_2_SLACK_KIB, ["--ofi-library", library]
    )


def test_only_libfabrics_leak_grows_on_three_nodes(cluster, start):
    endure(
        cluster, start, [1, 2, 1], [PROGRAMS / "faulty"], LIBFABRIC_KIB_A_RECOVERY * (RECOVERIES - WARM_UP)
    )


@pytest.mark.torch
def test_nothing_grows_under_ddp(cluster, start):
    endure(cluster, start, [3], [SCRIPTS / "ddp_training.py", "keel"], PYTHON_SLACK_KIB)
