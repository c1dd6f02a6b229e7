"""Jobs of several nodes in which one thing happens while another is still under way."""

import contextlib
import ctypes
import errno
import functools
import os
import re
import signal
import socket
import stat
import subprocess
import time

import pytest
from harness import DEADLINE, PROGRAMS, state
from launcher import ENDLESS, PYTHON, messages, shell, write
from results import faults

FAULTY = PROGRAMS / "faulty"
IDLE = "echo ready; while :; do sleep 1000 & wait; done"


def couriers(job):
    logs = "".join(path.read_text() for path in (job.folder / "logs").glob("ttp_log*"))
    return [int(pid) for pid in re.findall(r"the courier is process (\d+)", logs)]


def test_a_rank_that_only_lost_a_peer_on_another_node_is_not_named(cluster):
    rank = shell("""
        if [ $RANK = 0 ]; then echo $$ > pid; mv pid 0; echo 'Connection closed by peer' >&2; exit 1; fi
        await 0; while [ -e /proc/$(<0) ]; do sleep 0.01; done; exit 5""")
    job = cluster([1, 1], "--", *rank).finish(1)
    assert [faults(agent) for agent in job.agents] == [[("exited", [1])]] * 2


def test_one_sigint_to_each_agent_is_one_request(cluster):
    rank = shell(f"trap 'echo asked; await saved; exit 0' INT; {IDLE}")
    job = cluster([1, 1, 1], "--shutdown-timeout", "1h", "--", *rank, spares=1)
    job.wait_output("ready", 2)
    job[0].process.send_signal(signal.SIGINT)
    job.wait_for(lambda: all("got SIGINT" in agent.stderr for agent in job.agents), "news of the signal")
    job.wait_output("asked", 2)
    for node in 1, 2:
        job[node].process.send_signal(signal.SIGINT)
    (job.folder / "saved").touch()
    job.finish(0)


@pytest.mark.parametrize("lost", ["rank", "node"])
def test_ranks_that_were_asked_to_stop_do_not_wait_for_one_that_is_gone(cluster, lost):
    rank = shell(f"trap '' TERM; exec {FAULTY} {ENDLESS}")
    job = cluster([1, 1], "--shutdown-timeout", "1h", "--", *rank)
    job.next_event("running")
    job[0].process.terminate()
    job.wait_for(lambda: "got SIGTERM" in job[1].stderr, "news of the signal")
    if lost == "rank":
        os.kill(job.pids()[1], signal.SIGKILL)
    else:
        job.kill(1)
    assert "the job is being ended" in job.finish(75)[0].stdout


def test_sigint_ends_a_node_that_is_leaving_alone(cluster):
    """It is evicted while its rank takes its time over a signal."""
    rank = shell(f"trap 'echo asked' TERM; {IDLE}")
    job = cluster([1, 1], "--shutdown-timeout", "1h", "--", *rank)
    job.wait_output("ready", 2)
    job.freeze(1)
    job.wait_output("asked")
    job.thaw(1)
    job.wait_output("asked", 2)
    for node in 1, 0:
        job[node].process.send_signal(signal.SIGINT)
        job[node].finish(1)


def test_a_spare_that_was_asked_to_leave_does_so_though_it_gets_ranks_meanwhile(cluster):
    job = cluster([1, 1, 1], "--max-restarts", 5, "--", *shell(IDLE), spares=1)
    job.wait_output("ready", 2)
    job.next_event("started")
    job[2].process.terminate()
    job.wait_for(lambda: "leaves the job" in job[2].stderr, "an answer to the signal")
    job.kill(1)
    job[2].finish(1)


def test_a_minority_that_has_all_ranks_stops_them_until_the_majority_is_back(cluster):
    job = cluster([2, 2, 2], "--", FAULTY, ENDLESS, spares=2)
    job.next_event("running")
    for node in 1, 2:
        job.freeze(node)
    job.next_event("fault", kind="node")
    job.wait_for(lambda: all(state(pid) == "T" for pid in job.pids().values()), "a stop of the ranks")
    for node in 1, 2:
        job.thaw(node)
    (job.folder / "enough").touch()
    job[0].finish()


def test_the_only_working_node_is_replaced_from_the_top(cluster):
    job = cluster([2, 2, 2], "--", FAULTY, ENDLESS, spares=2)
    job.next_event("running")
    job.kill(0)
    job.next_event("recovered")
    (job.folder / "enough").touch()
    assert "no snapshot has survived" in job.finish().stderr


def test_the_end_of_a_courier_is_not_blamed_on_a_rank(cluster):
    job = cluster([1, 1], "--on-fault", "exit", "--", FAULTY, ENDLESS)
    job.next_event("running")
    os.kill(couriers(job)[0], signal.SIGKILL)
    for agent in job.finish(1).agents:
        assert "the job ends: a link between nodes failed, and --on-fault is exit" in messages(agent)


def test_a_slow_reader_of_output_gets_no_node_evicted(cluster):
    """Each failure makes the agent look at the rank's last output, which waits behind the flood."""
    rank = shell("""
        [ $RANK = 0 ] && idle
        if [ $RANK = 1 ]; then yes | head -c 8500000; touch full; yes; fi
        await full; exit 3""")
    job = cluster([1, 7], "--", *rank, order=[0])
    agent = job.start(1, stdout=subprocess.PIPE)
    while agent.process.stdout.read1(4096) and not agent.events("fault"):
        time.sleep(0.1)
    agent.process.stdout.close()
    job.finish(1)
    assert [kind for kind, _ in faults(job[0])] == ["exited"]
    assert "is lost" not in job.stderr


@pytest.mark.soak
def test_ranks_start_again_while_the_warm_spare_is_in_long_imports(cluster, tmp_path):
    """The imports outlast the ten seconds for which a killed process is waited for."""
    write(tmp_path / "slow.py", "import time; print('importing'); time.sleep(13)")
    script = write(tmp_path / "script.py", "import keel")
    job = cluster([1, 1], "--max-restarts", 1, "--preload", "slow", *PYTHON, script)
    job.wait_output("importing", 2)
    job.kill(1)
    job.start_again(1)
    job.finish()


def test_a_node_joins_anew_while_its_warm_spare_is_in_long_imports(cluster, tmp_path):
    wait = "import os, time\nprint('importing')\nwhile not os.path.exists('imported'): time.sleep(0.01)"
    write(tmp_path / "slow.py", wait)
    script = write(tmp_path / "script.py", "import keel; print('ran')")
    job = cluster([1, 1, 1], "--max-restarts", 9, "--preload", "slow", *PYTHON, script)
    job.wait_output("importing", 3)
    job.freeze(0)
    job.next_event("fault", [1], kind="node")
    job.thaw(0)
    job.wait_for(lambda: "takes over rank 0" in job[1].stderr, "return of node 0")
    (job.folder / "imported").touch()
    assert job.finish()[0].stdout.count("ran") == 1


def test_node_0_gives_up_joining_anew_a_job_that_is_gone(cluster):
    job = cluster([1, 1, 1], "--retry-times", 1, FAULTY, ENDLESS)
    job.next_event("running")
    # A node joins anew once its ranks are reaped, and their tracer decides when they can be.
    ptrace_seize, rank = 0x4206, job.pids()[0]
    if ctypes.CDLL(None).ptrace(ptrace_seize, rank, None, None) != 0:
        pytest.skip("cannot trace a rank")
    job[0].process.send_signal(signal.SIGSTOP)
    job.next_event("fault", [1, 2], kind="node")
    job[0].process.send_signal(signal.SIGCONT)
    job.wait_for(lambda: "joins the job anew" in job[0].stderr, "eviction")
    job.kill(1, 2)
    while os.WIFSTOPPED(os.waitpid(rank, 0)[1]):
        pass
    assert "no answer from the job within 1" in job.finish(1)[0].stderr


@pytest.mark.soak
def test_a_node_that_starts_many_ranks_is_not_taken_for_silent(cluster):
    job = cluster([1, 250], "--node-timeout", "1s", "--", "true").finish()
    assert faults(job[0]) == []


def borrow_listener(pid, port):
    """A copy of a process's listening socket, which stays open when the process dies. None if it has none."""
    pidfd_getfd, libc = 438, ctypes.CDLL(None, use_errno=True)
    with open(os.pidfd_open(pid)) as process:
        for number in os.listdir(f"/proc/{pid}/fd"):
            if (copy := libc.syscall(pidfd_getfd, process.fileno(), int(number), 0)) < 0:
                if ctypes.get_errno() != errno.EBADF:
                    pytest.skip("this system lets no process take another's descriptors")
            elif not stat.S_ISSOCK(os.fstat(copy).st_mode):
                os.close(copy)
            else:
                found = socket.socket(fileno=copy)
                if (
                    found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                    and found.getsockname()[1] == port
                ):
                    return found
                found.close()
    return None


def test_a_killed_agent_whose_listener_closes_last_is_named_without_a_heartbeat(cluster):
    """The ranks are idle: one that waited would have its agent call the controller again."""
    job = cluster([1, 1, 1], "--node-timeout", "1d", "--", "sh", "-c", IDLE, order=[0])
    borrow = functools.partial(borrow_listener, job[0].process.pid, job.master_port + 1)
    with contextlib.ExitStack() as calls, job.wait_for(borrow, "a listener") as listener:
        job.start(1)
        job.start(2)
        job.wait_output("ready", 3)
        agent = job.leave(0).process
        agent.kill()
        agent.wait()
        listener.settimeout(DEADLINE)
        for _ in job.nodes():
            calls.enter_context(listener.accept()[0])
    assert job.next_event("fault")["ranks"] == [0]
