"""Collectives and messages across nodes: the one-node results, errors and blame, on libfabric."""

import os
import re
from pathlib import Path

import pytest
from harness import BUILD, PROGRAMS
from results import faults, results, strategies

SCENES, FAULTY = PROGRAMS / "scenes", PROGRAMS / "faulty"
STRICT = BUILD / "lib" / "libstrict_fabric.so"
PROVIDERS = ["net", "tcp;ofi_rxm"]
ONCE = "--max-restarts", 0


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


def ofi(**settings):
    return {f"COMEX_OFI_{name.upper()}": value for name, value in settings.items()}


@pytest.fixture
def check(cluster):
    def run_cases(ranks, cases, *only, seed=None, **settings):
        command = PROGRAMS / "collectives", seed or sum(ranks), cases, *only
        job = cluster(ranks, *ONCE, "--", *command, env=ofi(**settings)).finish()
        assert job.stdout.count(f"passed {cases} cases") == sum(ranks), job.report()
        return job

    return run_cases


@pytest.fixture
def play(cluster):
    return lambda ranks, *scenes, **settings: cluster(
        ranks, *ONCE, "--", SCENES, *scenes, env=ofi(**settings)
    )


@pytest.fixture
def faulty(cluster):
    return lambda *plan, ranks=(1, 2, 1), flags=ONCE: cluster(ranks, *flags, "--", FAULTY, 8, *plan)


def ends_well(job):
    assert job.finish().stdout.count("played") == job.world and not faults(job[0]), job.report()
    return job


def only_fault(job, status=1):
    """Every node must have been told the same."""
    job.finish(status)
    [fault] = job[0].events("fault")
    assert all(faults(job[node]) == faults(job[0]) for node in job.nodes()), job.report()
    return fault["kind"], fault["ranks"], fault["message"]


@pytest.mark.parametrize(
    "ranks, provider, thread",
    [
        ([1, 1], "net", 0),
        ([2, 1], "tcp;ofi_rxm", 1),
        ([1, 3, 1], "tcp;ofi_rxm", 0),
        ([2, 1, 1, 2, 1], "net", 1),
    ],
    ids=str,
)
def test_results_match_the_reference(check, ranks, provider, thread):
    check(ranks, 24, provider=provider, progress_thread=thread)


def test_two_threads_call_beside_the_progress_thread(check):
    check([2, 1], 3, "two-threads", progress_thread=1)


@pytest.mark.soak
@pytest.mark.parametrize("thread", [0, 1])
@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("ranks", [[1, 1], [1, 2], [2, 2, 2], [3, 1, 2, 1], [2, 1, 1, 3, 2]], ids=str)
def test_many_more_cases(check, ranks, provider, thread):
    check(ranks, 1000 // sum(ranks), seed=1000 + thread, provider=provider, progress_thread=thread)


@pytest.mark.soak
def test_an_all_to_all_of_several_turns(check):
    check([4, 5, 2], 8, "each-collective")


@pytest.mark.soak
def test_a_count_beyond_32_bits(check):
    """Needs about 4.5 GiB of memory."""
    check([1, 1], 1, "huge-count")


@pytest.mark.soak
def test_a_loop_gives_the_bytes_of_one_node(faulty, run):
    assert results(faulty().finish(), 4) == results(run("-n", 4, FAULTY, 8), 4)


def test_forks_twins_and_groups_destroyed_in_mid_operation(play):
    ends_well(play([2, 1], "forks", "destroy-early", "twins-in-the-loop", "destroy-while-sending"))


def test_groups_with_like_lists_share_no_memory(play):
    job = play([6], "lookalikes").finish()
    assert job.stdout.count("played") == 6, job.report()


@pytest.mark.parametrize("ranks", [[3], [2, 1]], ids=str)
@pytest.mark.parametrize(
    ("scene", "expected"),
    [
        ("new-twins-after-a-death", ["replace"]),
        ("one-kept", ["replace"]),
        ("twins-after-a-retry", ["restart"]),
        ("twins-after-a-death", ["restart"]),
        ("one-kept-before-a-new-twin", ["restart"]),
        ("one-kept-behind-a-new-twin", ["restart"]),
        ("twins-in-turn", ["replace", "restart"]),
        soak("one-kept-of-two", ["restart"]),
        soak("new-twin-of-a-destroyed-one", ["restart"]),
        soak("slow-replacement", ["replace"]),
        soak("only-messages", ["replace"]),
    ],
)
def test_twins_stay_apart_after_a_recovery(cluster, ranks, scene, expected):
    job = cluster(ranks, "--", SCENES, scene).finish()
    assert job.stdout.count("played") == 3 and len(faults(job[0])) == 1, job.report()
    assert strategies(job[0]) == expected
    assert ("make them before the loop" in job[0].stderr) == ("restart" in expected)


@pytest.mark.parametrize("thread", [1, soak(0)])
def test_a_late_rank_raises_no_alarm(play, thread):
    ends_well(play([1, 2], "latecomer", progress_thread=thread))


def connections_of(pid):
    sockets = {os.readlink(fd) for fd in Path(f"/proc/{pid}/fd").iterdir()}
    rows = [line.split() for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]]
    return sum(row[3] == "01" and f"socket:[{row[9]}]" in sockets for row in rows)


@pytest.mark.parametrize("ranks, most", [([2] * 4, 2), soak([1] * 16, 4)], ids=str)
def test_connections_stay_few(play, ranks, most):
    """One for each level of the tree above the node. Neighbours on a node need none."""
    job = play(ranks, "all-but-all-to-all", "pause", provider="net")
    job.wait_output("pauses", job.world)
    assert [connections_of(pid) for pid in job.pids().values()] == [most] * job.world
    (job.folder / "go").touch()
    ends_well(job)


SUM = "all-reduce (sum) of {} float32"
BROADCAST = "broadcast of 4 float32 with root {}"


@pytest.mark.parametrize(
    "scene, culprits, message",
    [
        ("other-size", [3], f"rank 3 called {SUM.format(1)}, but rank 0 called {SUM.format(2500000)}"),
        soak(
            "other-root", [3], f"rank 3 called {BROADCAST.format(1)}, but rank 0 called {BROADCAST.format(0)}"
        ),
        soak(
            "unbalanced", [0, 1, 2, 3], "in an all-to-all-v, a rank expects another count than its peer sends"
        ),
    ],
    ids=["size", "root", "balance"],
)
def test_ranks_that_disagree_all_get_an_error(play, scene, culprits, message):
    job = play([1, 2, 1], scene)
    assert only_fault(job)[:2] == ("mismatch", culprits)
    assert job.stdout.count(f"got error -5: ranks disagree: {message}\n") == 4, job.report()


@pytest.mark.soak
@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("act", ["barrier", "count", "type", "reduction"])
def test_ranks_that_disagree_in_the_loop(cluster, act, provider):
    job = cluster([2, 1, 2], "--", FAULTY, 8, f"1:collective:2:{act}", env=ofi(provider=provider))
    assert only_fault(job)[:2] == ("mismatch", [1])
    assert job.stdout.count("got error -5: ranks disagree: rank 1 called") == 5, job.report()


@pytest.mark.soak
def test_a_tie_blames_both_sides(faulty):
    assert only_fault(faulty("1:collective:2:type", "3:collective:2:type"))[:2] == ("mismatch", [0, 1, 2, 3])


@pytest.mark.parametrize(
    "plan, said",
    [
        ("3:collective:2:skip", "float32 in step 2, but rank 3 ended its step without it"),
        soak("0:collective:2:skip", "float32 in step 2, but rank 0 ended its step without it"),
        soak("1:snapshot:2:extra", "rank 1 called barrier in step 2, but rank 0 ended its step without it"),
        soak(
            "1:prologue:0:extra",
            "rank 1 called barrier before the loop, but rank 0 reached the loop without it",
        ),
    ],
)
def test_a_collective_too_many_or_too_few_is_no_hang(faulty, plan, said):
    kind, ranks, message = only_fault(faulty(plan))
    assert (kind, ranks) == ("mismatch", [int(plan[0])]) and message.endswith(said)


@pytest.mark.parametrize(
    "scene, said",
    [
        ("never-sent", "rank 1 called receive of 1 float32 in step 0, but rank 0 ended its step without it"),
        soak("never-received", "float32 in step 0, but rank 0 ended its step without it"),
        soak("other-message", "but rank 1 called receive of 2 float32"),
        soak("other-step", "in step 0, but rank 1 called receive of 1 float32 in step 1"),
    ],
)
def test_a_message_without_its_counterpart(play, scene, said):
    kind, ranks, message = only_fault(play([1, 1], scene))
    assert (kind, sorted(ranks)) == ("mismatch", [0, 1]) and message.endswith(said)


@pytest.mark.parametrize("ranks", [[1, 2, 1], soak([1, 1]), soak([2, 2])], ids=str)
def test_a_rank_that_has_exited_is_named_and_not_those_who_wait_for_it(play, ranks):
    kind, culprits, message = only_fault(play(ranks, "gone"))
    assert (kind, culprits) == ("exited", [sum(ranks) - 1]) and "it exited with status 0" in message


@pytest.mark.parametrize("rank", [2, soak(0), soak(1)])
def test_a_rank_that_leaves_the_loop_alone_is_named(faulty, rank):
    assert only_fault(faulty(f"{rank}:step:5:break", ranks=[1, 2]), status=75)[:2] == ("exited", [rank])


@pytest.mark.soak
def test_all_ranks_may_break_out_of_the_loop(faulty, run):
    assert results(faulty("*:step:5:break").finish(), 4) == results(run("-n", 4, FAULTY, 5), 4)


def test_the_library_is_the_named_one(play):
    job = play([1, 1], "all-but-all-to-all", "pause", library=STRICT)
    job.wait_output("pauses", 2)
    assert all(str(STRICT) in Path(f"/proc/{pid}/maps").read_text() for pid in job.pids().values())
    (job.folder / "go").touch()
    ends_well(job)


@pytest.mark.soak
def test_results_on_a_provider_as_demanding_as_hardware(check):
    check([1, 2, 1], 64, library=STRICT)


@pytest.mark.parametrize(
    "setting, said", [("library", "needs libfabric: absent"), soak("provider", "absent")]
)
def test_a_net_that_cannot_be_opened_is_one_fault(play, setting, said):
    kind, _, message = only_fault(play([2, 1], "forks", **{setting: "absent"}))
    assert kind == "link" and said in message


@pytest.mark.parametrize("provider, entries, level", [("tcp;ofi_rxm", 1, 2), soak("net", 1024, 3)])
def test_the_provider_the_batch_and_the_log_level(play, provider, entries, level):
    job = ends_well(
        play([1, 1], "all-but-all-to-all", provider=provider, cq_entries_count=entries, log_level=level)
    )
    assert len(re.findall(rf"provider {provider} on \S+, {entries} completions at a time", job.stderr)) == 2
    assert ("libfabric debug" in job.stderr) == (level == 3) and "libfabric trace" not in job.stderr


@pytest.mark.parametrize("thread", [1, soak(0)])
def test_the_progress_thread_moves_data_while_its_rank_computes(play, thread):
    job = play([1, 1], "send-unattended", progress_thread=thread)
    job.wait_output("rank 0 pauses")
    names = [path.read_text() for path in Path(f"/proc/{job.pids()[0]}/task").glob("*/comm")]
    assert names.count("keel-net\n") == thread
    if thread:
        job.wait_output("received unattended")
    (job.folder / "go").touch()
    assert ("received late" in ends_well(job).stdout) == (not thread)
    assert "keel: libfabric" not in job.stderr
