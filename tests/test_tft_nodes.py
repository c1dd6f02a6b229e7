"""MindIO TFT's interface on several nodes."""

# ruff: noqa: F811

import pytest
from launcher import PYTHON
from managing import ctl
from results import faults
from tft_jobs import ALIAS, SHORT, TRAINING, assert_saved, calls, ends, said, soak

# isort: split
from test_launchers import port  # noqa: F401
from tft_jobs import manager, pytestmark, train, unbroken  # noqa: F401


def on_nodes(cluster, port, ranks, *args, spares=0, flags=()):
    """Each node has rank 0's machine in reach, so a manager in rank 0 must serve them all."""
    return cluster(ranks, *flags, *PYTHON, TRAINING, "--port", port, *args, spares=spares, env=ALIAS)


@soak
@pytest.mark.parametrize("node", [0, 1])
def test_a_lost_node_is_replaced_or_saved_without(cluster, port, unbroken, node):
    for choice in "recover", "dump":
        args = f"{node}:step:4:wait", *["--choose", "recover"] * (choice == "recover")
        job = on_nodes(cluster, port, [1, 1, 2, 1], *args, spares=1)
        job.wait_output("waits")
        job.kill(node)
        if choice == "recover":
            assert ends(job.finish()) == unbroken
        else:
            assert job.next_event("checkpoint")["step"] == 3 and job.finish(75)


AT_ONCE = "--replace-timeout", "1s"


@pytest.mark.parametrize("how", ["timeout", pytest.param("SIGTERM", marks=soak)])
def test_the_second_of_two_nodes_dumps_alone(cluster, port, train, unbroken, how):
    job = on_nodes(cluster, port, [1, 3], "0:step:4:wait", flags=AT_ONCE * (how == "timeout"))
    job.wait_output("waits")
    job.kill(0)
    if how == "SIGTERM":
        job.next_event("fault")
        job[1].process.terminate()
    assert_saved(job[1], 3)
    assert how == "timeout" or ends(train(cwd=job.folder).finish()) == unbroken


@soak
@pytest.mark.parametrize("action", ["raise", "hang", "freeze", "kill"])
def test_a_node_that_dumps_alone_outlasts_a_second_fault(cluster, port, action):
    """In this layout rank 3 has what rank 1 has."""
    args = "0:step:4:wait", f"1:save_ckpt:*:{action}", "--zit"
    job = on_nodes(cluster, port, [1, 3], *args, flags=[*AT_ONCE, *SHORT])
    job.wait_output("waits")
    job.kill(0)
    assert_saved(job[1], 3)
    assert [ranks for _, ranks in faults(job[1])] == [[0], [1]] and said(job, "save_ckpt", rank=3)


@soak
def test_a_node_dumps_alone_if_the_first_is_lost_in_the_middle_of_a_dump(cluster, port):
    job = on_nodes(cluster, port, [1, 3], "0:step:4:wait", "0:save_ckpt:*:hang", flags=AT_ONCE)
    job.wait_output("waits")
    ctl(job[1], "dump", "--no-wait")
    job.wait_for(lambda: said(job, "save_ckpt", rank=0), "a save")
    job.freeze(0)
    assert_saved(job[1], 3)


@soak
@pytest.mark.parametrize(
    ("ranks", "lost", "why"),
    [([2, 2], [0], "no rank is left of rank 0's group"), ([1, 1, 2], [0, 1], "takes a majority")],
)
def test_a_minority_that_cannot_dump_says_why(cluster, port, ranks, lost, why):
    job = on_nodes(cluster, port, ranks, "0:step:4:wait", flags=AT_ONCE)
    job.wait_output("waits")
    job.kill(*lost)
    assert why in job.next_event("unsaved")["message"] and job.finish(1)


@soak
def test_a_hot_switch_moves_a_node_between_two_steps(cluster, port, manager):
    alone = manager("nothing")
    job = on_nodes(cluster, port, [1, 1, 2, 1], "--steps", 10**6, spares=1)
    job.next_event("running")
    assert alone.call("notify_controller_prepare_action", "hot switch", {1: 1}) == 0
    assert alone.call("notify_controller_change_strategy", "migration") == 0
    assert alone.wait("result") == [0, "migration"]
    assert said(job, "new") == [[1, "new", "hot switch"]]
    assert calls(job, 3) == ["stream_sync", "rebuild_group", "repair", "rollback"]
    assert alone.call("notify_controller_dump") == 0 and job.finish(75)


@soak
@pytest.mark.parametrize("action", ["raise", "hang", "kill"])
def test_a_hot_switch_may_fail(cluster, port, manager, action):
    alone = manager("recover")
    job = on_nodes(
        cluster, port, [1, 1, 2, 1], f"2:rollback:*:{action}", "--steps", 10**6, spares=1, flags=SHORT
    )
    job.next_event("running")
    assert alone.call("notify_controller_prepare_action", "hot switch", {1: 1}) == 0
    assert alone.call("notify_controller_change_strategy", "migration") == 0
    assert job.next_event("fault")["ranks"] == [2]
    if action == "kill":
        assert job.next_event("recovered")["exact"] and alone.call("notify_controller_dump") == 0
    assert job.next_event("checkpoint") and job.finish(75)
