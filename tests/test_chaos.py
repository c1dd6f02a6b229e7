"""A few seeds of chaos.py, which `make chaos` runs many of, and what needs more patience than a seed has."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest
from chaos import UNAVAILABLE
from chaos_mishaps import couriers
from harness import PROGRAMS, ROOT
from results import faults

FAULTY = PROGRAMS / "faulty"


def chaos(*args):
    command = [sys.executable, ROOT / "tests" / "chaos.py", *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == UNAVAILABLE:
        pytest.skip(done.stderr.strip())
    assert done.returncode == 0, done.stdout + done.stderr


def test_one_seed():
    chaos("c", "--seed", 8, "--rounds", 2)


@pytest.mark.soak
@pytest.mark.parametrize(("workload", "seeds"), [("c", 20), ("ddp", 2), ("fsdp2", 2)])
def test_more_seeds(workload, seeds):
    chaos(workload, "--seeds", seeds, "--jobs", 2)


@pytest.mark.soak
def test_a_stopped_courier_is_replaced(cluster):
    job = cluster([1, 1, 1], "--stuck-after", "1s", FAULTY, 10**9)
    job.next_event("running")
    os.kill(couriers(job)[0], signal.SIGSTOP)
    assert job.next_event("fault")["kind"] == "link"
    assert job.next_event("recovered")["exact"]


@pytest.mark.soak
@pytest.mark.parametrize("provider", ["net", "tcp;ofi_rxm"])
def test_a_rank_outlives_a_peer_whose_message_it_has_half_received(cluster, provider):
    """The pauses only choose the instants, most of which fall within a message on so slow a link."""
    flags = "--ofi-provider", provider, "--node-timeout", "30s"
    job = cluster([1, 1], *flags, FAULTY, 10**9, namespaces=True)
    job.next_event("running")
    rng = random.Random(0)
    for _ in range(6):
        with job.network.delay(1, 200):
            time.sleep(rng.uniform(0.2, 1))
            os.kill(job.pids()[0], signal.SIGKILL)
            job.next_event("fault")
        job.next_event("recovered")
        job.wait_output("\n", job.stdout.count("\n") + 3)
    assert faults(job[0]) == [("killed", [0])] * 6
