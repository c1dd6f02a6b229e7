"""The application's callbacks in a job that Keel keeps snapshots of."""

import re

import pytest
from harness import PROGRAMS, run_for_module
from launcher import PYTHON, write
from managing import Manager, ctl
from results import faults, results, starts, strategies
from test_launchers import ONE_NODE, launch  # noqa: F401

CALLED = PROGRAMS / "called"
SHORT = "--action-time-limit", "2s"
RECOVER = ["stop", "clean", "rebuild", "repair", "rollback"]
KINDS = {"fail": "exited", "hang": "stuck", "kill": "killed"}


def calls(job, rank):
    return re.findall(rf"^{rank} (\w+) -?\d+$", job.stdout, re.MULTILINE)


def some_in_ci(cases, *chosen):
    """The others are for `make soak`."""
    return [pytest.param(*case, marks=[] if case in chosen else [pytest.mark.soak]) for case in cases]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    job = run_for_module(tmp_path_factory, "-n", 3, CALLED)
    assert calls(job, 0) == []
    return results(job, 3)


def test_a_recovery_calls_back_in_order_and_stop_frees_a_blocked_rank(start, unbroken):
    job = start("-n", 3, CALLED, "0:step:block", "1:step:hang")
    job.wait_output("waits", 2)
    Manager(job).ask("fault", ranks=[1], kind="killed")
    assert results(job.finish(), 3) == unbroken and starts(job) == [1, 2, 1]
    assert [calls(job, rank) for rank in range(3)] == [RECOVER, RECOVER[2:], RECOVER]
    assert job.stdout.count(" rollback 3\n") == 3


def test_a_retry_rebuilds_nothing_and_waits_for_the_managers_choice(start, unbroken):
    job = start("-n", 3, "--manager-task", "t", CALLED, "1:step:trouble")
    manager = Manager(job)
    manager.await_event("offer")
    assert job.stdout == ""
    manager.order("retry")
    assert results(job.finish(), 3) == unbroken and strategies(job) == ["retry"]
    assert [calls(job, rank) for rank in range(3)] == [["stop", "clean", "repair", "rollback"]] * 3


@pytest.mark.parametrize(
    ("name", "action"),
    some_in_ci(
        [(name, action) for name in RECOVER for action in KINDS],
        ("rebuild", "hang"),
        ("stop", "fail"),
        ("repair", "kill"),
    ),
)
def test_a_rank_whose_callback_fails_is_named_and_replaced(run, unbroken, name, action):
    job = run("-n", 3, *SHORT, CALLED, "1:step:kill", f"2:{name}:{action}")
    assert results(job, 3) == unbroken and faults(job) == [("killed", [1]), (KINDS[action], [2])]
    how = {"fail": "has failed: no luck", "hang": "has not returned within the --action-time-limit of 2"}
    assert action == "kill" or re.search(f"the {name} callback of rank 2 on .* {how[action]}", job.stderr)


def assert_second_fault(job, action, rank):
    assert faults(job)[-1] == (KINDS[action], [rank]), job.report()


@pytest.mark.parametrize(
    ("first", "action"),
    some_in_ci(
        [(first, action) for first in ("step:trouble", "update:flip") for action in KINDS],
        ("update:flip", "fail"),
    ),
)
def test_a_callback_may_fail_in_a_retry_and_in_the_repair_of_a_flipped_bit(run, unbroken, first, action):
    job = run("-n", 3, *SHORT, "--verify-every", 1, CALLED, f"1:{first}", f"2:repair:{action}")
    assert results(job, 3) == unbroken and faults(job)[0][1] == [1] and starts(job) == [1, 1, 2]
    assert_second_fault(job, action, 2)


@pytest.mark.soak
@pytest.mark.parametrize("action", KINDS)
def test_a_callback_may_fail_in_a_pause(start, unbroken, action):
    job = start("-n", 3, *SHORT, CALLED, "0:step:wait", f"2:rollback:{action}")
    job.wait_output("waits")
    ctl(job, "pause", "--no-wait")
    (job.folder / "go").touch()
    step = job.wait_event("paused")["step"]
    Manager(job).ask("fault", ranks=[1], kind="killed")
    assert job.wait_event("paused", 2)["step"] == step
    ctl(job, "resume")
    assert results(job.finish(), 3) == unbroken
    assert_second_fault(job, action, 2)


@pytest.mark.soak
@pytest.mark.parametrize("action", KINDS)
@pytest.mark.parametrize("ranks", [[1, 2, 2], [3, 3]], ids=["from-the-buddy", "through-a-checkpoint"])
def test_a_callback_may_fail_in_a_migration(cluster, unbroken, ranks, action):
    job = cluster(ranks, *SHORT, CALLED, "0:step:wait", f"2:repair:{action}", spares=1)
    job.wait_output("waits")
    ctl(job[0], "migrate", len(ranks) - 2, "--no-wait")
    (job.folder / "go").touch()
    assert job.next_event("recovered")["strategy"] == "migrate"
    assert results(job.finish(), 3) == unbroken
    assert_second_fault(job[0], action, 2)


@pytest.mark.soak
@pytest.mark.parametrize("action", KINDS)
def test_a_callback_may_fail_in_a_downgrade_and_in_an_upgrade(cluster, action):
    plan = "0:step:block", "0:update:wait!", f"1:repair:{action}", f"2:repair:{action}"
    job = cluster([1, 1, 1], *SHORT, "--min-nodes", 2, "--replace-timeout", "1s", CALLED, *plan)
    job.wait_output("waits")
    job.kill(2)
    assert job.next_event("resized")["world"] == 2
    job.wait_output("0 waits", 2)
    assert_second_fault(job[0], action, 1)
    job.start_again(2)
    job.wait_for(lambda: Manager(job[0]).ask("order", strategy="upgrade").get("changed"), "the upgrade")
    (job.folder / "go").touch()
    assert results(job.finish(), 3) and job[0].events("recovered")[-1]["strategy"] == "upgrade"
    assert_second_fault(job[0], action, 2)


@pytest.mark.soak
@pytest.mark.parametrize("action", KINDS)
def test_a_callback_may_fail_in_a_fall_back_to_a_checkpoint(cluster, unbroken, action):
    plan = "0:step:hang", f"2:repair:{action}"
    job = cluster([3, 3, 3], *SHORT, "--checkpoint-every", 2, CALLED, *plan, spares=2)
    job.next_event("checkpoint", step=2)
    job.wait_output("waits")
    job.kill(0)
    assert job.next_event("loaded")["step"] == 2 and results(job.finish(), 3) == unbroken
    assert_second_fault(job[1], action, 2)


def test_a_callback_that_always_fails_leads_to_a_checkpoint(start):
    job = start("-n", 3, CALLED, "1:step:kill", "2:rollback:fail!")
    assert job.wait_event("checkpoint")["step"] == 3 and faults(job)[1:] == [("exited", [2])] * 3


def test_a_rank_that_outlives_a_mismatch_gets_its_last_callbacks(run):
    job = run("-n", 3, CALLED, "1:step:barrier", "0:error:hang", status=1)
    assert faults(job) == [("mismatch", [1])] and job.events("checkpoint")[0]["step"] == 3
    assert {"save", "exit"} <= set(calls(job, 0))


@pytest.mark.parametrize("stops", [0, 1])
def test_a_dump_calls_save_rename_and_exit(run, stops):
    env = {"TTP_STOP_CLEAN_BEFORE_DUMP": stops}
    job = run("-n", 3, "--on-fault", "dump", CALLED, "0:step:kill", status=75, env=env)
    first = ["stop", "clean"] * stops
    assert [calls(job, rank) for rank in (1, 2)] == [
        [*first, "save", "rename", "exit"],
        [*first, "save", "exit"],
    ]
    assert job.stdout.count(" save 3\n") == 2 and faults(job) == [("killed", [0])]


@pytest.mark.parametrize(
    ("name", "action"),
    some_in_ci(
        [
            (name, action)
            for name in ("stop", "clean", "save", "rename", "exit")
            for action in ("fail", "hang")
        ],
        ("save", "hang"),
        ("save", "fail"),
    ),
)
def test_keels_own_save_waits_for_no_callback(run, unbroken, name, action):
    flags = "-n", 3, *SHORT, "--on-fault", "dump", "--stop-clean-before-dump", "--checkpoint-dir", "saved"
    job = run(*flags, CALLED, "0:step:kill", f"1:{name}:{action}", status=75)
    assert faults(job) == [("killed", [0]), (KINDS[action], [1])] and f"the {name} callback" in job.stderr
    assert [event["event"] for event in job.events()][-3:] == ["checkpoint", "fault", "finished"]
    has_saved = name in ("rename", "exit") or (name != "save" and action == "fail")
    assert ("rename" in job.stdout) == has_saved and calls(job, 2)[-2:] == ["save", "exit"]
    resumed = run(*flags, CALLED, cwd=job.folder)
    assert results(resumed, 3) == unbroken and calls(resumed, 0) == ["repair", "rollback"]


@pytest.mark.parametrize("plan", [["1:step:trouble"], ["0:step:kill", "1:step:allocate"]], ids="+".join)
def test_no_call_lets_a_rank_exit_before_its_last_callbacks(run, plan):
    job = run("-n", 2, "--on-fault", "dump", CALLED, *plan, status=75)
    assert {"save", "exit"} <= set(calls(job, 1))


def test_a_rank_past_the_loop_stays_for_the_dump_that_a_manager_chooses(start):
    job = start("-n", 2, "--manager-task", "t", CALLED, "0:end:kill", "1:end:barrier")
    manager = Manager(job)
    manager.await_event("offer")
    manager.order("dump")
    assert calls(job.finish(75), 1)[-3:] == ["save", "rename", "exit"]


def test_an_end_without_a_save_calls_exit_alone(run):
    job = run("-n", 3, "--on-fault", "exit", CALLED, "0:step:kill", status=1)
    assert sorted(job.stdout.splitlines()) == ["1 exit -1", "2 exit -1"]


@pytest.mark.soak
def test_ttp_normal_action_time_limit_counts_in_seconds(run):
    job = run("-n", 3, CALLED, "1:step:kill", "2:repair:hang", env={"TTP_NORMAL_ACTION_TIME_LIMIT": 30})
    killed, stuck = job.events("fault")
    assert stuck["time"] - killed["time"] >= 30 and "limit of 30" in stuck["message"]


@pytest.mark.soak
@pytest.mark.parametrize("fault", ["", "2:save:fail"])
def test_one_rank_of_all_nodes_renames_once_all_have_saved(cluster, fault):
    job = cluster([1, 1, 2], CALLED, "0:step:hang", fault)
    job.wait_output("waits")
    job[1].process.terminate()
    job.finish(75)
    assert [job.stdout.count(f" {name} 3\n") for name in ("save", "rename", "exit")] == [4, not fault, 4]


@pytest.mark.soak
@pytest.mark.torch
@pytest.mark.parametrize("action", ["kill", "hang"])
def test_the_last_callbacks_outlast_torchruns_sigterm(launch, action):  # noqa: F811
    job = launch(*ONE_NODE, "--no-python", CALLED, f"0:step:{action}")
    if action == "hang":
        job.wait_output("waits")
        job.process.terminate()
    assert job.fail().events("finished")[0]["status"] == 75
    assert [job.stdout.count(f" {name} 3\n") for name in ("save", "rename")] == [2 + (action == "hang"), 1]


@pytest.mark.soak
@pytest.mark.torch
def test_pythons_callbacks(run, tmp_path):
    script = """
        import functools, os, pathlib
        import torch, torch.distributed as dist
        import keel.torch

        def call_back(name, step):
            print(f"{dist.get_rank()} {name} {step}\\n", end="")
            if (name, dist.get_rank()) == ("repair", 2) and not keel.is_replacement():
                raise OSError("no luck")
            if name == "rollback":
                dist.barrier()
                assert state.x.item() == 3 * step

        dist.init_process_group("keel")
        for name in "stop", "clean", "rebuild", "repair", "rollback", "save", "rename", "exit":
            keel.on(name, functools.partial(call_back, name))
        state = keel.torch.State(x=torch.zeros(1))
        for step in keel.torch.steps(8, state={"state": state}):
            with step:
                if dist.get_rank() == 1 and step.index in (2, 5) and not step.repeated:
                    os.kill(os.getpid(), 9)
                dist.all_reduce(one := torch.ones(1))
                state.x += one
    """
    job = run("-n", 3, "--max-restarts", 2, *PYTHON, write(tmp_path / "s.py", script), status=75)
    assert faults(job) == [("killed", [1]), ("exited", [2]), ("killed", [1])]
    assert "repair callback of rank 2" in job.stderr and "it raised OSError('no luck')" in job.stderr
    assert calls(job, 0)[-8:] == [*RECOVER, "save", "rename", "exit"] and "0 save 5" in job.stdout
