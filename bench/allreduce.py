"""Float32 sum all-reduce over shared memory, against Open MPI."""

import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from statistics import geometric_mean, median

import report
from common import Command, Failure, Setup

KIB, MIB = 2**10, 2**20
SIZES = (8, 64, 512, 4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 25 * MIB)
PEERS = KEEL, MPI = "Keel", "Open MPI"
MODES = IN_PLACE, OUT_OF_PLACE = "in-place", "out-of-place"
CORES = 2
# Open MPI's own choices on one machine, named so that it tries no network. hwloc would probe for displays.
MPI_ENV = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "HWLOC_COMPONENTS": "-gl,-opencl",
}

Samples = dict[tuple[str, str, int], list[float]]
# For each peer, what runs the timing program and returns its output.
Runs = Mapping[str, Callable[[], str]]


def confine() -> Command:
    """Both peers start on the same cores, where the program pins its ranks. Keel sees if they crowd."""
    cores = sorted(os.sched_getaffinity(0))[:CORES]
    if len(cores) < CORES:
        raise Failure(f"this needs {CORES} CPUs")
    return ["taskset", "--cpu-list", ",".join(map(str, cores))]


def run_keel(setup: Setup, ranks: int) -> str:
    return setup.run([*confine(), *setup.keel_run(ranks, setup.built("bench/allreduce-keel"), *SIZES)])


def run_mpi(setup: Setup, ranks: int, env: Mapping[str, str]) -> str:
    if not shutil.which("mpirun"):
        raise Failure("mpirun is missing; `make bench` installs it")
    mpirun: Command = [
        *("mpirun", "-n", ranks, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
        *("--mca", "mpi_yield_when_idle", int(ranks > CORES)),
    ]
    return setup.run([*confine(), *mpirun, setup.built("bench/allreduce-openmpi"), *SIZES], env)


def on_one_node(setup: Setup, ranks: int) -> Runs:
    return {KEEL: partial(run_keel, setup, ranks), MPI: partial(run_mpi, setup, ranks, MPI_ENV)}


def measure(setup: Setup, runs: Runs) -> Samples:
    samples: Samples = defaultdict(list)
    for turn in range(setup.rounds):
        for peer in reversed(PEERS) if turn % 2 else PEERS:
            for line in runs[peer]().splitlines():
                size, mode, seconds = line.split()
                samples[peer, mode, int(size)].append(float(seconds))
    return samples


def speedup(samples: Samples, size: int) -> float:
    """Open MPI in its better mode, against Keel in the one that PyTorch uses."""
    return min(median(samples[MPI, mode, size]) for mode in MODES) / median(samples[KEEL, IN_PLACE, size])


def compare(setup: Setup, runs: Runs, title: str) -> dict[int, float]:
    samples = measure(setup, runs)
    columns = [(peer, mode) for peer in PEERS for mode in MODES]
    ratios = {size: speedup(samples, size) for size in SIZES}
    rows = [
        [report.size(size), *(report.timing(samples[*column, size]) for column in columns), f"{ratio:.2f}"]
        for size, ratio in ratios.items()
    ]
    report.table(title, ["size", *map(" ".join, columns), "ratio"], rows)
    print(
        f"  Open MPI's better time over Keel's in place: geometric mean {geometric_mean(ratios.values()):.2f}"
    )
    return ratios


def section(setup: Setup) -> bool:
    title = f"All-reduce, {CORES} ranks on {CORES} cores"
    lowest = min(compare(setup, on_one_node(setup, CORES), title).values())
    print(f"  Target, a ratio of at least 1 at every size: {report.verdict(lowest >= 1)}", flush=True)
    title = f"All-reduce, {2 * CORES} ranks on {CORES} cores, Open MPI yielding (no target)"
    compare(setup, on_one_node(setup, 2 * CORES), title)
    return lowest >= 1
