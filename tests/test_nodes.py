"""`keel run` on several nodes: how they meet, what their ranks are given, and how they end together."""

import re
import signal
import sys
import time
from pathlib import Path

import pytest
from harness import PROGRAMS, SCRIPTS, state
from launcher import ENDLESS, TRAIN, lines, messages, shell
from results import faults, results

FAULTY = PROGRAMS / "faulty"
IDLE = shell("echo up; idle")


def last_message(agent):
    return messages(agent)[-1]


def wait_listening(job, node):
    """An agent takes over its signals just before it begins to look for the others."""
    status = Path(f"/proc/{job[node].process.pid}/status")

    def catches_signals():
        """All signals are blocked for a moment when a thread is started."""
        blocked = int(re.search(r"SigBlk:\s*(\w+)", status.read_text())[1], 16)
        return blocked >> (signal.SIGTERM - 1) & 1 and not blocked >> (signal.SIGALRM - 1) & 1

    job.wait_for(catches_signals, "an agent that catches signals")


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_nodes_start_in_any_order(cluster, order):
    """No heartbeat falls due within the test, so a node that has come too early must call again by itself."""
    job = cluster(
        [1, 1, 1], "--node-timeout", "1d", "--join-timeout", "1d", *shell("echo rank $RANK"), order=[]
    )
    for node in order:
        assert not job.pids()
        job.start(node)
        wait_listening(job, node)
    job.finish()
    assert [job[node].stdout for node in range(3)] == ["rank 0\n", "rank 1\n", "rank 2\n"]


@pytest.mark.parametrize(
    ("namespaces", "master"),
    [(False, "ipv4"), (False, "ipv6"), (True, "ipv4"), (True, "ipv6"), (True, "name")],
)
def test_a_job_gives_one_machines_bytes_by_any_kind_of_address(cluster, run, namespaces, master):
    job = cluster([1, 2, 1], *TRAIN, 20, namespaces=namespaces, master=master).finish()
    assert results(job, 4) == results(run("-n", 4, *TRAIN, 20), 4)
    assert not any(faults(agent) for agent in job.agents)


def test_ranks_get_torchruns_variables(cluster):
    job = cluster(
        [2, 1, 3, 4], *shell("env -0 > env.$RANK"), spares=1, namespaces=True, master="name"
    ).finish()
    for node in range(3):
        for local, rank in enumerate(job.ranks_of(node)):
            entries = (job.folder / f"env.{rank}").read_text(errors="replace").split("\0")[:-1]
            found = dict(entry.split("=", 1) for entry in entries)
            expected = dict.fromkeys(("RANK", "ROLE_RANK"), rank) | {"LOCAL_RANK": local, "GROUP_RANK": node}
            expected |= dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), 6)
            expected |= {"LOCAL_WORLD_SIZE": job.ranks[node], "GROUP_WORLD_SIZE": 3, "OMP_NUM_THREADS": 1}
            expected |= {"MASTER_ADDR": "node0", "MASTER_PORT": job.master_port}
            expected |= dict.fromkeys(("KEEL_JOB_ID", "TORCHELASTIC_RUN_ID"), job[0].events()[0]["job"])
            assert {name: found.get(name) for name in expected} == {k: str(v) for k, v in expected.items()}
    assert len(list(job.folder.glob("env.*"))) == 6


def test_every_node_has_the_jobs_events(cluster):
    job = cluster([2, 1, 1, 1], FAULTY, 6, "2:update:3:kill", spares=1, namespaces=True).finish()
    for agent in job.agents:
        started = sorted((event["rank"], event["node"], event["host"]) for event in agent.events("started"))
        assert started == [
            (rank, node, f"node{node}") for rank, node in [(0, 0), (1, 0), (2, 1), (2, 1), (3, 2)]
        ]
        others = [event for event in agent.events() if event["event"] != "started"]
        assert [event["event"] for event in others] == ["running", "fault", "recovered", "finished"]
        assert (others[1]["kind"], others[1]["ranks"], others[1]["hosts"]) == ("killed", [2], ["node1"])
    assert len({event["job"] for agent in job.agents for event in agent.events()}) == 1


def test_nodes_on_one_host_share_a_log_directory(cluster):
    job = cluster([1, 1, 1], *shell("echo rank $RANK")).finish()
    for rank in range(3):
        [kept] = (job.folder / "logs").glob(f"*/*/node-{rank}/rank-{rank}.0.log")
        assert kept.read_text() == f"rank {rank}\n"
        assert (kept.parent / "events.jsonl").read_text().count('"finished"') == 1


def test_a_failure_of_a_program_that_knows_nothing_of_keel_ends_all_nodes(cluster):
    rank = shell("touch $RANK; [ $RANK = 2 ] || idle; await 0; await 1; await 3; echo bad batch; exit 7")
    job = cluster([2, 1, 1], *rank).finish(1)
    for agent in job.agents:
        assert faults(agent) == [("exited", [2])] and "rank 2 failed first" in last_message(agent)
    assert "  | bad batch" in job[1].stderr


def test_such_a_program_is_started_over_on_request(cluster):
    rank = shell("""
        count=$TORCHELASTIC_RESTART_COUNT; echo start $count; touch $RANK
        if [ $count = 0 ]; then [ $RANK = 1 ] || idle; await 0; await 2; exit 1; fi""")
    job = cluster([1, 1, 1], "--max-restarts", 1, *rank).finish()
    assert [agent.stdout for agent in job.agents] == ["start 0\nstart 1\n"] * 3


def test_such_a_program_ends_with_a_lost_node(cluster):
    job = cluster([1, 1, 1], *IDLE)
    job.wait_output("up", 3)
    job.kill(1)
    job.finish(1)
    assert faults(job[0]) == faults(job[2]) == [("node", [1])]


def test_a_node_whose_ranks_are_done_waits_for_the_others_status(cluster):
    rank = shell("""
        if [ $RANK = 0 ]; then echo $$ > pid; mv pid 0; exit; fi
        await 0; while [ -e /proc/$(<0) ]; do sleep 0.01; done; exit 5""")
    job = cluster([1, 1], *rank).finish(1)
    assert faults(job[0]) == [("exited", [1])]


def test_ranks_on_different_nodes_that_disagree_get_an_error(cluster):
    job = cluster([2, 1, 1], FAULTY, 6, "2:collective:2:count").finish(1)
    assert [faults(agent) for agent in job.agents] == [[("mismatch", [2])]] * 3


@pytest.mark.parametrize("flags", [("--nnodes", 3), ("--spare-nodes", 1)])
def test_a_node_with_another_count_is_refused_and_the_job_waits_on(cluster, flags):
    job = cluster([1, 1], "--", "true", order=[0])
    message = last_message(job.start_outsider(1, *flags).finish(2))
    assert " ".join(map(str, flags)) in message and "node 0" in message
    job.start(1)
    job.finish()


@pytest.mark.parametrize("node", [0, 1])
def test_a_second_agent_for_a_node_is_refused_and_the_job_goes_on(cluster, node):
    job = cluster([1, 1], *shell("echo up; await done"))
    job.wait_output("up", 2)
    double = job.start_outsider(node).finish(2)
    assert re.search(
        "--node-rank 1 is taken" if node else f"{job.control_port}.* in use", last_message(double)
    )
    (job.folder / "done").touch()
    job.finish()
    assert not double.stdout and not faults(job[0])


def test_with_nobody_at_the_master_a_node_gives_up_after_its_attempts(cluster):
    job = cluster([1, 1], "true", order=[1], env={"TTP_RETRY_TIMES": 1}).finish(1)
    message = last_message(job[1])
    assert "no answer from node 0 within 1" in message and str(job.control_port) in message


def test_nodes_that_never_come_are_named(cluster):
    job = cluster([1, 1, 1, 1], *IDLE, order=[2])
    wait_listening(job, 2)
    job.start(0, "--join-timeout", "3s")
    job.finish(1)
    assert all("nodes 1, 3 of 4 did not join" in last_message(agent) for agent in job.agents), job.report()
    assert [[event["kind"] for event in agent.events("fault")] for agent in job.agents] == [["absent"]] * 2
    assert not job.stdout


@pytest.mark.parametrize("node", [0, 1])
def test_a_signal_ends_the_wait_for_other_nodes(cluster, node):
    job = cluster([1, 1], "true", order=[node])
    wait_listening(job, node)
    job[node].process.terminate()
    assert "SIGTERM" in last_message(job.finish(1)[node])


@pytest.mark.parametrize(("node", "sent"), [(0, signal.SIGTERM), (2, signal.SIGTERM), (1, signal.SIGINT)])
def test_a_signal_to_one_agent_ends_the_job_on_all(cluster, node, sent):
    job = cluster([1, 1, 1], *TRAIN, ENDLESS)
    job.next_event("running")
    job[node].process.send_signal(sent)
    job.finish(75 if sent == signal.SIGTERM else 1)
    assert not any(faults(agent) for agent in job.agents), job.report()


@pytest.mark.parametrize(("last_status", "status"), [(0, 0), (3, 1)])
def test_a_job_that_is_asked_to_stop_has_finished_only_if_all_ranks_say_so(cluster, last_status, status):
    rank = shell(f"trap 'echo stopping; exit $((RANK == 2 ? {last_status} : 0))' TERM; echo up; idle")
    job = cluster([1, 1, 1], *rank)
    job.wait_output("up", 3)
    job[1].process.terminate()
    assert job.finish(status).stdout.count("stopping") == 3


def test_a_job_that_is_suspended_as_a_whole_has_no_fault(cluster):
    job = cluster([1, 1, 1], FAULTY, ENDLESS)
    job.next_event("running")
    for agent in job.agents:
        agent.process.send_signal(signal.SIGTSTP)
    job.wait_for(lambda: all(state(agent.process.pid) == "T" for agent in job.agents), "stopped agents")
    time.sleep(3)  # The suspension, which is longer than --node-timeout.
    for agent in job.agents:
        agent.process.send_signal(signal.SIGCONT)
    job.wait_output("\n", job.stdout.count("\n") + 5)
    (job.folder / "enough").touch()
    assert not any(faults(agent) for agent in job.finish().agents), job.report()


@pytest.mark.torch
@pytest.mark.soak
def test_pytorchs_store_spans_nodes(cluster):
    folder = SCRIPTS / "torch_backend"
    job = cluster([2, 1], "--python", sys.executable, folder / "main.py", "store").finish()
    checks = re.findall(r"^def (check_\w+)", (folder / "store.py").read_text(), re.MULTILINE)
    assert lines(job.stdout) == sorted([f"passed store.{name}" for name in checks] * 3)


def test_a_node_that_waits_long_for_the_others_says_so(cluster):
    job = cluster([1, 1], "true", order=[0])
    job.wait_for(lambda: "node 0 of 2 waits for the others" in job.stderr, "a word of its wait")
    job.start(1)
    job.finish()
