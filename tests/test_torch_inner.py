"""Device tensors through an inner backend. With Gloo inside, the same path carries CPU tensors."""

import os
import random
import shutil
import subprocess

import pytest
from harness import SCRIPTS, Job
from results import faults, kill_at_random, results, starts, strategies
from saving import SAVED

pytestmark = pytest.mark.torch

RANKS, STEPS = 3, 9
TRAINING, IN_A_STEP = SCRIPTS / "inner_training.py", SCRIPTS / "torch_backend" / "in_a_step.py"
IN_FLIGHT, UNANSWERED = SCRIPTS / "inner_in_flight.py", SCRIPTS / "inner_unanswered.py"
ENV = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
CHECKS = [
    "like_gloo.check_random_calls",
    "collectives.check_functional_collectives",
    "collectives.check_coalesced",
    "features.check_a_coalescing_block_of_mixed_operations",
    "features.check_a_wait_covers_what_a_future_copies_back",
    "features.check_split_group",
]
MORE_CHECKS = [
    "features.check_ddp_with_sparse_embeddings",
    "features.check_a_device_mesh",
    "features.check_distributed_checkpoints",
]
WORKS = [
    f"works.check_{name}"
    for name in (
        "waits_in_any_order",
        "polling_alone_ends_an_operation",
        "a_wait_that_times_out_can_be_repeated",
        "futures",
        "a_callback_may_wait_for_another_future",
        "futures_of_messages_end_in_any_order",
        "autograd_does_not_see_a_collective",
        "a_reduce_scatter_in_inference_mode",
        "a_barrier_delivers_the_results_of_dropped_works",
        "a_dropped_work_keeps_its_tensor_alive",
        "messages",
        "tags_match_in_any_order",
    )
]


def has_gpu():
    listed = shutil.which("nvidia-smi") and subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout
    return b"GPU 0" in (listed or b"") and os.environ.get("CUDA_VISIBLE_DEVICES") != ""


class Inside:
    """A device, and the library that carries its tensors."""

    def __init__(self, device, library):
        self.device, self.library = device, library
        self.env = ENV | {"DEVICE": device}

    def command(self, *words):
        inner = f"{self.device}:{self.library}"
        return "-n", RANKS, "--max-restarts", 1000, "--inner-backend", inner, *words

    def training(self, *plan, flags=(), steps=STEPS):
        return self.command(*flags, TRAINING, self.device, steps, *plan)


@pytest.fixture(
    scope="module",
    params=["cpu:gloo", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda:gloo", "cuda:nccl"))],
)
def inside(request):
    if request.param.startswith("cuda") and not has_gpu():
        pytest.skip("there is no GPU")
    return Inside(*request.param.split(":"))


@pytest.fixture(scope="module")
def unbroken(inside, tmp_path_factory):
    """No fault until it has given its results. Then rank 1 calls a longer all-reduce than the others."""
    job = Job(tmp_path_factory.mktemp("unbroken") / "job", inside.training("1:end:0:differ"), env=inside.env)
    try:
        return job.finish(1)
    finally:
        job.close()


def test_the_library_carries_the_operations(inside, unbroken):
    if inside.library != "gloo":
        pytest.skip("NCCL's order of summation is its own choice")
    assert "sums of 0: [0.0, 1.0]" in unbroken.stdout


def test_a_mismatch_names_its_rank_and_both_calls(unbroken):
    assert faults(unbroken) == [("mismatch", [1])]
    message = unbroken.events("fault")[0]["message"]
    assert "rank 1 called all-reduce (sum) of 5 float32, but rank 0 called all-reduce (sum) of 4" in message


def test_killed_and_stuck_ranks_are_replaced_alone(run, inside, unbroken):
    kills = ["0:step:0", "1:backward:1", "2:launch:2", "0:batch:3", "1:messages:4", "2:step:5:raise"]
    kills += ["2:flight:6"]
    job = run(*inside.training(*kills, "1:backward:7:sleep", flags=("--stuck-after", "8s")), env=inside.env)
    assert results(job, RANKS) == results(unbroken, RANKS)
    expected = [("exited" if "raise" in word else "killed", [int(word[0])]) for word in kills]
    assert faults(job) == [*expected, ("stuck", [1])]
    assert "waits in all-reduce for rank 1" in job.events("fault")[-1]["message"]
    assert starts(job) == [3, 4, 4] and strategies(job) == ["replace"] * 8
    assert job.stderr.count("Traceback") == 1, job.report()


def test_a_kill_in_the_middle_of_a_large_transfer_replaces_one_rank(run, inside):
    """Gloo never ends its wait for such a message. The survivors still end as programs do, with status 0."""
    operations = "messages", "future", "queued"
    job = run(*inside.command(IN_FLIGHT, inside.device, *operations), env=inside.env)
    assert faults(job) == [("killed", [2])] * 3 and starts(job) == [1, 1, 4]
    # The states are 0, 1, 2, then 2, 2, 4, then 5, 5, 7. The last step exchanges these plus 1, and adds 4.
    assert results(job, RANKS) == dict.fromkeys(range(RANKS), "step 3 10 10 10 10 12 12")


def test_operations_that_nobody_answers_hold_up_no_exit_and_no_recovery(run, inside):
    if inside.library != "gloo":
        pytest.skip("with NCCL, a receive waits for its sender")
    job = run(*inside.command(UNANSWERED, inside.device, "raises", "chained", "destroyed"), env=inside.env)
    assert faults(job) == [("exited", [2]), ("killed", [2])] and starts(job) == [1, 1, 3]


@pytest.mark.soak
def test_a_wait_for_the_future_of_a_message_shows_who_is_stuck(run, inside):
    if inside.library != "gloo":
        pytest.skip("with NCCL, a future does not make the host wait")
    job = run(*inside.command("--stuck-after", "8s", UNANSWERED, inside.device, "sleeps"), env=inside.env)
    assert faults(job) == [("stuck", [2])] and starts(job) == [1, 1, 2]


def check_in_a_step(run, inside, checks, **variables):
    job = run(*inside.command("--max-restarts", 0, IN_A_STEP, *checks), env=inside.env | variables)
    assert [job.stdout.count(f"passed {check}\n") for check in checks] == [RANKS] * len(checks)


def test_results_agree_with_plain_gloo(run, inside):
    check_in_a_step(run, inside, CHECKS[:3] + (WORKS if inside.device == "cpu" else []), CALLS=96)


@pytest.mark.soak
def test_many_calls_and_what_is_built_on_them(run, inside):
    premultiplied = ["features.check_premultiplied_sum"] if inside.library == "nccl" else []
    check_in_a_step(run, inside, CHECKS + MORE_CHECKS + premultiplied, CALLS=1600, SEED=1)


@pytest.mark.soak
def test_a_wrong_type_in_a_step(run, inside):
    job = run(*inside.training("2:type:3:differ"), env=inside.env, status=1)
    assert faults(job) == [("mismatch", [2])] and "4 int32" in job.events("fault")[0]["message"]
    assert job.events("checkpoint")[-1]["step"] == 3


@pytest.mark.soak
def test_a_broken_connection_repeats_the_step_and_kills_no_rank(run, inside, unbroken):
    if inside.library != "gloo":
        pytest.skip("the test can cut only Gloo's connections")
    job = run(*inside.training("1:backward:3:cut"), env=inside.env)
    assert results(job, RANKS) == results(unbroken, RANKS)
    assert {kind for kind, _ in faults(job)} == {"link"} and starts(job) == [1] * RANKS


@pytest.mark.soak
def test_a_call_that_fails_in_the_library_ends_no_process(run, inside, unbroken):
    job = run(*inside.training("1:launch:2:fail", "2:batch:4:fail"), env=inside.env)
    assert results(job, RANKS) == results(unbroken, RANKS)
    assert faults(job) == [("link", [1]), ("link", [2])] and starts(job) == [1] * RANKS


@pytest.mark.soak
def test_a_rank_whose_device_does_not_come_to_a_call_is_replaced(run, inside, unbroken):
    """Rank 1's device is inside an earlier call, and so may be waiting for another rank."""
    job = run(*inside.training("1:step:2:behind", "2:step:3:held"), env=inside.env)
    assert results(job, RANKS) == results(unbroken, RANKS)
    assert faults(job) == [("stuck", [2])] and starts(job) == [1, 1, 2]
    assert "has kept its next collective or message waiting for 0 s" in job.events("fault")[0]["message"]


@pytest.mark.soak
def test_all_start_again_if_the_record_cannot_hold_the_first_broadcast(run, inside, unbroken):
    job = run(*inside.training("0:step:4", flags=("--record-limit", "1KiB")), env=inside.env)
    assert results(job, RANKS) == results(unbroken, RANKS) and strategies(job) == ["restart"]


@pytest.mark.soak
def test_kills_from_outside_at_random_instants(start, run, inside):
    job = start(*inside.training(steps=10**9), env=inside.env | {"SAME_SEED": 1})
    kill_at_random(job, random.Random(5), 60, longest_pause=0.4)
    (job.folder / "enough").touch()
    got = results(job.finish(), RANKS)
    assert got == results(run(*inside.training(steps=got[0].split()[1]), env=inside.env), RANKS)
    assert all(kind == "killed" for kind, _ in faults(job)) and "replace" in strategies(job)


@pytest.mark.soak
def test_two_nodes(cluster, inside, unbroken):
    words = inside.training("0:backward:2", "2:messages:5", "1:end:0:differ")[2:]
    job = cluster([1, 2], *words, env=inside.env)
    job.finish(1)
    assert results(job, RANKS) == results(unbroken, RANKS)
    assert faults(job[0]) == [("killed", [0]), ("killed", [2]), ("mismatch", [1])]


@pytest.mark.soak
def test_an_unknown_library_is_named(run):
    job = run("-n", 2, "--max-restarts", 0, "--inner-backend", "cpu:glue", TRAINING, "cpu", 1, status=SAVED)
    assert "--inner-backend names 'glue', but PyTorch knows only gloo, nccl" in job.stderr
