"""Dumps, checkpoints and resumes on one node. The jobs of a test share a working directory, in which `faulty`
draws another seed at every start but the first."""

import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest
from harness import KEEL, SCRIPTS, run_for_module, signal_each
from launcher import ENDLESS, TRAIN, messages, shell
from managing import ctl
from results import faults, results, starts
from safetensors import safe_open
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
    steps_of,
    synced,
)

RANKS, STEPS = 3, 12
DUMP = "-n", RANKS, "--on-fault", "dump"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return results(run_for_module(tmp_path_factory, "-n", RANKS, FAULTY, STEPS), RANKS)


@pytest.fixture
def here(run, tmp_path):
    def run_here(*args, **options):
        for mark in tmp_path.glob("struck-*"):
            mark.unlink()
        return run(*args, cwd=tmp_path, **options)

    return run_here


def status_of(job):
    command = [KEEL, "status", "--json", "--job", job.wait_event("started")["job"]]
    return subprocess.run(command, capture_output=True, text=True).stdout


def test_a_fault_dumps_the_dead_ranks_part_too_and_the_printed_flags_resume(here, tmp_path, unbroken):
    job = here(*DUMP, FAULTY, STEPS, "1:update:5:kill", status=SAVED, env=BAD_DISK)
    saved = last_checkpoint(job)
    assert (faults(job), starts(job), saved["step"]) == ([("killed", [1])], [1] * RANKS, 5)
    assert Path(saved["path"]).is_relative_to(tmp_path / "logs" / saved["job"])
    assert sorted(synced(tmp_path)) == ["manifest.json", *map(shard, range(RANKS))]
    for rank in range(RANKS):
        with safe_open(Path(saved["path"]) / shard(rank), "numpy") as file:
            assert sum(file.get_tensor(name).nbytes for name in file.keys()) > 400_000  # noqa: SIM118
    flags = shlex.split(re.search("run the same command again with (.*)", job.stderr)[1])
    resumed = here(*DUMP, *flags, FAULTY, STEPS, "2:update:9:kill", status=SAVED)
    assert resumed.stdout.startswith("step 5\n") and resumed.events("running")[0]["step"] == 5
    assert results(here(*DUMP, *flags, FAULTY, STEPS), RANKS) == unbroken
    assert not loaded(here(*DUMP, FAULTY, 1)), "jobs that only share a log directory are strangers"


def test_signals_and_requests_dump_and_the_directory_takes_one_job(start, here, tmp_path):
    command = "-n", RANKS, *IN_DIR, "--dump-signal", "sigusr1", *TRAIN

    def all_processes(number):
        return lambda job: signal_each([*job.pids().values(), job.process.pid], number)

    def by_request(job):
        refused = here(*command, 1, status=2)
        assert job.events()[0]["job"] in messages(refused)[-1] and not refused.events("started")
        assert last_checkpoint_in(ctl(job, "dump")) == job.wait_event("checkpoint")["path"]

    def last_checkpoint_in(answer):
        return re.search(r"/\S+-step-\d+", answer)[0]

    steps = []
    for end in all_processes(signal.SIGTERM), all_processes(signal.SIGUSR1), by_request:
        job = start(*command, ENDLESS, cwd=tmp_path)
        job.wait_event("running")
        end(job)
        assert loaded(job.finish(SAVED)) == steps[-1:] and not faults(job)
        steps.append(last_checkpoint(job)["step"])
    assert steps_of(checkpoints(tmp_path)) == steps
    total = steps[-1] + 5
    assert results(here(*command, total), RANKS) == results(here("-n", RANKS, *TRAIN, total), RANKS)


def test_a_job_that_protects_nothing_is_not_saved(start, tmp_path):
    job = start("-n", 2, *IN_DIR, *shell("echo up; idle"), cwd=tmp_path)
    job.wait_output("up", 2)
    assert "no snapshot" in ctl(job, "dump", status=1)
    job.process.terminate()
    assert messages(job.finish(1)) == ["got SIGTERM; passing it on to the ranks"] and not checkpoints(
        tmp_path
    )


def test_only_a_job_that_may_get_further_is_worth_starting_again(here, tmp_path, unbroken):
    crashing = *DUMP, *IN_DIR, FAULTY, STEPS, "1:update:4:abort"
    here(*crashing, status=SAVED)
    here(*crashing, status=1)
    assert steps_of(checkpoints(tmp_path)) == [4]
    for plan, step in ("0:update:6:abort:3", 6), ("2:collective:8:count", 8):
        assert last_checkpoint(here("-n", RANKS, *IN_DIR, FAULTY, STEPS, plan, status=1))["step"] == step
    assert results(here(*crashing[:-1]), RANKS) == unbroken


def test_a_damaged_checkpoint_is_named_and_the_one_before_it_used(here, tmp_path, unbroken):
    command = *DUMP, *IN_DIR, "--checkpoint-keep", 4
    for step in 1, 2, 4, 6, 8:
        here(*command, FAULTY, STEPS, f"0:update:{step}:kill", status=SAVED)
    oldest, *newer = checkpoints(tmp_path)
    assert steps_of([oldest, *newer]) == [2, 4, 6, 8]
    flip_a_bit(newer[2] / shard(2))
    os.truncate(newer[1] / shard(0), 1000)
    flip_a_bit(newer[0] / "rank-00001.prologue")
    job = here(*command, FAULTY, STEPS)
    assert loaded(job) == [2] and results(job, RANKS) == unbroken
    assert all(f"checkpoint {path} is damaged" in job.stderr for path in newer)
    assert "is damaged" in here(*command, "--resume", newer[2], FAULTY, STEPS, status=1).stderr
    (oldest / "manifest.json").unlink()
    job = here(*command, FAULTY, STEPS, status=1)
    assert "--resume never" in messages(job)[-1] and not job.events("started")
    assert len(checkpoints(tmp_path)) == 4


def test_resume_chooses_where_to_start(here, tmp_path, unbroken):
    for step in 3, 7:
        here(*DUMP, *IN_DIR, FAULTY, STEPS, f"0:update:{step}:kill", status=SAVED)
    for source, step in (checkpoints(tmp_path)[0], 3), ("saved", 7):
        job = here(*DUMP, "--resume", source, FAULTY, STEPS)
        assert loaded(job) == [step] and results(job, RANKS) == unbroken
        assert Path(job.events("loaded")[0]["path"]).parent == tmp_path / "saved"
    older = "--resume", checkpoints(tmp_path)[0]
    job = here(*DUMP, *IN_DIR, *older, FAULTY, STEPS, "0:update:3:kill", status=SAVED)
    assert "to resume at step 3, run the same command again\n" in job.stderr, (
        "--resume auto would take step 7"
    )
    assert "no checkpoint at absent" in messages(here(*DUMP, "--resume", "absent", FAULTY, 1, status=2))[-1]
    assert "step" not in re.sub("rank .*", "", here(*DUMP, *IN_DIR, FAULTY, 7).stdout), "no step is left"
    job = here(*DUMP, *IN_DIR, "--resume", "never", FAULTY, STEPS, "0:update:2:kill", status=SAVED)
    assert not loaded(job) and "again with --resume auto" in job.stderr
    assert loaded(here(*DUMP, *IN_DIR, FAULTY, STEPS)) == [2]


def test_a_program_that_has_changed_resumes_without_a_restart(here, unbroken):
    here(*DUMP, *IN_DIR, FAULTY, STEPS, "0:update:5:kill", status=SAVED)
    job = here(*DUMP, *IN_DIR, FAULTY, STEPS, "*:prologue:0:extra")
    assert starts(job) == [1] * RANKS and results(job, RANKS) == unbroken


def test_another_world_size_is_inexact_and_another_model_is_refused(start, here, tmp_path):
    job = start("-n", RANKS, *IN_DIR, *TRAIN, ENDLESS, cwd=tmp_path)
    job.wait_event("running")
    job.process.terminate()
    step = last_checkpoint(job.finish(SAVED))["step"]
    job = here("-n", 2, *IN_DIR, *TRAIN, step + 2)
    assert [(event["step"], event["exact"]) for event in job.events("loaded")] == [(step, False)]
    assert "inexact" in job.stderr and results(job, 2)
    job = here("-n", RANKS, *IN_DIR, FAULTY, ENDLESS, status=1)
    assert {kind for kind, _ in faults(job)} == {"mismatch"} and steps_of(checkpoints(tmp_path)) == [step]
    assert "the same command" not in job.stderr and not job.events("checkpoint")


def test_a_rank_that_outlives_a_mismatch_and_sigterm_does_not_hold_up_the_save(run):
    rank = shell(f"trap '' TERM; {FAULTY} {STEPS} 1:collective:3:count; exec sleep 1000")
    job = run("-n", RANKS, "--shutdown-timeout", 0, *rank, status=1)
    assert faults(job) == [("mismatch", [1])] and last_checkpoint(job)["step"] == 3


def test_a_rank_that_hangs_in_the_first_snapshot_does_not_hold_up_the_end(start):
    rank = shell(f"trap '' TERM; exec {FAULTY} {STEPS} 0:loop:0:snag")
    job = start("--shutdown-timeout", 0, "--checkpoint-timeout", "300ms", *rank)
    job.wait_output("snagged")
    job.process.send_signal(signal.SIGTERM)
    assert not job.finish(1).events("checkpoint")


def test_a_checkpoint_is_not_taken_for_a_directory_of_them_nor_the_other_way_round(here, tmp_path, unbroken):
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved" / "manifest.json").write_text('{"of": "the user"}')
    path = last_checkpoint(here(*DUMP, *IN_DIR, FAULTY, STEPS, "0:update:5:kill", status=SAVED))["path"]
    job = here(*DUMP, "--resume", "saved", FAULTY, STEPS)
    assert loaded(job) == [5] and results(job, RANKS) == unbroken
    assert "give it to --resume" in here(*DUMP, "--checkpoint-dir", path, FAULTY, STEPS, status=2).stderr
    assert "no checkpoint at" in here(*DUMP, "--resume", f"{path}/{shard(0)}", FAULTY, STEPS, status=2).stderr


def test_a_dump_writes_again_what_has_been_taken_away(start, tmp_path):
    job = start("-n", RANKS, *IN_DIR, "--checkpoint-every", "20ms", FAULTY, ENDLESS, cwd=tmp_path)
    job.wait_event("running")
    ctl(job, "pause")
    step = job.wait_event("paused")["step"]
    job.wait_for(lambda: step in [event["step"] for event in job.events("checkpoint")], "its checkpoint")
    Path(last_checkpoint(job)["path"]).rename(tmp_path / "archived")
    ctl(job, "dump")
    assert last_checkpoint(job.finish(SAVED))["step"] == step


def test_training_goes_on_whatever_the_disk_does(start, here, tmp_path):
    (hold := tmp_path / f"hold-{shard(1)}").touch()
    flags = "-n", RANKS, *IN_DIR, "--checkpoint-keep", 2
    job = start(*flags, "--checkpoint-every", 5, FAULTY, ENDLESS, cwd=tmp_path, env=BAD_DISK)
    job.wait_output("step 20\n")
    assert not job.events("checkpoint")
    hold.unlink()
    first = job.wait_event("checkpoint")
    job.wait_event("checkpoint", 3)
    (tmp_path / "full").touch()
    job.wait_for(lambda: job.stderr.count("No space left on device") >= 2, "warnings")
    os.kill(job.pids()[2], signal.SIGKILL)
    job.wait_event("recovered")
    job.process.terminate()
    assert "cannot write a checkpoint" in job.finish(1).stderr and first["step"] == 5
    steps = [event["step"] for event in job.events("checkpoint")]
    assert steps_of(checkpoints(tmp_path)) == steps[-2:]
    resumed = here(*flags, FAULTY, steps[-1] + 2)
    (tmp_path / "seeded").unlink()
    assert results(resumed, RANKS) == results(here("-n", RANKS, FAULTY, steps[-1] + 2), RANKS)


def test_checkpoints_by_time_and_without_room_for_a_copy(start, here, tmp_path):
    """The job's needs are rounded when it prints them, and a copy takes over 1 MiB."""
    needs = float(re.search(r"with (\S+) MiB", start("-n", RANKS, FAULTY, 2).finish().stderr)[1])
    flags = "-n", RANKS, *IN_DIR, "--memory-limit", f"{needs + 0.2:.1f}MiB"
    job = start(*flags, "--checkpoint-every", "20ms", FAULTY, ENDLESS, cwd=tmp_path, env=BAD_DISK)
    job.wait_event("running")
    job.wait_event("checkpoint", len(job.events("checkpoint")) + 1)
    (hold := tmp_path / f"hold-{shard(1)}").touch()
    job.wait_for(lambda: "waiting for a checkpoint" in status_of(job), "ranks that wait")
    hold.unlink()
    job.wait_event("checkpoint", len(job.events("checkpoint")) + 1)
    (tmp_path / "enough").touch()
    step = last_checkpoint(job.finish())["step"]
    for name in "enough", "seeded":
        (tmp_path / name).unlink()
    assert results(here("-n", RANKS, FAULTY, step + 1), RANKS) == results(
        here(*flags, FAULTY, step + 1), RANKS
    )


@pytest.mark.parametrize("flags", [(), IN_DIR], ids=["in-place", "in-the-log-directory"])
def test_a_last_save_that_fails_is_tried_once_more(here, tmp_path, unbroken, flags):
    """The same command would not find it outside its --checkpoint-dir, so a requeue would lose steps."""
    (tmp_path / "full-once").touch()
    job = here(*DUMP, *flags, FAULTY, STEPS, "1:update:5:kill", status=1 if flags else SAVED, env=BAD_DISK)
    saved = last_checkpoint(job)
    folder = tmp_path / "logs" / saved["job"] / "checkpoints"
    assert f"No space left on device; trying once more, in {folder}\n" in job.stderr
    assert Path(saved["path"]).parent == folder and not list(tmp_path.rglob(".draft*"))
    changes = shlex.split(re.search("run the same command again with (.*)", job.stderr)[1])
    resumed = here(*DUMP, *flags, *changes, FAULTY, STEPS)
    assert loaded(resumed) == [5] and results(resumed, RANKS) == unbroken


@pytest.mark.parametrize("patience", ["100ms", "never"])
def test_a_save_that_hangs_ends_by_its_timeout_or_by_ctrl_c(start, tmp_path, patience):
    (tmp_path / f"hold-{shard(0)}").touch()
    flags = *DUMP, *IN_DIR, "--checkpoint-timeout", patience, "--shutdown-timeout", "1ms"
    job = start(*flags, FAULTY, STEPS, "1:update:5:kill", cwd=tmp_path, env=BAD_DISK)
    if patience == "never":
        job.wait_for(lambda: shard(0) in synced(tmp_path), "a save")
        job.process.send_signal(signal.SIGINT)
    why = "it was interrupted" if patience == "never" else "no progress for the --checkpoint-timeout"
    assert why in job.finish(1).stderr and not job.events("checkpoint")
    assert job.stderr.count("trying once more") == (patience != "never")


def test_a_publisher_that_wakes_after_its_timeout_leaves_the_next_save_alone(start, tmp_path):
    (publishing := tmp_path / "hold-manifest.json").touch()
    flags = "-n", 1, *IN_DIR, "--checkpoint-every", 3, "--checkpoint-timeout", "2s"
    job = start(*flags, FAULTY, STEPS, "0:step:5:hang", cwd=tmp_path, env=BAD_DISK)
    job.wait_for(lambda: "no progress" in job.stderr, "a warning")
    (next_draft := tmp_path / "saved" / f".draft-{1:016x}").mkdir()
    threads = Path(f"/proc/{job.process.pid}/task")
    before = len(list(threads.iterdir()))
    publishing.unlink()
    job.wait_for(lambda: len(list(threads.iterdir())) < before, "the end of its thread")
    assert next_draft.exists()
    job.process.terminate()
    assert last_checkpoint(job.finish(SAVED))["step"] == 5 and steps_of(checkpoints(tmp_path)) == [5]


@pytest.mark.torch
def test_ddp_resumes_with_the_unbroken_runs_bytes(run, here):
    command = *DUMP, *IN_DIR, SCRIPTS / "ddp_training.py", "keel", 9, "1:update:4"
    assert last_checkpoint(here(*command, status=SAVED))["step"] == 4
    assert results(here(*command[:-1]), RANKS) == results(run(*command[:-1]), RANKS)
