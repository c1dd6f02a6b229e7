"""What the agents make of the ranks' ledgers. test_unmodified.py has PyTorch write them."""

import re
import shlex
import sys

import pytest
from cluster import Cluster
from harness import PLAIN_LIBRARY, SCRIPTS
from results import faults

pytestmark = pytest.mark.skipif(not PLAIN_LIBRARY.exists(), reason="needs the plain build")
PROGRAM = "env", f"KEEL_LIBRARY={PLAIN_LIBRARY}", sys.executable, SCRIPTS / "ledger.py"
QUICK = "--suspect-after", "never", "--stuck-after", "300ms"


@pytest.fixture(params=["one node", pytest.param("three nodes", marks=pytest.mark.soak)])
def play(request, start, cluster, tmp_path):
    """Four ranks run the code."""

    def started(code, *flags, nodes=request.param != "one node"):
        words, env = (*flags, "--no-warm-spare", *PROGRAM, code), {"MEETING": tmp_path}
        return cluster([1, 2, 1], *words, env=env) if nodes else start("-n", 4, *words, env=env)

    return started


def only_fault(job):
    job.finish(1)
    (fault,) = (job[0] if isinstance(job, Cluster) else job).events("fault")
    return fault["kind"], fault["ranks"], fault["message"]


MISMATCHES = {
    "the last call": (
        "call(type=INT32 if RANK == 2 else FLOAT32)",
        [2],
        "4 int32, but rank 0 .* collective 1 ",
    ),
    "long ago, with each rank elsewhere": (
        "call(700); call(reduction=MAX if RANK == 0 else SUM); call(100 + 500 * RANK); rest()",
        [0],
        r"rank 0 called all-reduce \(max\) .* collective 701 ",
    ),
    "the type of an all-to-all": (
        "call(kind=ALLTOALLV, type=INT32 if RANK == 2 else FLOAT32)",
        [2],
        "all-to-all-v of int32, but rank 0 .* of float32",
    ),
    "a tie": ("call(count=RANK // 2 + 1)", [0, 1, 2, 3], "of 2 float32, but rank 0 .* of 1 float32"),
    "a subgroup": (
        "RANK and call(of=group('g', 1, 2, 3), kind=BROADCAST, root=RANK == 3); call()",
        [3],
        "with root 1, but rank 1 .* root 0, as collective 1 of a group of 3",
    ),
    "a crash before the library has returned, and a late witness": (
        "RANK == 1 and begin(count=9); meet('called'); RANK == 1 and rest()\n"
        "RANK > 1 and time.sleep(0.3); intend(job, world, ALLREDUCE, FLOAT32, SUM, 0, 4)\n"
        "os.abort() if RANK == 0 else wait()",
        [1],
        "of 9 float32",
    ),
    "a crash before the culprit has noted its call": (
        "intend(job, world, ALLREDUCE, FLOAT32, SUM, 0, 9) if RANK == 1 else begin()\n"
        "meet('called'); RANK or os.abort(); RANK == 1 and (time.sleep(0.2), begin(count=9)); rest()",
        [1],
        "of 9 float32",
    ),
    "beyond the history": (
        "(call(type=INT32), call(5000), meet('late')) if RANK == 1 else (meet('late'), call(5001))",
        [1],
        "rank 1 called something else than rank 0, some time before",
    ),
}


@pytest.mark.parametrize("case", MISMATCHES)
def test_a_mismatch_names_the_minority(play, case):
    code, culprits, words = MISMATCHES[case]
    kind, ranks, message = only_fault(play(code))
    assert (kind, ranks) == ("mismatch", culprits) and re.search(words, message), message


STALLS = {
    "two stay behind": ("excuse([0, 2]); call(); rest() if RANK % 2 else wait()", "stuck", [1, 3]),
    "a chain through groups": (
        "excuse([0, 1, 2])\n"
        "rest() if RANK == 3 else wait(of=group('g', 0, 1, 3) if RANK < 2 else group('h', 0, 2), kind=SETUP)",
        "stuck",
        [3],
    ),
    "a cycle": (
        "excuse(range(4)); block(job, RECV, int(RANK == 0), 0); rest()",
        "stuck",
        [0, 1],
    ),
}


@pytest.mark.parametrize("case", STALLS)
def test_waits_are_followed_to_their_cause(play, case):
    code, *expected = STALLS[case]
    assert list(only_fault(play(code, *QUICK))[:2]) == expected


ENDS = {
    "a timeout": ("(meet('calling'), rest()) if RANK == 3 else time_out(begin())", "stuck", [3]),
    "an early exit": ("meet('calling') if RANK == 3 else time_out(begin())", "exited", [3]),
    "an exit that leaves others waiting": ("RANK != 1 and wait()", "exited", [1]),
    "a failure of its own, with a call in progress": (
        "RANK == 2 or rest(); begin(); time.sleep(1.2); sys.exit(1)",
        "exited",
        [2],
    ),
    "a call that fails at once": (
        "RANK == 2 or rest(); time.sleep(1.2); end(job, begin(), True); sys.exit(1)",
        "exited",
        [2],
    ),
}


@pytest.mark.parametrize("case", ENDS)
def test_a_ranks_end_is_laid_to_its_cause(play, case):
    code, *expected = ENDS[case]
    assert list(only_fault(play(code))[:2]) == expected


INNOCENCE = {
    "a reduction or a type that one rank does not see": (
        "call(reduction=MAX if RANK else UNSEEN); call()\n"
        "call(kind=ALLTOALLV, type=INT32 if RANK else FLOAT32, reduction=0 if RANK else UNSEEN)"
    ),
    "a call that is withdrawn": (
        "RANK or intend(job, world, BROADCAST, 0, 0, 0, 0)\nRANK and call(); time.sleep(0.15); RANK or call()"
    ),
    "calls that all have come to": "excuse(range(4)); begin(); meet('begun'); rest(1)",
    "a message in flight": (
        "excuse(range(4)); RANK < 2 and block(job, SEND + RANK, 1 - RANK, 5)\n"
        "meet('begun'); rest(1); excuse(range(4)); unblock(job, False); meet('arrived')"
    ),
    "more groups than fit": "for n in range(600): call(of=group(str(n), 0, 1, 2, 3), count=n); call()",
}


@pytest.mark.parametrize("case", INNOCENCE)
def test_nobody_is_accused(play, case):
    job = play(INNOCENCE[case], *(QUICK if "begun" in INNOCENCE[case] else ())).finish()
    assert faults(job[0] if isinstance(job, Cluster) else job) == []


def test_a_mismatch_shortly_before_the_end_is_found_across_nodes(play):
    assert only_fault(play("call(99); call(count=RANK == 0); call(50 * RANK)", nodes=True))[:2] == (
        "mismatch",
        [0],
    )


def test_a_timeout_is_laid_to_a_rank_on_another_node(play):
    assert only_fault(play(ENDS["a timeout"][0], nodes=True))[:2] == ("stuck", [3])


def test_mismatches_pass_when_they_are_not_checked(run, tmp_path):
    run("-n", 3, "--mismatch-check", "off", *PROGRAM, "call(count=RANK)", env={"MEETING": tmp_path})


def test_a_wrappers_second_program_is_not_compared_with_the_first(run, tmp_path):
    first, second = (
        shlex.join([*map(str, PROGRAM), code])
        for code in (
            "call(); RANK and meet('second')",
            "call(count=9); RANK or (time.sleep(0.3), meet('second'))",
        )
    )
    run("-n", 3, "sh", "-c", f"{first} && {second}", env={"MEETING": tmp_path})


def test_a_watched_process_may_use_keel_too(run, tmp_path):
    code = "import keel as package\nwith package.section('loading'): call(); print(package.is_replacement())"
    assert run("-n", 2, *PROGRAM, code, env={"MEETING": tmp_path}).stdout == "False\n" * 2
