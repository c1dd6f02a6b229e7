"""Ranks that are alive and hold the job up are named, first as suspects and then in a fault."""

import re
import signal

import pytest
from harness import PROGRAMS, SCRIPTS, run_for_module, signal_each, state, wait_until
from results import faults, results
from test_config import refusal

FAULTY = PROGRAMS / "faulty"
RANKS, STEPS = 4, 6
NODES = [1, 2, 1]
QUICK = "--suspect-after", "1s"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return results(run_for_module(tmp_path_factory, "-n", RANKS, FAULTY, STEPS), RANKS)


@pytest.fixture(params=["one node", "three nodes"])
def launch(request, start, cluster):
    """Returns the job, and the agent whose events are read: on three nodes, one that does not decide."""

    def launch_job(*args):
        if request.param == "one node":
            return (job := start("-n", RANKS, *args)), job
        return (job := cluster(NODES, *args)), job[2]

    return launch_job


def alarms(agent):
    events = [event for event in agent.events() if event["event"] in ("suspect", "fault")]
    return [(event["event"], event["kind"], event["ranks"]) for event in events]


@pytest.mark.parametrize(
    "plan, kind, culprits, said",
    [
        (["2:step:3:freeze"], "stopped", [2], "has been stopped for .* in step 3"),
        (["1:update:3:hang"], "stuck", [1], "in step 3, outside any collective; rank . waits in"),
        # Rank 0 waits for it in a receive, rank 1 for rank 0 in their pair, and rank 2 in the world.
        (["3:step:3:hang"], "stuck", [3], "has kept 3 ranks waiting"),
        (["1:collective:3:hang", "3:collective:3:hang"], "stuck", [1, 3], "likewise rank 3"),
        (["1:step:3:cycle", "2:step:3:cycle"], "stuck", [1, 2], "rank 1 waits in receive for rank 2"),
        (["2:start:0:hang"], "absent", [2], "has not joined"),
        (["2:prologue:0:hang"], "stuck", [2], "before any step"),
    ],
    ids=["stopped", "asleep", "chain", "two", "cycle", "never joins", "before the loop"],
)
@pytest.mark.heavy
def test_the_culprit_is_named_and_then_replaced(launch, unbroken, plan, kind, culprits, said):
    starting = "joined" in said or "before" in said
    limit = ("--connect-timeout", "6s") if starting else ("--stuck-after", "3s")
    job, agent = launch(*limit, FAULTY, STEPS, *plan)
    # Before the loop is reached nothing is on record, and the program draws another seed.
    assert results(job.finish(), RANKS) == unbroken or starting
    assert faults(agent) == [(kind, culprits)], job.report()
    assert alarms(agent)[0] == ("suspect", kind, culprits), job.report()
    (fault,) = agent.events("fault")
    assert re.search(said, fault["message"]), job.report()
    if kind == "stuck":
        assert all("main" in "".join(fault["stacks"][str(rank)]["c"]) for rank in culprits)


def test_a_suspect_that_goes_on_is_left_alone(launch, unbroken):
    job, agent = launch(*QUICK, FAULTY, STEPS, "1:update:2:wait")
    job.wait_output("wait at update")
    job.wait_for(lambda: ("suspect", "stuck", [1]) in alarms(agent), "a suspect")
    (job.folder / "go").touch()
    assert results(job.finish(), RANKS) == unbroken
    assert not faults(agent) and alarms(agent).count(("suspect", "stuck", [1])) == 1


def test_a_replacement_that_hangs_before_the_loop_is_replaced(run, unbroken):
    job = run("-n", RANKS, "--connect-timeout", "2s", FAULTY, STEPS, "1:step:2:kill", "1:replay:0:hang")
    assert faults(job) == [("killed", [1]), ("stuck", [1])] and results(job, RANKS) == unbroken


def test_a_start_may_take_longer_than_stuck_after(start, unbroken):
    job = start("-n", RANKS, "--stuck-after", "2s", *QUICK, FAULTY, STEPS, "1:start:0:wait")
    assert job.wait_event("suspect")["kind"] == "absent"
    start("-n", 3, "--stuck-after", "2s", FAULTY, STEPS, "1:update:0:hang").wait_event("fault")
    (job.folder / "go").touch()
    assert results(job.finish(), RANKS) == unbroken and not faults(job)


def test_a_rank_that_is_always_stuck_ends_the_job(run):
    job = run("-n", 3, "--stuck-after", "1s", FAULTY, STEPS, "1:update:2:hang:9", status=1)
    assert faults(job) == [("stuck", [1])] * 3 and "rank 1 has failed 3 times at step 2" in job.stderr


def test_a_stopped_rank_of_a_program_that_knows_nothing_of_keel(run):
    script = '[ "$RANK" != 1 ] || kill -STOP $$; exec sleep 1000'
    job = run("-n", 3, "--stuck-after", "500ms", "sh", "-c", script, status=1)
    assert alarms(job) == [("suspect", "stopped", [1]), ("fault", "stopped", [1])]


def test_a_stopped_rank_below_a_wrapper(start):
    job = start("-n", 3, "sh", "-c", '"$@"; exit', "sh", FAULTY, STEPS, "1:step:2:freeze")
    assert (job.wait_event("suspect")["kind"], job.wait_event("suspect")["ranks"]) == ("stopped", [1])


def test_ranks_that_are_all_suspended_may_be_resumed_one_by_one(start, unbroken):
    """A second job's fault shows that the first has been suspended for longer than --stuck-after."""
    flags = "-n", RANKS, "--stuck-after", "2s"
    job = start(*flags, FAULTY, STEPS, "*:update:2:freeze")
    job.wait_output("freeze at", RANKS)
    pids = list(job.pids().values())
    wait_until(lambda: all(state(pid) == "T" for pid in pids), "the stop of all ranks")
    start(*flags, FAULTY, STEPS, "1:update:2:freeze").wait_event("fault")
    seen = len(job.events("suspect"))
    signal_each(pids[:1], signal.SIGCONT)
    job.wait_event("suspect", seen + 1)
    signal_each(pids[1:], signal.SIGCONT)
    assert results(job.finish(), RANKS) == unbroken and not faults(job)


def test_with_stuck_detection_off_nobody_is_named(start):
    """The same job with detection on, started later, shows how long to wait."""
    args = "-n", 3, "--stuck-after", "1s", FAULTY, STEPS, "1:update:2:wait"
    job = start(*args, env={"KEEL_STUCK_DETECTION": "off"})
    job.wait_output("wait at update")
    start(*args).wait_event("fault")
    (job.folder / "go").touch()
    assert not alarms(job.finish())


def test_connect_timeout_bounds_the_wait_for_a_rank_that_never_joins(run):
    job = run("-n", 3, "--connect-timeout", "1s", "--on-fault", "exit", FAULTY, 1, "2:start:0:hang", status=1)
    assert faults(job) == [("absent", [2])]


def test_without_time_to_probe_the_job_fails_and_names_nobody(run):
    job = run("-n", 3, "--connect-timeout", "1s", "--connect-probe", 0, FAULTY, 1, "2:start:0:hang", status=1)
    assert alarms(job) == [("fault", "link", [])] and "seeks no cause" in job.stderr


@pytest.mark.parametrize("when", [pytest.param("from the start", marks=pytest.mark.soak), "in training"])
def test_a_blocked_link_is_named_by_its_two_ends(cluster, run, when):
    """The agents' links stay up. Once the block is gone, the new connections of the recovery get through."""
    flags = "--stuck-after", "4s", "--suspect-after", "2s"
    job = cluster([1, 1, 1], *flags, FAULTY, 10**9, namespaces=True, order=[])
    if when == "from the start":
        job.network.block(1, 2, job.control_port)
    for node in range(3):
        job.start(node)
    if when == "in training":
        job.next_event("running")
        job.network.block(1, 2, job.control_port)
    fault = job.next_event("fault")
    job.network.mend()
    assert (fault["kind"], fault["ranks"]) == ("link", [1, 2]), job.report()
    assert fault["hosts"] == [host.name for host in job.hosts[1:]]
    assert ("suspect", "link", [1, 2]) in alarms(job[0])
    job.next_event("recovered")
    (job.folder / "enough").touch()
    got = results(job.finish(), 3)
    assert got == results(run("-n", 3, FAULTY, got[0].split()[1]), 3)


def first_suspect(job):
    suspect = job.next_event("suspect")
    assert alarms(job[0])[0] == ("suspect", "link", suspect["ranks"]), job.report()
    return suspect["ranks"], suspect["message"]


def test_a_link_that_works_one_way_is_named_and_its_probing_does_no_harm(cluster):
    flags = "--suspect-after", "3s", "--connect-timeout", "never"
    job = cluster([1, 1, 1], *flags, FAULTY, STEPS, namespaces=True, order=[])
    job.network.bar(0, 1, job.control_port)
    for node in range(3):
        job.start(node)
    ranks, message = first_suspect(job)
    assert ranks == [0, 1] and "the link works one way" in message, job.report()
    assert "node0 at 192.0.2.1 cannot connect to node1 at 192.0.2.2" in message
    job.network.mend()
    assert results(job.finish(), 3) and not faults(job[0])


@pytest.mark.heavy
@pytest.mark.parametrize("astray", [pytest.param(0, marks=pytest.mark.soak), 2])
def test_a_node_on_the_wrong_interface_is_named_alone(cluster, astray):
    job = cluster([1, 1, 2], "--suspect-after", "3s", FAULTY, STEPS, namespaces=True, order=[])
    address = job.network.add_dead_end(astray)
    for node in range(3):
        job.start(node, *["--local-addr", address] * (node == astray))
    ranks, message = first_suspect(job)
    assert ranks == job.ranks_of(astray), job.report()
    assert f"connect to node{astray} at {address}" in message and "wrong interface (--local-addr)" in message


def test_flags_of_status_that_clash_are_refused_before_a_job_is_sought():
    assert "--prometheus does not go with --json" in refusal("status", "--job=none", "--JSON", "--prometheus")


def test_a_node_with_another_mismatch_check_is_refused(cluster):
    job = cluster([1, 1], FAULTY, STEPS, order=[0])
    odd = job.start_outsider(1, env={"HCCL_DFS_CONFIG": "inconsistent_check:off"}).finish(2)
    assert re.search(r"--mismatch-check \(inconsistent_check\) off, but node 0 on .* has it on", odd.stderr)


def test_the_last_rank_is_named_when_it_stops_and_never_means_no_suspect(start):
    args = "-n", 3, "sh", "-c", '[ "$RANK" != 1 ] || kill -STOP $$'
    job = start("--stuck-after", "1s", "--suspect-after", "never", *args)
    job.wait_event("fault")
    assert alarms(job)[0] == ("fault", "stopped", [1])


@pytest.mark.torch
@pytest.mark.parametrize("nodes", [1, pytest.param(3, marks=pytest.mark.soak)])
def test_each_way_to_hold_up_a_pytorch_job(start, cluster, nodes):
    ways = "section", "stop", "sleep", "spin", "chain", "cycle"
    args = "--stuck-after", "3s", SCRIPTS / "stalling.py", *ways
    job = start("-n", 3, *args) if nodes == 1 else cluster([1, 1, 1], *args)
    agent = job if nodes == 1 else job[2]
    assert len(set(results(job.finish(), 3).values())) == 1
    assert faults(agent) == [("stopped", [1]), *[("stuck", [1])] * 3, ("stuck", [1, 2])], job.report()
    assert "hold_the_interpreter" in agent.events("fault")[2]["stacks"]["1"]["python"][0]
    assert all(event["exact"] for event in agent.events("recovered"))


@pytest.mark.soak
@pytest.mark.torch
@pytest.mark.parametrize("nodes", [1, 3])
@pytest.mark.parametrize("way", ["absent", "slow", "collective", "count", "dtype", "reduction", "root"])
def test_the_first_alarm_of_a_pytorch_job_names_the_culprit(start, cluster, nodes, way):
    args = SCRIPTS / "stalling.py", way
    job = start("-n", 3, *args) if nodes == 1 else cluster([1, 1, 1], *args)
    agent = job if nodes == 1 else job[2]
    first = job.wait_for(lambda: alarms(agent), "an alarm")[0]
    assert first == (("suspect", way, [1]) if way in ("absent", "slow") else ("fault", "mismatch", [1]))
    if first[0] == "fault":
        assert "got a result" not in job.finish(1).stdout


@pytest.mark.soak
@pytest.mark.torch
def test_a_blocked_link_of_a_pytorch_job(cluster):
    job = cluster([1, 1, 1], SCRIPTS / "stalling.py", "link", namespaces=True)
    job.next_event("running")
    job.network.block(1, 2, job.control_port)
    assert job.wait_for(lambda: alarms(job[0]), "an alarm")[0] == ("suspect", "link", [1, 2])
