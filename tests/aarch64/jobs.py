"""Jobs of one node under qemu-user, agent and ranks alike. `make test-aarch64` runs these."""

import pytest
from harness import BUILD, PROGRAMS
from launcher import TRAIN
from results import faults, results, strategies

QEMU = "qemu-aarch64", "-L", BUILD / "sysroot"


@pytest.fixture
def emulate(run):
    def run_job(ranks, *command, flags=(), **options):
        return run("-n", ranks, *flags, "--", *QEMU, *command, through=QEMU, **options)

    return run_job


def test_collectives_match_the_reference(emulate):
    assert emulate(3, PROGRAMS / "collectives", 1, 40).stdout.count("passed 40 cases") == 3


def test_one_sided_operations(emulate):
    job = emulate(2, PROGRAMS / "one_sided", "transfers", "contention", env={"ROUNDS": 20})
    assert job.stdout.count("played") == 4


def test_a_killed_rank_is_replaced(emulate):
    job = emulate(2, PROGRAMS / "faulty", 4, "1:step:2:kill")
    assert (faults(job), strategies(job)) == ([("killed", [1])], ["replace"])
    assert results(job, 2) == results(emulate(2, PROGRAMS / "faulty", 4), 2)


def test_training_ends_with_one_set_of_weights(emulate):
    first, second = results(emulate(2, *TRAIN, 5), 2).values()
    assert first.split()[-1] == second.split()[-1]
