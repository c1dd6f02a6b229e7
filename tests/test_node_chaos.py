"""Ranks, couriers and whole nodes fail at random instants, also during each other's recoveries."""

import os
import random
import re
import signal
import time
from pathlib import Path

import pytest
from harness import PROGRAMS, signal_each
from results import results

FAULTY = PROGRAMS / "faulty"


def couriers(job):
    """By the agents' own word: the logs name each one that was started."""
    logs = "".join(path.read_text() for path in (job.folder / "logs").glob("ttp_log*"))
    agents = {job[node].process.pid for node in job.nodes()}
    return [
        pid for pid in map(int, re.findall(r"the courier is process (\d+)", logs)) if parent(pid) in agents
    ]


def parent(pid):
    try:
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    except (FileNotFoundError, ProcessLookupError):
        return None


def kill_ranks(job, rng):
    agents = {job[node].process.pid for node in job.nodes()}
    living = sorted(pid for pid in job.pids().values() if parent(pid) in agents)
    signal_each(rng.sample(living, min(len(living), rng.choice((1, 1, 2)))), signal.SIGKILL)


def kill_courier(job, rng):
    for pid in rng.sample(found := couriers(job), min(len(found), 1)):
        os.kill(pid, signal.SIGKILL)


def kill_node(job, rng):
    job.kill(node := rng.choice(job.nodes()))
    job.start_again(node)


def silence_node(job, rng):
    lost = f"node {(node := rng.choice(job.nodes()))} on"
    witness = job[min(set(job.nodes()) - {node})]
    seen = witness.stderr.count(lost)
    job.freeze(node)
    job.wait_for(lambda: witness.stderr.count(lost) > seen, "the loss of the silent node")
    job.thaw(node)


def await_calm(job):
    """Three failures at one step would rightly end the job, and a second lost node may be the buddy."""

    def is_calm():
        told = [job[node].events() for node in job.nodes()]
        latest = max((events[-1] for events in told if events), key=lambda event: event["time"])
        return all(told) and latest["event"] == "recovered" and latest["time"] > began

    began = time.time() - 0.001
    job.wait_for(is_calm, "a recovery")
    job.wait_output("\n", job.stdout.count("\n") + 3)


def survive_chaos(cluster, run, ranks, rounds, seed, provider="net"):
    """The pauses only choose the instants. The unbroken job runs as many steps afterwards."""
    rng = random.Random(seed)
    job = cluster(ranks, "--max-restarts", 1000, FAULTY, 10**9, env={"COMEX_OFI_PROVIDER": provider})
    job.next_event("running")
    for _ in range(rounds):
        mishaps = [rng.choice((kill_ranks, kill_courier, kill_node, kill_node, silence_node))]
        mishaps += rng.choice(([], [kill_ranks], [kill_courier]))
        for mishap in rng.sample(mishaps, len(mishaps)):
            time.sleep(rng.uniform(0, 0.5) * rng.choice((0.01, 0.1, 1)))
            mishap(job, rng)
        await_calm(job)
    (job.folder / "enough").touch()
    got = results(job.finish(), job.world)
    assert got == results(run("-n", job.world, FAULTY, got[0].split()[1]), job.world)
    recoveries = [event for agent in job.agents for event in agent.events("recovered")]
    assert recoveries and all(event["exact"] and event["steps_repeated"] <= 2 for event in recoveries)


def test_random_failures_of_ranks_couriers_and_nodes(cluster, run):
    survive_chaos(cluster, run, [1, 2, 1], rounds=3, seed=1)


@pytest.mark.soak
@pytest.mark.parametrize("provider", ["net", "tcp;ofi_rxm"])
@pytest.mark.parametrize("ranks", [[1, 2, 1], [2, 1, 1, 3, 1]], ids=["3 nodes", "5 nodes"])
def test_many_random_failures(cluster, run, ranks, provider):
    survive_chaos(cluster, run, ranks, rounds=30, seed=len(ranks), provider=provider)


@pytest.mark.soak
def test_a_stopped_courier_is_replaced(cluster):
    job = cluster([1, 1, 1], "--stuck-after", "1s", FAULTY, 10**9)
    job.next_event("running")
    os.kill(couriers(job)[0], signal.SIGSTOP)
    assert job.next_event("fault")["kind"] == "link"
    assert job.next_event("recovered")["exact"]
