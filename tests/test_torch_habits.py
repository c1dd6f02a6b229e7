"""What ordinary scripts do to their state, besides training."""

import pytest
from harness import SCRIPTS
from results import results, strategies

pytestmark = pytest.mark.torch

SCRIPT, RANKS = SCRIPTS / "habits.py", 3
FLAGS = "-n", RANKS, "--max-restarts", 1000
CASES = [
    *("gradient", "contained", "attributes", "assigned", "retyped", "grown", "late", "swapped", "wrapped"),
    *("sparse", "counted", "hooked", "tabled", "viewed", "warming", "referring", "forgotten", "drawn"),
    *("helped", "filled", "belated", "wound", "passes"),
]


def outcomes(job):
    """By rank and case, so that a failure names the case."""
    words = ((rank, word) for rank, line in results(job, RANKS).items() for word in line.split()[2:])
    return {(word.partition(":")[0], rank): word for rank, word in words}


def test_habits_survive_faults_and_a_checkpoint(run, tmp_path):
    """A retry is cheaper than a kill, and cuts each case's step short as well."""
    steps = len(CASES) + 5
    retries = [f"{step % RANKS}:{case}:{step}:link" for step, case in enumerate(CASES, 1)]
    kills = [f"1:{CASES[-1]}:0", f"0:{CASES[0]}:{steps - 4}", f"2:{CASES[-1]}:{steps - 3}"]
    script = SCRIPT, ",".join(CASES), steps
    saving = "--checkpoint-dir", tmp_path / "saved", "--checkpoint-every", steps - 2
    job, unbroken = run(*FLAGS, *saving, *script, *retries, *kills), outcomes(run(*FLAGS, *script))
    assert outcomes(job) == unbroken
    assert strategies(job) == ["replace", *["retry"] * len(retries), "replace", "replace"]
    assert "Warning" not in job.stderr and "Traceback" not in job.stderr
    assert outcomes(run(*FLAGS, "--resume", tmp_path / "saved", *script)) == unbroken


def test_what_cannot_go_back_is_named(run):
    job = run(*FLAGS, SCRIPT, "iterated,momentum", 4, "1:momentum:2")
    assert [event["exact"] for event in job.events("recovered")] == [False]
    assert "rank 0 has unprotected state: a DataLoader's iterator, kept from step to step" in job.stderr
    assert "rank 1 has unprotected state: the optimizer steps.1:opt cannot go back" in job.stderr


def test_what_lies_in_the_variables_comes_to_no_harm(run, tmp_path):
    saved, script = tmp_path / "saved", SCRIPTS / "bystanders.py"
    job = run("-n", RANKS, "--checkpoint-dir", saved, "--checkpoint-every", 3, script, 4, "1:loop:0")
    assert [event["exact"] for event in job.events("recovered")] == [True]
    assert sum(file.stat().st_size for file in saved.rglob("*")) < 4 << 20, "a frozen tensor was saved"
    run("-n", 2, "--max-restarts", 0, "--resume", saved, script, 5)


EDITED = """
import os, signal, torch, torch.distributed as dist, keel.torch, recipe
dist.init_process_group("keel")
for step in keel.torch.steps(4, state={"x": keel.torch.State(x=torch.zeros(1))}):
    with step:
        dist.barrier()
        if step.index in (1, 3) and dist.get_rank() == 1 and not step.repeated:
            if step.index == 3:
                open(recipe.__file__, "w").write("RATE = 0.25")
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()
"""


def test_a_replacement_that_runs_edited_code_is_not_called_exact(run, tmp_path):
    (tmp_path / "train.py").write_text(EDITED)
    (tmp_path / "recipe.py").write_text("RATE = 0.5")
    job = run("-n", RANKS, tmp_path / "train.py")
    assert [event["exact"] for event in job.events("recovered")] == [True, False]
    assert f"{tmp_path}/recipe.py has been written since the job began, and rank 1 now" in job.stderr
