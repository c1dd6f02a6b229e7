"""Reading what a recovery test's ranks print, and killing them from outside."""

import contextlib
import os
import re
import signal
import time


def results(job, ranks):
    """Each rank's last line. A rank that ran its end twice must have said the same both times."""
    found = {}
    for rank, rest in re.findall(r"^rank (\d+) (step .*)$", job.stdout, re.MULTILINE):
        assert found.setdefault(int(rank), rest) == rest, job.report()
    assert sorted(found) == list(range(ranks)), job.report()
    return found


def faults(job):
    return [(event["kind"], event["ranks"]) for event in job.events("fault")]


def strategies(job):
    assert all(event["exact"] for event in job.events("recovered")), job.report()
    return [event["strategy"] for event in job.events("recovered")]


def starts(job):
    """How many processes each rank had."""
    ranks = [event["rank"] for event in job.events("started")]
    return [ranks.count(rank) for rank in range(max(ranks) + 1)]


def kill_at_random(job, rng, kills, longest_pause):
    """Kill one rank or several, at a random instant of training or of the last kill's recovery.

    The pauses only choose the instants. Three deaths of a rank at one step would rightly end the job, so
    after two rounds of kills the job is let run until it has passed the step that it was in.
    """
    job.wait_event("running")
    done = 0
    while done < kills:
        seen = len(job.events("fault"))
        for _ in range(rng.choice((1, 2))):
            time.sleep(rng.uniform(0, longest_pause) * rng.choice((0.05, 1)))
            pids = job.pids()
            for rank in rng.sample(sorted(pids), rng.choice((1, 1, 1, 2, len(pids)))):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pids[rank], signal.SIGKILL)
            job.wait_for(lambda pids=pids: job.pids() != pids, "a replacement")
        job.wait_for(lambda: job.events()[-1]["event"] == "recovered", "a recovery")
        mark = job.stdout.count("\n")
        job.wait_output("\n", mark + 3)
        done += len(job.events("fault")) - seen
