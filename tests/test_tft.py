"""MindIO TFT's interface: the strategies of a job that keeps its own state, and imports `mindio_ttp`."""

# ruff: noqa: F811
import os
import signal

import pytest
from managing import ctl
from results import faults, starts
from tft_jobs import (
    MANAGERS,
    RECOVER,
    RETRY,
    SHORT,
    assert_resumes,
    assert_saved,
    calls,
    ends,
    outcomes,
    reports,
    said,
    soak,
)

# isort: split
from test_launchers import port  # noqa: F401
from tft_jobs import manager, pytestmark, train, unbroken  # noqa: F401


def test_a_dump_takes_sound_replicas_and_others_if_a_callback_raises(train, unbroken):
    """The victim has finished step 4, so the others are let finish it too."""
    job = train("1:updated:4:kill", "2:save_ckpt:*:raise", env={"TTP_STOP_CLEAN_BEFORE_DUMP": 1})
    assert_resumes(train, job, unbroken, step=4)
    assert faults(job) == [("killed", [1]), ("exited", [2])]
    assert "the save_ckpt callback of rank 2 raised RuntimeError: a bug" in job.events("fault")[1]["message"]
    assert said(job, "save_ckpt", rank=3)[-1][2:] == [
        4,
        [{"type": 0, "ranks": [0, 3]}, {"type": 1, "ranks": [3]}],
    ]
    assert calls(job, 0)[:3] == ["stop", "clean", "save_ckpt"] and said(job, "rename") == [[0, "rename", 4]]
    assert said(job, "type", rank=0) == [[0, "type", "dump"]] and not said(job, "exit")


def test_retries_need_no_manager_and_restart_no_process(train, unbroken):
    job = train("1:step:3:uce", "2:step:6:custom", "--through-c").finish()
    own_logs = {f"ttp_log.log.{pid}" for pid in (job.process.pid, *job.pids().values())}
    assert {path.name for path in (job.folder / "logs").glob("ttp_log*")} == own_logs
    assert ends(job) == unbroken and starts(job) == [1] * 4
    assert faults(job) == [("memory", [1]), ("link", [2])] and job.events("fault")[1]["code"] == "7"
    assert outcomes(job) == [("retry", True)] * 2
    unharmed = ["stop", "clean", "rollback"]
    assert [calls(job, rank) for rank in range(4)] == [r + unharmed for r in (RETRY, RETRY, unharmed, RETRY)]
    assert said(job, "clean", rank=1) == [[1, "clean", True], [1, "clean", False]]
    info = {"type": [0, 1], "repair_type": 1, "src": [3, 0], "dst": [1, 1], "rank_list": [0, 1, 3]}
    assert said(job, "repair", rank=1) == [[1, "repair", 2, True, [1, 1], info]]
    sent = info | {"type": [0], "repair_type": 0, "src": [3], "dst": [1]}
    assert said(job, "repair", rank=3) == [[3, "repair", 2, False, [1], sent]]


def test_a_recovery_survives_a_second_fault_and_the_death_of_its_manager(train, unbroken):
    job = train("1:step:3:kill", "2:rebuild_group:*:kill", "0:step:6:kill", "--choose", "recover").finish()
    assert ends(job) == unbroken and starts(job) == [2, 2, 2, 1]
    assert faults(job) == [("killed", [1]), ("killed", [2]), ("killed", [0])]
    assert outcomes(job) == [("replace", True)] * 2
    assert [line[1:] for line in said(job, *MANAGERS)[:4]] == [
        ["faults", {"1": 1}, {"1": ""}],
        ["stopped", 0],
        ["faults", {"1": 1}, {"1": ""}],
        ["offer", {"1": 1}, ["exit", "dump", "recover"]],
    ]
    assert [line[2] for line in said(job, "rebuild_group", rank=3)][-2:] == [[1, 2], [0]]
    assert calls(job, 0)[-4:] == ["new", "rebuild_group", "repair", "rollback"]


def test_a_callback_that_hangs_is_named_and_the_job_saves(train):
    job = train("1:step:3:kill", "2:rollback:*:hang", "--choose", "recover", flags=SHORT)
    assert_saved(job, 2)
    assert faults(job) == [("killed", [1]), ("stuck", [2])] and calls(job, 3)[:5] == RECOVER
    assert "the rollback callback of rank 2 has not returned within" in job.stderr and "in act" in job.stderr
    assert reports(job) == [(406, "recover"), (0, "dump")]


def test_mindspores_forms_and_a_late_manager(train):
    env = {"MINDIO_FOR_MINDSPORE": "tRUE", "MINDX_TASK_ID": "7", "MINDIO_WAIT_MINDX_TIME": 1}
    job = train("1:step:3:raise", env=env)
    assert_saved(job, 2)
    assert faults(job) == [("exited", [1])] and "RuntimeError: a bug" in job.events("fault")[0]["message"]
    assert said(job, "rename") == [[0, "rename", 2, "rename's"]] and not said(job, "stop")
    assert sorted(said(job, "exit")) == [[rank, "exit"] for rank in (0, 2, 3)]


@soak
def test_other_values_of_mindio_for_mindspore_mean_off(train):
    job = train("1:step:3:kill", env={"MINDIO_FOR_MINDSPORE": "yes"})
    assert_saved(job, 2)
    assert said(job, "rename") == [[0, "rename", 2]] and not said(job, "exit")


def test_a_downgrade_leaves_out_a_slice_and_an_upgrade_refills_it(train):
    job = train("3:step:3:kill", "0:step:5:wait", "--zit", "--choose", "downgrade,upgrade").finish()
    assert outcomes(job) == [("downgrade", False), ("upgrade", False)] and starts(job) == [1, 1, 1, 2]
    assert sorted(said(job, "zit_downgrade_rebuild")) == [
        [rank, "zit_downgrade_rebuild", [rank], [0, 1], "fewer"] for rank in (0, 1)
    ]
    upgrade = [f"zit_upgrade_{name}" for name in ("rebuild", "repair", "rollback")]
    assert calls(job, 2) == ["stop", "clean", *upgrade] and calls(job, 3) == ["new", *upgrade]
    assert said(job, upgrade[0], rank=0) == [[0, upgrade[0], [2, 3], "more"]]
    assert [line[2:] for line in ends(job)] == [line[2:] for line in ends(job)[:2]] * 2
    assert reports(job)[:2] == [(201, "downgrade"), (0, "downgrade")]


@soak
def test_a_job_may_finish_downgraded(train):
    job = train("3:step:3:kill", "--zit", "--choose", "downgrade").finish()
    assert [line[0] for line in ends(job)] == [0, 1] and job.events("isolated")[0]["ranks"] == [2, 3]


@soak
def test_a_downgrade_that_would_leave_out_rank_0_is_a_dump(train):
    job = train("1:step:3:kill", "--zit", "--choose", "downgrade")
    assert_saved(job, 2)
    assert "rank 0 would be left out" in job.stderr


def test_a_manager_beside_the_job_pauses_it_reports_faults_and_has_it_saved(train, manager):
    alone = manager("retry,recover")
    assert alone.call("notify_controller_dump") == 1 and not alone.call("query_high_availability_switch")
    job = train("--steps", 10**6)
    job.wait_event("running")
    assert alone.call("notify_controller_stop_train", {}, "pause", 600) == 0
    alone.wait("offer")
    assert len(said(job, "stream_sync")) == 4
    paused_at = job.wait_event("paused")["step"]
    assert not list(job.folder.glob(f"gradient.{paused_at + 1}.*"))
    assert alone.call("notify_controller_change_strategy", "continue") == 0
    assert alone.wait("result") == [0, "continue"]
    os.kill(job.pids()[1], signal.SIGTERM)
    for count, (rank, kind, strategy) in enumerate([(2, 0, "retry"), (3, 1, "recover")], 2):
        assert alone.call("notify_controller_stop_train", {rank: kind}) == 0
        assert alone.wait("result", count) == [0, strategy]
    assert said(job, "clean", rank=2)[0] == [2, "clean", True] and starts(job) == [1, 1, 1, 2]
    for name, *bad in ("stop_train", {4: 0}), ("change_strategy", "other"), ("on_global_rank", {}, 0):
        assert alone.call(f"notify_controller_{name}", *bad) == 1
    assert alone.call("notify_controller_dump") == 0
    assert_saved(job)
    assert alone.wait("result", 4) == [0, "dump"]


@soak
def test_a_manager_that_starts_after_the_fault_gets_the_offer(train, manager, unbroken):
    job = train("1:step:3:kill", env={"MINDX_TASK_ID": "7"})
    job.wait_event("offer")
    manager("recover")
    assert ends(job.finish()) == unbroken


@soak
@pytest.mark.parametrize("how", ["SIGTERM", "ctl"])
def test_a_dump_on_request(train, how):
    job = train("--steps", 10**6)
    job.wait_event("running")
    ctl(job, "dump") if how == "ctl" else job.process.terminate()
    assert_saved(job)
    assert not faults(job)


@soak
@pytest.mark.parametrize(("flags", "args"), [(["--on-fault", "exit"], []), ([], ["--choose", "exit"])])
def test_exit_saves_nothing(train, flags, args):
    job = train("1:step:3:kill", *args, flags=flags).finish(1)
    assert not said(job, "save_ckpt") and not job.events("checkpoint")


@soak
def test_a_lost_shard_is_named(train):
    job = train("1:step:3:kill", "3:save_ckpt:*:kill").finish(1)
    assert "cannot save: none of the ranks [1, 3] has a sound copy" in job.stderr and not said(job, "rename")


@soak
@pytest.mark.parametrize("args", [["13:step:5:kill", "--choose", "recover"], ["1:step:5:corrupt"]])
def test_without_a_sound_replica_all_load_the_periodic_checkpoint(train, unbroken, args):
    job = train(*args).finish()
    assert ends(job) == unbroken and said(job, "rollback", rank=2) == [[2, "rollback", 2]]
    assert {line[5]["repair_type"] for line in said(job, "repair")} <= {5, 6}
    assert [(event["exact"], event["steps_repeated"]) for event in job.events("recovered")] == [(False, 3)]
    assert "loaded the application's own checkpoint" in job.stderr


@soak
def test_a_fault_before_the_first_step_starts_all_again(train, unbroken):
    job = train("1:step:1:kill").finish()
    assert ends(job) == unbroken and starts(job) == [2] * 4


@pytest.mark.parametrize(
    "args",
    [
        ["1:update:8:uce"],
        pytest.param(["1:updated:8:kill", "--choose", "recover"], marks=soak),
        pytest.param(["0:update:8:kill", "--choose", "recover"], marks=soak),
    ],
)
def test_a_fault_in_the_last_step_finds_the_others_still_there(train, unbroken, args):
    assert ends(train(*args).finish()) == unbroken


@soak
@pytest.mark.parametrize(("fault", "step"), [("1:updated:8:kill", 8), ("1:step:3:exit", 2)])
def test_a_rank_that_is_gone_at_the_end_or_exits_leads_to_a_dump(train, fault, step):
    assert_saved(train(fault), step)


@soak
def test_a_replacement_may_have_its_groups_rebuilt_before_it_is_ready_for_state(train, unbroken):
    job = train("1:step:3:kill", "--choose", "recover", "--in-two-reports").finish()
    assert ends(job) == unbroken and said(job, "goes on") == [[1, "goes on", 0]]
    assert calls(job, 1) == ["new", "rebuild_group", "goes on", "repair", "rollback"]


@soak
def test_a_local_copy_is_saved_if_all_are_caught_in_an_update(train):
    job = train("0123:update:4:wait", "--local-copy", flags=SHORT)
    job.wait_output("waits", 4)
    ctl(job, "dump")
    assert_saved(job, 3)


@soak
def test_mindspeed_stops_and_cleans_before_a_dump_and_without_enable_uce_a_memory_error_is_fatal(train):
    job = train("1:step:3:uce", "--framework", "MindSpeed-LLM", "--no-uce")
    assert_saved(job, 2)
    assert faults(job) == [("exited", [1])] and calls(job, 0) == ["stop", "clean", "save_ckpt", "rename"]


@soak
def test_a_rank_that_keeps_failing_leads_to_a_dump(train):
    job = train("1:step:3:kill!", "--choose", "recover")
    assert_saved(job, 2)
    assert faults(job) == [("killed", [1])] * 3
