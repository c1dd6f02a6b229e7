import contextlib
import signal
from pathlib import Path

import pytest
from cluster import Cluster
from harness import Job
from hosts import Network, Unavailable
from slurm import Slurm


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """For -n: slow tests go first, and those that share a module's fixture go to one process."""
    items.sort(key=lambda item: not item.get_closest_marker("torch"))
    for item in items:
        if any(found[-1].scope == "module" for found in item._fixtureinfo.name2fixturedefs.values()):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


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


@contextlib.contextmanager
def or_skip():
    try:
        yield
    except Unavailable as reason:
        pytest.skip(str(reason))


@pytest.fixture
def cluster(tmp_path):
    """Start a job of several nodes: see Cluster. With `namespaces`, each has a host of its own.

    `order` lists the nodes to start now, which is all by default.
    """
    with contextlib.ExitStack() as stack:

        def start_cluster(ranks, *args, namespaces=False, order=None, **options):
            folder = tmp_path / f"cluster{len(list(tmp_path.glob('cluster*')))}"
            with or_skip():
                network = stack.enter_context(Network(tmp_path, len(ranks))) if namespaces else None
            job = stack.enter_context(Cluster(folder, ranks, *args, network=network, **options))
            for node in range(len(ranks)) if order is None else order:
                job.start(node)
            return job

        yield start_cluster


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """A real Slurm, whose three nodes are hosts in network namespaces."""
    folder = tmp_path_factory.mktemp("slurm")
    with contextlib.ExitStack() as stack:
        with or_skip():
            hosts = {host.name: host for host in stack.enter_context(Network(folder, 3)).hosts}
            running = stack.enter_context(Slurm(folder, hosts))
        yield running


@pytest.fixture(scope="session", autouse=True)
def race_reports(tmp_path_factory):
    """Where ThreadSanitizer writes: a process's output may go anywhere, and its exit status be a kill's."""
    folder = tmp_path_factory.mktemp("races")
    # A rank may end without keel_leave, and `keel run` forks for its diagnosis though a save's thread hangs.
    allowances = "report_thread_leaks=0:die_after_fork=0"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TSAN_OPTIONS", f"log_path={folder}/report:{allowances}", prepend=":")
        yield folder


@pytest.fixture(scope="session", autouse=True)
def leak_checks_that_cannot_crash():
    """GCC 12's runtime takes the thread-local block of a library loaded late, such as UCX, to have a header
    if it happens to lie 16 bytes into a page. The leak check then follows a wild pointer."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LSAN_OPTIONS", "intercept_tls_get_addr=0", prepend=":")
        yield


@pytest.fixture
def windows(monkeypatch):
    """For tests in which libfabric reads and writes one-sided windows."""
    monkeypatch.setenv(
        "TSAN_OPTIONS", f"suppressions={Path(__file__).with_name('windows.supp')}", prepend=":"
    )


@pytest.fixture(autouse=True)
def no_race(race_reports):
    yield
    reports = {path: path.read_text(errors="replace") for path in race_reports.iterdir()}
    for path in reports:
        path.unlink()
    if reports:
        pytest.fail("\n".join(reports.values()), pytrace=False)


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell's background job ignores SIGINT and SIGQUIT, and so would all that the tests start."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
