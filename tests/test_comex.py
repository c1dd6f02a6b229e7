"""ComEx programs: results against a model, upstream's habits, mistakes, MPI, launchers and the example."""

import os
import re
import subprocess

import pytest
from harness import BUILD, DEADLINE, PROGRAMS, ROOT, clean_environment
from mpi import QUICK
from results import faults
from test_launchers import launch, mpirun  # noqa: F401
from test_one_sided import PATHS, RXM, STRICT, first_node, ofi, soak

SCENES = PROGRAMS / "comex_scenes"
MATMUL = BUILD / "bin" / "keel-matmul"
HABITS = "groups", "memory", "handles", "order", "mutexes", "again"
SEED = int(os.environ.get("TEST_SEED", 1))
EVERYTHING = "tried 18 transfers, 6 types, 9 depths, 4 exchanges"
MPIS = "openmpi", "mpich"
# Without a single copy, a large message needs its sender.
MPI_ENV = QUICK | {"OMPI_MCA_btl_vader_single_copy_mechanism": "none", "OMPI_MCA_btl_tcp_if_include": "lo"}
MPI_ENV["ASAN_OPTIONS"] = "detect_leaks=0"  # MPI libraries keep memory to the end.
pytestmark = pytest.mark.usefixtures("windows")


@pytest.fixture
def on(start, cluster):
    """`ranks` has each node's number of ranks."""

    def start_job(ranks, *command, env=None):
        if len(ranks) == 1:
            return start("-n", *ranks, "--", *command, env=env)
        return cluster(ranks, "--", *command, env=env)

    return start_job


def alone(*command):
    done = subprocess.run(command, env=clean_environment(), capture_output=True, text=True, timeout=DEADLINE)
    assert done.returncode == 0, done
    return done.stdout


def assert_agrees_with_the_model(on, ranks, seed, groups, env=None):
    job = on(ranks, SCENES, f"model={seed},{groups}", *HABITS, env=env).finish()
    assert job.stdout.count("played") == sum(ranks) * (1 + len(HABITS)), job.report()
    assert EVERYTHING in job.stdout and "comex_" not in job.stderr, job.report()


# ---- Results ----


def test_on_one_node(on):
    assert_agrees_with_the_model(on, [4], SEED, 12)


def test_in_a_job_of_one():
    assert EVERYTHING in alone(SCENES, f"model={SEED},20", *HABITS)


@pytest.mark.parametrize(
    "provider, path",
    [("net", "target"), pytest.param(RXM, "native", marks=pytest.mark.heavy)],
)
def test_on_three_nodes(on, provider, path):
    assert_agrees_with_the_model(on, [1, 2, 1], SEED, 4, ofi(provider=provider, **PATHS[path]))


@pytest.mark.soak
@pytest.mark.parametrize("provider", ["net", RXM, "sockets", "udp;ofi_rxd"])
@pytest.mark.parametrize("path", PATHS)
def test_on_every_provider_and_path(on, provider, path):
    seed = f"{SEED}{sum(map(ord, provider + path))}"
    # A round trip takes milliseconds with sockets, and an origin that emulates makes two for each row.
    groups = 3 if provider == "sockets" or path == "origin" else 12
    assert_agrees_with_the_model(on, [1, 2, 1], seed, groups, ofi(provider=provider, **PATHS[path]))


@pytest.mark.soak
@pytest.mark.parametrize("provider", ["net", RXM])
@pytest.mark.parametrize("path", ["native", "origin"])
def test_without_the_progress_thread(on, provider, path):
    env = ofi(provider=provider, progress_thread=0, **PATHS[path])
    assert_agrees_with_the_model(on, [1, 2, 1], SEED + 1, 3, env)


def test_armcis_habits_hold_where_the_provider_often_has_no_room(on):
    assert on([1, 1], SCENES, "order", env=ofi(library=STRICT)).finish().stdout.count("played") == 2


@pytest.mark.soak
def test_long_on_one_node(on):
    assert_agrees_with_the_model(on, [5], SEED + 2, 300)


# ---- Mistakes and faults ----

REFUSALS = """
comex_malloc: cannot allocate 64.0 TiB at rank 1: too little shared memory
comex_free: the address that the group's rank 1 gives is not its own
comex_free: the members give addresses of different allocations
comex_lock: there are no mutexes
comex_put: put: 8 bytes at offset 60 reach outside the allocation at rank 2, which has 64 bytes
comex_get: get: address
comex_nbput: the number of bytes is negative: -8
comex_get: there is no rank 3 in group 0, whose size is 3
comex_get: there is no group -1
comex_puts: there are 0 to 8 stride levels, not 9
comex_gets: a stride is negative: -8
comex_putv: a count is negative: -1
comex_acc: 36 is none of the COMEX_ACC types
comex_rmw: there is no operation 37
comex_wait: an argument is NULL
comex_group_create: there is no rank 3 in group 0
comex_group_create: rank 1 is listed twice
comex_group_free: only comex_finalize frees COMEX_GROUP_WORLD
comex_barrier: this rank is no member of group 1
comex_create_mutexes: there are mutexes already
comex_lock:
comex_unlock:
comex_barrier: ComEx is not initialised
"""


def test_a_mistake_is_printed_and_the_job_goes_on(on):
    job = on([3], SCENES, "refusals", "memory").finish()
    said = re.findall(r"^keel: rank 0: (.*)", job.stderr, re.MULTILINE)
    for line, beginning in zip(said, REFUSALS.strip().splitlines(), strict=True):
        assert line.startswith(beginning), job.report()


def test_a_program_that_ignores_a_failed_start_gets_no_further():
    env = clean_environment() | {"COMEX_OFI_CQ_ENTRIES_COUNT": "0"}
    done = subprocess.run([SCENES, "memory"], env=env, capture_output=True, text=True, timeout=DEADLINE)
    [said] = done.stderr.splitlines()
    assert done.returncode == 2 and "COMEX_OFI_CQ_ENTRIES_COUNT" in said


@pytest.mark.parametrize("code, status", [(0, 1), (42, 42)])
def test_comex_error_ends_the_job(on, code, status):
    job = on([3], SCENES, f"error={code}").finish(1)
    assert f"keel: rank 1: comex_error: the matrix is singular (code {code})" in job.stderr
    assert faults(job) == [("exited", [1])] and f"status {status}" in job.events("fault")[0]["message"]


@pytest.mark.parametrize("ranks", [[3], soak([1, 2])], ids=str)
def test_a_dead_holder_is_named_and_ends_a_program_that_goes_on(on, ranks):
    job = on(ranks, SCENES, "dead-holder").finish(1)
    assert faults(first_node(job)) == [("killed", [2])]
    assert len(re.findall(r"rank [01]: comex_lock: .*rank 2 .*SIGKILL", job.stderr)) == 2, job.report()
    assert job.stdout.count("the lock has failed") == 2 and "regardless" not in job.stdout


# ---- Building ----


def test_the_library_has_what_the_header_declares_and_needs_no_mpi():
    library = BUILD / "lib" / "libcomex.so"
    declared = re.findall(r"^\w+ \*?(comex_\w+)\(", (BUILD / "include" / "comex.h").read_text(), re.MULTILINE)
    exported = re.findall(r" T (\w+)", alone("nm", "--dynamic", library))
    assert len(declared) == 49 and sorted(declared) == sorted(exported)
    assert "mpi" not in " ".join(re.findall(r"NEEDED.*", alone("readelf", "--dynamic", library)))


@pytest.mark.heavy
def test_a_program_builds_with_nothing_but_lcomex(tmp_path):
    if "libasan" in (needs := alone("readelf", "--dynamic", SCENES)) or "libtsan" in needs:
        pytest.skip("a library with a sanitizer needs a program with it")
    paths = f"-I{BUILD}/include", f"-L{BUILD}/lib", f"-Wl,-rpath,{BUILD}/lib"
    strict = "-std=c99", "-pedantic", "-Wall", "-Werror"
    alone("cc", *strict, ROOT / "examples" / "matmul.c", *paths, "-lcomex", "-o", tmp_path / "matmul")
    assert product_line(9) in alone(tmp_path / "matmul", "9", "4")


# ---- MPI and launchers ----


def assert_ring(job, world_ranks, lives):
    size = len(world_ranks)
    lines = [
        f"rank {i} of {size} is {own} and follows {world_ranks[i - 1]}" for i, own in enumerate(world_ranks)
    ]
    assert sorted(job.stdout.splitlines()) == sorted(lines * lives), job.report()


@pytest.mark.parametrize(
    "mpi, ranks, mode",
    [
        ("openmpi", [3], "args"),
        ("mpich", [3], "comm"),
        soak("openmpi", [3], "comm"),
        soak("mpich", [3], "args"),
        *[soak(mpi, [3], "unaware") for mpi in MPIS],
        *[soak(mpi, [1, 2, 1], mode) for mpi in MPIS for mode in ("args", "split")],
    ],
    ids=str,
)
@pytest.mark.heavy
def test_beside_mpi_under_keel_run(on, mpi, ranks, mode):
    job = on(ranks, PROGRAMS / f"comex_{mpi}", mode, env=MPI_ENV).finish()
    if mode in ("comm", "split"):
        assert_ring(job, range(sum(ranks) - 1, 0, -1), 1)
    else:
        assert_ring(job, range(sum(ranks)), 2)


@pytest.mark.soak
def test_a_rank_that_stays_out_of_a_job_of_several_nodes_is_explained(on):
    job = on([2, 1], PROGRAMS / "comex_mpich", "comm", env=MPI_ENV)
    job[1].wait_for(lambda: "every rank of the job must call it" in job[1].stderr, "warning")


@pytest.mark.heavy
def test_under_mpirun_with_mpi(launch, mpirun):  # noqa: F811
    assert_ring(
        launch(*mpirun, "-n", 3, PROGRAMS / "comex_openmpi", "unaware", **MPI_ENV).finish(), range(3), 2
    )


@pytest.mark.soak
@pytest.mark.parametrize("mpi", MPIS)
def test_under_mpirun_on_a_part_of_the_ranks(launch, mpirun, mpi):  # noqa: F811
    launcher = mpirun if mpi == "openmpi" else ["mpirun.mpich"]
    assert_ring(launch(*launcher, "-n", 3, PROGRAMS / f"comex_{mpi}", "comm", **MPI_ENV).finish(), [2, 1], 1)


@pytest.mark.soak
def test_under_another_mpis_mpirun(launch, mpirun):  # noqa: F811
    job = launch(*mpirun, "-n", 2, PROGRAMS / "comex_mpich", "args").fail()
    assert re.search(r"rank \d of 2 in the job, but rank 0 of 1 in MPI_COMM_WORLD", job.stderr), job.report()


def test_under_mpirun_without_mpi(launch, mpirun):  # noqa: F811
    assert launch(*mpirun, "-n", 3, SCENES, "again").finish().stdout.count("played") == 3


@pytest.mark.soak
def test_under_srun(launch, slurm):  # noqa: F811
    job = launch(*slurm.through("srun", "--mpi=none", "-N3", "-n4"), SCENES, *HABITS).finish(nodes=3)
    assert job.stdout.count("played") == 4 * len(HABITS)
    srun = slurm.through("srun", "--mpi=pmix", "-N2", "-n3")
    assert_ring(launch(*srun, PROGRAMS / "comex_openmpi", "args", **QUICK).finish(nodes=2), range(3), 2)


# ---- The example ----


def product_line(order):
    """The checksum is the sum of A B x, which is the column sums of A times B x."""
    numbers = range(order)
    checksum = sum(
        sum((row * 7 + k * 3) % 11 - 4 for row in numbers)
        * sum(((k * 5 + column * 2) % 13 - 5) * (column + 1) for column in numbers)
        for k in numbers
    )
    return f"the product of order {order} is right, checksum {checksum}"


@pytest.mark.parametrize(
    "ranks, order, tile", [([3], 100, 24), ([4], 3, 2), soak([2, 1, 1], 301, 32)], ids=str
)
def test_the_example_does_every_task_once(on, ranks, order, tile):
    job = on(ranks, MATMUL, order, tile).finish()
    tasks = [int(count) for count in re.findall(r"did (\d+) tasks", job.stdout)]
    assert len(tasks) == sum(ranks) and sum(tasks) == len(range(0, order, tile)) ** 3
    assert product_line(order) in job.stdout
