"""`srun keel run` and examples/slurm.sbatch under a real Slurm of three nodes."""

import json
import os
import signal
import time

import pytest
from harness import KEEL, PROGRAMS, ROOT, SCRIPTS, kill_tree, parent, wait_until
from launcher import ENDLESS, PYTHON, TRAIN
from results import faults, results

EXAMPLE = ROOT / "examples" / "slurm.sbatch"
FAULTY = PROGRAMS / "faulty"
CLOCK_REALTIME_COARSE = 5


@pytest.fixture
def home(slurm, tmp_path):
    """The nodes' shared home, where Keel makes the job's secret."""
    yield {"HOME": tmp_path}
    slurm.cancel_all()


class Batch:
    """The example, submitted with these arguments."""

    def __init__(self, slurm, home, *args):
        self.slurm, self.folder = slurm, home["HOME"]
        env = home | {"PATH": f"{KEEL.parent}:{os.environ['PATH']}"}
        self.id = slurm.ask("sbatch", "--parsable", EXAMPLE, *args, env=env, cwd=self.folder)

    @property
    def stdout(self):
        return "".join(path.read_text() for path in self.folder.glob("slurm-*.out"))

    def report(self):
        return f"{self.stdout[-8000:]}\n{self.slurm.report()}"

    def events(self, name):
        """Node 0's."""
        text = "".join(path.read_text() for path in self.folder.glob("logs/*/node0/node-0/events.jsonl"))
        return [event for event in map(json.loads, text.split("\n")[:-1]) if event["event"] == name]

    def wait_event(self, name):
        return wait_until(lambda: self.events(name), f"{name} event", self.report)[0]

    def wait_state(self, *states):
        def reached():
            has_run = bool(self.stdout)
            words = self.slurm.ask("scontrol", "--oneliner", "show", "job", self.id).split()
            fields = dict(word.split("=", 1) for word in words if "=" in word)
            return fields if fields["JobState"] in states and has_run else None

        return wait_until(reached, f"state {states}", self.report)


@pytest.mark.heavy
def test_srun_needs_no_flags_and_a_killed_rank_is_replaced(slurm, home, start, run):
    job = start("-n", 2, *TRAIN, 300, through=slurm.through("srun", "--nodes=3"), env=home)
    job.wait_event("running")
    os.kill(job.pids()[3], signal.SIGKILL)
    assert results(job.finish(), 6) == results(run("-n", 6, *TRAIN, 300), 6)
    # The three agents write to one file.
    assert faults(job) == [("killed", [3])] * 3 and job.events("fault")[0]["hosts"] == ["node1"]
    assert {event["rank"]: event["host"] for event in job.events("started")} == {
        rank: f"node{rank // 2}" for rank in range(6)
    }


def test_the_example_runs_a_job_to_its_end(slurm, home, run):
    job = Batch(slurm, home, "-n", 1, FAULTY, 6, "1:update:3:kill")
    assert job.wait_state("COMPLETED", "FAILED")["ExitCode"] == "0:0", job.report()
    assert results(job, 3) == results(run("-n", 3, FAULTY, 6), 3)


def test_under_the_example_a_spare_takes_over_a_killed_node(slurm, home, run):
    job = Batch(slurm, home, "-n", 2, "--spare-nodes", 1, FAULTY, ENDLESS)
    job.wait_event("running")
    [rank] = [event["pid"] for event in job.events("started") if event["rank"] == 2]
    kill_tree(parent(rank))
    assert job.wait_event("recovered")["exact"] and faults(job) == [("node", [2, 3])]
    (job.folder / "enough").touch()
    job.wait_state("COMPLETED", "FAILED")  # srun gives the killed task's status.
    assert job.wait_event("finished")["status"] == 0
    got = results(job, 4)
    assert got == results(run("-n", 4, FAULTY, got[0].split()[1]), 4)


def test_the_example_saves_on_sigterm_and_goes_on_when_it_is_queued_again(slurm, home, run):
    job = Batch(slurm, home, "-n", 1, *TRAIN, 400)
    job.wait_event("running")
    slurm.ask("scancel", "--signal=TERM", job.id)
    assert job.wait_state("PENDING", "FAILED", "COMPLETED")["Restarts"] == "1", job.report()
    assert job.wait_event("finished")["status"] == 75 and not faults(job)
    # Slurm refuses a launch in the second in which it revoked the job's credential. Its clock is coarse.
    revoked_by = int(time.time())
    wait_until(lambda: int(time.clock_gettime(CLOCK_REALTIME_COARSE)) > revoked_by, "next second", job.report)
    slurm.ask("scontrol", "update", f"JobId={job.id}", "StartTime=now")
    assert job.wait_state("FAILED", "COMPLETED")["ExitCode"] == "0:0", job.report()
    assert job.wait_event("loaded")["step"] == job.wait_event("checkpoint")["step"]
    assert results(job, 3) == results(run("-n", 3, *TRAIN, 400), 3)


def test_the_example_does_not_queue_a_failed_job_again(slurm, home):
    found = Batch(slurm, home, "false").wait_state("PENDING", "FAILED", "COMPLETED")
    assert (found["JobState"], found["Restarts"]) == ("FAILED", "0")


@pytest.mark.soak
@pytest.mark.torch
def test_ddp_resumes_after_scancel(slurm, home, start, run, tmp_path):
    command = "--checkpoint-dir", tmp_path / "saved", *PYTHON, SCRIPTS / "ddp_training.py", "keel"
    options = {
        "through": slurm.through("srun", "--nodes=3"),
        "env": home | {"OMP_NUM_THREADS": 1},
        "cwd": tmp_path,
    }
    job = start(*command, ENDLESS, **options)
    job.wait_event("running")
    slurm.ask("scancel", "--signal=TERM", slurm.ask("squeue", "-h", "-o", "%i"))
    steps = job.finish(75).wait_event("checkpoint")["step"] + 3
    resumed = start(*command, steps, **options).finish()
    assert resumed.events("loaded") and results(resumed, 3) == results(run("-n", 3, *command[2:], steps), 3)
