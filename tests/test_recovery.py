"""A C job under faults. Whatever happens, it ends with the unbroken run's bytes or says why not."""

import os
import random
import re
import signal
import subprocess

import pytest
from harness import KEEL_TRAIN, PROGRAMS, ROOT, clean_environment, is_alive, run_for_module
from results import faults, kill_at_random, results, starts, strategies

FAULTY = PROGRAMS / "faulty"
RANKS, STEPS = 4, 8


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    job = run_for_module(tmp_path_factory, "-n", RANKS, FAULTY, STEPS)
    assert not job.events("fault")
    return results(job, RANKS)


@pytest.fixture
def faulty(run):
    """`files` are made in the job's folder first: they switch on the program's variations."""

    def run_faulty(*plan, flags=(), files=(), status=0, ranks=RANKS, steps=STEPS):
        make = ["sh", "-c", f'touch {" ".join(files)}; exec "$@"', "sh"] if files else []
        return run("-n", ranks, *flags, "--", *make, FAULTY, steps, *plan, status=status)

    return run_faulty


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize(
    "where, said",
    [
        ("step:0:kill", "in step 0"),
        ("step:4:kill", "in step 4"),
        ("collective:0:trap", "in step 0, inside all-reduce"),
        ("collective:4:trap", "in step 4, inside all-reduce"),
        ("update:4:kill", "in step 4"),
        ("snapshot:0:trap", "at the end of step 0"),
        ("snapshot:4:trap", "at the end of step 4"),
        ("update:7:kill", "in step 7"),
    ],
)
def test_a_killed_rank_is_replaced_alone(faulty, unbroken, rank, where, said):
    job = faulty(f"{rank}:{where}")
    assert results(job, RANKS) == unbroken
    assert faults(job) == [("killed", [rank])]
    assert job.events("fault")[0]["message"].endswith(f"SIGKILL {said}")
    assert starts(job) == [1 + (other == rank) for other in range(RANKS)]
    (recovered,) = job.events("recovered")
    step = int(where.split(":")[1])
    assert (recovered["strategy"], recovered["step"], recovered["steps_repeated"]) == ("replace", step, 1)
    assert recovered["exact"] and recovered["seconds"] > 0
    assert list(recovered["phases"]) == ["stop", "start", "load", "step"]
    assert sum(recovered["phases"].values()) == pytest.approx(recovered["seconds"])
    assert min(recovered["phases"].values()) >= 0 and recovered["phases"]["step"] > 0
    assert re.findall(r"step (\d+) repeated", job.stdout) == [str(step)]


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("place", ["prologue", "epilogue", "exit"])
def test_a_kill_outside_the_loop_starts_all_ranks_again(faulty, unbroken, rank, place):
    job = faulty(f"{rank}:{place}:0:kill", files=["same-seed"] if place == "prologue" else [])
    assert results(job, RANKS) == unbroken
    assert faults(job) == [("killed", [rank])]
    # The others may still have been in the loop's last barrier, in which case they can stay.
    assert strategies(job) in (["restart"], ["replace"] if place == "epilogue" else None)
    if place != "prologue":
        assert job.stdout.count("step 0\n") == 1 and "step 7 repeated" in job.stdout


@pytest.mark.parametrize("rank", [0, 2])
def test_a_kill_before_anything_has_joined(faulty, unbroken, rank):
    job = faulty(f"{rank}:start:0:kill", files=["same-seed"])
    assert results(job, RANKS) == unbroken
    assert faults(job) == [("killed", [rank])]
    assert strategies(job) == ["restart"]


@pytest.mark.parametrize(
    "plan, victims",
    [
        (["0:update:3:kill", "3:update:3:kill"], [0, 3]),
        (["1:step:3:kill", "1:replay:0:kill"], [1, 1]),
        (["1:collective:3:kill", "0:interrupted:3:kill"], [0, 1]),
        (["1:step:3:kill", "2:update:3:kill"], [1, 2]),
        (["0:snapshot:3:trap", "0:snapshot:4:trap", "2:snapshot:5:trap"], [0, 0, 2]),
        (["*:update:3:kill"], [0, 1, 2, 3]),
        (["*:snapshot:3:kill"], [0, 1, 2, 3]),
        (["*:step:0:kill"], [0, 1, 2, 3]),
    ],
)
def test_several_kills_together_or_during_a_recovery(faulty, unbroken, plan, victims):
    job = faulty(*plan)
    assert results(job, RANKS) == unbroken
    assert sorted(faults(job)) == [("killed", [rank]) for rank in victims]
    assert starts(job) == [1 + victims.count(rank) for rank in range(RANKS)]
    assert strategies(job)


def test_all_ranks_killed_from_outside_are_one_recovery(start, unbroken):
    job = start("-n", RANKS, "--max-restarts", 1, FAULTY, STEPS, "*:update:5:hang")
    job.wait_output("hang at update", RANKS)
    for pid in job.pids().values():
        os.kill(pid, signal.SIGKILL)
    assert results(job.finish(), RANKS) == unbroken
    assert strategies(job) == ["restart"]
    assert job.stdout.count("step 0\n") == 1


def test_a_kill_while_all_ranks_start_again(faulty, unbroken):
    job = faulty("1:exit:0:kill", "0:replay:0:kill")
    assert results(job, RANKS) == unbroken
    assert starts(job) == [3] * RANKS


@pytest.mark.parametrize("ranks", [1, 3, 5])
def test_other_sizes(faulty, ranks):
    expected = results(faulty(ranks=ranks), ranks)
    assert results(faulty(f"{ranks - 1}:snapshot:2:trap", "0:update:5:kill", ranks=ranks), ranks) == expected


def test_without_keel_run_a_program_is_a_job_of_one(faulty, tmp_path):
    alone = subprocess.run(
        [FAULTY, "8"], cwd=tmp_path, env=clean_environment(), capture_output=True, text=True
    )
    assert alone.stdout.splitlines()[-1] == f"rank 0 {results(faulty(ranks=1), 1)[0]}"
    assert not (tmp_path / "logs").exists()


@pytest.mark.parametrize("act, kind", [("abort", "killed"), ("fail", "exited"), ("quit", "exited")])
def test_other_ways_to_die(faulty, unbroken, act, kind):
    job = faulty(f"1:update:3:{act}")
    assert results(job, RANKS) == unbroken
    assert faults(job) == [(kind, [1])]


def test_fewer_snapshots_repeat_more_steps(faulty, unbroken):
    job = faulty("1:update:5:kill", flags=["--snapshot-every", 3])
    assert results(job, RANKS) == unbroken
    assert re.findall(r"step (\d+) repeated", job.stdout) == ["3", "4", "5"]
    (recovered,) = job.events("recovered")
    assert (recovered["step"], recovered["steps_repeated"]) == (5, 3)


def test_results_too_large_to_record_start_all_ranks_again(faulty, unbroken):
    job = faulty("0:update:3:kill", flags=["--record-limit", "64KiB"])
    assert results(job, RANKS) == unbroken
    assert strategies(job) == ["restart"] and "--record-limit" in job.stderr


def test_a_result_too_large_to_record_that_changes_is_not_called_exact(faulty):
    job = faulty("0:update:3:kill", flags=["--record-limit", "64KiB"], files=["random-weights"])
    assert [event["exact"] for event in job.events("recovered")] == [False]


def test_a_prologue_that_differs_starts_all_ranks_again(faulty, unbroken):
    job = faulty("1:update:3:kill", "2:update:6:kill", files=["detour", "same-seed"])
    assert results(job, RANKS) == unbroken
    assert strategies(job) == ["restart", "replace"]
    assert "it calls barrier, where it first called broadcast of 1 uint64 with root 0" in job.stderr


def test_a_prologue_that_differs_and_draws_another_seed_is_not_called_exact(faulty, unbroken):
    job = faulty("1:update:3:kill", files=["detour"])
    assert results(job, RANKS) != unbroken
    assert [event["exact"] for event in job.events("recovered")] == [False]


def test_a_wedged_survivor_starts_all_ranks_again(start, unbroken):
    flags = "--stuck-after", "1s", "--no-stuck-detection"
    job = start("-n", RANKS, *flags, FAULTY, STEPS, "2:update:3:hang", "1:update:3:hang")
    job.wait_output("hang at update", 2)
    wedged = job.pids()[2]
    os.kill(job.pids()[1], signal.SIGKILL)
    assert results(job.finish(), RANKS) == unbroken
    assert faults(job)[0] == ("killed", [1]) and ("stuck", [2]) in faults(job)
    assert strategies(job) == ["restart"] and not is_alive(wedged)


@pytest.mark.parametrize(
    "plan, where",
    [
        ("2:update:3:abort:9", "at step 3"),
        ("2:exit:0:fail:9", "after step 7"),
        ("2:prologue:0:fail:9", "before"),
    ],
)
def test_three_crashes_at_one_step_end_the_job(faulty, plan, where):
    job = faulty(plan, status=1)
    assert [ranks for _, ranks in faults(job)] == [[2]] * 3
    _, place, step, act, _ = plan.split(":")
    *_, last_output, verdict = job.stderr.splitlines()
    assert last_output == f"  | {act} at {place} {step}"
    assert verdict.startswith(f"keel: giving up: rank 2 has failed 3 times {where}")


def test_crashes_at_different_steps_are_bounded_by_max_restarts(faulty, unbroken):
    plan = [f"2:update:{step}:kill" for step in (1, 2, 3, 4)]
    assert results(faulty(*plan, flags=["--max-restarts", 4]), RANKS) == unbroken
    job = faulty(*plan, flags=["--max-restarts", 3], status=75)
    assert len(job.events("recovered")) == 3 and "--max-restarts allows 3" in job.stderr


@pytest.mark.parametrize(("flags", "status"), [(["--on-fault", "exit"], 1), (["--max-restarts", 0], 75)])
def test_recovery_can_be_turned_off(faulty, flags, status):
    job = faulty("2:update:3:kill", flags=flags, status=status)
    assert faults(job) == [("killed", [2])] and starts(job) == [1] * RANKS
    assert job.events()[-1]["status"] == status and bool(job.events("checkpoint")) == (status == 75)


def test_one_ranks_stop_ends_the_loop_on_all(faulty):
    expected = results(faulty(steps=5), RANKS)
    assert results(faulty("2:step:4:stop"), RANKS) == expected
    assert results(faulty("2:step:4:stop:2", "1:epilogue:0:kill"), RANKS) == expected


def test_all_ranks_may_break_out_of_the_loop(faulty):
    assert results(faulty("*:step:5:break"), RANKS) == results(faulty(steps=5), RANKS)


def test_a_rank_that_leaves_the_loop_alone_is_named(faulty):
    job = faulty("2:step:5:break:9", status=1)
    assert faults(job) == [("exited", [2])] * 3
    assert "waiting: it exited with status 0" in job.stderr


def test_a_loop_of_no_steps(faulty):
    assert results(faulty(steps=0), RANKS)[3].startswith("step 0 ")


@pytest.mark.parametrize(
    "act, called",
    [
        ("barrier", "barrier"),
        ("count", "all-reduce (average) of 200002 float32"),
        ("type", "all-reduce (average) of 200003 int32"),
        ("reduction", "all-reduce (sum) of 200003 float32"),
    ],
)
def test_ranks_that_disagree_all_get_an_error(faulty, act, called):
    job = faulty(f"1:collective:2:{act}", status=1)
    message = f"rank 1 called {called}, but rank 0 called all-reduce (average) of 200003 float32"
    assert faults(job) == [("mismatch", [1])] and starts(job) == [1] * RANKS
    assert job.stdout.count(f"got error -5: ranks disagree: {message}\n") == RANKS


def test_a_tie_blames_both_sides(faulty):
    assert faults(faulty("1:collective:2:type", "3:collective:2:type", status=1)) == [
        ("mismatch", [0, 1, 2, 3])
    ]
    assert faults(faulty("0:prologue:0:corrupt", "2:prologue:0:corrupt", status=1)) == [
        ("mismatch", [0, 1, 2, 3])
    ]


@pytest.mark.parametrize(
    "plan, said",
    [
        ("1:snapshot:2:extra", "rank 1 called barrier in step 2, but rank 0 ended its step without it"),
        (
            "1:prologue:0:extra",
            "rank 1 called barrier before the loop, but rank 0 reached the loop without it",
        ),
        ("1:collective:2:skip", "float32 in step 2, but rank 1 ended its step without it"),
    ],
)
def test_a_collective_too_many_or_too_few_is_no_hang(faulty, plan, said):
    job = faulty(plan, status=1)
    assert faults(job) == [("mismatch", [1])] and job.events("fault")[0]["message"].endswith(said)


def test_replicas_that_differ_at_the_start_are_refused(faulty):
    job = faulty("3:prologue:0:corrupt", status=1)
    assert faults(job) == [("mismatch", [3])]
    assert 'replicated state "weights" at the start' in job.stderr and "step 0\n" not in job.stdout


def test_unprotected_state_is_an_error_after_a_recovery(faulty):
    job = faulty("3:step:3:kill", files=["leaky"], status=1)
    assert faults(job) == [("killed", [3]), ("mismatch", [3])]
    assert "unprotected state" in job.stderr and not job.events("recovered")


@pytest.mark.heavy
def test_keel_train_learns_and_recovers(start, run):
    command = "-n", RANKS, KEEL_TRAIN, ROOT / "LICENSE", "--steps", 300
    expected = results(clean := run(*command), RANKS)
    assert len({line.split()[-1] for line in expected.values()}) == 1
    first_loss = float(re.search(r"step 0 of 300: loss (\S+)", clean.stdout)[1])
    assert float(expected[0].split()[3]) < 0.7 * first_loss
    job = start(*command)
    job.wait_event("running")
    os.kill(job.pids()[0], signal.SIGKILL)
    assert results(job.finish(), RANKS) == expected
    assert faults(job) == [("killed", [0])]


def survive_random_kills(start, run, kills, seed):
    """The job runs until the kills are over; the unbroken one then runs as many steps."""
    job = start("-n", RANKS, "--max-restarts", 10 * kills, FAULTY, 10**9)
    kill_at_random(job, random.Random(seed), kills, longest_pause=0.03)
    (job.folder / "enough").touch()
    got = results(job.finish(), RANKS)
    assert got == results(run("-n", RANKS, FAULTY, got[0].split()[1]), RANKS)
    assert len(faults(job)) >= kills and all(kind == "killed" for kind, _ in faults(job))
    assert all(event["steps_repeated"] <= 2 for event in job.events("recovered")) and strategies(job)


def test_kills_from_outside_at_random_instants(start, run):
    survive_random_kills(start, run, kills=25, seed=1)


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(5))
def test_200_kills_from_outside(start, run, seed):
    survive_random_kills(start, run, kills=200, seed=seed)
