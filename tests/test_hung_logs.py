"""A log directory or an events file that hangs holds up neither the ranks nor their agents."""

import json
import os
import platform
import re
import signal
from pathlib import Path

import pytest
from harness import BUILD
from launcher import ENDLESS, agent_log, kept, messages, shell
from saving import FAULTY, preloading

FLOOD_LINES = 300_000
"""More than the pipes and the agent's queue hold."""


def hanging(part):
    return preloading("hung_disk") | {"HUNG_PART": part}


def await_text(job, pattern, text):
    job.wait_for(lambda: any(text in path.read_text() for path in job.folder.glob(pattern)), text)


def test_nodes_recover_meanwhile_and_the_files_catch_up(cluster):
    job = cluster([1, 1], "--log-dir", "stalling", FAULTY, ENDLESS, env=hanging("stalling"))
    job.next_event("running")
    (job.folder / "hung").touch()
    os.kill(job.pids()[1], signal.SIGKILL)
    job.next_event("recovered")
    (job.folder / "hung").unlink()
    (job.folder / "enough").touch()
    job.finish()
    for node in job.nodes():
        [path] = job.folder.glob(f"stalling/*/*/node-{node}/events.jsonl")
        assert [json.loads(line) for line in path.read_text().splitlines()] == job[node].events()
        assert [fault["kind"] for fault in job[node].events("fault")] == ["killed"]
    [replacements] = job.folder.glob("stalling/*/*/node-1/rank-1.1.log")
    assert re.search(r"^rank 1 step \d+ state", replacements.read_text(), re.MULTILINE)
    assert "as a replacement" in (job.folder / f"stalling/ttp_log.log.{job[1].process.pid}").read_text()
    assert "stalled" not in job.stderr


def test_a_job_that_fails_meanwhile_ends_and_says_what_is_missing(start):
    rank = shell(f"await hung; seq -f %050.0f {FLOOD_LINES}; exit 3")
    job = start("--shutdown-timeout", 0, "--log-dir", "stalling", *rank, env=hanging("stalling"))
    await_text(job, "stalling/*/*/events.jsonl", '"started"')
    (job.folder / "hung").touch()
    assert job.finish(1).stdout.count("\n") == FLOOD_LINES
    assert messages(job)[-2:] == [
        "the log directory has stalled; events missing from it: 2",
        f"the log directory has stalled; lines missing from the ranks' files: {FLOOD_LINES + 1}",
    ]


def test_an_events_file_that_hangs_costs_only_its_own_lines(start):
    job = start("--shutdown-timeout", 0, "--events", "stalling", FAULTY, ENDLESS, env=hanging("stalling"))
    await_text(job, "stalling", '"running"')
    (job.folder / "hung").touch()
    (job.folder / "enough").touch()
    assert messages(job.finish())[-1] == "stalling has stalled; events missing from it: 1"
    assert '"finished"' in kept(job, "events.jsonl").read_text() and "ends with status 0" in agent_log(job)


def test_a_rank_has_no_log_to_close_when_it_ends(start):
    job = start(FAULTY, ENDLESS)
    job.wait_event("running")
    await_text(job, "logs/ttp_log*", "joined a job")
    descriptors = Path(f"/proc/{job.pids()[0]}/fd")
    job.wait_for(
        lambda: not any("ttp_log" in os.path.realpath(link) for link in descriptors.iterdir()), "closed log"
    )


@pytest.mark.skipif(
    "-fsanitize=thread" in (BUILD / "compile_commands.json").read_text()
    or tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (5, 9),
    reason="all threads share their descriptors",
)
def test_a_child_of_the_agent_has_none_of_these_files_to_close(start):
    """On NFS that would wait for the server, and the agent for the child's exec."""
    job = start(*shell("echo here; idle"))
    job.wait_output("here")
    assert kept(job, "rank-0.0.log").read_text() == "here\n"
    streams = {"stdout", "stderr"}

    def files_of(task):
        held = {Path(os.path.realpath(link)) for link in (task / "fd").iterdir()}
        return {path.name for path in held if job.folder in path.parents and path.is_file()}

    agent = Path(f"/proc/{job.process.pid}")
    assert files_of(agent) == streams
    # An agent that adopts ranks changes its streams, and a launcher waits for the end of the old ones.
    scribes = [task for task in agent.glob("task/*") if (task / "comm").read_text() == "keel-scribe\n"]
    assert scribes and not any(files_of(task) & streams for task in scribes)
