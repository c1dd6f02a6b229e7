"""Jobs that go on with fewer ranks, and grow back."""

import os
import re
import signal

import pytest
from chaos_mishaps import couriers
from harness import PROGRAMS
from launcher import ENDLESS
from managing import Manager, ctl
from saving import BAD_DISK, FAULTY, IN_DIR, SAVED, checkpoints, flip_a_bit, loaded, shard, synced

ELASTIC = "--min-nodes", 2, "--replace-timeout", "1s"


def expect_size(job, strategy, world):
    """Returns the checkpoint through which the job has gone."""
    checkpoint = job.next_event("checkpoint", [min(job.nodes())])
    assert job.next_event("resized")["world"] == world
    recovered = job.next_event("recovered")
    assert (recovered["strategy"], recovered["exact"]) == (strategy, False), job.report()
    assert (
        recovered["steps_repeated"] <= 2 and checkpoint["step"] <= recovered["step"] <= checkpoint["step"] + 1
    )
    return checkpoint["path"]


def ends(job):
    return sorted(re.findall(r"^rank \d+ step .*", job.stdout, re.MULTILINE))


def assert_as_if_resumed(job, run, path, world):
    """A job of that size on one node, resumed from the checkpoint, must end alike."""
    (job.folder / "enough").touch()
    found = ends(job.finish())
    (job.folder / "enough").unlink()
    assert len(found) == world, job.report()
    assert found == ends(run("-n", world, "--resume", path, FAULTY, found[0].split()[3], cwd=job.folder))


def begin(cluster, ranks, *flags, **options):
    job = cluster(ranks, *flags, FAULTY, ENDLESS, order=[], **options)
    (job.folder / "same-seed").touch()
    for node in range(len(ranks)):
        job.start(node)
    job.next_event("running")
    return job


@pytest.mark.parametrize(
    "lost", [0, pytest.param(1, marks=pytest.mark.soak), pytest.param(2, marks=pytest.mark.soak)]
)
def test_a_job_shrinks_and_grows_back_unasked(cluster, run, lost):
    job = begin(cluster, [1, 2, 1], *ELASTIC)
    job.kill(lost)
    expect_size(job, "downgrade", 4 - job.ranks[lost])
    job.start_again(lost)
    assert_as_if_resumed(job, run, expect_size(job, "upgrade", 4), 4)


def test_a_courier_that_is_stopped_in_a_resize_does_not_hold_it_up(cluster):
    """If the stop comes too late, ranks run and the courier is replaced, for which --stuck-after is short."""
    job = begin(cluster, [1, 1, 1], *ELASTIC, "--stuck-after", "5s")
    old = set(couriers(job))
    job.kill(2)
    os.kill(min(job.wait_for(lambda: set(couriers(job)) - old, "a new courier")), signal.SIGSTOP)
    job.next_event("recovered")


@pytest.mark.heavy
def test_a_manager_shrinks_a_job_that_then_recovers_as_any(cluster, run):
    job = begin(cluster, [2, 1, 1], env={"MINDX_TASK_ID": "1"})
    assert ctl(job[0], "upgrade") == "the job has all its ranks\n"
    job.kill(1)
    Manager(job[2]).order("downgrade", incident=job.next_event("offer")["incident"])
    path = expect_size(job, "downgrade", 3)
    assert "no spare node" in ctl(job[0], "upgrade", status=1)
    job.kill(2)
    assert job.next_event("fault")["ranks"] == [2]
    job.next_event("offer")
    job.start_again(1)
    ctl(job[0], "recover")
    assert job.next_event("recovered")["exact"]
    assert_as_if_resumed(job, run, path, 3)


@pytest.mark.heavy
def test_a_fault_in_the_middle_of_a_downgrade_and_of_an_upgrade(cluster, run):
    job = begin(cluster, [1, 1, 1, 1], *ELASTIC, namespaces=True)
    job.kill(3)
    job.next_event("resized")
    job.kill(0)
    assert job.next_event("resized")["world"] == 2
    assert job.next_event("recovered")["strategy"] == "downgrade"
    job.start_again(3)
    path = job.next_event("checkpoint", [1])["path"]
    assert job.next_event("resized")["world"] == 3
    os.kill(job.next_event("started", [1], rank=0)["pid"], signal.SIGKILL)
    assert job.next_event("recovered")["strategy"] == "upgrade"
    assert_as_if_resumed(job, run, path, 3)


def test_a_downgrade_is_called_off_if_its_checkpoint_does_not_read_back(cluster, run):
    job = begin(cluster, [1, 1, 1], *ELASTIC, *IN_DIR, env=BAD_DISK | {"MINDX_TASK_ID": "1"})
    (hold := job.folder / "hold-manifest.json").touch()
    job.kill(2)
    job.next_event("offer")
    ctl(job[0], "downgrade", "--no-wait")
    job.wait_for(lambda: "manifest.json" in synced(job.folder), "a save")
    flip_a_bit(checkpoints(job.folder)[0] / shard(1))
    hold.unlink()
    job.next_event("cancelled")
    step = job.next_event("checkpoint")["step"]
    assert f"{shard(1)} is damaged" in job.finish(SAVED).stderr and not job[0].events("resized")
    assert loaded(run("-n", 3, *IN_DIR, FAULTY, step, cwd=job.folder)) == [step]


@pytest.mark.soak
def test_a_downgrade_writes_again_a_checkpoint_that_has_been_damaged_since(cluster, run):
    job = begin(cluster, [1, 1, 1], *ELASTIC, *IN_DIR, "--checkpoint-every", "50ms")
    ctl(job[0], "pause")
    step = job.next_event("paused")["step"]
    job.wait_for(lambda: step in [event["step"] for event in job[1].events("checkpoint")], "its checkpoint")
    flip_a_bit(checkpoints(job.folder)[-1] / shard(0))
    job.kill(0)
    assert job.next_event("loaded")["step"] == step and "damaged" not in job.stderr


@pytest.mark.soak
def test_a_controller_that_took_over_a_smaller_job_names_stragglers_of_the_whole(cluster):
    job = cluster([4, 1, 2, 1], *ELASTIC, PROGRAMS / "paced")
    job.next_event("running")
    for node in 0, 1:
        job.kill(node)
        job.next_event("recovered", strategy="downgrade")
    (job.folder / "slow-1").touch()
    job.next_event("suspect", kind="slow", ranks=[1])
    (job.folder / "slow-1").rename(job.folder / "slow-6")
    job.start_again(0)
    job.next_event("recovered", [2], strategy="upgrade")
    job.next_event("suspect", [2], kind="slow", ranks=[6])
    (job.folder / "enough").touch()
    job.finish()


@pytest.mark.soak
def test_state_of_only_some_ranks_is_saved_and_not_downgraded(cluster):
    job = cluster([2, 1, 1], *ELASTIC, PROGRAMS / "sharded", ENDLESS)
    job.next_event("running")
    job.kill(2)
    job.next_event("cancelled")
    assert "would not load at another world size" in job.finish(SAVED).stderr


@pytest.mark.heavy
def test_a_job_that_would_get_too_small_is_saved(cluster):
    job = begin(cluster, [1, 1], *ELASTIC)
    job.kill(1)
    job.finish(75)
    assert not job[0].events("resized") and "no node has taken over rank 1" in job.stderr


@pytest.mark.heavy
def test_a_migration_that_cannot_be_saved_is_called_off(cluster):
    job = begin(cluster, [3, 3], "--checkpoint-dir", "saved", spares=1)
    for path in (job.folder / "saved").glob("*"), (job.folder / "saved").glob(".*"):
        list(map(os.unlink, path))
    (job.folder / "saved").rmdir()
    (job.folder / "saved").touch()
    assert "could not migrate after all" in ctl(job[0], "migrate", 0, status=1)
    recovered = job.next_event("recovered")
    assert (recovered["strategy"], recovered["exact"], recovered["steps_repeated"]) == ("restart", True, 0)
    (job.folder / "enough").touch()
    assert len(ends(job.finish()[0])) == 3


@pytest.mark.heavy
def test_an_agent_that_ends_as_the_job_shrinks_leaves_its_old_place_alone(cluster):
    """Its own ranks and those that it has copies of lie beyond the end of the new world."""
    flags = *IN_DIR, "--min-nodes", 2, "--node-timeout", "10s"
    job = begin(cluster, [1, 1, 4, 1], *flags, env=BAD_DISK | {"MINDX_TASK_ID": "1"})
    (hold := job.folder / "hold-manifest.json").touch()
    job.kill(2)
    job.next_event("offer")
    ctl(job[0], "downgrade", "--no-wait")
    job.wait_for(lambda: "manifest.json" in synced(job.folder), "a save")
    job.freeze(3)
    job[3].process.terminate()
    hold.unlink()
    step = job.next_event("checkpoint")["step"]
    job.next_event("resized")
    Manager(job[0]).ask("config")  # By its answer, the controller has sent the view to all.
    job.freeze(0), job.freeze(1)
    job.thaw(3)
    job.next_event("resized")
    status = Manager(job[3]).ask("status")
    assert (status["state"], [rank["health"] for rank in status["ranks"]]) == ("ending", ["unheard"] * 3)
    job.kill(0, 1)
    assert f"to resume at step {step}," in job.finish(SAVED)[3].stderr
