"""The things that go wrong. Each is a generator: it strikes, yields whom it hit, and then mends.

One that finds no victim returns without yielding.
"""

import contextlib
import os
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness import children, signal_each

NODE_TIMEOUT = 2.5


@dataclass(frozen=True)
class Mishap:
    strike: Callable
    weight: int
    lasts: bool
    fits: Callable
    patience: Callable
    """The seconds after which Keel must act on it."""


MISHAPS = {}


def mishap(weight, lasts=True, fits=lambda plan: True, patience=lambda plan: NODE_TIMEOUT):
    def register(strike):
        MISHAPS[strike.__name__] = Mishap(strike, weight, lasts, fits, patience)
        return strike

    return register


def has_nodes(plan):
    return plan.workers > 1


def until_stuck(plan):
    return plan.workload.stuck_after


def below_agents(job):
    return children(*(job[node].process.pid for node in running_nodes(job)))


def ranks(job):
    living = below_agents(job)
    return [pid for _, pid in sorted(job.pids().items()) if pid in living]


def others(job, word):
    """The agents' children that are no ranks, and have this word in their command."""
    found, taken = [], ranks(job)
    for pid in below_agents(job):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if pid not in taken and word in Path(f"/proc/{pid}/cmdline").read_text():
                found.append(pid)
    return found


def couriers(job):
    return others(job, "\0courier\0")


def some(rng, choices, count=1):
    return rng.sample(choices, min(count, len(choices)))


def kill(run, pids):
    if pids:
        run.harm(pids=pids)
        signal_each(pids, signal.SIGKILL)
        yield pids


def stop(run, pids):
    if pids:
        run.harm(pids=pids)
        signal_each(pids, signal.SIGSTOP)
        yield pids
        signal_each(pids, signal.SIGCONT)


def running_nodes(job):
    return [node for node in job.nodes() if job[node].process.poll() is None]


@mishap(8, lasts=False)
def kill_ranks(run, rng):
    yield from kill(run, some(rng, ranks(run.job), rng.choice((1, 1, 1, 2, run.plan.world))))


@mishap(3, lasts=False, fits=has_nodes)
def kill_courier(run, rng):
    yield from kill(run, some(rng, couriers(run.job)))


@mishap(2, lasts=False, fits=lambda plan: plan.name != "c")
def kill_warm_spare(run, rng):
    yield from kill(run, some(rng, others(run.job, "keel._spare")))


@mishap(3, patience=until_stuck)
def stop_rank(run, rng):
    yield from stop(run, some(rng, ranks(run.job)))


@mishap(1, fits=has_nodes, patience=until_stuck)
def stop_courier(run, rng):
    yield from stop(run, some(rng, couriers(run.job)))


@mishap(2)
def stop_agent(run, rng):
    for node in some(rng, running_nodes(run.job)):
        run.harm(nodes=[node] * has_nodes(run.plan))
        for _ in stop(run, [run.job[node].process.pid]):
            yield node


@mishap(3, fits=has_nodes)
def freeze_node(run, rng):
    for node in some(rng, running_nodes(run.job)):
        run.harm(nodes=[node])
        run.job.freeze(node)
        yield node
        run.job.thaw(node)


@mishap(4)
def kill_node(run, rng):
    for node in some(rng, running_nodes(run.job)):
        run.harm(nodes=[node])
        run.job.kill(node)
        yield node
        run.job.start_again(node)


@mishap(2)
def kill_agent(run, rng):
    """The kernel has to end the rest of the node."""
    for node in some(rng, running_nodes(run.job)):
        run.harm(nodes=[node])
        run.job.leave(node).close()
        yield node
        run.job.start_again(node)


@mishap(1, lasts=False, fits=has_nodes)
def abandon_node(run, rng):
    """It comes back only once a spare has taken over, or the job has ended."""
    for node in some(rng, running_nodes(run.job)):
        run.harm(nodes=[node], ends_job=True)
        run.job.kill(node)
        yield node


@mishap(2, lasts=False)
def preempt(run, rng):
    for node in some(rng, running_nodes(run.job)):
        run.harm(ends_job=True)
        run.job[node].process.terminate()
        yield node


def cut(run, nodes, **how):
    run.harm(nodes=nodes)
    run.job.network.cut(*nodes, **how)
    yield nodes
    run.job.network.mend()


def any_nodes(run, rng, count=1):
    return rng.sample(range(len(run.plan.ranks)), count)


@mishap(4, fits=has_nodes)
def partition(run, rng):
    yield from cut(run, any_nodes(run, rng, rng.randint(1, len(run.plan.ranks) // 2)))


@mishap(2, fits=has_nodes)
def partition_one_way(run, rng):
    yield from cut(run, any_nodes(run, rng), one_way=True)


@mishap(2, fits=has_nodes)
def lose_packets(run, rng):
    yield from cut(run, any_nodes(run, rng), percent=rng.choice((2, 10, 30)))


@mishap(1, fits=has_nodes, patience=until_stuck)
def block_data_link(run, rng):
    run.harm()
    run.job.network.block(*(ends := any_nodes(run, rng, 2)), run.job.control_port)
    yield ends
    run.job.network.mend()


@mishap(3, fits=has_nodes)
def delay(run, rng):
    for node in some(rng, sorted(set(range(len(run.plan.ranks))) - run.delayed)):
        run.harm(nodes=[node])
        run.delayed.add(node)
        with run.job.network.delay(node, rng.choice((20, 200, 1000))):
            yield node
        run.delayed.remove(node)


def fill(disk, room):
    """Take all of a tmpfs but `room` bytes. The job may be writing to it meanwhile."""
    if not (filler := disk / "filler").exists():
        with open(filler, "wb", buffering=0) as file:
            with contextlib.suppress(OSError):
                while file.write(bytes(1 << 20)):
                    pass
            file.truncate(max(0, os.fstat(file.fileno()).st_size - room))
        yield disk.name
        filler.unlink()


@mishap(3)
def fill_checkpoint_disk(run, rng):
    run.harm(disk=True)
    yield from fill(run.checkpoint_disk, rng.choice((0, 8192, 300000)))


@mishap(2)
def fill_log_disk(run, rng):
    yield from fill(run.log_disk, 0)
