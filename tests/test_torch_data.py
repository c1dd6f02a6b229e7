"""`steps(..., data=loader)`, and the hand-written loop that does without. See programs/loaders.py."""

import itertools
import os
import random
import re
import signal
import subprocess
import sys

import pytest
from harness import (
    SCRIPTS,
    clean_environment,
    freeze_tree,
    is_alive,
    run_for_module,
    signal_each,
    wait_until,
)
from results import faults, kill_at_random, results, strategies

pytestmark = pytest.mark.torch

TRAINING, HANDWRITTEN = SCRIPTS / "data_training.py", SCRIPTS / "handwritten.py"
RANKS, STEPS = 4, 20
FLAGS = "-n", RANKS, "--max-restarts", 1000
MIXED = "distributed-persistent,shuffled,stream,stateful"
SKIPPING = (
    "distributed distributed-workers distributed-persistent shuffled generator generator-workers "
    "generator-persistent buckets buckets-workers iterable-stateful stateful stateful-workers "
    "stateful-persistent stateful-seldom stateful-stream stateful-stream-workers lazy lazy-workers"
)


def go_back(*words):
    """What each check has said, unless that is "ok"; and Keel's own lines."""
    command = [sys.executable, SCRIPTS / "data_positions.py", *words]
    environment = clean_environment({"OMP_NUM_THREADS": 1})
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    said = dict(line.split(" ", 1) for line in done.stdout.splitlines())
    assert list(said) == list(words), done.stderr
    complaints = {word: text for word, text in said.items() if text != "ok"}
    return complaints, re.findall("^keel: .*", done.stderr, re.MULTILINE)


def test_going_back_is_exact_and_cheap_or_says_why_not():
    kinds = "list distributed generator lazy replacement buckets iterable iterable-stateful endless wrapper"
    complaints, warnings = go_back(
        *(f"exact:{kind}:7" for kind in kinds.split()),
        *(f"exact:{kind}:11" for kind in ("counting-workers", "lazy-persistent", "stream-persistent")),
        *("cost:distributed:replacement", "cost:generator-workers:replacement", "cost:stream:survivor"),
        *("cost:stream:replacement", "faulty:empty", "faulty:one-shot", "faulty:unseeded"),
    )
    assert complaints.pop("cost:stream:replacement").startswith("loaded 12")
    assert re.match("data has no batch for rank 0 in epoch 0.*drop_last", complaints.pop("faulty:empty"))
    assert re.match("data has no batch .* in epoch 1; it must begin anew", complaints.pop("faulty:one-shot"))
    assert not complaints
    assert len(warnings) == 1 and "batch 2 of epoch 0 again and got another" in warnings[0]


@pytest.mark.soak
def test_every_kind_of_loader_goes_back(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    import loaders

    exact = (f"exact:{kind}:3" for kind in loaders.MAKERS)
    assert go_back(*exact, *(f"cost:{kind}:replacement" for kind in SKIPPING.split())) == ({}, [])


def test_what_cannot_go_back_is_refused():
    from torch.utils.data import DataLoader

    from keel.torch import steps

    def batches():
        yield 1

    loader = DataLoader([1])
    for iterator in batches(), iter(loader), iter([1]), itertools.cycle(loader):
        with pytest.raises(TypeError, match=r"data is an iterator .* pass the loader itself"):
            steps(1, state={}, data=iterator)
    with pytest.raises(TypeError, match=r"not function; .*__iter__"):
        steps(1, state={}, data=batches)
    with pytest.raises(TypeError, match=r"state\['loader'\] is a DataLoader.*data="):
        steps(1, state={"loader": loader})


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    job = run_for_module(tmp_path_factory, *FLAGS, TRAINING, STEPS, MIXED)
    assert not job.events("fault")
    return results(job, RANKS)


def test_kills_around_the_ends_of_epochs_and_failures_in_workers(run, unbroken):
    plan = "2:step:0 1:update:2 2:step:7 3:step:8 0:update:9 1:update:14"
    job = run(*FLAGS, TRAINING, STEPS, MIXED, *plan.split(), "0:sample:6:raise", "0:step:11:worker")
    assert results(job, RANKS) == unbroken and "got another" not in job.stderr
    assert faults(job).count(("exited", [0])) == 2 and len(faults(job)) == 8
    assert set(strategies(job)) == {"replace"}
    assert "planned failure at sample 6" in job.stderr
    # A worker's death shows as a broken connection if its batch is being fetched just then.
    assert "DataLoader worker (pid" in job.stderr or "in rebuild_storage_fd" in job.stderr


@pytest.mark.soak
def test_a_recovery_is_not_called_exact_if_one_ranks_loader_gives_another_batch(run):
    job = run("-n", 3, TRAINING, 8, "list,list,unseeded", "2:update:2", "1:update:5")
    assert [event["exact"] for event in job.events("recovered")] == [False, True]
    assert (
        "rank 2 loaded batch 1 of epoch 0 again" in job.stderr and "may now take another course" in job.stderr
    )


def same_as_unbroken(run, job, script, *arguments):
    (job.folder / "enough").touch()
    got = results(job.finish(), RANKS)
    assert got == results(run(*FLAGS, script, got[0].split()[1], *arguments), RANKS)
    assert "got another" not in job.stderr and strategies(job)


@pytest.mark.soak
@pytest.mark.parametrize(
    "kinds",
    [
        "distributed-workers",
        "list,generator-persistent,buckets-workers,stream-persistent",
        "stateful-workers,stateful-persistent,stateful-stream-workers,wrapper-workers",
        "agreeing",
        "prepared",
        "prepared-persistent",
        "prepared-stream",
    ],
)
def test_kills_at_random_instants(start, run, kinds):
    job = start(*FLAGS, TRAINING, 10**9, kinds)
    kill_at_random(job, random.Random(kinds), 12, longest_pause=0.4)
    same_as_unbroken(run, job, TRAINING, kinds)


@pytest.mark.soak
def test_a_dead_rank_leaves_no_worker(start):
    job = start(*FLAGS, TRAINING, 10**9, "distributed-persistent")
    job.wait_event("running")
    rank, *workers = freeze_tree(job.pids()[2])
    os.kill(rank, signal.SIGKILL)
    try:
        assert len(workers) == 2
        wait_until(lambda: not any(map(is_alive, workers)), "end of the workers")
    finally:
        signal_each(filter(is_alive, workers), signal.SIGKILL)
    job.wait_event("recovered")


@pytest.mark.soak
def test_a_checkpoint_has_the_position(run, unbroken, tmp_path):
    flags = "--checkpoint-dir", tmp_path / "saved", "--on-fault", "dump", TRAINING, STEPS, MIXED
    run(*FLAGS, *flags, "1:update:11", status=75)
    job = run(*FLAGS, *flags)
    assert job.stdout.startswith("step 11 ") and results(job, RANKS) == unbroken
    # Rank 0 had taken 3 batches of its 8 in epoch 1. That leaves 9 of 15 on two ranks.
    halved = run("-n", 2, *flags)
    assert re.findall(r"^step \d+ epoch (\d)", halved.stdout, re.MULTILINE) == ["1"] * 9
    assert "got another" not in job.stderr + halved.stderr


@pytest.mark.soak
def test_snapshots_that_are_further_apart_than_the_batches_kept(run, unbroken):
    job = run(*FLAGS, "--snapshot-every", 6, TRAINING, STEPS, MIXED, "2:update:5", "0:update:10", "3:step:17")
    assert results(job, RANKS) == unbroken and strategies(job) == ["replace"] * 3


@pytest.mark.soak
def test_a_long_replay_is_not_taken_for_a_stuck_rank(run, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import itertools, os, time, keel.torch, torch.distributed as dist\n"
        "class Slow:\n"
        "    def __iter__(self):\n"
        "        for number in itertools.count():\n"
        "            time.sleep(0.1 * (keel.is_replacement() and number < 100))\n"
        "            yield number\n"
        "dist.init_process_group('keel')\n"
        "for step in keel.torch.steps(110, state={}, data=Slow()):\n"
        "    with step:\n"
        "        assert step.batch == step.index\n"
        "        if dist.get_rank() and step.index == 100 and not step.repeated: os.kill(os.getpid(), 9)\n"
        "        dist.barrier()\n"
    )
    assert faults(run("-n", 2, "--stuck-after", "4s", script)) == [("killed", [1])]


@pytest.mark.soak
def test_the_handwritten_loop(start, run):
    plan = "0:evaluation:0 0:saving:3 1:micro0:4 2:micro2:6 3:update:6 0:micro1:7 1:update:9 0:update:11"
    job = start(*FLAGS, HANDWRITTEN, 0, *plan.split())
    job.wait_output("step 13\n")
    assert len(faults(job)) >= 7
    kill_at_random(job, random.Random(1), 12, longest_pause=0.4)
    same_as_unbroken(run, job, HANDWRITTEN)
