"""Jobs that lose nodes. Each ends with the bytes of an unbroken run on one machine, or says why not."""

import os
import signal
import subprocess
import time

import pytest
from harness import PROGRAMS, ROOT, SCRIPTS, is_alive, run_for_module, signal_each
from launcher import ENDLESS, TRAIN, messages
from results import faults, results, starts, strategies

FAULTY = PROGRAMS / "faulty"
# The hook runs on the controller, and so tells which node that is.
NAME_CONTROLLER = "--on-fault-exec", 'echo "$KEEL_FAULT_KIND $KEEL_FAULT_RANKS $(hostname)" >> hooked'


def hooked(job):
    path = job.folder / "hooked"
    return path.read_text().splitlines() if path.exists() else []


def expect_fault(job, kind, ranks, node, witnesses=None):
    """The next fault that each witness reports is this one."""
    for witness in witnesses or job.nodes():
        fault = job.next_event("fault", [witness])
        assert (fault["kind"], fault["ranks"], fault["hosts"]) == (kind, ranks, [job.hosts[node].name]), (
            job.report()
        )
    return fault


def expect_recovery(job, nodes=None):
    recovered = job.next_event("recovered", nodes)
    assert recovered["exact"] and recovered["steps_repeated"] <= 2, job.report()
    return recovered


def kill_rank(job, node):
    rank = job.ranks_of(node)[-1]
    os.kill(job.pids()[rank], signal.SIGKILL)
    expect_fault(job, "killed", [rank], node)
    return rank


def replace_node(job, node):
    job.kill(node)
    expect_fault(job, "node", job.ranks_of(node), node)
    job.start_again(node)


def lose_rank(job):
    kill_rank(job, 1)
    assert expect_recovery(job)["strategy"] == "replace"


def lose_node(job, node=2):
    replace_node(job, node)
    assert expect_recovery(job)["strategy"] == "replace"


def lose_controller(job):
    lose_node(job, 0)


def lose_node_and_later_its_buddy(job):
    lose_node(job, 1)
    lose_node(job, 2)


def lose_controller_during_a_recovery(job):
    """A stopped survivor keeps the recovery from ending."""
    survivor, seen = job.pids()[job.world - 1], len(hooked(job))
    os.kill(survivor, signal.SIGSTOP)
    rank = kill_rank(job, 1)
    [line] = job.wait_for(
        lambda: [x for x in hooked(job)[seen:] if x.startswith(f"killed {rank} ")], "a hook"
    )
    replace_node(job, int(line.rpartition("node")[2]))
    signal_each([survivor], signal.SIGCONT)
    expect_recovery(job)


def cut_off(job, node=1):
    job.network.cut(node)
    expect_fault(job, "node", job.ranks_of(node), node)
    job.network.mend()
    expect_recovery(job)


def cut_off_controller(job):
    cut_off(job, 0)


def silence(job, node=1):
    job.freeze(node)
    assert "--node-timeout" in expect_fault(job, "node", job.ranks_of(node), node)["message"]
    job.thaw(node)
    expect_recovery(job)


def assert_one_job(job):
    assert len({event["job"] for agent in job.agents for event in agent.events()}) == 1
    assert job.stdout.count("step 0") <= 2 and "no snapshot" not in job.stderr, job.report()


@pytest.fixture(scope="module")
def unbroken_training(tmp_path_factory):
    return results(run_for_module(tmp_path_factory, "-n", 4, *TRAIN, 300), 4)


@pytest.mark.parametrize(
    "mishap",
    [
        lose_rank,
        lose_node,
        lose_controller,
        lose_controller_during_a_recovery,
        lose_node_and_later_its_buddy,
        cut_off,
        cut_off_controller,
        silence,
    ],
)
@pytest.mark.heavy
def test_keel_train_ends_as_if_unbroken(cluster, unbroken_training, mishap):
    job = cluster([1, 2, 1], *NAME_CONTROLLER, *TRAIN, 300, namespaces=True)
    job.next_event("running")
    mishap(job)
    assert results(job.finish(), 4) == unbroken_training
    assert_one_job(job)


@pytest.mark.soak
@pytest.mark.torch
def test_the_ddp_example_ends_as_if_unbroken(cluster, run):
    """One job takes every mishap, since each agent imports PyTorch."""
    command = ROOT / "examples" / "ddp.py", "--steps", 40
    env = {"KEEL_PRELOAD": "dawdling", "PYTHONPATH": f"{ROOT / 'python'}:{SCRIPTS}"}
    job = cluster([1, 2, 1], *NAME_CONTROLLER, *command, namespaces=True, env=env)
    job.next_event("running")
    lose_rank(job)
    lose_node(job, 2)
    lose_controller(job)  # which is node 2's buddy too
    lose_controller_during_a_recovery(job)
    cut_off(job)
    (job.folder / "hurry").touch()
    assert results(job.finish(), 4) == results(run("-n", 4, *command), 4)
    assert_one_job(job)


@pytest.fixture
def endless(cluster):
    """A job that is running, and goes on until `ends_as_if_unbroken`."""

    def start_job(ranks, *flags, plan=(), **options):
        job = cluster(ranks, *flags, "--", FAULTY, ENDLESS, *plan, **options)
        job.next_event("running")
        return job

    return start_job


@pytest.fixture
def ends_as_if_unbroken(run):
    def check(job):
        (job.folder / "enough").touch()
        got = results(job.finish(), job.world)
        assert got == results(run("-n", job.world, FAULTY, got[0].split()[1]), job.world)

    return check


def homes(job):
    """The node on which each rank was last started."""
    found = {event["rank"]: event["node"] for event in job[job.nodes()[0]].events("started")}
    return [found[rank] for rank in range(job.world)]


@pytest.mark.parametrize("node", [0, 1])
def test_a_spare_takes_over_and_the_node_that_comes_back_is_the_next_spare(
    endless, ends_as_if_unbroken, node
):
    job = endless([2, 2, 2, 2], spares=1, namespaces=True)
    job.kill(node)
    expect_fault(job, "node", job.ranks_of(node), node)
    expect_recovery(job)
    assert homes(job) == [3 if home == node else home for home in (0, 0, 1, 1, 2, 2)]
    job.start_again(node)
    job.kill(3)
    expect_fault(job, "node", job.ranks_of(node), 3, witnesses=[2])
    expect_recovery(job)
    ends_as_if_unbroken(job)


def test_a_spare_hosts_as_many_ranks_as_were_lost(endless, ends_as_if_unbroken):
    job = endless([1, 3, 1, 1], spares=1)
    job.kill(1)
    expect_recovery(job)
    assert homes(job) == [0, 3, 3, 3, 2]
    ends_as_if_unbroken(job)


def test_a_lost_spare_is_no_fault(endless, ends_as_if_unbroken):
    job = endless([1, 1, 1, 1], spares=1)
    job.kill(3)
    job.wait_for(lambda: "node 3" in job[0].stderr, "word of the loss")
    ends_as_if_unbroken(job)
    assert not faults(job[0]) and starts(job[0]) == [1, 1, 1]


def test_a_node_lost_with_its_buddy_starts_the_job_over(endless, ends_as_if_unbroken):
    job = endless([1] * 5)
    (job.folder / "same-seed").touch()
    job.wait_output("step 3\n")
    job.kill(2, 3)
    lost = [job.next_event("fault")["ranks"] for _ in range(2)]
    assert sorted(lost) == [[2], [3]]
    job.start_again(2)
    job.start_again(3)
    job.wait_output("step 1", job.stdout.count("step 1") + 1)
    assert "no snapshot has survived" in job[0].stderr
    ends_as_if_unbroken(job)


def test_two_nodes_that_are_not_buddies_may_be_lost_together(endless, ends_as_if_unbroken):
    job = endless([1] * 5)
    job.kill(0, 2)
    job.start_again(0)
    job.start_again(2)
    expect_recovery(job)
    ends_as_if_unbroken(job)
    assert "no snapshot" not in job.stderr


def test_a_job_of_two_survives_the_loss_of_node_1(endless, ends_as_if_unbroken):
    job = endless([2, 1])
    lose_node(job, 1)
    ends_as_if_unbroken(job)
    assert sorted(path.name for path in job.folder.glob("logs/*/*/node-1/rank-*")) == [
        "rank-2.0.log",
        "rank-2.1.log",
    ]


def test_a_job_of_two_does_not_survive_the_loss_of_node_0(endless):
    job = endless([2, 1], "--replace-timeout", "1s")
    job.kill(0)
    expect_fault(job, "node", [0, 1], 0)
    assert "majority" in messages(job.finish(75)[1])[-1]


def test_a_minority_never_trains_on_though_it_has_the_controller_and_a_spare(cluster, ends_as_if_unbroken):
    job, minority, majority = (
        cluster([1] * 5, FAULTY, ENDLESS, spares=2, namespaces=True, order=[]),
        [0, 4],
        [1, 2, 3],
    )
    for node in range(5):
        job.start(node, *["--replace-timeout", "1s"] * (node in minority))
    job.next_event("running")
    job.network.cut(*minority)
    expect_recovery(job, majority)
    for node in minority:
        agent = job.leave(node).finish(1)
        assert "no majority" in messages(agent)[-1]
        assert [event["event"] for event in agent.events()][3:] == ["running", "fault", "finished"]
    assert homes(job) == [3, 1, 2] and not is_alive(job.agents[0].pids()[0])
    ends_as_if_unbroken(job)


def test_a_place_that_stays_vacant_ends_the_job(endless):
    job = endless([1, 2, 1], "--replace-timeout", "300ms")
    job.kill(1)
    job.finish(75)
    for node in job.nodes():
        assert "ranks 1 to 2 within the --replace-timeout" in messages(job[node])[-1]


def test_on_fault_exit_holds_for_nodes_too(endless):
    job = endless([1, 1, 1, 1], "--on-fault", "exit", spares=1)
    job.kill(0)
    assert faults(job.finish(1)[3]) == [("node", [0])] and starts(job[3]) == [1, 1, 1]


def test_a_node_whose_ranks_keep_failing_is_retired_for_a_spare(endless, ends_as_if_unbroken):
    job = endless([1, 2, 1, 2], plan=["1:update:2:kill", "2:update:4:kill", "1:update:6:kill"], spares=1)
    assert "keep failing" in job.next_event("fault", kind="node", ranks=[1, 2])["message"]
    expect_recovery(job)
    assert homes(job) == [0, 3, 3, 2]
    ends_as_if_unbroken(job)


def test_without_a_spare_such_a_node_is_kept(cluster, run):
    job = cluster([1, 1, 1], FAULTY, 10, *(f"1:update:{step}:kill" for step in (2, 4, 6, 8))).finish()
    assert faults(job[0]) == [("killed", [1])] * 4 and strategies(job[0]) == ["replace"] * 4
    assert results(job, 3) == results(run("-n", 3, FAULTY, 10), 3)


HEALTH_CHECK = "--health-check", "echo checked >> checks.$(hostname); test ! -e sick.$(hostname)"


def test_a_node_that_fails_its_health_check_gets_no_ranks(cluster, run):
    job = cluster([1, 1, 1, 1], *HEALTH_CHECK, FAULTY, 4, spares=1, namespaces=True, order=[])
    (job.folder / "sick.node1").touch()
    for node in range(4):
        job.start(node)
    assert "--health-check" in expect_fault(job, "node", [1], 1)["message"]
    assert results(job.finish(), 3) == results(run("-n", 3, FAULTY, 4), 3)
    assert homes(job) == [0, 3, 2] and starts(job[0]) == [1, 1, 1]


def test_health_is_checked_again_after_a_fault(endless, ends_as_if_unbroken):
    job = endless([1, 2, 1, 2], *HEALTH_CHECK, spares=1, namespaces=True)
    lose_rank(job)
    (job.folder / "sick.node1").touch()
    kill_rank(job, 1)
    assert "--health-check" in expect_fault(job, "node", [1, 2], 1)["message"]
    expect_recovery(job)
    assert homes(job) == [0, 3, 3, 2]
    assert [(job.folder / f"checks.node{node}").read_text().count("\n") for node in range(3)] == [1, 3, 1]
    ends_as_if_unbroken(job)


def test_the_fault_hook_runs_once_for_each_fault_on_the_controller(endless, ends_as_if_unbroken):
    told = " ".join(f"$KEEL_FAULT_{name}" for name in ("KIND", "RANKS", "HOSTS", "MESSAGE"))
    hook = f'echo "$(hostname) {told}" >> hooked'
    job = endless([2, 2, 1], "--on-fault-exec", hook, namespaces=True)
    lose_rank(job)
    job.wait_for(lambda: hooked(job), "a hook")
    lose_controller(job)
    ends_as_if_unbroken(job)
    first, second = (event["message"] for event in job[2].events("fault"))
    assert hooked(job) == [f"node0 killed 3 node1 {first}", f"node1 node 0,1 node0 {second}"]


def test_a_fault_hook_that_hangs_holds_up_no_recovery(endless, ends_as_if_unbroken):
    job = endless([1, 1, 1], "--on-fault-exec", "until [ -e enough ]; do sleep 0.05; done; exit 3")
    lose_rank(job)
    ends_as_if_unbroken(job)
    assert "--on-fault-exec exited with status 3" in job[0].stderr


@pytest.mark.soak
def test_eight_busy_processes_on_each_processor_evict_nobody(endless, ends_as_if_unbroken):
    seconds = float(os.environ.get("TEST_SOAK_SECONDS", 600))
    job = endless([1, 2, 1], namespaces=True)
    spin = ["timeout", str(seconds), "sh", "-c", "while :; do :; done"]
    busy = [subprocess.Popen(spin) for _ in range(8 * len(os.sched_getaffinity(0)))]
    try:
        time.sleep(seconds / 2)
        job.wait_output("\n", job.stdout.count("\n") + 1)
        assert [process.wait() for process in busy] == [124] * len(busy)
    finally:
        for process in busy:
            process.terminate()
            process.wait()
    ends_as_if_unbroken(job)
    for agent in job.agents:
        assert {event["event"] for event in agent.events()} == {"started", "running", "finished"}, (
            job.report()
        )
