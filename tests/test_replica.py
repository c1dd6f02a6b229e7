"""Snapshots across nodes: whichever node is lost, and whenever, its buddy has what it needs."""

import os
import re
import signal
from pathlib import Path

import pytest
from harness import PROGRAMS, Job, freeze_tree
from results import results

FAULTY = PROGRAMS / "faulty"
LAYOUT, WORLD, STEPS = [2, 1, 2], 5, 8


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("unbroken") / "job", ["-n", WORLD, FAULTY, STEPS])
    try:
        return results(job.finish(), WORLD)
    finally:
        job.close()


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


def test_the_log_level_shows_the_provider_and_its_settings(cluster):
    env = {"COMEX_OFI_LOG_LEVEL": 2, "COMEX_OFI_PROVIDER": "tcp;ofi_rxm", "COMEX_OFI_CQ_ENTRIES_COUNT": 3}
    job = cluster([1, 1], "--", FAULTY, 2, env=env | {"COMEX_OFI_PROGRESS_THREAD": 0}).finish()
    assert job.stderr.count("provider tcp;ofi_rxm on lo, 3 completions at a time, no progress thread") == 2
    assert "libfabric debug" not in job.stderr


@pytest.mark.parametrize("name, value", [("LIBRARY", "/nowhere/libfabric.so"), ("PROVIDER", "pigeon")])
def test_a_job_without_its_fabric_says_why(cluster, name, value):
    job = cluster([1, 1], "--", FAULTY, 2, env={f"COMEX_OFI_{name}": value}).finish(1)
    assert all(value in job[node].stderr for node in job.nodes())
