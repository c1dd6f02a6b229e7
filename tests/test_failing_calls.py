"""Whichever allocation or system call fails, a job ends with the right bytes or says why it cannot.

`pytest -m soak tests/test_failing_calls.py` fails each in turn. tests/failing.py has the rules.
"""

import os
import random
import resource
from collections import Counter
from pathlib import Path

import pytest
from failing import Scene, Stage, Victim
from harness import BUILD, PLAIN_LIBRARY
from launcher import ENDLESS
from saving import FAULTY, IN_DIR, SAVED, last_checkpoint

KILL = "1:step:3:kill"
PERIODIC = *IN_DIR, "--checkpoint-every", 4, "--checkpoint-keep", 1
DUMP = *IN_DIR, "--on-fault", "dump"
TWO = 2, 1
SWEEPS_ALL = os.environ.get("TEST_SWEEP") == "all"
ALLOCATION, JANSSON, OPENSSL, CALL = "allocation", "Jansson allocation", "OpenSSL allocation", "system call"

# Each with its victims: a process or a rank, and after "@" its node if that is not the first.
SCENES = {
    "start": (Scene(), "agent 0"),
    "replace": (Scene(strike=KILL), "agent 0 replacement"),
    "restart": (Scene(strike="1:epilogue:0:kill"), "agent"),
    "periodic": (Scene(PERIODIC, "0:step:3:mark", earlier=1), "agent 0"),
    "dump": (Scene(DUMP, KILL, SAVED, earlier=1), "agent"),
    "resume": (Scene(IN_DIR, earlier=2), "agent 0"),
    "warm": (Scene(strike=KILL, warm=True), "agent spare"),
    "nodes_start": (Scene(nodes=TWO), "agent agent@1 courier 0"),
    "nodes_replace": (Scene(strike=KILL, nodes=TWO), "agent@1 courier 2@1 replacement"),
    "nodes_dump": (Scene(DUMP, KILL, SAVED, earlier=1, nodes=TWO), "agent agent@1"),
    "nodes_resume": (Scene(IN_DIR, earlier=2, nodes=TWO), "agent@1"),
    "nodes_loss": (
        Scene(strike="2:step:3:hang", nodes=(2, 1, 1), spares=1),
        "agent@2 courier@2 replacement@2",
    ),
}


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    return Stage(tmp_path_factory.mktemp("failing"))


def victim_of(who, calls, **options):
    process, _, node = who.partition("@")
    return Victim(process, calls, int(node or 0), **options)


def assert_clean(trials):
    unclean = [trial for trial in trials if trial.complaint]
    assert not unclean, f"{len(unclean)} of {len(trials)}\n" + "\n".join(
        each.report() for each in unclean[:5]
    )
    assert any(trial.call for trial in trials), "no call failed"


def kinds_of_calls(name, who):
    """The spare's allocations are Python's. An agent's are much the same on one node as on several."""
    if not who.startswith("agent"):
        return [CALL] if who == "spare" else [CALL, ALLOCATION]
    if not name.startswith("nodes"):
        return [CALL, ALLOCATION, JANSSON]
    more = {"nodes_start": [ALLOCATION, OPENSSL], "nodes_replace": [ALLOCATION]}
    return [CALL, *([ALLOCATION, JANSSON, OPENSSL] if SWEEPS_ALL else more.get(name, []))]


CASES = [
    (name, who, calls)
    for name in SCENES
    for who in SCENES[name][1].split()
    for calls in kinds_of_calls(name, who)
]


@pytest.mark.soak
@pytest.mark.parametrize(("name", "who", "calls"), CASES)
def test_every_call(stage, capsys, name, who, calls):
    """Where calls are many or runs are slow, repeats from one stack are left to TEST_SWEEP=all."""
    scene = SCENES[name][0]
    is_long = calls in (JANSSON, OPENSSL) or len(scene.nodes) > 1 or scene.warm
    victim = victim_of(who, calls, skips_repeats=is_long and not SWEEPS_ALL)
    trials = stage.sweep(scene, victim)
    outcomes = sorted(Counter(trial.outcome() for trial in trials).items())
    with capsys.disabled():
        each = "stack" if victim.skips_repeats else "call"
        print(f"\n{name}, {who}, {calls}, each {each}:", ", ".join(f"{n} {what}" for what, n in outcomes))
    assert_clean(trials)


@pytest.mark.soak
@pytest.mark.parametrize("name", ["start", "replace", "periodic"])
def test_memory_that_stays_exhausted(stage, capsys, name):
    trials = stage.sweep(SCENES[name][0], victim_of("agent", ALLOCATION, skips_repeats=True, lasting=True))
    with capsys.disabled():
        print(
            f"\n{name}, agent, all allocations from one on:",
            dict(Counter(trial.outcome() for trial in trials)),
        )
    assert_clean(trials)


def test_a_sample(stage):
    rng = random.Random(1)
    trials = []
    for name, who, calls in rng.sample(CASES, 10):
        scene, victim = SCENES[name][0], victim_of(who, calls, skips_repeats=True)
        trials.append(stage.run(scene, victim, rng.randint(1, stage.count(scene, victim))))
    assert_clean(trials)


FINDINGS = {
    "a_notice_is_lost": ("replace", "0", "sendmsg"),
    "an_answer_is_not_read": ("start", "0", "recvmsg"),
    "the_spare_is_not_asked": ("warm", "agent", "sendmsg"),
    "a_record_is_not_read": ("periodic", "agent", "pread"),
    "a_checkpoint_is_not_parsed": ("resume", "agent", JANSSON),
    "a_descriptor_is_not_watched": ("start", "agent", "epoll_ctl"),
    "a_program_is_not_run": ("start", "agent", "execve"),
    "a_log_is_not_looked_at": ("start", "agent", "fstat"),
    "a_seed_is_not_inherited": ("resume", "0", "calloc"),
    "a_directory_is_not_listed": ("resume", "agent", "scandir"),
    "a_slot_is_not_opened": ("resume", "agent", "fcntl"),
    "a_transfer_is_dropped": ("nodes_replace", "2@1", "calloc"),
    "a_key_is_not_drawn": ("nodes_replace", "courier", "getrandom"),
}


@pytest.mark.parametrize("finding", FINDINGS)
def test_what_once_went_wrong(stage, finding):
    name, who, calls = FINDINGS[finding]
    assert_clean(stage.sweep(SCENES[name][0], victim_of(who, calls, skips_repeats=True)))


def test_no_memory_for_the_settings_is_no_bad_usage(stage):
    trial = stage.run(Scene(), Victim("agent", ALLOCATION), 1)
    assert_clean([trial])
    assert trial.outcome() == "status 1"


def test_openssl_without_memory_does_not_crash(stage):
    assert_clean([stage.run(SCENES["nodes_start"][0], Victim("agent", OPENSSL, node=1), 1)])


@pytest.mark.parametrize("lasting", [False, True])
def test_an_agent_out_of_memory_says_so_and_saves_if_it_can(stage, lasting):
    trial = stage.run(SCENES["replace"][0], Victim("agent", JANSSON, lasting=lasting), 1)
    assert_clean([trial])
    assert (trial.outcome(), bool(trial.announced)) == ("status 1", not lasting)


@pytest.mark.skipif(not PLAIN_LIBRARY.is_relative_to(BUILD), reason="a sanitizer needs more than the reserve")
def test_an_agent_at_its_ulimit_still_saves(start):
    job = start("-n", 3, *IN_DIR, FAULTY, ENDLESS)
    job.wait_event("running")
    size = int(Path(f"/proc/{job.process.pid}/statm").read_text().split()[0]) * resource.getpagesize()
    resource.prlimit(job.process.pid, resource.RLIMIT_AS, (size, size))
    job.process.terminate()
    last_checkpoint(job.finish(SAVED))
