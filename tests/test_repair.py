"""Errors that no process is restarted for: those that a rank reports, bad pages, and silent corruption."""

import pytest
from harness import PROGRAMS, run_for_module
from results import faults, results, starts, strategies

FAULTY = PROGRAMS / "faulty", 12


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return results(run_for_module(tmp_path_factory, "-n", 3, *FAULTY), 3)


def finish(job):
    job.wait_for(lambda: job.process.poll() is not None, "the end")
    if "cannot poison" in job.stdout:
        pytest.skip("this kernel cannot poison a page through userfaultfd")
    return job.finish()


@pytest.mark.parametrize(
    ("plan", "kind", "words"),
    [
        ("1:collective:5:uce", "memory", "has a memory error in step 5: on device 0"),
        ("1:collective:0:link-error", "link", "has a link error in step 0"),
        ("1:step:5:poison", "memory", 'in step 5: SIGBUS in "weights"'),
        ("1:step:11:truncate", "memory", 'in step 11: SIGBUS in "weights"'),
        ("1:snapshot:5:poison", "memory", 'at the end of step 5: SIGBUS in "private"'),
        ("1:snapshot:5:truncate", "memory", 'at the end of step 5: SIGBUS in "private"'),
    ],
)
def test_state_is_repaired_in_place(start, unbroken, plan, kind, words):
    job = finish(start("-n", 3, *FAULTY, plan))
    assert results(job, 3) == unbroken
    assert (faults(job), strategies(job), starts(job)) == ([(kind, [1])], ["retry"], [1, 1, 1])
    assert words in job.events("fault")[0]["message"]
    assert job.events("recovered")[0]["steps_repeated"] == 1


def test_a_death_during_a_retry_makes_it_a_replacement(run, unbroken):
    job = run("-n", 3, *FAULTY, "1:collective:5:uce", "0:interrupted:5:kill")
    assert results(job, 3) == unbroken
    assert (faults(job), strategies(job)) == ([("memory", [1]), ("killed", [0])], ["replace"])


def test_a_bad_page_that_holds_unprotected_bytes_costs_the_process(start, unbroken):
    job = start("-n", 3, *FAULTY, "1:step:5:poison-edge", env={"ASAN_OPTIONS": "handle_sigbus=0"})
    assert results(finish(job), 3) == unbroken
    assert (faults(job), strategies(job)) == ([("killed", [1])], ["replace"])
    assert "SIGBUS" in job.events("fault")[0]["message"]


def test_an_error_that_keeps_coming_ends_the_job(start):
    job = start("-n", 3, "--max-restarts", 2, *FAULTY, "1:collective:5:uce:9")
    job.wait_for(lambda: job.process.poll() is not None, "the end")
    assert job.process.returncode != 0 and faults(job) == [("memory", [1])] * 3
    assert "rank 1 failed, and --max-restarts allows 2" in job.stderr


@pytest.mark.parametrize(("ranks", "culprits"), [(3, [0]), (2, [0, 1])])
def test_a_flipped_bit_is_undone_if_every_snapshot_is_compared(run, ranks, culprits):
    job = run("-n", ranks, "--verify-every", 1, *FAULTY, "0:step:5:flip")
    assert results(job, ranks) == results(run("-n", ranks, *FAULTY), ranks)
    assert sorted(faults(job)) == [("memory", [rank]) for rank in culprits]
    assert starts(job) == [1] * ranks and set(strategies(job)) == {"retry"}
    assert 'end of step 5: its replicated state "weights" differs' in job.events("fault")[0]["message"]


def test_a_flipped_bit_found_later_is_overwritten_by_the_majority(run):
    """The bit is in rank 1's own slice, so the snapshots since have it."""
    job = run("-n", 3, "--verify-every", 4, *FAULTY, "1:step:5:flip")
    (recovered,) = job.events("recovered")
    assert (faults(job), starts(job)) == ([("memory", [1])], [1, 1, 1])
    assert (recovered["strategy"], recovered["exact"], recovered["steps_repeated"]) == ("retry", False, 0)
    assert 5 < recovered["step"] <= 9 and "before it was found" in job.stderr


def test_two_replicas_that_differ_with_no_sound_snapshot_end_the_job(run):
    job = run("-n", 2, "--verify-every", 4, *FAULTY, "1:step:5:flip", status=1)
    assert faults(job) == [("mismatch", [0, 1])]


@pytest.mark.heavy
def test_state_is_repaired_across_nodes(cluster, unbroken):
    job = cluster([1, 2], *FAULTY, "0:step:3:truncate", "2:collective:8:uce").finish()
    assert results(job, 3) == unbroken
    assert (strategies(job[0]), starts(job[0])) == (["retry"] * 2, [1, 1, 1])


@pytest.mark.heavy
def test_a_mended_snapshot_is_copied_and_saved_across_nodes(cluster):
    job = cluster([1, 2], "--verify-every", 4, *FAULTY, "1:step:5:flip").finish()
    (recovered,) = job[0].events("recovered")
    assert (faults(job[0]), recovered["steps_repeated"]) == ([("memory", [1])], 0)
    job = cluster([1, 2], "--verify-every", 4, "--on-fault", "dump", *FAULTY, "2:step:5:flip").finish(75)
    assert 5 < job[0].events("checkpoint")[-1]["step"] <= 9
