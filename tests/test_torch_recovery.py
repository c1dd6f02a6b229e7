"""DistributedDataParallel under faults. Importing PyTorch is slow, so each job takes many."""

import random
import subprocess
import sys

import pytest
from harness import ROOT, SCRIPTS, clean_environment, run_for_module
from results import faults, kill_at_random, results, starts, strategies

pytestmark = pytest.mark.torch

TRAINING, OPTIONS = SCRIPTS / "ddp_training.py", SCRIPTS / "ddp_options.py"
RANKS, STEPS = 4, 18
FLAGS = "-n", RANKS, "--max-restarts", 1000


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    job = run_for_module(tmp_path_factory, *FLAGS, TRAINING, "keel", STEPS)
    assert not job.events("fault")
    assert len(job.stderr.splitlines()) == 1, job.report()
    return job


def test_without_faults_it_matches_gloo_to_rounding(run, unbroken):
    import torch

    gloo = run(*FLAGS, TRAINING, "gloo", STEPS)
    for rank in range(RANKS):
        ours, theirs = (torch.load(job.folder / f"result-{rank}.pt") for job in (unbroken, gloo))
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


def test_a_kill_at_each_phase_of_a_step_and_each_kind_of_damage(run, unbroken):
    plan = [
        "0:step:0",
        "1:backward4:1",
        "2:evaluation:2",
        "3:forward:3",  # After an evaluation, DDP skips its broadcast of buffers.
        "0:backward8:4",
        "0:evaluation:5",
        "2:backward0:6",
        "1:collective:7:trap",
        "0:update:8",
        "3:snapshot:9:trap",
        "0:snapshot:11:trap",
        "0:forward:13",
        "1:step:14:raise",
        "2:update:17",
    ]
    damage = ["1:step:10:uce", "3:step:15:flip", "2:step:16:truncate"]
    job = run(*FLAGS, "--verify-every", 1, TRAINING, "keel", STEPS, *plan, *damage)
    repairs = [fault for fault in faults(job) if fault[0] == "memory"]
    assert repairs == [("memory", [int(word[0])]) for word in damage]
    assert results(job, RANKS) == results(unbroken, RANKS)
    deaths = [fault for fault in faults(job) if fault not in repairs]
    assert deaths == [("exited" if "raise" in word else "killed", [int(word[0])]) for word in plan]
    assert starts(job) == [1 + sum(word[0] == str(rank) for word in plan) for rank in range(RANKS)]
    assert sorted(strategies(job)) == ["replace"] * len(plan) + ["retry"] * len(damage)
    assert job.stderr.count("Traceback") == 1 and "ValueError: planned failure at step 14" in job.stderr


def test_kills_together_and_outside_the_loop(run, unbroken):
    plan = ["1:start:0", "0:update:1", "2:update:1", "1:step:4", "1:replay:0", "*:update:7", "*:step:9:raise"]
    job = run(*FLAGS, TRAINING, "keel", STEPS, *plan, "3:epilogue:0", env={"SAME_SEED": 1})
    assert results(job, RANKS) == results(unbroken, RANKS)
    assert len(faults(job)) == 14 and strategies(job)
    assert job.stdout.count("step 0\n") == 1


@pytest.mark.soak
def test_ranks_that_all_start_again_keep_their_random_seed(run, unbroken):
    job = run(*FLAGS, "--record-limit", "1KiB", TRAINING, "keel", STEPS, "2:update:4", "0:epilogue:0")
    assert results(job, RANKS) == results(unbroken, RANKS)
    assert strategies(job) == ["restart", "restart"]


@pytest.mark.soak
def test_a_job_on_gloo_starts_all_ranks_again(run):
    job = run(*FLAGS, TRAINING, "gloo", 6, "2:update:3", env={"SAME_SEED": 1})
    assert results(job, RANKS) == results(run(*FLAGS, TRAINING, "gloo", 6), RANKS)
    assert faults(job) == [("killed", [2])] and strategies(job) == ["restart"]


@pytest.mark.soak
def test_ddp_options_and_kinds_of_state(run):
    places = "unused", "static", "view", "half", "hook", "accumulate", "bfloat16", "end"
    plan = [f"{number % 3}:{place}:{number + 2}" for number, place in enumerate(places)]
    # Three ranks, since dividing by four hides a difference in rounding.
    flags = "-n", 3, "--max-restarts", 20, OPTIONS
    job = run(*flags, *plan, "1:end:11", "2:accumulate:12", "0:unused:13", "0:end:16")
    assert results(job, 3) == results(run(*flags), 3)
    # The last kill finds the other ranks in the step, or already breaking out of the loop.
    assert strategies(job)[:11] == ["replace"] * 11 and len(faults(job)) == 12


@pytest.mark.parametrize("entry", [pytest.param("model", marks=pytest.mark.soak), "opt"])
def test_state_that_was_left_out_is_an_error(run, entry):
    job = run(*FLAGS, TRAINING, "keel", STEPS, "1:step:4", env={"LEAVE_OUT": entry}, status=1)
    assert faults(job) == [("killed", [1]), ("mismatch", [1])]
    assert "unprotected state" in job.stderr.splitlines()[-1]


def test_an_exception_that_repeats_ends_the_job_with_its_traceback(run):
    job = run("-n", RANKS, TRAINING, "keel", STEPS, "2:update:3:raise:9", status=1)
    *_, last_output, verdict = job.stderr.splitlines()
    assert last_output == "  | [rank2]: ValueError: planned failure at update 3"
    assert verdict == "keel: giving up: rank 2 has failed 3 times at step 3"


@pytest.mark.soak
def test_the_example_also_runs_as_a_job_of_one(tmp_path):
    command = [sys.executable, ROOT / "examples" / "ddp.py", "--steps", "30"]
    alone = subprocess.run(command, cwd=tmp_path, env=clean_environment(), capture_output=True, text=True)
    assert alone.returncode == 0 and alone.stderr == ""
    assert alone.stdout.splitlines()[-1].startswith("rank 0 step 30 loss")
    assert not list(tmp_path.iterdir())


def survive_random_kills(start, run, kills):
    job = start(*FLAGS, TRAINING, "keel", 10**9)
    kill_at_random(job, random.Random(kills), kills, longest_pause=0.4)
    (job.folder / "enough").touch()
    got = results(job.finish(), RANKS)
    assert got == results(run(*FLAGS, TRAINING, "keel", got[0].split()[1]), RANKS)
    assert len(faults(job)) >= kills and all(kind == "killed" for kind, _ in faults(job)) and strategies(job)


@pytest.mark.soak
def test_kills_from_outside_at_random_instants(start, run):
    survive_random_kills(start, run, kills=12)


@pytest.mark.soak
def test_200_kills_from_outside(start, run):
    survive_random_kills(start, run, kills=200)
