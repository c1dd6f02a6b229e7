"""Every collective and message against a plain reference: see programs/collectives/."""

import pytest
from harness import PROGRAMS


@pytest.fixture
def check(run):
    def run_cases(ranks, seed, cases, *only):
        job = run("-n", ranks, "--", PROGRAMS / "collectives", seed, cases, *only)
        for rank in range(ranks):
            assert f"rank {rank} passed {cases} cases" in job.stdout, job.report()

    return run_cases


@pytest.mark.parametrize(
    "ranks", [1, 2, 3, 5, *(pytest.param(n, marks=pytest.mark.heavy) for n in (4, 6, 7, 8, 9))]
)
def test_results_match_the_reference(check, ranks):
    check(ranks, seed=ranks, cases=max(64, 400 // ranks))


def test_two_threads_call_at_once(check):
    check(2, 1, 4, "two-threads")


@pytest.mark.parametrize("ranks", [1, 3])
def test_bad_arguments_are_refused_and_do_no_harm(check, ranks):
    check(ranks, 1, 2, "bad-arguments")


@pytest.mark.soak
@pytest.mark.parametrize("ranks", [*range(1, 10), 17])
def test_many_more_cases(check, ranks):
    check(ranks, seed=1000 + ranks, cases=3200 // ranks)


@pytest.mark.soak
def test_a_count_beyond_32_bits(check):
    """Needs about 4.5 GiB of memory."""
    check(2, 1, 1, "huge-count")
