"""Snapshots across nodes: whichever node is lost, and whenever, its buddy has what it needs."""

import os
import random
import re
import signal
import time
from pathlib import Path

import pytest
from harness import PROGRAMS, SCRIPTS, freeze_tree, run_for_module, signal_each
from results import results

FAULTY = PROGRAMS / "faulty"
LAYOUT, WORLD, STEPS = [2, 1, 2], 5, 8


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return results(run_for_module(tmp_path_factory, "-n", WORLD, FAULTY, STEPS), WORLD)


def courier_of(agent):
    for task in Path(f"/proc/{agent.process.pid}/task").iterdir():
        for child in (task / "children").read_text().split():
            if Path(f"/proc/{child}/cmdline").read_bytes() == b"keel\0courier\0":
                return int(child)
    raise AssertionError(f"no courier\n{agent.report()}")


def replace(job, node):
    job.kill(node)
    job.start_again(node)


def steps_run(job):
    return [int(step) for step in re.findall(r"^step (\d+)", job.stdout, re.MULTILINE)]


@pytest.mark.parametrize("provider, every", [("tcp", 1), ("tcp;ofi_rxm", 100)])
def test_a_new_buddy_gets_the_copies_again(cluster, unbroken, provider, every):
    """Node 1 is lost in the first step, and then node 0, whose copies it kept."""
    plan = ["2:update:0:hang", "0:update:4:hang"]
    flags = ["--ofi-provider", provider, "--snapshot-every", every]
    job = cluster(LAYOUT, *flags, "--", FAULTY, STEPS, *plan)
    job.wait_output("hang at update 0")
    replace(job, 1)
    job.wait_output("hang at update 4")
    replace(job, 0)
    assert results(job.finish(), WORLD) == unbroken
    recoveries = job[2].events("recovered")
    assert [(event["strategy"], event["exact"]) for event in recoveries] == [("replace", True)] * 2
    assert recoveries[1]["steps_repeated"] in ((1, 2) if every == 1 else (5,))
    assert "no snapshot has survived" not in job.stderr


def test_a_generation_stays_until_the_next_is_copied(cluster, unbroken):
    """Node 1's courier copies nothing past the first snapshot. The job recovers a rank from the second, and
    must then go back to the first: to copies that have outlived the courier that took them."""
    job = cluster(LAYOUT, "--", FAULTY, STEPS, "0:step:0:wait", "0:update:1:kill")
    job.wait_output("wait at step 0")
    freeze_tree(courier_of(job[1]))
    (job.folder / "go").touch()
    job.wait_output("step 1 repeated")
    os.kill(courier_of(job[2]), signal.SIGKILL)
    job.next_event("fault", kind="link")
    assert max(steps_run(job)) == 1 and not job[0].events("recovered")
    replace(job, 1)
    assert results(job.finish(), WORLD) == unbroken
    assert steps_run(job).count(0) == 2
    assert "no snapshot has survived" not in job.stderr


def test_a_fault_while_slices_are_loaded(cluster, unbroken):
    job = cluster(LAYOUT, "--", FAULTY, STEPS, "3:update:3:kill", "3:load:0:trap")
    assert results(job.finish(), WORLD) == unbroken
    assert [event["ranks"] for event in job[0].events("fault")] == [[3], [3]]
    assert steps_run(job) == [0, 1, 2, 3, 3, 4, 5, 6, 7]


@pytest.mark.soak
def test_a_transfer_that_fails_between_live_ranks_is_no_hang(cluster):
    """The kernel cannot put what it receives into the replacement's weights."""
    job = cluster(LAYOUT, "--max-restarts", 1, "--", FAULTY, STEPS, "3:update:3:kill", "3:receive:0:trap")
    fault = job.finish(75)[0].events("fault")[1]
    assert fault["kind"] == "link" and 3 in fault["ranks"] and "has failed" in fault["message"], job.report()


@pytest.mark.soak
@pytest.mark.parametrize("lost, survives", [((1, 3), True), ((1, 2), False)])
def test_two_of_five_nodes_lost_at_once(cluster, unbroken, lost, survives):
    job = cluster([1] * WORLD, "--", FAULTY, STEPS, "1:update:4:hang")
    (job.folder / "same-seed").touch()
    job.wait_output("hang at update")
    job.kill(*lost)
    for node in lost:
        job.start_again(node)
    assert results(job.finish(), WORLD) == unbroken
    assert ("no snapshot has survived" not in job.stderr) == survives


@pytest.mark.soak
@pytest.mark.parametrize("provider", ["tcp", "tcp;ofi_rxm"])
def test_nodes_ranks_and_couriers_killed_at_random(cluster, run, provider):
    """The pauses only choose the instants: in training, in a refill, or in a load."""
    seed = random.randrange(2**32)
    print("seed", seed)
    rng = random.Random(seed)
    job = cluster(LAYOUT, "--ofi-provider", provider, "--max-restarts", 1000, "--", FAULTY, 10**9)
    job.next_event("running")
    for _ in range(12):
        lost, other = rng.sample(range(len(LAYOUT)), 2)
        time.sleep(rng.uniform(0, 0.2))
        replace(job, lost)
        time.sleep(rng.uniform(0, 2))
        victims = [courier_of(job[other]), job.pids()[job.ranks_of(other)[0]]]
        signal_each(rng.sample(victims, rng.randrange(3)), signal.SIGKILL)
        further = steps_run(job)[-1] + 5
        job.wait_for(lambda further=further: steps_run(job)[-1] >= further, "more steps")
    (job.folder / "enough").touch()
    found = results(job.finish(), WORLD)
    assert found == results(run("-n", WORLD, FAULTY, found[0].split()[1]), WORLD)
    assert "no snapshot has survived" not in job.stderr


@pytest.mark.soak
@pytest.mark.torch
def test_a_fault_while_python_loads(cluster, run):
    command = SCRIPTS / "ddp_training.py", "keel", 10
    job = cluster([1, 1, 1], "--", *command, "1:update:3", "1:load:0", env={"OMP_NUM_THREADS": 1})
    assert results(job.finish(), 3) == results(run("-n", 3, *command), 3)
    assert [event["ranks"] for event in job[0].events("fault")] == [[1], [1]]


def test_the_log_level_shows_the_provider_and_its_settings(cluster):
    env = {"COMEX_OFI_LOG_LEVEL": 2, "COMEX_OFI_PROVIDER": "tcp;ofi_rxm", "COMEX_OFI_CQ_ENTRIES_COUNT": 3}
    job = cluster([1, 1], "--", FAULTY, 2, env=env | {"COMEX_OFI_PROGRESS_THREAD": 0}).finish()
    assert job.stderr.count("provider tcp;ofi_rxm on lo, 3 completions at a time, no progress thread") == 2
    assert "libfabric debug" not in job.stderr


@pytest.mark.parametrize("name, value", [("LIBRARY", "/nowhere/libfabric.so"), ("PROVIDER", "pigeon")])
def test_a_job_without_its_fabric_says_why(cluster, name, value):
    job = cluster([1, 1], "--", FAULTY, 2, env={f"COMEX_OFI_{name}": value}).finish(1)
    assert all(value in job[node].stderr for node in job.nodes())
