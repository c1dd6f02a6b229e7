"""One-sided operations through keel/rma.h: results under contention, faults, recoveries and settings."""

import re
import resource
import subprocess
from pathlib import Path

import pytest
from harness import BUILD, DEADLINE, PROGRAMS, clean_environment
from results import faults, results, starts

PROGRAM = PROGRAMS / "one_sided"
STRICT = BUILD / "lib" / "libstrict_fabric.so"
ONCE = "--max-restarts", 0
IMPATIENT = "--suspect-after", "200ms", "--stuck-after", "1s"
SCENES = "transfers", "groups", "contention", "busy", "refusals", "greed"
PATHS = {
    "native": {},
    "target": {"native_atomics": 0},
    "origin": {"native_atomics": 0, "atomics_emulation_type": 0},
}
RXM = "tcp;ofi_rxm"
pytestmark = pytest.mark.usefixtures("windows")


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


def ofi(**settings):
    return {f"COMEX_OFI_{name.upper()}": value for name, value in settings.items()}


@pytest.fixture
def play(start, cluster):
    """`ranks` has each node's number of ranks."""

    def start_scenes(ranks, *scenes, flags=ONCE, env=None, **settings):
        env = ofi(**settings) | (env or {})
        if len(ranks) == 1:
            return start("-n", *ranks, *flags, "--", PROGRAM, *scenes, env=env)
        return cluster(ranks, *flags, "--", PROGRAM, *scenes, env=env)

    return start_scenes


def first_node(job):
    return job[0] if hasattr(job, "agents") else job


def ends_well(job, ranks, scenes):
    job.finish()
    assert job.stdout.count("played") == sum(ranks) * len(scenes), job.report()
    return job


# ---- Results ----


def test_on_one_node(play):
    job = ends_well(play([4], *SCENES, env={"ROUNDS": 200}), [4], SCENES)
    assert job.stdout.count("cannot allocate 64.0 TiB at rank 3: too little shared memory") == 4, job.report()


def test_a_get_does_not_overtake_a_blocking_put(play):
    ends_well(play([2], *["crossing"] * 5), [2], ["crossing"] * 5)


def test_in_a_job_of_one():
    done = subprocess.run([PROGRAM, *SCENES], env=clean_environment(), capture_output=True, timeout=DEADLINE)
    assert done.returncode == 0 and done.stdout.count(b"played") == len(SCENES), done


@pytest.mark.parametrize(
    "provider, path",
    [
        ("net", "native"),
        (RXM, "native"),
        *[soak(provider, path) for provider in ("net", RXM) for path in ("target", "origin")],
        *[soak(provider, path) for provider in ("sockets", "udp;ofi_rxd") for path in PATHS],
    ],
)
def test_between_nodes(play, provider, path):
    env = {"ROUNDS": 2 if path == "origin" else 10}  # whose rounds take a hundred round trips
    ends_well(play([2, 2], *SCENES, env=env, provider=provider, **PATHS[path]), [2, 2], SCENES)


@pytest.mark.soak
@pytest.mark.parametrize("provider", ["net", RXM])
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "more", [{}, {"progress_thread": 0}, {"library": STRICT}], ids=["plain", "no-thread", "strict"]
)
def test_long_contention_on_three_nodes(play, provider, path, more):
    scenes = "transfers", "contention"
    env = {"ROUNDS": 10 if path == "origin" else 60}
    job = play([3, 1, 1], *scenes, env=env, provider=provider, **PATHS[path], **more)
    ends_well(job, [3, 1, 1], scenes)


@pytest.mark.soak
@pytest.mark.parametrize("ranks", [[2], [1, 1]], ids=["one node", "two nodes"])
def test_more_than_4_gib_in_one_call(play, ranks):
    ends_well(play(ranks, "huge"), ranks, ["huge"])


def test_a_limit_on_memory_is_an_error_at_allocation(play, start):
    job = play([2], "transfers", flags=[*ONCE, "--memory-limit", "8MiB"]).finish(1)
    assert re.search(r"cannot allocate 5.0 MiB at rank \d: .* --memory-limit is 8.0 MiB", job.stderr), (
        job.report()
    )

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8 << 20, 8 << 20))

    job = start("-n", 2, *ONCE, PROGRAM, "transfers", preexec_fn=limit_files).finish(1)
    assert re.search(r"cannot allocate 5.0 MiB at rank 1: .* raise `ulimit -f`", job.stderr), job.report()


# ---- Faults ----


def only_fault(job):
    job.finish(1)
    [fault] = first_node(job).events("fault")
    return fault["kind"], fault["ranks"], fault["message"]


@pytest.mark.parametrize(
    "ranks, scene, kind",
    [
        ([3], "holder=die", "killed"),
        ([3], "holder=exit", "exited"),
        ([3], "target=die", "killed"),
        ([2, 1], "target=die", "killed"),
        soak([2, 1], "target=exit", "exited"),
        soak([1, 1, 1], "holder=die", "killed"),
        soak([1, 1, 1], "holder=exit", "exited"),
    ],
    ids=str,
)
def test_a_dead_target_or_holder_ends_the_wait_with_its_name(play, ranks, scene, kind):
    job = play(ranks, scene)
    assert only_fault(job)[:2] == (kind, [2])
    assert len(re.findall(r"^rank [01] got -[46]: .*: rank 2 ", job.stdout, re.MULTILINE)) == 2, job.report()


@pytest.mark.parametrize("ranks", [[3], [1, 1, 1]], ids=str)
@pytest.mark.heavy
def test_a_hang_names_the_holder_and_not_the_home(play, ranks):
    kind, culprits, message = only_fault(play(ranks, "holder=hang", flags=[*ONCE, *IMPATIENT]))
    assert (kind, culprits) == ("stuck", [2]) and re.search("waits in mutex lock for rank 2", message), (
        message
    )


@pytest.mark.parametrize("ranks", [[3], soak([2, 1])], ids=str)
def test_a_deadlock_names_its_members(play, ranks):
    kind, culprits, message = only_fault(play(ranks, "deadlock", flags=[*ONCE, *IMPATIENT]))
    assert (kind, culprits) == ("stuck", [0, 1, 2]) and "rank 2 waits in mutex lock for rank 0" in message


# ---- Recoveries ----


@pytest.mark.parametrize(
    "ranks, fate, processes",
    [
        ([3], "die", [2, 2, 2]),
        ([3], "retry", [2, 2, 2]),
        ([3], "alone", [1, 1, 2]),
        ([2, 1], "die", [2, 2, 2]),
        ([2, 1], "alone", [1, 1, 2]),
    ],
    ids=str,
)
def test_sums_are_exact_after_a_recovery(play, ranks, fate, processes):
    job = play(ranks, f"loop={fate}", flags=()).finish()
    assert set(results(job, 3).values()) == {f"step 6 sum {3 * sum(range(1, 7))}"}
    assert len(faults(first_node(job))) == 1 and starts(first_node(job)) == processes, job.report()
    assert job.stdout.count("made in the loop and lost at a fault") == (2 if fate == "alone" else 0)


# ---- Settings ----


@pytest.mark.parametrize("level", range(5))
def test_the_log_level_tells_of_one_node_too(play, level):
    said = play([2], "round", log_level=level).finish().stderr
    lines = "info: the job has one node", "debug: 24 bytes at 0x", "trace: get at rank 0"
    assert [f"one-sided {line}" in said for line in lines] == [level >= least for least in (2, 3, 4)], said


def tally(play, **settings):
    """What the origin of one round has asked of libfabric, as counted by the library that it was given."""
    job = play([1, 1], "round", env={"STRICT_FABRIC_TALLY": 1}, library=STRICT, **settings).finish()
    [words] = [line.split()[1:] for line in job[1].stdout.splitlines() if line.startswith("tally:")]
    return job, dict(zip(words[::2], map(int, words[1::2]), strict=True))


def test_native_atomics_are_used_for_the_types_that_the_provider_has(play):
    job, asked = tally(play, provider=RXM, cq_entries_count=5, log_level=2)
    assert asked["sum"] >= 4 and (asked["fetch"], asked["compare"], asked["batch"]) == (3, 2, 5)
    assert f"provider {RXM} on" in job.stderr
    assert "int64 native, float emulated at the target, double native" in job.stderr


def test_emulation_at_the_target_keeps_the_thread_that_it_needs(play):
    job, asked = tally(play, provider=RXM, native_atomics=0, progress_thread=0)
    assert asked == {"batch": 8, "put": 1, "get": 1, "sum": 0, "fetch": 0, "compare": 0}
    for node in job.nodes():
        [warning] = job[node].stderr.splitlines()
        assert "the progress thread stays on despite COMEX_OFI_PROGRESS_THREAD" in warning


def test_emulation_at_the_origin_gets_and_puts_under_a_native_lock(play):
    job, asked = tally(play, provider=RXM, native_atomics=0, atomics_emulation_type=0, log_level=4)
    assert asked["sum"] == 0 and asked["get"] == asked["put"] >= 10 and asked["compare"] >= 15
    assert "libfabric trace" in job.stderr and "libfabric info" in job.stderr


def test_without_the_thread_a_target_that_computes_is_named(play):
    job = play([1, 1], "target=hang", flags=[*ONCE, "--suspect-after", "200ms"], progress_thread=0)
    suspect = job.next_event("suspect", kind="stuck")
    assert suspect["ranks"] == [1] and "rank 0 waits in get for rank 1" in suspect["message"]
    threads = [path.read_text() for path in Path(f"/proc/{job.pids()[1]}/task").glob("*/comm")]
    assert "keel-witness\n" in threads and "keel-net\n" not in threads


@pytest.mark.soak
@pytest.mark.parametrize(
    "provider, warning", [("shm", "shm reaches no other machine"), ("udp;ofi_rxd", "travel as messages")]
)
def test_a_provider_that_cannot_be_trusted_is_worked_around(play, provider, warning):
    job = ends_well(play([1, 1], "round", provider=provider), [1, 1], ["round"])
    assert job.stderr.count(warning) == 2, job.report()


@pytest.mark.heavy
def test_a_target_that_waits_in_mpi_gets_the_thread(cluster):
    env = ofi(progress_thread=0) | {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp"}
    env |= {"OMPI_MCA_btl_tcp_if_include": "lo", "ASAN_OPTIONS": "detect_leaks=0"}  # MPI keeps its memory
    job = cluster([1, 1], *ONCE, "--", PROGRAMS / "one_sided_mpi", env=env).finish()
    assert "rank 0 of 2 has 1" in job.stdout, job.report()
    assert job.stderr.count("the progress thread is started despite COMEX_OFI_PROGRESS_THREAD=0") == 2


@pytest.mark.soak
def test_nodes_that_differ_in_their_path_are_refused(cluster):
    job = cluster([1, 1], *ONCE, "--", PROGRAM, "round", order=[0])
    job.start(1, env=ofi(atomics_emulation_type=0))
    assert "ranks 0 and 1 do atomics in different ways" in job.finish(1).stderr
