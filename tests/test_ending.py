"""How a job ends: by signals or by a rank's failure, and with nothing left behind."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness import DEADLINE, is_alive, state, wait_until
from launcher import (
    ENDLESS,
    PYTHON,
    TRAIN,
    descendants,
    kept,
    leaving_nothing,
    lines,
    messages,
    shell,
    spares,
    write,
)
from results import faults, starts

PATIENT = "--shutdown-timeout", "1h"


@pytest.fixture
def idling(start):
    """Start ranks that run `prologue`, and wait until they all have."""

    def start_idling(prologue, *flags, ranks=2):
        job = start(
            "-n", ranks, *flags, *shell(f"{prologue}\necho ready; while :; do sleep 1000 & wait; done")
        )
        job.wait_output("ready", ranks)
        job.wait_event("started", ranks)  # A rank's output may come before its event.
        return job

    return start_idling


@pytest.mark.parametrize("name", ["INT", "TERM", "QUIT"])
def test_ranks_that_answer_a_signal_with_status_0_have_finished(idling, name):
    job = idling(f"trap 'echo $RANK got {name}; exit 0' {name}")
    job.process.send_signal(signal.Signals[f"SIG{name}"])
    assert lines(job.finish(0).stdout) == [f"0 got {name}", f"1 got {name}", "ready", "ready"]
    assert messages(job) == [f"got SIG{name}; passing it on to the ranks"]


def test_ranks_that_die_of_the_signal_are_not_blamed_or_replaced(start):
    job = start("-n", 3, *TRAIN, ENDLESS)
    job.wait_event("running")
    job.process.terminate()
    job.finish(75)
    assert (faults(job), starts(job), job.events()[-1]["status"]) == ([], [1, 1, 1], 75)


@pytest.mark.parametrize("name", ["USR1", "USR2"])
def test_user_signals_are_passed_on_and_end_nothing(idling, name):
    job = idling(f"trap 'echo got it' {name}; trap 'exit 0' TERM")
    for count in 2, 4:
        job.process.send_signal(signal.Signals[f"SIG{name}"])
        job.wait_output("got it", count)
    job.process.terminate()
    assert job.finish(0).stdout.count("got it") == 4


def test_ranks_that_ignore_the_signal_are_killed_and_named(idling):
    job = idling("trap '' TERM", "--shutdown-timeout", "50ms")
    job.process.terminate()
    assert messages(job.finish(1))[-1].startswith(
        "killing ranks 0, 1, still running after the --shutdown-timeout"
    )


def test_a_second_ctrl_c_kills_at_once(idling):
    job = idling("trap 'echo not yet' INT", *PATIENT)
    job.process.send_signal(signal.SIGINT)
    job.wait_output("not yet", 2)
    job.process.send_signal(signal.SIGINT)
    assert "killing the ranks" in messages(job.finish(1))[-1]


def test_ctrl_c_ends_the_wait_for_a_fault_hook(start):
    job = start("--hook-timeout", "1h", "--on-fault-exec", "echo draining; sleep 1000", "false")
    job.wait_output("draining")
    with leaving_nothing(job, at_least=1):
        job.process.send_signal(signal.SIGINT)
        job.finish(1)


def test_a_stopped_rank_is_woken_to_take_the_signal(idling):
    job = idling("trap 'exit 0' TERM", *PATIENT)
    os.kill(job.pids()[1], signal.SIGSTOP)
    job.wait_for(lambda: state(job.pids()[1]) == "T", "a stopped rank")
    job.process.terminate()
    job.finish(0)


def test_ctrl_z_stops_the_whole_job_and_fg_goes_on(start):
    job = start("-n", 2, "sleep", 1000)
    job.wait_event("started", 2)
    for sent, expected in (signal.SIGTSTP, "T"), (signal.SIGCONT, "S"):
        job.process.send_signal(sent)
        for pid in job.process.pid, *job.pids().values():
            job.wait_for(lambda pid=pid, expected=expected: state(pid) == expected, f"state {expected}")
    assert faults(job) == []


def test_ctrl_z_does_not_stop_a_rank_between_fork_and_exec(start):
    """For that moment it is in the agent's process group, and the agent waits for it and takes no signal."""
    job = start("-n", 32, "true", process_group=0)
    deadline = time.monotonic() + DEADLINE
    while job.process.poll() is None:
        assert time.monotonic() < deadline, job.report()
        os.killpg(job.process.pid, signal.SIGTSTP)
        os.kill(job.process.pid, signal.SIGCONT)
        time.sleep(0.0001)
    job.finish()


def test_a_signal_ends_a_job_whose_output_nobody_reads(start):
    job = start("--shutdown-timeout", 0, "yes", stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    job.wait_event("started")
    job.wait_for(lambda: kept(job, "rank-0.0.log").stat().st_size > 1 << 20, "more than a pipe holds")
    job.process.terminate()
    with job.process.stdout:
        job.finish(1)


def test_a_sigterm_after_the_end_does_not_change_the_status(start):
    job = start("--shutdown-timeout", "1h", "yes", stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    job.wait_event("started")
    job.wait_for(lambda: kept(job, "rank-0.0.log").stat().st_size > 1 << 20, "more than a pipe holds")
    with job.process.stdout:
        job.wait_for(lambda: job.process.terminate() or job.process.poll() is not None, "its end")
        job.finish(1)


@pytest.mark.parametrize(
    ("death", "kind", "how"),
    [("exit 7", "exited", "exited with status 7"), ("kill -SEGV $$", "killed", "was killed by SIGSEGV")],
)
def test_the_first_rank_to_die_is_named_with_its_last_output(run, death, kind, how):
    rank = shell(f"""
        ulimit -c 0; trap 'echo bystander; exit 1' TERM; touch $RANK
        [ $RANK = 1 ] || idle
        await 0; await 2; seq 100; {death}""")
    job = run("-n", 3, *rank, status=1)
    assert (faults(job), starts(job)) == ([(kind, [1])], [1, 1, 1])
    fault, heading, verdict = messages(job)
    assert fault.startswith(f"rank 1 (pid {job.pids()[1]})") and fault.endswith(how)
    assert heading.endswith(f"{kept(job, 'rank-1.0.log').relative_to(job.folder)}:")
    assert "rank 1 failed first" in verdict
    quoted = [line for line in job.stderr.splitlines() if line.startswith("  | ")]
    assert quoted == [f"  | {number}" for number in range(76, 101)]


def test_the_first_is_named_though_the_agent_sees_the_deaths_together(idling):
    job = idling("trap 'exit 1' USR1", ranks=3)
    job.process.send_signal(signal.SIGSTOP)
    job.wait_for(lambda: state(job.process.pid) == "T", "a stopped agent")
    for rank in 1, 2, 0:
        pid = job.pids()[rank]
        os.kill(pid, signal.SIGUSR1)
        job.wait_for(lambda pid=pid: not is_alive(pid), "a death")
    job.process.send_signal(signal.SIGCONT)
    assert faults(job.finish(1)) == [("exited", [1])]


def test_a_rank_that_only_lost_its_peer_is_not_named_though_it_exits_first(run):
    rank = shell("""
        if [ $RANK = 0 ]; then echo $$ > pid; mv pid 0; echo 'Connection closed by peer' >&2; exit 1; fi
        await 0; while [ -e /proc/$(<0) ]; do sleep 0.01; done; exit 5""")
    assert faults(run("-n", 2, *rank, status=1)) == [("exited", [1])]


def test_a_rank_that_lost_a_peer_is_named_if_no_other_fails(run):
    job = run("-n", 2, *shell("[ $RANK = 0 ] && idle; echo 'Broken pipe'; exit 1"), status=1)
    assert faults(job) == [("exited", [1])]


def test_a_rank_that_finishes_early_ends_nothing(run):
    rank = shell("""
        if [ $RANK = 0 ]; then echo $$ > pid; mv pid 0; exit; fi
        await 0; while [ -e /proc/$(<0) ]; do sleep 0.01; done; echo last""")
    assert run("-n", 2, *rank).stdout == "last\n"


@pytest.mark.torch
@pytest.mark.parametrize(
    ("death", "kind"),
    [
        ("raise ValueError('a bad batch')", "exited"),
        pytest.param("os.kill(os.getpid(), 9)", "killed", marks=pytest.mark.soak),
    ],
)
def test_the_culprit_of_a_stock_gloo_script_is_named(run, tmp_path, death, kind):
    script = f"""
        import os, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        for step in range(10):
            dist.all_reduce(torch.ones(1000))
            if step == 5 and dist.get_rank() == 1:
                {death}
        """
    job = run(
        "-n", 3, *PYTHON, write(tmp_path / "gloo.py", script), status=1, env={"GLOO_SOCKET_IFNAME": "lo"}
    )
    assert (faults(job), starts(job)) == ([(kind, [1])], [1, 1, 1]), job.report()
    assert "rank 1 failed first" in messages(job)[-1]
    assert (
        kind == "killed" or "ValueError: a bad batch" in job.stderr.partition("the last output of rank 1")[2]
    )


def failing(times):
    """Rank 1 fails that often, each time once rank 0 has spoken."""
    return shell(f"""
        count=$TORCHELASTIC_RESTART_COUNT; echo start $count; touch $RANK.$count
        if [ $count -lt {times} ]; then [ $RANK = 0 ] && idle; await 0.$count; exit 1; fi""")


def test_max_restarts_starts_any_program_over(run):
    job = run("-n", 2, "--max-restarts", 2, *failing(2))
    assert (faults(job), starts(job)) == ([("exited", [1])] * 2, [3, 3])
    assert messages(job)[1::2] == ["starting all ranks again"] * 2
    told = [f"keel: a fault in the job: {fault['message']}\n" for fault in job.events("fault")]
    assert [kept(job, f"rank-0.{count}.log").read_text() for count in range(3)] == [
        f"start {count}\n{fault}" for count, fault in enumerate([*told, ""])
    ]


def test_max_restarts_is_a_limit(run):
    job = run("-n", 2, "--max-restarts", 1, *failing(2), status=1)
    assert starts(job) == [2, 2]
    assert "--max-restarts allows 1 recovery" in messages(job)[-1]


def test_a_restart_kills_what_the_old_ranks_started(start):
    """`timeout` moves its command to a process group of its own."""
    rank = shell("""
        [ $TORCHELASTIC_RESTART_COUNT = 0 ] || { echo again; exec sleep 1000; }
        sleep 1000 & timeout 1000 sh -c 'touch $RANK; exec sleep 1000' &
        await 0; await 1; [ $RANK = 0 ] && idle; exit 1""")
    job = start("-n", 2, "--max-restarts", 1, *rank)
    job.wait_output("again", 2)
    job.wait_event("started", 4)
    # In the middle of its exec, a process shows neither its command nor its variables.
    shown = [Path(f"/proc/{pid}") for pid in job.pids().values()]
    job.wait_for(
        lambda: all(
            (own / "cmdline").read_bytes().startswith(b"sleep") and (own / "environ").read_bytes()
            for own in shown
        ),
        "the ranks' exec",
    )
    with leaving_nothing(job, at_least=2):
        job.wait_for(lambda: descendants(job) == set(job.pids().values()), "only the new ranks")
        job.process.terminate()


def test_a_finished_job_leaves_not_even_a_daemon(start):
    job = start(*shell("(setsid sh -c 'echo ready; exec sleep 1000' &); await go"))
    job.wait_output("ready")
    with leaving_nothing(job, at_least=2):
        (job.folder / "go").touch()
        assert not descendants(job.finish())


FAMILY = """
    import os, subprocess, sys, time
    import keel
    subprocess.Popen(["sh", "-c", "trap '' INT TERM IO; sleep 1000 & echo ready; wait"])
    os.closerange(3, 1000)
    if os.environ["RANK"] != "0":
        time.sleep(1000)
    """


@pytest.mark.parametrize("spare", ["on", "off"])
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 1), (signal.SIGKILL, -9)])
def test_no_rank_grandchild_or_spare_is_left(start, tmp_path, spare, sent, status):
    """Rank 0 has finished by then, and all ranks have closed the descriptors that they did not know."""
    job = start("-n", 3, f"--warm-spare={spare}", sys.executable, write(tmp_path / "family.py", FAMILY))
    job.wait_output("ready", 3)
    job.wait_for(lambda: len(job.pids()) == 3 and not is_alive(job.pids()[0]), "the end of rank 0")
    assert [is_alive(pid) for pid in spares(job)] == [True] * (spare == "on")
    with leaving_nothing(job, at_least=8):
        job.process.send_signal(sent)
        job.finish(status)


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 1), (signal.SIGKILL, -9)])
def test_training_leaves_no_shared_memory(start, sent, status):
    job = start("-n", 3, *TRAIN, ENDLESS)
    job.wait_event("running")
    os.kill(job.pids()[2], signal.SIGSTOP)
    with leaving_nothing(job, at_least=3):
        job.process.send_signal(sent)
        job.finish(status)


def test_recoveries_leak_no_descriptor(start):
    def held():
        return len(os.listdir(f"/proc/{job.process.pid}/fd"))

    job = start("-n", 2, *TRAIN, ENDLESS)
    job.wait_event("running")
    at_first = held()
    for count in range(1, 5):
        os.kill(job.pids()[count % 2], signal.SIGKILL)
        job.wait_event("recovered", count)
    wait_until(lambda: held() == at_first, "return to the first count", lambda: (at_first, held()))
