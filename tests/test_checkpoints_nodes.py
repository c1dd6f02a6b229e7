"""Dumps on several nodes, some of which are lost. Each checkpoint must give the bytes of an unbroken run."""

import os
import shutil
import signal

import pytest
from harness import PROGRAMS, is_alive, wait_until
from launcher import ENDLESS
from managing import ctl
from results import results
from saving import (
    BAD_DISK,
    FAULTY,
    IN_DIR,
    SAVED,
    checkpoints,
    flip_a_bit,
    last_checkpoint,
    loaded,
    shard,
    synced,
)

DUMP = "--on-fault", "dump"


@pytest.fixture
def assert_resumes(run):
    """On one node, and in a directory in which another seed is drawn."""

    def resume_and_compare(job, *flags):
        events = [last_checkpoint(job[node]) for node in job.nodes()]
        assert len({event["path"] for event in events}) == 1, job.report()
        command = "-n", job.world, *IN_DIR, FAULTY, events[0]["step"] + 2
        resumed = run(*flags, *command, cwd=job.folder)
        assert loaded(resumed) == [events[0]["step"]]
        assert results(resumed, job.world) == results(run(*command), job.world)

    return resume_and_compare


def test_a_lost_node_is_saved_from_its_buddys_copies(cluster, assert_resumes):
    job = cluster([1, 2, 1], *IN_DIR, *DUMP, FAULTY, ENDLESS, env=BAD_DISK)
    job.next_event("running")
    job.kill(1)
    job.finish(SAVED)
    assert sorted(synced(job.folder)) == ["manifest.json", *map(shard, range(4))]
    assert_resumes(job)


def test_the_second_of_two_nodes_saves_alone(cluster, assert_resumes):
    job = cluster([2, 1], *IN_DIR, "--replace-timeout", 0, FAULTY, ENDLESS)
    job.next_event("running")
    job.kill(0)
    assert_resumes(job.finish(SAVED))


@pytest.mark.parametrize(
    "harm",
    [
        pytest.param(None, id="none"),
        pytest.param(shutil.rmtree, id="removed"),
        pytest.param(
            lambda path: (path / "manifest.json").unlink(), id="no-manifest", marks=pytest.mark.soak
        ),
    ],
)
def test_a_node_alone_writes_its_last_checkpoint_again_only_if_that_is_gone(cluster, assert_resumes, harm):
    flags = *IN_DIR, "--checkpoint-every", "50ms", "--replace-timeout", 0
    job = cluster([1, 1], *flags, FAULTY, ENDLESS, env=BAD_DISK)
    job.next_event("running")
    ctl(job[0], "pause")
    step = job.next_event("paused")["step"]
    job.wait_for(lambda: step in [event["step"] for event in job[1].events("checkpoint")], "its checkpoint")
    if harm:
        harm(checkpoints(job.folder)[-1])
    (job.folder / "synced").unlink()
    job.kill(0)
    assert last_checkpoint(job.finish(SAVED)[1])["step"] == step
    assert sorted(synced(job.folder)) == (["manifest.json", shard(0), shard(1)] if harm else [])
    assert_resumes(job)


@pytest.mark.parametrize("gone", [True, pytest.param(False, marks=pytest.mark.soak)], ids=["gone", "there"])
def test_a_node_that_has_joined_since_the_last_checkpoint_looks_for_it(cluster, assert_resumes, gone):
    flags = *IN_DIR, "--checkpoint-every", "50ms", "--snapshot-every", 10**6
    job = cluster([1, 1], *flags, "--", FAULTY, ENDLESS)
    job.next_event("checkpoint")
    job.wait_output("step 20\n")
    job.kill(1)
    job.start(1, "--replace-timeout", 0)
    job.next_event("recovered")
    assert not loaded(job[1]) and not job[1].events("checkpoint")
    [only] = checkpoints(job.folder)
    if gone:
        shutil.rmtree(only)
    job.kill(0)
    assert_resumes(job.finish(SAVED))
    assert checkpoints(job.folder) == [only]


def test_a_spare_names_the_checkpoint_that_the_job_has_loaded(cluster, run):
    given = last_checkpoint(run("-n", 1, *DUMP, FAULTY, 9, "0:update:3:kill", status=SAVED))["path"]
    job = cluster([1, 1], *DUMP, "--resume", given, FAULTY, 9, "0:step:3:kill", spares=1)
    assert job.next_event("loaded", [1])["path"] == given
    assert last_checkpoint(job.finish(SAVED)[1])["path"] == given
    assert "run the same command again\n" in job[1].stderr


def test_the_save_callback_is_told_the_step_that_a_node_has_saved_alone(cluster):
    job = cluster([1, 1], "--replace-timeout", 0, PROGRAMS / "called", "0:step:hang")
    job.wait_output("waits")
    job.kill(0)
    step = last_checkpoint(job.finish(SAVED)[1])["step"]
    assert f"1 save {step}\n" in job.stdout


@pytest.mark.parametrize(("ranks", "lost"), [([1, 2, 1], 1), ([2, 1], 0)], ids=["a-majority", "alone"])
def test_a_job_whose_directory_fails_is_saved_under_the_log_directory(cluster, assert_resumes, ranks, lost):
    job = cluster(ranks, *IN_DIR, "--log-dir", "logs", "--replace-timeout", 0, FAULTY, ENDLESS)
    job.next_event("running")
    (job.folder / "saved").rename(job.folder / "gone")
    (job.folder / "saved").touch()
    job.kill(lost)
    path = last_checkpoint(job.finish(1)[job.nodes()[0]])["path"]
    assert f"run the same command again with --resume {path}\n" in job.stderr
    (job.folder / "saved").unlink()
    assert_resumes(job, "--resume", path)


@pytest.mark.soak
def test_a_minority_that_has_all_parts_between_them_saves(cluster, assert_resumes):
    job = cluster([1, 1, 1, 1], *IN_DIR, "--replace-timeout", 0, FAULTY, ENDLESS)
    job.next_event("running")
    job.kill(0, 2)
    assert_resumes(job.finish(SAVED))


@pytest.mark.parametrize("lose", ["kill", pytest.param("freeze", marks=pytest.mark.soak)])
def test_a_minority_gives_up_together_with_its_controller(cluster, assert_resumes, lose):
    """Only the controller's timeout is short, so node 2 saves in time only if it is told."""
    job = cluster([1] * 5, *IN_DIR, FAULTY, ENDLESS, spares=1, order=[])
    for node in range(5):
        job.start(node, "--replace-timeout", "1h" if node else 0)
    job.next_event("running")
    if lose == "freeze":
        for node in 1, 3, 4:
            job.freeze(node)
        job[0].wait_event("finished")
    job.kill(1, 3, 4)
    job[0].finish(SAVED)
    assert_resumes(job.finish(SAVED))


def paused(cluster, *flags, spares=0):
    job = cluster([1] * 4, *flags, "--replace-timeout", 0, FAULTY, ENDLESS, spares=spares, env=BAD_DISK)
    job.next_event("running")
    ctl(job[0], "pause")
    return job, job.next_event("paused")["step"]


def test_a_node_that_saves_alone_is_overtaken_by_another(cluster, assert_resumes):
    """Without the spares, neither working node has a majority."""
    job, _ = paused(cluster, *IN_DIR, spares=2)
    (publishing := job.folder / "hold-manifest.json").touch()
    job.freeze(1)
    job.kill(2, 3)
    job.wait_for(lambda: "manifest.json" in synced(job.folder), "a save")
    (writing := job.folder / f"hold-{shard(1)}").touch()
    job.thaw(1)
    job.wait_for(lambda: synced(job.folder).count(shard(1)) == 2, "the late node's save")
    publishing.unlink()
    job.next_event("checkpoint", [0])
    writing.unlink()
    assert "cannot write" not in job.finish(SAVED).stderr and len(checkpoints(job.folder)) == 1
    assert_resumes(job)


@pytest.mark.parametrize(
    "flags", [pytest.param((), marks=pytest.mark.soak), IN_DIR], ids=["in-place", "in-the-log-directory"]
)
def test_the_second_try_of_one_node_in_a_minority_gets_the_others_parts(cluster, assert_resumes, flags):
    job, step = paused(cluster, *flags)

    def receipts():
        return len(list(job.folder.rglob("*.receipt")))

    job.freeze(3)
    job.kill(0, 2)
    job.wait_for(lambda: receipts() >= 2, "node 1's part")
    job.freeze(1)
    before = receipts()
    (job.folder / "full-once").touch()
    job.thaw(3)
    job.wait_for(lambda: receipts() > before or job[3].events("checkpoint"), "node 3's second try")
    job.thaw(1)
    job[3].wait_event("finished")
    if not job[3].events("checkpoint"):  # It has waited no longer than the --node-timeout.
        job.leave(3)
    saved = last_checkpoint(job.finish(1 if flags else SAVED)[1])
    assert saved["step"] == step and "trying once more" in job.stderr
    assert_resumes(job, "--resume", saved["path"])


@pytest.mark.parametrize(
    ("nodes", "lost", "file"),
    [
        (3, 0, shard(0)),
        pytest.param(3, 1, shard(1), marks=pytest.mark.soak),
        pytest.param(3, 2, shard(1), marks=pytest.mark.soak),
        pytest.param(3, 0, "manifest.json", marks=pytest.mark.soak),
        pytest.param(2, 0, shard(0), marks=pytest.mark.soak),
    ],
)
def test_a_node_is_lost_in_the_middle_of_a_dump(cluster, assert_resumes, nodes, lost, file):
    """Node 0 is the controller, and publishes."""
    job = cluster([1] * (nodes - 1) + [2], *IN_DIR, FAULTY, ENDLESS, env=BAD_DISK)
    (hold := job.folder / f"hold-{file}").touch()
    job.next_event("running")
    for node in job.nodes():
        job[node].process.terminate()
    job.wait_for(lambda: file in synced(job.folder), "a save")
    job.kill(lost)
    hold.unlink()
    assert_resumes(job.finish(SAVED))


@pytest.mark.parametrize("every", [1, pytest.param(10**6, marks=pytest.mark.soak)], ids=["newer", "the-same"])
def test_a_dump_comes_while_a_checkpoint_is_being_published(cluster, assert_resumes, every):
    flags = *IN_DIR, "--checkpoint-every", "20ms", "--snapshot-every", every
    job = cluster([1, 2], *flags, FAULTY, ENDLESS, env=BAD_DISK, order=[])
    (hold := job.folder / "hold-manifest.json").touch()
    job.start(0), job.start(1)
    job.wait_for(lambda: "manifest.json" in synced(job.folder), "a save")
    steps = job.stdout.count("step")
    job.wait_output("step", steps + 3)
    job[0].process.terminate()
    wait_until(lambda: not any(map(is_alive, job.pids().values())), "end of the ranks")
    hold.unlink()
    assert_resumes(job.finish(SAVED))
    assert job[1].events("checkpoint")[0]["path"] == str(checkpoints(job.folder)[0])


@pytest.mark.soak
def test_it_is_said_when_no_snapshot_survives(cluster):
    job = cluster([1] * 5, *IN_DIR, *DUMP, FAULTY, ENDLESS)
    job.next_event("running")
    job.kill(2, 3)
    assert "no snapshot has survived" in job.finish(1)[0].stderr and not checkpoints(job.folder)


@pytest.mark.heavy
def test_with_no_snapshot_left_all_fall_back_to_the_newest_sound_checkpoint(cluster, run):
    """The damage is seen by one node only."""
    plan = "0:step:4:wait", "0:step:8:hang"
    job = cluster([1] * 5, *IN_DIR, "--checkpoint-every", 3, FAULTY, 10, *plan)
    job.next_event("checkpoint", step=3)
    (job.folder / "go").touch()
    job.next_event("checkpoint", step=6)
    job.wait_output("hang at")
    sound, damaged = checkpoints(job.folder)
    flip_a_bit(damaged / shard(4))
    job.kill(2, 3)
    os.kill(job.pids()[0], signal.SIGKILL)
    job.start_again(2)
    job.start_again(3)
    event = job.next_event("loaded")
    recovered = job.next_event("recovered")
    assert event["path"] == str(sound) and f"checkpoint {damaged} is damaged" in job[0].stderr
    assert (recovered["exact"], recovered["step"], recovered["steps_repeated"]) == (True, 8, 6)
    assert results(job.finish(), 5) == results(run("-n", 5, FAULTY, 10), 5)


@pytest.mark.soak
def test_nodes_that_do_not_share_the_directory_are_told_so(cluster):
    job = cluster([1, 1], "--", FAULTY, ENDLESS, order=[])
    for node in 0, 1:
        job.start(node, "--checkpoint-dir", f"disk{node}")
    job.next_event("running")
    job[1].process.terminate()
    assert "all nodes must share the checkpoint directory" in job.finish(1)[1].stderr
