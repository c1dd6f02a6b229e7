"""What only a GPU can show. test_torch_inner.py has the tests that Gloo and NCCL share."""

import pytest
from harness import SCRIPTS, Job
from results import faults, results, starts, strategies
from test_torch_inner import RANKS, Inside, has_gpu

pytestmark = [pytest.mark.torch, pytest.mark.gpu, pytest.mark.skipif(not has_gpu(), reason="there is no GPU")]

NCCL = Inside("cuda", "nccl")
FEATURES = SCRIPTS / "features.py"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("unbroken") / "job", NCCL.training(), env=NCCL.env)
    try:
        return results(job.finish(), RANKS)
    finally:
        job.close()


def test_kernels_that_wait_for_a_dead_rank_are_aborted(run, unbroken):
    """Rank 1 has announced its all-reduce, but its kernel never starts."""
    job = run(*NCCL.training("1:launch:3:hang", "1:flight:3"), env=NCCL.env)
    assert results(job, RANKS) == unbroken
    assert faults(job) == [("killed", [1])] and starts(job) == [1, 2, 1]
    assert "no warm spare" not in job.stderr


def test_a_rank_dies_while_the_others_build_their_communicator(run, unbroken):
    job = run(*NCCL.training("1:connect:0:late"), env=NCCL.env)
    assert results(job, RANKS) == unbroken
    assert faults(job) == [("killed", [1])] and starts(job) == [1, 2, 1]


@pytest.mark.parametrize(("act", "words"), [("assert", "device-side assert"), ("oom", "CUDA out of memory")])
def test_a_cuda_error_costs_only_its_own_process(run, unbroken, act, words):
    job = run(*NCCL.training(f"2:launch:2:{act}", f"0:backward:5:{act}"), env=NCCL.env)
    assert results(job, RANKS) == unbroken and words in job.stderr
    assert [ranks for _, ranks in faults(job)] == [[2], [0]] and starts(job) == [2, 1, 2]


def test_a_gpu_that_hangs_behind_its_host_is_named(run, unbroken):
    job = run(*NCCL.training("1:launch:3:hang", flags=("--stuck-after", "8s")), env=NCCL.env)
    assert results(job, RANKS) == unbroken
    assert faults(job) == [("stuck", [1])] and starts(job) == [1, 2, 1]
    assert "has kept its next collective or message waiting for 8 s" in job.events("fault")[0]["message"]


def test_nccls_own_timeout_ends_no_survivor(run, unbroken):
    job = run(
        *NCCL.training("1:launch:3:hang", flags=["--no-stuck-detection"]), env=NCCL.env | {"TIMEOUT": 5}
    )
    assert results(job, RANKS) == unbroken
    assert faults(job)[0][0] == "link" and {kind for kind, _ in faults(job)} == {"link", "stuck"}


def test_a_checkpoint_resumes_with_the_devices_generators(run, unbroken, tmp_path):
    flags = "--checkpoint-dir", tmp_path / "saved"
    run(*NCCL.training("1:backward:4", flags=(*flags, "--on-fault", "dump")), env=NCCL.env, status=75)
    job = run(*NCCL.training(flags=flags), env=NCCL.env | {"SAME_SEED": 1})
    assert results(job, RANKS) == unbroken and "step 2\n" not in job.stdout


@pytest.mark.parametrize("cases", ["fsdp,hybrid", "scaled,zero,unused"])
def test_ways_of_training(run, cases):
    first, second, *_ = cases.split(",")
    command = "-n", 4, FEATURES, cases, 7
    plan = f"3:{first}2:1:link", f"1:{first}3:2", f"0:{second}3:3", f"2:{second}1:5:link"
    job = run(*command, *plan, env=NCCL.env)
    assert strategies(job) == ["retry", "replace", "replace", "retry"]
    assert results(job, 4) == results(run(*command, env=NCCL.env), 4)
