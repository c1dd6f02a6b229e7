import signal

import pytest
from harness import Job


@pytest.fixture
def start(tmp_path):
    """Start `keel run ARGS...` in the test's own folder. Whatever still runs at the end is killed."""
    jobs = []

    def start_job(*args, **options):
        jobs.append(Job(tmp_path / f"job{len(jobs)}", args, **options))
        return jobs[-1]

    yield start_job
    for job in jobs:
        job.close()


@pytest.fixture
def run(start):
    """Run `keel run ARGS...` to its end, and check its exit status."""

    def run_job(*args, status=0, **options):
        return start(*args, **options).finish(status)

    return run_job


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell's background job ignores SIGINT and SIGQUIT, and so would all that the tests start."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
