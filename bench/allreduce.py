"""Float32 sum all-reduce over shared memory, against Open MPI."""

import os
import shutil
from collections import defaultdict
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


def launchers(setup: Setup, ranks: int) -> dict[str, Command]:
    """Both start on the same cores, where the program pins its ranks. Keel sees for itself if they crowd."""
    cores = sorted(os.sched_getaffinity(0))[:CORES]
    if len(cores) < CORES:
        raise Failure(f"this needs {CORES} CPUs")
    if not shutil.which("mpirun"):
        raise Failure("mpirun is missing; `make bench` installs it")
    confine = ["taskset", "--cpu-list", ",".join(map(str, cores))]
    mpirun: Command = [
        *("mpirun", "-n", ranks, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
        *("--mca", "mpi_yield_when_idle", int(ranks > CORES)),
    ]
    return {
        KEEL: [*confine, *setup.keel_run(ranks, setup.built("bench/allreduce-keel"))],
        MPI: [*confine, *mpirun, setup.built("bench/allreduce-openmpi")],
    }


def measure(setup: Setup, ranks: int) -> Samples:
    commands = launchers(setup, ranks)
    samples: Samples = defaultdict(list)
    for turn in range(setup.rounds):
        for peer in reversed(PEERS) if turn % 2 else PEERS:
            for line in setup.run([*commands[peer], *SIZES], MPI_ENV).splitlines():
                size, mode, seconds = line.split()
                samples[peer, mode, int(size)].append(float(seconds))
    return samples


def speedup(samples: Samples, size: int) -> float:
    """Open MPI in its better mode, against Keel in the one that PyTorch uses."""
    return min(median(samples[MPI, mode, size]) for mode in MODES) / median(samples[KEEL, IN_PLACE, size])


def compare(setup: Setup, ranks: int, title: str) -> list[float]:
    samples = measure(setup, ranks)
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
    return list(ratios.values())


def section(setup: Setup) -> bool:
    lowest = min(compare(setup, CORES, f"All-reduce, {CORES} ranks on {CORES} cores"))
    print(f"  Target, a ratio of at least 1 at every size: {report.verdict(lowest >= 1)}", flush=True)
    compare(
        setup, 2 * CORES, f"All-reduce, {2 * CORES} ranks on {CORES} cores, Open MPI yielding (no target)"
    )
    return lowest >= 1
