"""`keel status`, and the stragglers that it shows."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess

import pytest
from conftest import or_skip
from harness import DEADLINE, KEEL, PROGRAMS, clean_environment, signal_each
from hosts import Network

FAULTY, PACED = PROGRAMS / "faulty", PROGRAMS / "paced"


def keel_status(*flags, through=(), status=0):
    command = [*through, KEEL, "status", *flags]
    result = subprocess.run(
        command, capture_output=True, text=True, env=clean_environment(), timeout=DEADLINE
    )
    assert result.returncode == status, result.stderr
    return result.stderr if status else result.stdout


def id_of(agent):
    return agent.wait_event("started")["job"]


@contextlib.contextmanager
def call(agent, node=0):
    with socket.socket(socket.AF_UNIX) as caller:
        caller.settimeout(DEADLINE)
        caller.connect(f"\0keel/{os.geteuid()}/{id_of(agent)}/{node}/{agent.process.pid}")
        yield caller


def ask(agent, node=0, line=b'{"version": 1, "request": "status"}\n'):
    with call(agent, node) as caller, caller.makefile() as answer:
        caller.sendall(line)
        return json.loads(answer.readline())


def wait_healths(agent, healths, node=0):
    def status_if_so():
        status = ask(agent, node)
        return [rank["health"] for rank in status["ranks"]] == healths and status

    return agent.wait_for(status_if_so, f"ranks that are {healths}")


def test_table_json_and_metrics_show_who_holds_the_job_up(start):
    job = start("-n", 3, FAULTY, 6, "0:step:1:kill", "1:update:3:freeze")
    job.wait_output("freeze at")
    wait_healths(job, ["waiting", "stopped", "waiting"])
    flags = "--job", id_of(job)

    status = json.loads(keel_status(*flags, "--json"))
    assert {"version": 1, "job": id_of(job), "epoch": 2, "recent_recoveries": 1}.items() <= status.items()
    assert {rank["rank"]: rank["pid"] for rank in status["ranks"]} == job.pids()

    table = keel_status(*flags)
    assert table.startswith(f"job {id_of(job)}: running, 3 ranks, epoch 2, 1 recent recovery\n")
    rows = re.findall(r"^(\d) +1  0 \S+ +(\d+) +3  (\w+) ", table, re.MULTILINE)
    healths = {1: "stopped", 0: "waiting", 2: "waiting"}
    assert rows == [(str(rank), str(job.pids()[rank]), health) for rank, health in healths.items()]
    assert "\033" not in table

    metrics = keel_status(*flags, "--prometheus").replace(f'job_id="{id_of(job)}"', "").splitlines()
    samples = [line.split() for line in metrics if not line.startswith("#")]
    values = {name: float(value) for name, value in samples}
    assert len(values) == len(samples)
    assert {name.partition("{")[0] for name in values} <= {
        line.split()[2] for line in metrics if "# TYPE" in line
    }
    assert (
        values['keel_ranks{,health="stopped"}'] == values['keel_rank_health{,rank="1",health="stopped"}'] == 1
    )
    assert (values['keel_rank_step{,rank="1"}'], values["keel_epoch{}"]) == (3, 2)


def test_a_suspect_and_ranks_that_know_nothing_of_keel(start):
    job = start("-n", 2, "sh", "-c", '[ "$RANK" = 1 ] || exec sleep 1000')
    stuck = start("-n", 2, "--suspect-after", "300ms", FAULTY, 6, "1:collective:2:hang")
    wait_healths(job, ["starting", "exited"])
    stuck.wait_output("hang at")
    waiter, culprit = wait_healths(stuck, ["waiting", "suspect"])["ranks"]
    assert (waiter["operation"], waiter["awaited"], culprit["suspect"]) == ("all-reduce", 1, "stuck")


def test_any_node_answers_for_the_whole_job(cluster):
    job = cluster([1, 1, 1, 1, 1], FAULTY, 6, "1:update:2:freeze", spares=1)
    job.wait_output("freeze at")
    for node in 1, 2, 3:
        wait_healths(job[node], ["waiting", "stopped", "waiting", "waiting"], node)
    table = keel_status("--job", id_of(job[0]))
    assert "controller: node 0 on " in table and "working nodes (4): 0-3\nspare nodes (1): 4\n" in table
    job.kill(2, 4)
    status = job.wait_for(lambda: (found := ask(job[3], 3))["vacant"] and found, "a vacant place")
    assert (status["state"], status["vacant"]) == ("recovering", [{"first_rank": 2, "last_rank": 2}])
    assert (status["ranks"][2]["health"], status["nodes"][2]["role"]) == ("unheard", "lost")


def test_jobs_are_found_and_chosen(start, tmp_path):
    """In a network namespace, which no other test's job is in."""
    with contextlib.ExitStack() as stack:
        with or_skip():
            inside = {"through": stack.enter_context(Network(tmp_path, 1)).hosts[0].enter}
        assert "no job of yours is running" in keel_status(**inside, status=1)
        first = id_of(start("-n", 1, "sleep", 1000, **inside))
        assert first in keel_status(**inside)
        second = id_of(start("-n", 1, "sleep", 1000, **inside))
        for flags, status in ([], 2), (["--job", "2"], 2), (["--job", "nonsense"], 1):
            assert {first, second} <= set(keel_status(*flags, **inside, status=status).split())
        assert first in keel_status("--job", first[-8:], **inside)
        assert second in keel_status("--job", second[:-1], **inside)
        assert "does not go with --json" in keel_status(
            "--job", first, "--json", "--prometheus", **inside, status=2
        )
        assert "the nearest is --watch" in keel_status("--wach", **inside, status=2)


def test_a_watch_lasts_as_long_as_the_job(start):
    job = start("-n", 2, "sleep", 1000)
    command = [KEEL, "status", "--job", id_of(job), "--json", "--watch"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=clean_environment()) as watch:
        first, second = (json.loads(watch.stdout.readline()) for _ in range(2))
        job.process.kill()
        assert watch.wait(DEADLINE) == 0 and first["time"] < second["time"]


def test_callers_that_are_stuck_or_wrong_do_not_hold_up_the_agent(start):
    job = start("-n", 3, PACED)
    job.wait_event("running")
    for line, error in [
        (b"status\n", "not a line of JSON"),
        (b" " * 65536, "too long"),
        (b'{"version": 2, "request": "status"}\n', '"version": 1'),
        (b'{"version": 1, "request": "dance"}\n', "dance"),
    ]:
        assert error in ask(job, line=line)["error"]
    with call(job) as impatient:
        impatient.sendall(b'{"version": 1, "request": "status"}\n')
    with contextlib.ExitStack() as stack:
        for _ in range(40):
            stack.enter_context(call(job))
        signal_each([job.pids()[1]], signal.SIGKILL)
        job.wait_event("recovered")
        assert ask(job)["epoch"] == 2
        (job.folder / "enough").touch()
        job.finish()


def slow_events(agent):
    return [event for event in agent.events("suspect") if event["kind"] == "slow"]


@pytest.mark.heavy
def test_a_rank_at_half_speed_is_named_and_uneven_steps_are_not(start, cluster):
    """All at once, as each takes seconds. The uneven job is watched for longer than the others need."""
    uneven = start("-n", 3, PACED)
    (uneven.folder / "uneven").touch()
    uneven.wait_event("running")
    one, three = start("-n", 3, PACED), cluster([1, 2, 1], PACED)
    cases = (one, one, 0, 1), (three, three[1], 1, 2)
    for job, _, _, rank in cases:
        (job.folder / f"slow-{rank}").touch()
    for job, agent, node, rank in cases:
        event = job.wait_for(lambda agent=agent: slow_events(agent), "a straggler")[0]
        assert event["ranks"] == [rank] and 0.15 <= event["cost"] < 1
        assert re.match(rf"rank {rank} on \S+ is persistently last to arrive: .* \d+% ", event["message"])
        assert re.search(rf"DOING\n{rank} .* suspect .* slow, costs \d+%", keel_status("--job", id_of(agent)))
        assert ask(agent, node)["ranks"][rank]["cost"] == event["cost"]
    for job, _, _, rank in cases:
        (job.folder / f"slow-{rank}").unlink()
    for job, agent, node, rank in cases:
        job.wait_for(lambda a=agent, n=node, r=rank: "cost" not in ask(a, n)["ranks"][r], "its catching up")
        (job.folder / "enough").touch()
        job.finish()
        assert len(slow_events(agent)) == 1 and not agent.events("fault")
    assert not slow_events(uneven)
