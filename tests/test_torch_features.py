"""Exact recovery with FSDP2, ZeRO, mixed precision, wrappers and torch.compile."""

import random

import pytest
from harness import SCRIPTS
from results import faults, kill_at_random, results, strategies
from test_shards import export

pytestmark = pytest.mark.torch
soak = pytest.mark.soak

SCRIPT, RANKS = SCRIPTS / "features.py", 4
FLAGS = "-n", RANKS, "--max-restarts", 1000
SHARDED, REPLICATED = "fsdp,hybrid,prefetch,tensor,wrapped", "zero,scaled,unused,own,accelerated"


def survive(run, cases, steps, plan):
    job = run(*FLAGS, SCRIPT, cases, steps, *plan)
    assert faults(job) == [("link" if "link" in word else "killed", [int(word[0])]) for word in plan]
    assert strategies(job) == ["retry" if "link" in word else "replace" for word in plan]
    assert results(job, RANKS) == results(run(*FLAGS, SCRIPT, cases, steps), RANKS)


def test_faults_then_a_checkpoint_which_exports_whole_tensors(run, tmp_path):
    import torch
    from safetensors.torch import load_file

    cases, saved = "fsdp,hybrid,zero,scaled,unused", tmp_path / "saved"
    plan = ["3:zero4:1:link", "1:fsdp2:2", "2:scaled4:3:link", "0:hybrid3:4", "2:fsdp4:5:link"]
    job = run(*FLAGS, "--checkpoint-dir", saved, "--checkpoint-every", 7, SCRIPT, cases, 9, *plan)
    assert strategies(job) == ["retry", "replace", "retry", "replace", "retry"]
    assert "Warning" not in job.stderr and "Traceback" not in job.stderr
    unbroken = run(*FLAGS, SCRIPT, cases, 9, env={"KEEP_STEP": 7})
    assert results(job, RANKS) == results(unbroken, RANKS)
    weights, exported = (
        torch.load(unbroken.folder / "weights-0.pt"),
        load_file(export(saved, tmp_path / "all")),
    )
    torch.testing.assert_close({name: exported[name] for name in weights}, weights, rtol=0, atol=0)
    assert exported["hybrid opt.state.1.exp_avg"].shape == (7, 6)
    assert not [name for name in exported if name.startswith("rank") and "exp_avg" in name]


@soak
@pytest.mark.parametrize("cases", [SHARDED, REPLICATED])
def test_a_fault_at_each_point_of_a_step(run, cases):
    """The kills meet each phase of an accumulation. A retry is cheaper, and cuts a step short as well."""
    names = cases.split(",")
    kills = [f"{step % RANKS}:{names[step % len(names)]}1:{step}" for step in range(7)]
    counts = {"unused": 2, "fsdp": 5, "zero": 6, "scaled": 6}
    places = [f"{case}{point}" for case in names for point in range(counts.get(case, 4))]
    retries = [f"{step % RANKS}:{place}:{step}:link" for step, place in enumerate(places, 7)]
    survive(run, cases, 12 + len(places), kills + retries)


@soak
def test_a_checkpoint_resumes_exactly_and_exports_whole_tensors(run, tmp_path):
    import torch
    from safetensors.torch import load_file

    cases, saved = f"{SHARDED},{REPLICATED}", tmp_path / "saved"
    flags = "--checkpoint-dir", saved, "--checkpoint-every", 5
    unbroken = run(*FLAGS, *flags, SCRIPT, cases, 8, env={"KEEP_STEP": 5})
    resumed = run(*FLAGS, "--resume", saved, SCRIPT, cases, 8)
    assert results(resumed, RANKS) == results(unbroken, RANKS) and "step 4\n" not in resumed.stdout
    weights, exported = (
        torch.load(unbroken.folder / "weights-0.pt"),
        load_file(export(saved, tmp_path / "all")),
    )
    weights = {name.replace("trainer", "trainer.model"): tensor for name, tensor in weights.items()}
    torch.testing.assert_close({name: exported[name] for name in weights}, weights, rtol=0, atol=0)


@soak
@pytest.mark.parametrize("case", ["fsdp", "zero"])
def test_shards_are_refused_at_another_world_size(run, tmp_path, case):
    run(*FLAGS, "--checkpoint-dir", tmp_path / "saved", "--checkpoint-every", 1, SCRIPT, case, 2)
    job = run("-n", 2, "--resume", tmp_path / "saved", SCRIPT, case, 2, status=1)
    assert "shards need the same world size" in job.events("fault")[0]["message"]


@soak
@pytest.mark.parametrize("entry", ["model", "opt"])
def test_sharded_state_that_was_left_out_is_an_error(run, entry):
    job = run("-n", RANKS, SCRIPT, "fsdp", 4, "1:fsdp0:2", env={"LEAVE_OUT": entry}, status=1)
    assert "unprotected state" in job.stderr and "rank 0 step 4" not in job.stdout


@soak
def test_compiled_code(run):
    """More recoveries than the eight recompilations that PyTorch allows, which the script makes an error."""
    cases = "around", "inside", "blockwise", "stepping"
    retries = [f"1:{cases[step % 4]}{step % 6}:{step}:link" for step in range(1, 11)]
    survive(run, ",".join(cases), 14, [*retries, "0:around2:11", "2:blockwise3:12"])


@soak
@pytest.mark.parametrize("cases", [SHARDED, REPLICATED])
def test_kills_from_outside_at_random_instants(start, run, cases):
    job = start(*FLAGS, SCRIPT, cases, 10**9)
    kill_at_random(job, random.Random(6), 20, longest_pause=1)
    (job.folder / "enough").touch()
    got = results(job.finish(), RANKS)
    assert got == results(run(*FLAGS, SCRIPT, cases, got[0].split()[1]), RANKS)
    assert all(kind == "killed" for kind, _ in faults(job)) and strategies(job)
